"""Compiles and launches kernels that are written in CUDA C++."""
