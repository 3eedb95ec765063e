"""The routed experts, in the layout of `gpu/unpack.py`."""

from typing import NamedTuple

import torch
from torch import Tensor

from flashover.kernels.cuda.program import Constant, Launch
from flashover.kernels.gpu import experts
from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.planes import reading
from flashover.kernels.gpu.sizes import cdiv
from flashover.kernels.gpu.unpack import RUN
from flashover.kernels.operands import Routing
from flashover.kernels.v100.sources import SOURCES
from flashover.spec.formats import RECORD_UNIT
from flashover.spec.planes import Planes
from flashover.weights.packed import Packed


class _Kind(NamedTuple):
    number: int  # in unpack.cuh
    code: str
    scale: str
    at_once: int  # the steps of a lone pair that fit the registers
    ahead: int  # and the tiles of a few pairs


_KINDS = {
    "dense": _Kind(0, "half", "float", 2, 1),
    "fp8": _Kind(1, "u8", "float", 5, 1),
    "nvfp4": _Kind(2, "short", "u32", 5, 2),
    "int4": _Kind(3, "short", "half", 5, 2),
    "blocks": _Kind(4, "int", "u32", 2, 1),
}
_SCALE_TYPES = "float16", "float32", "e8m0", "e4m3"  # in planes.cuh
_MOST_ALONE = 8  # tokens. So few rarely share an expert, and a tile's trip through shared memory costs more
_ROWS = 128
_BLOCKS_A_PROCESSOR = 12  # whole rounds, whether two, three or four fit at once


def run_experts(
    card: Card, launch: Launch, x: Tensor, routing: Routing, held: range, gate_up: Packed, down: Packed, out: Tensor
) -> None:
    width = gate_up.codes.shape[1]
    if x.dtype != torch.float16 or not (_suits(gate_up, x.shape[1]) and _suits(down, width)):
        return experts.run_experts(card, x, routing, held, gate_up, down, out)
    if len(x) > _MOST_ALONE and len(held) < len(routing.counts):
        out.zero_()
    hidden = x.new_empty(routing.experts.numel(), width)
    _product(card, launch, x, gate_up, hidden, routing, held, gated=True)
    _product(card, launch, hidden, down, out, routing, held, gated=False)


def _suits(weights: Packed, columns: int) -> bool:
    """A load takes 16 bytes, which must lie in one row and share a scale. A token's inputs must fit shared memory."""
    if weights.format.kind == "fp8" and (columns % 16 or min(weights.format.block[1], columns) % 16):
        return False
    return columns % 8 == 0 and columns <= 16384


def _plane_constants(planes: Planes) -> dict[str, Constant]:
    types = {
        "Low": planes.low, "High": planes.high, "Signs": planes.signs, "BlockScale": planes.scale,
        "Multipliers": planes.multipliers, "Minimums": planes.minimums, "OffsetScale": planes.offset_scale,
    }  # fmt: skip
    return {
        **{name: f"Plane<{p.bits}, {p.per}, {p.lanes}, {p.span}, {p.start}>" for name, p in types.items()},
        "WORDS": planes.words, "GRID": planes.grid_bytes > 0, "CENTRE": planes.centre, "FACTOR": planes.factor,
        "SCALE_TYPE": _SCALE_TYPES.index(planes.scale_type), "SLOPE": planes.slope, "INTERCEPT": planes.intercept,
    }  # fmt: skip


def _product(
    card: Card, launch: Launch, x: Tensor, weights: Packed, out: Tensor, routing: Routing, held: range, gated: bool
) -> None:
    (tokens, active), count, width, columns = routing.experts.shape, len(routing.counts), out.shape[-1], x.shape[1]
    kind, (block_rows, block_columns) = _KINDS[weights.format.kind], weights.format.block
    constants: dict[str, Constant] = {
        "FORMAT": kind.number, "Code": kind.code, "Scale": kind.scale, "BLOCK_ROWS": block_rows,
        "BLOCK_COLUMNS": block_columns, "N": width, "K": columns, "ACTIVE": active, "GATED": gated,
        "Out": "half" if gated else "float", "Word": "u32" if kind.scale == "half" else kind.scale,
        "RECORD_UNIT": 0 if routing.places is None else RECORD_UNIT,
    }  # fmt: skip
    planes, grid, _ = reading(weights, columns, x.dtype)
    constants |= _plane_constants(planes) if planes else {}
    first = x, out, *weights.tensors(), grid, routing.places, routing.weights
    pairs, last = tokens * active, (tokens, held.start, len(held))
    if tokens <= _MOST_ALONE:
        steps = cdiv(columns, 2 * RUN)
        warps = min(4, cdiv(steps, kind.at_once))
        program = SOURCES.program(
            "single_experts", 32 * warps, **constants, AT_ONCE=min(kind.at_once, cdiv(steps, warps))
        )
        launch(program, (cdiv(width * (1 + gated), 16), pairs), *first, routing.experts, *last)
        return
    # Few tokens only stream the weights, so small tiles keep more in flight. Many are bound by unpacking, once a tile.
    group, ahead, resident = (16, kind.ahead, 4) if experts.expected_load(routing) < 8 else (64, 1, 2)
    jobs = min(pairs, pairs // group + len(held)) * cdiv(width * (1 + gated), _ROWS)
    tile = {"TOKENS": group, "ROWS": _ROWS, "DEPTH": RUN, "AHEAD": ahead}
    # With narrow counts, four of the small tiles fit a V100's shared memory.
    constants["Count"] = "short" if group == 16 and 8 * count < 2**15 else "int"
    program = SOURCES.program("grouped_experts", 128, **constants, **tile, EXPERTS=count, RESIDENT=resident)
    launch(program, (min(jobs, _BLOCKS_A_PROCESSOR * card.processors),), *first, routing.counts, routing.members, *last)
