"""What every layer is built from: a weight source, a number type, a set of kernels and its stage's ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from flashover.comm.group import Group
from flashover.kernels.int8 import Int8, Matrix, Rows
from flashover.kernels.kernel_set import Kernels
from flashover.model.expert_cache import ExpertCache
from flashover.model.slices import WeightSlice, layer_slices
from flashover.offload.records import PROJECTIONS
from flashover.offload.table import HostTables
from flashover.plan.sharding import shard
from flashover.spec.census import Census
from flashover.spec.config import ModelConfig
from flashover.spec.settings import Settings
from flashover.spec.shapes import HEAD, Shapes, dense_shapes, layer_shapes, mtp_shapes
from flashover.weights.packed import Packed
from flashover.weights.source import ExpertRun, Piece, WeightSource
from flashover.weights.stepped import Stepped

_EXPERTS_AT_ONCE = 32  # bounds the memory that loading needs beside the weights themselves


@dataclass(frozen=True)
class Loader:
    census: Census
    source: WeightSource
    dtype: torch.dtype
    kernels: Kernels
    tables: HostTables
    group: Group
    settings: Settings = field(default_factory=Settings)
    special_tokens: frozenset[int] = frozenset()
    expert_cache: ExpertCache | None = None

    @property
    def config(self) -> ModelConfig:
        return self.census.config

    @property
    def own(self) -> ModelConfig:
        """The geometry of this rank's share."""
        return shard(self.config, self.group.width)

    def expect(self, layers: list[int]) -> None:
        """Let the reading of these layers' weights start. They are to be built in this order."""
        order: list[Piece | ExpertRun] = []
        for layer in layers:
            order += (piece for name in layer_shapes(self.config, layer) for piece in self._pieces(name))
            order += (ExpertRun(layer, name, which) for which in self._runs(layer) for name in PROJECTIONS)
        self.source.expect(order)

    def matrix(self, prefix: str, *modules: str) -> Matrix:
        """Return this rank's slices one below the other, so that one product serves them all."""
        return self._dense([piece for module in modules for piece in self._pieces(f"{prefix}{module}.weight")])

    def head(self, rows: range) -> Matrix:
        return self._dense([Piece(HEAD, 0, rows)])

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.source.device)

    def key_cache(self, *shape: int) -> Rows:
        if self.settings.kv_cache_dtype == "int8":
            return Int8.zeros(*shape, dtype=self.dtype, device=self.source.device)
        return self.zeros(*shape)

    def vector(self, name: str) -> Tensor:
        return self.source.tensor(name, torch.float32)

    def norm(self, module: str) -> Tensor:
        """A checkpoint's norm weights are centred on zero."""
        return 1 + self.vector(f"{module}.weight")

    def taps(self, module: str) -> Tensor:
        return self.vector(f"{module}.weight")[:, 0].T.contiguous()

    def experts(self, layer: int) -> list[Packed]:
        """Return this rank's experts as two stacks: gate and up, which alternate, and down."""
        held, stacks = self.group.share(self.config.experts.count), dict[int, Packed]()
        for which in self._runs(layer):
            first, stop = which.start - held.start, which.stop - held.start
            for (stack, place, each), piece in zip(PROJECTIONS.values(), self._arranged(layer, which), strict=True):
                if stack not in stacks:
                    stacks[stack] = _empty_stack(piece, len(held) * each)
                stacks[stack][first * each + place : stop * each : each].copy_(piece)
        return list(stacks.values())

    def cached_experts(self, cache: ExpertCache, layer: int) -> list[Packed]:
        """Put this rank's experts in their tiers, and return the two stacks from which their places count."""
        for which in self._runs(layer):
            cache.store.add(layer, which, self._arranged(layer, which))
        return cache.store.stacks(layer)

    def cache_of(self, layer: int) -> ExpertCache | None:
        """The MTP layer's experts always stay on the card."""
        return self.expert_cache if layer < self.config.layers else None

    @cached_property
    def _slices(self) -> dict[str, WeightSlice]:
        layers = (layer_slices(self.config, self.group, layer) for layer in range(self.config.layers + 1))
        return {name: share for slices in layers for name, share in slices.items()}

    def _pieces(self, name: str) -> list[Piece]:
        own = self._slices.get(name)
        return [Piece(name)] if own is None else [Piece(name, own.axis, which) for which in own.runs]

    def _dense(self, pieces: list[Piece]) -> Matrix:
        parts = [self._part(piece) for piece in pieces]
        plain = [part for part in parts if isinstance(part, Tensor)]
        if len(plain) < len(parts):  # what the checkpoint quantised is not rounded again
            return Stepped.join(parts)
        weight = _joined(plain) if len(plain) > 1 else plain[0]
        return Int8.of(weight) if self.settings.dense_dtype == "int8" else weight

    def _part(self, piece: Piece) -> Tensor | Stepped:
        name, axis, which = piece
        if form := self.census.dense_form(name, len(which) if axis and which else self._shapes[name][1]):
            return self.source.stepped(piece, form, self.dtype)
        return (
            self.source.tensor(name, self.dtype) if which is None else self.source.piece(name, self.dtype, axis, which)
        )

    @cached_property
    def _shapes(self) -> Shapes:
        return dense_shapes(self.config) | mtp_shapes(self.config)

    def _runs(self, layer: int) -> list[range]:
        cache = self.cache_of(layer)
        held = cache.store.loaded if cache else self.group.share(self.config.experts.count)
        return [held[first : first + _EXPERTS_AT_ONCE] for first in range(0, len(held), _EXPERTS_AT_ONCE)]

    def _arranged(self, layer: int, which: range) -> Iterator[Packed]:
        for projection in PROJECTIONS:
            yield self.kernels.arrange_experts(self.source.experts(layer, projection, which), self.dtype)


def _joined(parts: list[Tensor]) -> Tensor:
    """Its memory goes on to a multiple of 8 rows, which spares the products of many tokens a copy."""
    rows = sum(map(len, parts))
    return torch.cat(parts, out=parts[0].new_zeros(rows + -rows % 8, parts[0].shape[1])[:rows])


def _empty_stack(like: Packed, count: int) -> Packed:
    """Allocate `count` weights in the layout of `like`, which is the one that the kernel set chose."""
    return like.map(lambda _, part: part.new_empty(count, *part.shape[1:]))
