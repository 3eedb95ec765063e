"""Triton kernels. Each public function takes a `Card`, then the arguments of its twin."""
