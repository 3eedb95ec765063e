"""The vision tower, which turns pixels into the rows that stand in for a picture's pads.

It is plain torch: its products are large, and attention is the library's. The residual is float32, as the streams are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flashover.offload.pinned import HostMemory, map_bytes
from flashover.plan.tower import PATCHES_AT_ONCE, part_parameters
from flashover.spec.vision import FRAMES, MERGE, VisionConfig, part_shapes
from flashover.weights.source import Piece, WeightSource

_EPSILON = 1e-6
# Towers of this family have a few activations past 65,504. In float16, what is added to the residual is therefore
# scaled down inside its product, before it is rounded. With a larger factor, usual values would become subnormal.
_HEADROOM = 32.0
# cuDNN's attention is left out, since it stops to build a plan for each new size of picture.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class View:
    """A picture on its way through the tower. A span is an image or a pair of frames, and attention stays within it."""

    x: Tensor  # at first uint8 [spans, 1 or 2 frames, height, width, 3], then float32 [patches, hidden], at last rows
    done: int = 0  # parts
    turns: Tensor = field(init=False)  # complex [patches, 1, pairs]
    spans: int = field(init=False)


class Tower:
    """Each part's weights are one flat tensor, on the card or in pinned host memory."""

    def __init__(
        self, config: VisionConfig, width: int, source: WeightSource, dtype: torch.dtype, on_card: bool = True
    ) -> None:
        self.config, self.dtype, self.device, self.on_card = config, dtype, source.device, on_card
        self._shapes = [part_shapes(config, width, part) for part in range(config.parts)]
        self._headroom = _HEADROOM if dtype == torch.float16 else 1.0
        sizes = part_parameters(config, width)
        if on_card:
            weights = torch.empty(sum(sizes), dtype=dtype, device=self.device)
        else:
            self._host = HostMemory(map_bytes(sum(sizes) * dtype.itemsize), self.device)
            self._host.pin()
            weights = self._host.data.view(dtype)
        self._copier = torch.cuda.Stream(self.device) if self.device.type == "cuda" and not on_card else None
        self._parts = weights.split(sizes)
        source.expect([Piece(name) for shapes in self._shapes for name in shapes])
        for part, shapes in enumerate(self._shapes):
            for name, place in zip(shapes, self._unpack(part, self._parts[part]), strict=True):
                weight = source.tensor(name, dtype)
                place.copy_(self._pair_up(weight) if ".qkv." in name else weight)
        quarter = config.hidden // config.heads // 4
        self._frequencies = (1.0 / config.base ** (torch.arange(quarter) / quarter)).to(self.device)
        self._mean, self._deviation = (255 * torch.tensor([config.mean, config.deviation])[..., None]).to(self.device)

    def advance(self, view: View, stop: int) -> None:
        """Take a picture through the parts before `stop`. After the last, it has its `rows`."""
        for part, weights in self._fetch(range(view.done, stop)):
            run = self._embed if part == 0 else self._block if part <= self.config.depth else self._merge
            run(view, *weights)
        view.done = stop

    def _embed(self, view: View, weight: Tensor, bias: Tensor, table: Tensor) -> None:
        patch, side = self.config.patch, self.config.table_side
        view.spans, _, height, width, _ = view.x.shape
        rows, columns = height // patch, width // patch
        pixels = view.x.expand(-1, FRAMES, -1, -1, -1).unflatten(3, (-1, MERGE, patch)).unflatten(2, (-1, MERGE, patch))
        patches = pixels.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3, FRAMES * patch * patch)
        table = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        learned = F.interpolate(table, (rows, columns), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        view.x = _in_groups(learned, view.spans)
        for x, some in zip(view.x.split(PATCHES_AT_ONCE), patches.split(PATCHES_AT_ONCE), strict=True):
            scaled = (some - self._mean).div_(self._deviation).to(self.dtype)
            x += F.linear(scaled.flatten(1), weight.flatten(1), bias)
        places = torch.meshgrid(*(torch.arange(count, device=self.device) for count in (rows, columns)), indexing="ij")
        angles = (_in_groups(torch.stack(places, -1), view.spans)[..., None] * self._frequencies).flatten(1)[:, None]
        view.turns = torch.view_as_complex(torch.stack((angles.cos(), angles.sin()), -1))

    def _block(self, view: View, *weights: Tensor) -> None:
        norm1, qkv, output, norm2, up, down = zip(weights[::2], weights[1::2], strict=True)
        attended = self._attend(view, norm1, qkv)
        for x, some in zip(view.x.split(PATCHES_AT_ONCE), attended.split(PATCHES_AT_ONCE), strict=True):
            x.add_(self._scaled_down(some, *output), alpha=self._headroom)
            inner = torch.ops.aten.gelu_(F.linear(self._norm(x, *norm2), *up), approximate="tanh")
            x.add_(self._scaled_down(inner, *down), alpha=self._headroom)
            del inner

    def _attend(self, view: View, norm: tuple[Tensor, Tensor], qkv: tuple[Tensor, Tensor]) -> Tensor:
        heads, (weight, bias) = self.config.heads, qkv
        projected = weight.new_empty(len(view.x), len(weight))
        for x, turns, out in zip(*(x.split(PATCHES_AT_ONCE) for x in (view.x, view.turns, projected)), strict=True):
            torch.addmm(bias, self._norm(x, *norm), weight.T, out=out)
            pairs = out.view(len(out), 3 * heads, -1, 2)[:, : 2 * heads]
            pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.float()).mul_(turns)))
        queries, keys, values = projected.view(view.spans, len(view.x) // view.spans, 3, heads, -1).permute(
            2, 0, 3, 1, 4
        )
        with sdpa_kernel(_ATTENTION):
            return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).reshape(view.x.shape)

    def _merge(self, view: View, *weights: Tensor) -> None:
        norm, up, down = zip(weights[::2], weights[1::2], strict=True)
        joined = self._norm(view.x, *norm).view(len(view.x) // MERGE**2, -1)
        view.x = self._scaled_down(F.gelu(F.linear(joined, *up)), *down)
        del view.turns

    def rows(self, view: View, first: int, count: int) -> Tensor:
        """Return some of a finished picture's rows, in float32."""
        return view.x[first : first + count].float() * self._headroom

    def _norm(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight.float(), bias.float(), _EPSILON).to(self.dtype)

    def _scaled_down(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.addmm(bias, x, weight.T, beta=1 / self._headroom, alpha=1 / self._headroom)

    def _pair_up(self, qkv: Tensor) -> Tensor:
        """Put each feature of the queries and keys beside the one that it turns with, to make a complex number."""
        turning, values = qkv.split(2 * self.config.hidden)
        return torch.cat((turning.unflatten(0, (2 * self.config.heads, 2, -1)).transpose(1, 2).flatten(0, 2), values))

    def _unpack(self, part: int, flat: Tensor) -> list[Tensor]:
        shapes = list(self._shapes[part].values())
        return [piece.view(shape) for piece, shape in zip(flat.split(list(map(prod, shapes))), shapes, strict=True)]

    def _fetch(self, parts: range) -> Iterator[tuple[int, list[Tensor]]]:
        """From host memory, a part's weights arrive while the part before it runs."""
        if (copier := self._copier) is None:
            yield from ((part, self._unpack(part, self._parts[part])) for part in parts)
            return
        own = torch.cuda.current_stream(self.device)
        buffers = torch.empty(2, max(map(len, self._parts)), dtype=self.dtype, device=self.device)

        def start(part: int) -> Tensor:
            copier.wait_stream(own)  # for whatever used the buffer before
            with torch.cuda.stream(copier):
                return buffers[part % 2, : len(self._parts[part])].copy_(self._parts[part], non_blocking=True)

        coming = start(parts[0])
        for part in parts:
            own.wait_stream(copier)
            weights = self._unpack(part, coming)
            if part + 1 in parts:
                coming = start(part + 1)
            yield part, weights


def _in_groups(grid: Tensor, spans: int) -> Tensor:
    """Map [rows, columns, width] to [spans * patches, width], with each token's patches together."""
    groups = grid.unflatten(1, (-1, MERGE)).unflatten(0, (-1, MERGE)).transpose(1, 2)
    return groups.expand(spans, *groups.shape).clone(memory_format=torch.contiguous_format).flatten(0, -2)
