"""The router and the routed experts."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from flashover.kernels.operands import Routing
from flashover.offload.records import stack_at
from flashover.spec.config import ExpertsConfig
from flashover.weights.packed import Packed

LEAD = 30.0  # added to the favoured experts' logits, which leaves their weights as they were among themselves


def route(
    parts: Tensor, config: ExpertsConfig, counts: Tensor, dtype: torch.dtype, favoured: Tensor | None = None
) -> Routing:
    """Choose each token's experts, with ties to the lower one, and add them to `counts`, which starts at zero.

    `parts` holds the router's logits, then the shared expert's gate and up values, then the logit of its weight.
    The benchmark imposes a routing with `favoured`, [tokens, active].
    """
    logits, gate, up, share = parts.sum(0).split([config.count, config.shared_width, config.shared_width, 1], -1)
    if favoured is not None:
        logits.scatter_add_(1, favoured.long(), logits.new_full(favoured.shape, LEAD))
    experts = logits.sort(descending=True, stable=True).indices[:, : config.active]
    weights = logits.softmax(-1).gather(1, experts)
    if config.renormalise:
        weights /= weights.sum(-1, keepdim=True)
    counts += torch.bincount(experts.flatten(), minlength=config.count)
    return Routing(experts.int(), weights, (torch.sigmoid(share) * silu(gate) * up).to(dtype), counts)


def arrange_experts(packed: Packed, dtype: torch.dtype) -> Packed:
    """Return the weights in the layout that `run_experts` reads."""
    return Packed(packed.format, packed.codes.to(dtype)) if packed.format.kind == "dense" else packed


def run_experts(x: Tensor, routing: Routing, held: range, gate_up: Packed, down: Packed, out: Tensor) -> None:
    """Write each choice's weighted output to `out`, [active, tokens, hidden], or zero for an expert that is not held.

    The stacks have the held experts, and `gate_up` alternates gate and up. If the routing has `places`, they have one
    expert, and the others lie that far from it.
    """
    out.zero_()
    for expert in filter(held.__contains__, routing.experts.unique().tolist()):
        (tokens, choices), at = (routing.experts == expert).nonzero(as_tuple=True), held.index(expert)
        if routing.places is None:
            own_gate_up, own_down = gate_up[2 * at : 2 * at + 2], down[at : at + 1]
        else:
            own_gate_up, own_down = (stack_at(stack, int(routing.places[at])) for stack in (gate_up, down))
        gate, up = x[tokens].float() @ own_gate_up.unpack().mT
        hidden = (silu(gate) * up).to(x.dtype).float()
        y = hidden @ own_down.unpack()[0].T
        out[choices, tokens] = (y * routing.weights[tokens, choices, None]).to(out.dtype)
