"""What a check found."""

from msgspec import Struct


class Finding(Struct, frozen=True, omit_defaults=True):
    subject: str  # "host", or a card such as "cuda:0"
    name: str
    ok: bool
    detail: str
    remedy: str = ""  # with `ok`, this is advice
    error: float | None = None  # a kernel's worst row against its twin, relative to the row's norm
    bandwidth: float | None = None  # bytes a second
