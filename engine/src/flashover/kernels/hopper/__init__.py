"""CUDA kernels for the H100 and the H200, where Triton's leave time unused."""
