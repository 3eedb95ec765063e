"""Arithmetic for grids and tiles. Triton's own is wrapped for use in kernels, which costs microseconds a call."""


def cdiv(count: int, each: int) -> int:
    return -(-count // each)


def power_of_2(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
