"""Measurements that the benchmark asks of a runner."""

from msgspec import Struct

from flashover.wire.health import ExpertUse

_NO_USE = ExpertUse()


class Trace(Struct, frozen=True):
    """Which steps to break down by kernel. Only those of one lane that have at least `tokens` tokens count."""

    decoding: bool
    tokens: int
    skip: int
    steps: int


class KernelTime(Struct, frozen=True):
    name: str
    launches: float  # this and the next are for one step
    microseconds: float


class Breakdown(Struct, frozen=True):
    """The kernels' times and the idle time add up to a step."""

    steps: int
    kernels: list[KernelTime]  # the costliest first
    idle_microseconds: float


class ReportRequest(Struct, frozen=True, tag=True):
    """Ask for a `Report`, after the plans sent before."""

    ceilings: bool = False  # time a copy and a large product
    trace: Trace | None = None  # its breakdown comes with the next report
    steady: bool = False  # until the next request, every round has all the drafts that the MTP layer can make


class Report(Struct, frozen=True, tag=True):
    """A runner's measurements. The counts cover the steps since the last report, and are 0 in the first."""

    device: str
    dtype: str
    versions: dict[str, str]
    copy_bandwidth: float  # bytes read plus bytes written, in a second; this and the next are 0 unless asked for
    product_rate: float  # floating-point operations in a second, for a large dense product
    peak_memory: int  # bytes
    steps: int
    decode_steps: int  # of the decode lane, and only its fullest: those with the most tokens
    decode_experts_read: list[int]  # for each layer, the distinct experts of each such step, summed
    expert_tokens: list[list[int]]  # [layer][expert]: tokens routed there
    breakdown: Breakdown | None = None
    link_bandwidth: float = 0.0  # from pinned memory, if ceilings were asked for and there is a card
    experts: ExpertUse = _NO_USE  # since the start
