"""The set of kernels that a stage runs, and the signature of each.

mypy holds the model's calls, the twins and every card's kernels to these signatures, down to the parameters' names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from flashover.kernels.batch import Batch
from flashover.kernels.coarse import Coarse
from flashover.kernels.int8 import Matrix
from flashover.kernels.operands import (
    AttentionState,
    AttentionWeights,
    BlockOutput,
    DeltaNetState,
    DeltaNetWeights,
    Endings,
    NgramHash,
    PleWeights,
    Rotary,
    RoundUpdates,
    Routing,
    SamplingState,
    Sequences,
    StreamWeights,
)
from flashover.kernels.twins import (
    attention,
    coarse,
    deltanet,
    dense,
    drafts,
    expert_cache,
    experts,
    ple,
    positions,
    sampling,
    sequences,
    streams,
)
from flashover.offload.directory import Directory
from flashover.offload.expert_files import ExpertFiles
from flashover.offload.table import HostTable
from flashover.spec.config import AttentionConfig, ExpertsConfig
from flashover.weights.packed import Packed

_First = TypeVar("_First")
_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


class PlaceTokens(Protocol):
    def __call__(
        self, starts: Tensor, slots: Tensor, before: Tensor, back: int, rotary: Rotary, coordinates: Tensor | None
    ) -> tuple[Tensor, Tensor]: ...


class Linear(Protocol):
    def __call__(self, x: Tensor, weight: Matrix, out: Tensor | None = None) -> Tensor: ...


class LinearParts(Protocol):
    def __call__(self, x: Tensor, weight: Matrix) -> Tensor: ...


class LinearWhere(Protocol):
    def __call__(self, x: Tensor, weight: Matrix, wanted: Tensor, out: Tensor) -> None: ...


class LinearCoarse(Protocol):
    def __call__(self, x: Tensor, weight: Coarse, out: Tensor) -> Tensor: ...


class Rescore(Protocol):
    def __call__(self, logits: Tensor, x: Tensor, weight: Matrix) -> None: ...


class Inject(Protocol):
    def __call__(self, streams: Tensor, update: BlockOutput) -> None: ...


class InjectAndNorm(Protocol):
    def __call__(
        self, streams: Tensor, update: BlockOutput | None, weight: Tensor, epsilon: float, dtype: torch.dtype
    ) -> Tensor: ...


class MixStreams(Protocol):
    def __call__(self, normed: Tensor, lowered: Tensor, up: Matrix) -> tuple[Tensor, Tensor]: ...


class ReadToken(Protocol):
    def __call__(
        self, streams: Tensor, update: BlockOutput | None, weights: StreamWeights
    ) -> tuple[Tensor, Tensor]: ...


class DeltaNet(Protocol):
    def __call__(self, projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, batch: Batch) -> Tensor: ...


class TryDeltaNet(Protocol):
    def __call__(
        self, projected: Tensor, weights: DeltaNetWeights, state: DeltaNetState, corrections: Tensor, batch: Batch
    ) -> Tensor: ...


class KeepDeltaNet(Protocol):
    def __call__(self, updates: RoundUpdates, slots: Tensor, counts: Tensor) -> None: ...


class StoreKeys(Protocol):
    def __call__(
        self, projected: Tensor, weights: AttentionWeights, state: AttentionState, batch: Batch
    ) -> tuple[Tensor, Tensor]: ...


class ChooseBlocks(Protocol):
    def __call__(
        self, index_queries: Tensor, state: AttentionState, config: AttentionConfig, batch: Batch
    ) -> Tensor: ...


class Attend(Protocol):
    def __call__(
        self,
        queries: Tensor,
        projected: Tensor,
        visible: Tensor,
        state: AttentionState,
        config: AttentionConfig,
        batch: Batch,
    ) -> Tensor: ...


class Route(Protocol):
    def __call__(
        self, parts: Tensor, config: ExpertsConfig, counts: Tensor, dtype: torch.dtype, favoured: Tensor | None = None
    ) -> Routing: ...


class ArrangeExperts(Protocol):
    def __call__(self, packed: Packed, dtype: torch.dtype) -> Packed: ...


class RunExperts(Protocol):
    def __call__(
        self, x: Tensor, routing: Routing, held: range, gate_up: Packed, down: Packed, out: Tensor
    ) -> None: ...


class AdmitExperts(Protocol):
    def __call__(self, directory: Directory, layer: int, routing: Routing, batch: Batch) -> None: ...


class AwaitRecords(Protocol):
    def __call__(self, files: ExpertFiles, layer: int, sources: Tensor) -> None: ...


class MoveRecords(Protocol):
    def __call__(self, origin: Tensor, sources: Tensor, targets: Tensor) -> None: ...


class Embed(Protocol):
    def __call__(self, table: HostTable, streams: int, batch: Batch) -> Tensor: ...


class RequestRows(Protocol):
    def __call__(self, table: HostTable, hashing: NgramHash, batch: Batch) -> None: ...


class GatherNgrams(Protocol):
    def __call__(self, table: HostTable, hashing: NgramHash, batch: Batch, dtype: torch.dtype) -> Tensor: ...


class AddNgrams(Protocol):
    def __call__(self, streams: Tensor, projected: Tensor, weights: PleWeights, ring: Tensor, batch: Batch) -> None: ...


class Sample(Protocol):
    def __call__(
        self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState, drafted: Sequences | None = None
    ) -> Tensor: ...


class Extend(Protocol):
    def __call__(
        self, ends: Tensor, history: Tensor, slots: Tensor, positions: Tensor, tokens: Tensor | None
    ) -> None: ...


class AcceptDrafts(Protocol):
    def __call__(
        self, drawn: Tensor, batch: Batch, sequences: Sequences, seen: Tensor, endings: Endings, out: Tensor,
        imposed: Tensor | None = None,
    ) -> Tensor: ...  # fmt: skip


class KeepStreams(Protocol):
    def __call__(self, last: Tensor, streams: Tensor, slots: Tensor, counts: Tensor) -> None: ...


@dataclass(frozen=True)
class Kernels:
    """`Kernels()` is the twins, whose docstrings say what each kernel does."""

    place_tokens: PlaceTokens = positions.place_tokens
    linear: Linear = dense.linear
    linear_parts: LinearParts = dense.linear_parts
    linear_where: LinearWhere = dense.linear_where
    linear_coarse: LinearCoarse = coarse.linear_coarse
    rescore: Rescore = coarse.rescore
    inject: Inject = streams.inject
    inject_and_norm: InjectAndNorm = streams.inject_and_norm
    mix_streams: MixStreams = streams.mix_streams
    read_token: ReadToken = streams.read_token
    deltanet: DeltaNet = deltanet.deltanet
    try_deltanet: TryDeltaNet = drafts.try_deltanet
    keep_deltanet: KeepDeltaNet = drafts.keep_deltanet
    store_keys: StoreKeys = attention.store_keys
    choose_blocks: ChooseBlocks = attention.choose_blocks
    attend: Attend = attention.attend
    route: Route = experts.route
    arrange_experts: ArrangeExperts = experts.arrange_experts
    run_experts: RunExperts = experts.run_experts
    admit_experts: AdmitExperts = expert_cache.admit_experts
    await_records: AwaitRecords = expert_cache.await_records
    move_records: MoveRecords = expert_cache.move_records
    embed: Embed = ple.embed
    request_rows: RequestRows = ple.request_rows
    gather_ngrams: GatherNgrams = ple.gather_ngrams
    add_ngrams: AddNgrams = ple.add_ngrams
    sample: Sample = sampling.sample
    extend: Extend = sequences.extend
    accept_drafts: AcceptDrafts = sequences.accept_drafts
    keep_streams: KeepStreams = sequences.keep_streams


def bind(kernel: Callable[Concatenate[_First, _Rest], _Result], first: _First) -> Callable[_Rest, _Result]:
    """Return `partial(kernel, first)` with its remaining parameters typed. mypy lets a bare partial fit any signature.

    Python merges a partial of a partial into one, so binding twice adds nothing to a call.
    """
    return partial(kernel, first)
