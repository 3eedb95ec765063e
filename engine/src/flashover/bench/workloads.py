"""The workloads, and the engines that each can run on."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Literal

from flashover.plan.depth import DEFAULT_DRAFTS
from flashover.spec.census import Census
from flashover.spec.errors import SettingsError
from flashover.spec.settings import Settings
from flashover.wire.steps import Limits

TURN, TURNS = 200, 3  # the tokens that a turn adds, and the turns that are timed
ONLOOKER = 4096  # tokens of the stream that runs beside a flow
SYSTEM_SHARE = 20 / 64  # of an agent's last prompt

WAITS = "flow", "turn", "agents", "resume"  # the kinds that give no rate
DRAFTING = "round", "speculate"

_K, _ANSWER = 1024, 384
_SMALL_STEP = 2048  # tokens; the workspace that this saves holds a batch's keys


@dataclass(frozen=True)
class Workload:
    key: str
    title: str
    kind: Literal["decode", "http", "round", "speculate", "prefill", "flow", "turn", "agents", "resume"]
    sequences: int
    prompt: int
    answer: int = _ANSWER
    baseline: str | None = None  # the workload whose rate this one's is compared with
    large: bool = False  # too large for the default limits of a card that the model nearly fills

    @property
    def length(self) -> int:
        return self.prompt + self.answer

    @property
    def modest(self) -> bool:
        """Whether it is likely to fit an engine that was started for another workload."""
        return self.kind == "decode" and self.prompt <= _K and not self.large

    def rows(self, limits: Limits) -> int:
        """The sequences in a full decode step. A pipeline deals them into a batch for each stage."""
        return ceil(self.sequences / limits.stages)

    def at_once(self, limits: Limits) -> int:
        """How many of a flow's prompts the engine can hold beside the onlooker."""
        room = limits.pages - ceil(ONLOOKER / limits.page_size)
        return max(0, min(self.sequences, limits.slots - 1, room // (ceil(self.length / limits.page_size) + 1)))

    def in_rotation(self, limits: Limits) -> int:
        """How many conversations must take turns for each to have left the card when its turn comes."""
        return 1 + ceil(limits.pages * limits.page_size / self.prompt)

    def fits(self, limits: Limits) -> bool:
        if self.length > limits.max_model_len or (self.kind in DRAFTING) != (limits.depth > 0):
            return False
        if self.kind == "round" and not limits.drafts:
            return False
        if self.kind == "flow":
            return self.at_once(limits) > 0
        if self.kind == "resume":
            cells = self.in_rotation(limits) * (ceil(self.length / limits.page_size) + 2 * limits.snapshot_cells)
            return self.at_once(limits) > 0 and cells <= limits.host_snapshots * limits.snapshot_cells
        if self.kind in ("turn", "agents"):
            return limits.snapshots + limits.host_snapshots > 0
        return self.sequences <= limits.slots and self.sequences * ceil(self.length / limits.page_size) <= limits.pages

    def engines(self, census: Census, settings: Settings) -> list[Settings]:
        """The settings to try, in order. They differ from the user's only in limits that the user left open."""
        context = settings.max_model_len or census.config.positions
        if self.length > context:
            raise SettingsError(f"It needs a context of {self.length:,} tokens, and may have only {context:,}.")
        if self.kind == "speculate" and settings.speculative_tokens != 0:
            return [settings]  # with the drafts that `serve` would have, which may be only lookups
        if self.kind in DRAFTING:
            if not census.mtp or settings.speculative_tokens == 0:
                raise SettingsError("It needs a checkpoint with an MTP layer, and speculation left on.")
            return [replace(settings, speculative_tokens=settings.speculative_tokens or DEFAULT_DRAFTS)]
        usual = replace(settings, speculative_tokens=0)
        if self.kind == "resume":  # cards with room for more than the host has are given less
            length, sequences = settings.max_model_len or self.length, settings.max_num_seqs or 2
            return list(dict.fromkeys((usual, replace(usual, max_model_len=length, max_num_seqs=sequences))))
        if self.kind in WAITS:
            return [usual]
        own = replace(usual, max_num_seqs=settings.max_num_seqs or self.sequences)
        if self.sequences > (own.max_num_seqs or 0):
            raise SettingsError(f"It needs {self.sequences} sequences, and --max-num-seqs is {own.max_num_seqs}.")
        if self.sequences > 1:
            step = max(_SMALL_STEP, own.max_num_seqs or 0)
            own = replace(own, max_num_batched_tokens=settings.max_num_batched_tokens or step)
        else:  # rounded up, so that workloads of nearly one length share an engine
            length = min(context, ceil(self.length / (4 * _K)) * 4 * _K)
            own = replace(own, max_model_len=settings.max_model_len or length)
        return [own] if self.large or own == usual else [usual, own]


WORKLOADS = (
    Workload("decode-1k", "Decode, 1 sequence, 1K context", "decode", 1, _K),
    Workload("decode-64k", "Decode, 1 sequence, 64K context", "decode", 1, 64 * _K, baseline="decode-1k"),
    Workload(
        "decode-256k", "Decode, 1 sequence, 256K context", "decode", 1, 256 * _K - _ANSWER, _ANSWER, "decode-1k", True
    ),
    Workload("decode-8", "Decode, 8 sequences, in total", "decode", 8, _K),
    Workload("decode-32", "Decode, 32 sequences, in total", "decode", 32, _K, large=True),
    Workload("http-32", "Decode, 32 streams over HTTP", "http", 32, _K, baseline="decode-32", large=True),
    Workload("round", "A round of speculation", "round", 1, _K, baseline="decode-1k"),
    Workload("speculate-usual", "Text that accepts drafts as published", "speculate", 1, _K, _K, "decode-1k"),
    Workload("speculate-hard", "Text that accepts no drafts", "speculate", 1, _K, _K, "decode-1k"),
    Workload("speculate-copy", "A copy of the prompt", "speculate", 1, _K, _K, "decode-1k"),
    Workload("prefill-8k", "Prefill, 8K prompt", "prefill", 1, 8 * _K, 1),
    Workload("prefill-32k", "Prefill, 32K prompt", "prefill", 1, 32 * _K, 1, "prefill-8k"),
    Workload("prefill-64k", "Prefill, 64K prompt", "prefill", 1, 64 * _K, 1, "prefill-8k"),
    Workload("prefill-256k", "Prefill, 256K prompt", "prefill", 1, 256 * _K - 1, 1, "prefill-8k", True),
    Workload("flow-1x64k", "1 x 64K", "flow", 1, 64 * _K, 320),
    Workload("flow-4x64k", "4 x 64K", "flow", 4, 64 * _K, 320),
    Workload("flow-8x16k", "8 x 16K", "flow", 8, 16 * _K, 320),
    Workload("turn", f"A turn that adds {TURN} tokens to a history of 64K", "turn", 1, 64 * _K, (TURNS + 1) * TURN),
    # Answers are cached and streamed from their second token on. Longer ones only keep the prompts' steps small.
    Workload("agents", "16 agents that grow from 20K to 64K", "agents", 16, 64 * _K, 2),
    Workload("resume-host", "The next turn of a history of 64K in host memory", "resume", 1, 64 * _K, 3 * TURN),
    Workload("resume-disk", "The next turn of a history of 64K on disk", "resume", 1, 64 * _K, 3 * TURN),
)
_ON_REQUEST = {"prefill-32k", "prefill-256k", "agents", "resume-host", "resume-disk"}  # most of them take long


def choose(only: str | None) -> list[Workload]:
    """`only` lists keys, or their first words, with commas between."""
    usual = [workload for workload in WORKLOADS if workload.key not in _ON_REQUEST]
    if only is None:
        return usual
    chosen = set()
    for name in (word.strip().lower() for word in only.split(",")):
        found = {workload for workload in WORKLOADS if workload.key == name} | {
            workload for workload in (WORKLOADS if name == "resume" else usual) if workload.kind == name
        }
        if not found:
            keys = ", ".join(workload.key for workload in WORKLOADS)
            raise SettingsError(f"--only has {name!r}, which is no work. Choose among {keys}, or their first words.")
        chosen |= found
    return [workload for workload in WORKLOADS if workload in chosen]
