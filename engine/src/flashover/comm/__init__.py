"""Tensors between ranks: NCCL on GPUs, and Gloo on CPUs."""
