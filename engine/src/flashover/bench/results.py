"""All that a run found. Sizes are bytes, and times are seconds unless their names say otherwise."""

import json
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import msgspec

from flashover.bench.workloads import WORKLOADS, Workload
from flashover.checkpoint.synthetic import PREFIX
from flashover.spec.settings import Settings
from flashover.wire.reports import Breakdown
from flashover.wire.startup import NOTHING_IMPOSED, Imposed
from flashover.wire.steps import Limits

FORMAT = 1  # of the JSON; it rises when a field goes or changes its meaning


@dataclass(frozen=True)
class Hardware:
    device: str
    dtype: str
    copy_bandwidth: float
    product_rate: float
    link_bandwidth: float = 0.0  # from pinned memory; 0 on a CPU


@dataclass(frozen=True)
class Figure:
    work: Workload
    rates: list[float]  # one for each run
    roofline: float
    bound: str  # "memory", "products" or "link"
    step_bytes: float
    experts_in_use: float  # in the layer that spread its tokens least
    peak_memory: int
    limits: Limits
    hit_rate: float | None = None  # of the expert cache, in decoding

    @property
    def rate(self) -> float:
        return median(self.rates)

    @property
    def share(self) -> float:
        return self.rate / self.roofline

    @property
    def title(self) -> str:
        drafts = self.limits.drafts
        return f"A round with {drafts} draft{'s' * (drafts > 1)}" if drafts else self.work.title

    @property
    def unit(self) -> str:
        return "rounds/s" if self.limits.drafts else "tokens/s"


@dataclass(frozen=True)
class Speculation:
    rate: float  # tokens a second
    tokens: float  # this and the next are the means of a step
    drafts: float


@dataclass(frozen=True)
class Flow:
    """Prompts that arrived together while another answer streamed."""

    at_once: int
    longest_gap: float  # in any stream
    prefill: float  # while any prompt waited for its first token
    prefill_alone: float
    seconds: float


@dataclass(frozen=True)
class Agents:
    turns: int
    reused: float  # of the prompt tokens that an earlier request had read or written
    of_the_card: float  # the keys of all their last prompts, over those that the card holds
    fetched_tokens: int  # from host memory
    wait: float  # the median, for a first token
    long_wait: float  # the 95th percentile
    longest_gap: float
    seconds: float


@dataclass(frozen=True)
class FromHost:
    wait: float  # for the turn's first token
    reading: float  # the same, when its history was new
    longest_gap: float  # in a stream beside such turns
    gap_in_prefill: float  # the same, beside a new history


@dataclass(frozen=True)
class FromDisk:
    wait: float  # for the turn's first token
    size: int
    plain: float  # to read as many bytes and do nothing with them


@dataclass
class Results:
    """The tables are by the workloads' keys."""

    settings: Settings
    hf_overrides: dict[str, Any] | None
    date: str
    versions: dict[str, str]
    hardware: Hardware | None = None
    figures: dict[str, Figure] = field(default_factory=dict)
    breakdowns: dict[str, Breakdown] = field(default_factory=dict)
    flows: dict[str, Flow] = field(default_factory=dict)
    turn: float | None = None
    agents: Agents | None = None
    from_host: FromHost | None = None
    from_disk: FromDisk | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    imposed: Imposed = NOTHING_IMPOSED
    speculation: dict[str, Speculation] = field(default_factory=dict)

    @property
    def random_weights(self) -> bool:
        return self.settings.model.startswith(PREFIX)

    @property
    def measured(self) -> bool:
        return any((self.figures, self.speculation, self.flows, self.turn, self.agents, self.from_host, self.from_disk))

    @property
    def conditions(self) -> list[str]:
        """Whatever a reader must know to compare the figures with others."""
        settings = self.settings
        kernels = None if self.hardware and self.hardware.device == "CPU" else settings.kernels
        notes = {
            "random weights": self.random_weights,
            "mixed routing": self.imposed.routing == "mixed",
            "the published acceptance of drafts": self.imposed.acceptance,
            "changed geometry": self.hf_overrides,
            self.hardware.dtype if self.hardware else "": self.hardware,
            "8-bit dense weights": settings.dense_dtype == "int8",
            "8-bit keys": settings.kv_cache_dtype == "int8",
            f"drafts among {settings.draft_vocabulary or 0:,} tokens": settings.draft_vocabulary,
            "the V100's kernels": kernels == "v100",
            "an RTX card's kernels": kernels == "rtx",
        }
        return [note for note, holds in notes.items() if holds]

    def in_order(self) -> list[Figure]:
        places = {workload.key: place for place, workload in enumerate(WORKLOADS)}
        return sorted(self.figures.values(), key=lambda figure: places[figure.work.key])

    def of_baseline(self, figure: Figure) -> float | None:
        baseline = self.figures.get(figure.work.baseline or "")
        return None if baseline is None else figure.rate / baseline.rate

    def to_json(self) -> str:
        head = {"format": FORMAT, "random_weights": self.random_weights}
        whole = head | msgspec.to_builtins(self)
        for key, figure in self.figures.items():
            derived = {name: getattr(figure, name) for name in ("title", "unit", "rate", "share")}
            whole["figures"][key] = derived | {"of_baseline": self.of_baseline(figure)} | whole["figures"][key]
        return json.dumps(whole, indent=2) + "\n"
