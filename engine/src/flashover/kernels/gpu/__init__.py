"""Triton kernels. A launcher takes a `Card`, and then the arguments of its twin."""
