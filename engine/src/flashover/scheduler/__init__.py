"""Turns queues of requests into step plans. It holds no tensors."""
