"""Claims the tensors of a linear module, or of one projection of all a layer's routed experts."""

from dataclasses import dataclass

from flashover.checkpoint.config.quantisation import Declared
from flashover.checkpoint.ledger import FLOATS, Ledger, missing
from flashover.checkpoint.recognise import Layout, Pair, has_weight, recognise, unknown_format, without_padding
from flashover.checkpoint.safetensors import Stored
from flashover.spec.config import ModelConfig
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import DENSE
from flashover.spec.shapes import expert_shapes


@dataclass(frozen=True)
class Stack:
    """Weights of one shape, [out, in], that are stored alike."""

    layout: Layout
    shape: Pair
    parts: tuple[list[Stored], ...]  # for each of the layout's parts, a tensor for each weight


def claim_linear(ledger: Ledger, module: str, shape: Pair, declared: Declared) -> Stack:
    layout = recognise(ledger, module, shape, declared)
    return _stack(layout, shape, [[ledger.unclaimed.pop(f"{module}.{part}")] for part in layout.parts])


def _stack(layout: Layout, shape: Pair, parts: list[list[Stored]]) -> Stack:
    if without_padding(layout, shape, parts[0][0]).shape != parts[0][0].shape:
        parts[0] = [without_padding(layout, shape, codes) for codes in parts[0]]
    return Stack(layout, shape, tuple(parts))


def claim_experts(ledger: Ledger, module: str, config: ModelConfig, declared: Declared, skim: bool) -> dict[str, Stack]:
    """Return the experts under `module` by projection. To `skim` is to take the first for them all."""
    for name in (f"{module}.gate_up_proj_blocks", f"{module}.down_proj_blocks"):
        if name in ledger:
            raise unknown_format(name, "MXFP4 experts that are stacked in one tensor")
    count, shapes = config.experts.count, expert_shapes(config)
    stacks: dict[str, Stack] = {}
    for fused, projections in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        name = f"{module}.{fused}"
        if name in ledger or not _has_single_experts(ledger, module, projections, count):
            parts = _split(ledger, name, count, len(projections), shapes[projections[0]])
            stacks.update(zip(projections, parts, strict=True))
        else:
            for projection in projections:
                stacks[projection] = _gather(
                    ledger, module, projection, 1 if skim else count, shapes[projection], declared
                )
    check_gate_and_up(module, stacks)
    return stacks


def check_gate_and_up(module: str, stacks: dict[str, Stack]) -> None:
    gate, up = stacks["gate_proj"].layout.format, stacks["up_proj"].layout.format
    if gate != up:
        raise CheckpointError(
            f"{module} stores gate_proj as {gate.label} and up_proj as {up.label}. "
            "They run as one product, so use a checkpoint that quantises the two alike."
        )


def _has_single_experts(ledger: Ledger, module: str, projections: tuple[str, ...], count: int) -> bool:
    return any(has_weight(ledger, f"{module}.{expert}.{name}") for expert in range(count) for name in projections)


def _split(ledger: Ledger, name: str, count: int, pieces: int, shape: Pair) -> list[Stack]:
    """Address each weight inside one tensor of [count, pieces * out, in]."""
    if name not in ledger:
        raise missing(name, ", and its experts are not stored one by one either")
    if ledger.unclaimed[name].dtype not in FLOATS:
        raise unknown_format(name, f"experts that are both stacked and quantised, {ledger.unclaimed[name].describe()}")
    whole = ledger.take(name, FLOATS, (count, pieces * shape[0], shape[1]))
    size = whole.bytes // (count * pieces)
    starts = range(whole.start, whole.start + whole.bytes, size)
    weights = [Stored(whole.dtype, shape, (0, size), whole.file, start) for start in starts]
    return [Stack(Layout("plain", DENSE, ("weight",)), shape, (weights[piece::pieces],)) for piece in range(pieces)]


def _gather(ledger: Ledger, module: str, projection: str, count: int, shape: Pair, declared: Declared) -> Stack:
    """Recognise the first expert, and hold the others to it. This runs for nearly every tensor, so it does little."""
    layout = recognise(ledger, f"{module}.0.{projection}", shape, declared)
    parts = []
    for part in layout.parts:
        first = ledger.unclaimed[f"{module}.0.{projection}.{part}"]
        tensors = []
        for expert in range(count):
            name = f"{module}.{expert}.{projection}.{part}"
            tensor = ledger.unclaimed.pop(name, None)
            if tensor is None:
                raise missing(name, f", so the {count} experts of its layer are incomplete")
            if tensor.shape != first.shape or tensor.dtype != first.dtype:
                raise CheckpointError(
                    f"The tensor {name} is {tensor.describe()}, but {module}.0.{projection}.{part} is "
                    f"{first.describe()}. Use a checkpoint that stores all the experts of a layer alike."
                )
            tensors.append(tensor)
        parts.append(tensors)
    if (
        count > 1
        and f"{module}.1.{projection}.weight_zero_point" in ledger
        and layout.format.kind in ("int4", "blocks")
    ):
        raise missing(f"{module}.0.{projection}.weight_zero_point", ", though the next expert has one")
    return _stack(layout, shape, parts)
