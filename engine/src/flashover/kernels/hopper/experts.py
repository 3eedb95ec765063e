"""NVFP4 experts, for a few tokens and for very many. Between those, Triton's kernel is as fast."""

import torch
from torch import Tensor

from flashover.kernels.cuda.program import Constant, Launch
from flashover.kernels.gpu import experts
from flashover.kernels.gpu.card import Card
from flashover.kernels.hopper.sources import FEW, SOURCES, whole_processor
from flashover.kernels.operands import Routing
from flashover.spec.formats import NVFP4, RECORD_UNIT
from flashover.weights.packed import Packed

_WARPS = 4  # of a block for a few tokens. Each takes as many columns as the experts are wide
_WIDEST = 640  # columns that a warp's registers hold
_LEAST_LOAD, _MOST_HELD = 64, 512  # for many tokens: how many an expert gets, and the experts that a block can count


def run_experts(
    card: Card, launch: Launch, x: Tensor, routing: Routing, held: range, gate_up: Packed, down: Packed, out: Tensor
) -> None:
    (tokens, hidden), width = x.shape, gate_up.codes.shape[1]
    suits = x.dtype == out.dtype == torch.bfloat16 and gate_up.format == down.format == NVFP4 and width % 128 == 0
    few = tokens <= FEW and hidden == _WARPS * width and width <= _WIDEST
    many = experts.expected_load(routing) >= _LEAST_LOAD and hidden % 256 == 0 and len(held) <= _MOST_HELD
    if not (suits and (few or many)):
        return experts.run_experts(card, x, routing, held, gate_up, down, out)
    if len(held) < len(routing.counts):
        out.zero_()
    between = x.new_empty(routing.experts.numel(), width)
    for gated, inputs, weights, outputs in (True, x, gate_up, between), (False, between, down, out):
        constants: dict[str, Constant] = {
            "GATED": gated, "N": outputs.shape[-1], "K": inputs.shape[1], "ACTIVE": routing.experts.shape[1],
            "HELD": len(held), "RECORD_UNIT": 0 if routing.places is None else RECORD_UNIT,
        }  # fmt: skip
        operands = inputs, outputs, weights.codes, weights.scales, weights.factor, routing.places, routing.weights
        if few:
            constants |= {"AHEAD": routing.settled, "ALONE": tokens == 1, "RESIDENT": 6 if gated else 4}
            grid = width // 8 if gated else hidden // (16 * _WARPS), len(between)
            program = SOURCES.program("few_experts", 32 * _WARPS, **constants)
            launch(program, grid, *operands, routing.sources, routing.experts, tokens, held.start)
        else:
            assert routing.members is not None
            lists = routing.counts[held.start :], routing.members[held.start :], routing.counts.new_zeros(1)
            launch(whole_processor("many_experts", **constants), (card.processors,), *operands, *lists, tokens)
