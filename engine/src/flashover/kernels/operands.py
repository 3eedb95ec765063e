"""Groups of tensors that kernels take together.

A ring, [slots, length, width], keeps a sequence's last few values at `position % length`. Kernels never read state
from before position 0, so a slot needs no clearing between sequences.

A product may be returned in parts, [parts, tokens, width], whose sum is the result. The kernel that reads it next
adds them, which lets a narrow product fill the card without a launch or an atomic for the sum. Their rows may be
padded.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.kernels.int8 import Matrix, Rows
from flashover.spec.config import AttentionConfig, DeltaNetConfig


@dataclass(frozen=True)
class BlockOutput:
    """A block's output, still to be added to the streams: `streams[t, s] += gate[t, s] * sum(parts)[t]`.

    The streams and the gate must be older than the latest kernel, since the next may read them while that still runs.
    """

    gate: Tensor  # [tokens, streams] float32
    parts: Tensor  # [parts, tokens, hidden]
    # Reading an output twice is less work than writing the streams. So one that is `deferred` counts for a norm without
    # being stored, and comes again as the next one's `earlier`.
    deferred: bool = False
    earlier: "BlockOutput | None" = None


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor  # [pairs] float32
    axes: Tensor  # [pairs] the axis whose position turns each pair
    amplitude: float
    block: int  # tokens that share an index key, which turns with the first of them


@dataclass(frozen=True)
class StreamWeights:
    """A hyper-connection's."""

    epsilon: float
    norm: Tensor  # [streams, hidden] float32 `1 + w`
    down: Matrix  # [rank + streams or none, streams * hidden] the low-rank projection, and then the gate's
    up: Matrix  # [streams * hidden, rank]


@dataclass(frozen=True)
class DeltaNetWeights:
    """All in float32."""

    config: DeltaNetConfig
    epsilon: float
    taps: Tensor  # [taps, channels], oldest first
    rate: Tensor  # [value heads] exp(A_log)
    bias: Tensor  # [value heads]
    norm: Tensor  # [value width]


@dataclass(frozen=True)
class DeltaNetState:
    ring: Tensor  # [slots, length, channels] the convolution's inputs
    memory: Tensor  # [slots, value heads, key width, value width] float32


@dataclass(frozen=True)
class RoundUpdates:
    """The memories of some DeltaNet layers, all of one shape, and the updates that a round has recorded for each."""

    memories: list[Tensor]
    corrections: list[Tensor]
    addresses: Tensor  # [layers, 2] int64, of both, so that one launch reaches every layer

    @classmethod
    def of(cls, memories: list[Tensor], corrections: list[Tensor]) -> "RoundUpdates":
        addresses = [(memory.data_ptr(), own.data_ptr()) for memory, own in zip(memories, corrections, strict=True)]
        return cls(memories, corrections, torch.tensor(addresses, dtype=torch.int64, device=memories[0].device))


@dataclass(frozen=True)
class AttentionWeights:
    """The norms' `1 + w`, in float32."""

    config: AttentionConfig
    epsilon: float
    query_norm: Tensor
    key_norm: Tensor
    index_query_norm: Tensor
    index_key_norm: Tensor


@dataclass(frozen=True)
class AttentionState:
    keys: Rows  # [pages * page size, key heads, width]
    values: Rows  # like keys
    blocks: Tensor  # [pages * page size / block, index width] compressed index keys
    ring: Tensor  # [slots, length, index width] raw index keys, for the open block


@dataclass(frozen=True)
class Routing:
    experts: Tensor  # [tokens, active] int32, likeliest first
    weights: Tensor  # [tokens, active] float32
    shared: Tensor  # [tokens, shared width] the shared expert's hidden values, already gated
    counts: Tensor  # [experts] int32 tokens sent to each
    members: Tensor | None = None  # [experts, tokens] each expert's `token * active + choice`, in any order
    # [held experts or more] int64, for experts in records: how far each lies from the record that the stacks show, in
    # units of RECORD_UNIT. It may be on the card or in pinned host memory.
    places: Tensor | None = None
    sources: Tensor | None = None  # like `places`. Where the two differ, the latest launch copies the record
    settled: bool = False  # apart from those copies, all that the products read is older than the latest launch


@dataclass(frozen=True)
class NgramHash:
    """All in int64."""

    multipliers: Tensor  # [n-gram length]
    sizes: Tensor  # [heads]
    offsets: Tensor  # [heads]
    boundary: int


@dataclass(frozen=True)
class PleWeights:
    """All in float32. The norms are `1 + w`, [streams, hidden]."""

    epsilon: float
    dilation: int
    key_norm: Tensor
    query_norm: Tensor
    conv_norm: Tensor
    taps: Tensor  # [taps, streams * hidden], oldest first


@dataclass(frozen=True)
class Sequences:
    """Each slot's tokens, in int32. The one at its length was drawn last, and any after that are drafts."""

    history: Tensor  # [slots, positions]
    lengths: Tensor  # [slots] tokens that the model has taken in
    newest: Tensor  # [slots] the position of the token that was drawn or drafted last


@dataclass(frozen=True)
class Endings:
    """What ends each slot's answer."""

    stops: Tensor  # [slots, vocabulary] bool
    last_positions: Tensor  # [slots] int32


@dataclass(frozen=True)
class SamplingState:
    """What sampling knows of each slot."""

    knobs: Tensor  # [slots, 7] float32: temperature, top-k, top-p, min-p, presence, frequency, repetition
    seeds: Tensor  # [slots] int64
    seen: Tensor  # [slots, vocabulary] int32: twice the times generated, plus 1 if in the prompt
    bias: Tensor  # [slots, vocabulary] float32
    allowed: Tensor | None  # [slots, drafts + 1, words] int32: a bit for each token, by the number of drafts before it
