"""The kernel set of the V100 and Turing, whose tensor cores Triton cannot reach: CUDA C++ for the large products."""
