"""The little that `quantization_config` has to say, because headers cannot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from flashover.checkpoint.config.fields import Fields
from flashover.checkpoint.config.text import text_fields
from flashover.spec.errors import CheckpointError

KNOWN = "GGUF, BF16, FP8, NVFP4, MXFP4 or MXFP8, or with 4 or 8 bits from AWQ, GPTQ, AutoRound or compressed-tensors"

_AUTO_ROUND = ("auto-round", "auto_round", "intel/auto-round")
_METHODS = (
    *("fp8", "fbgemm_fp8", "modelopt", "nvfp4", "mixed", "awq", "compressed-tensors", "compressed_tensors"),
    *("gptq", "mxfp4", "mxfp8", *_AUTO_ROUND),
)


@dataclass(frozen=True)
class Declared:
    blocks: tuple[tuple[int, int], ...]  # that share a scale; shapes cannot tell 96 and 96 from 128 and 64
    zero_points: bool  # every integer weight has them, so one that lacks them is damaged, not symmetric
    gptq: Literal["gptq", "gptq_v2"] | None = None  # how GPTQ's zeros are stored: the first has each less one
    bits: tuple[int, ...] = ()  # that any of GPTQ's codes have


def parse_quantisation(raw: dict[str, Any]) -> Declared:
    top = Fields(raw)
    settings = (top if "quantization_config" in top else text_fields(raw)).section("quantization_config").values
    _refuse_lookalikes(settings)
    pairs = [*_values(settings, "weight_block_size", "block_structure")]
    pairs += [[1, size] for size in _values(settings, "group_size")]
    schemes = [scheme for scheme in _values(settings, "weights") if isinstance(scheme, dict)]
    symmetric = [scheme.get("symmetric", True) for scheme in schemes if scheme.get("type") == "int"]
    return Declared(
        blocks=tuple((pair[0], pair[1]) for pair in pairs if _is_block(pair)),
        zero_points=bool(symmetric) and not any(symmetric),
        gptq=_gptq_spelling(settings),
        bits=tuple(bits for bits in _values(settings, "bits") if isinstance(bits, int)),
    )


def _gptq_spelling(settings: Mapping[str, Any]) -> Literal["gptq", "gptq_v2"] | None:
    method = str(settings.get("quant_method") or "").lower()
    if method.startswith("gptq"):
        packing = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if packing not in ("gptq", "gptq_v2"):
            raise CheckpointError(
                f"quantization_config gives the GPTQ packing as {packing!r}, and Flashover reads only 'gptq' and "
                "'gptq_v2'. Use a checkpoint that was not repacked for another engine's kernels."
            )
        return "gptq" if packing == "gptq" else "gptq_v2"
    if not method.startswith(_AUTO_ROUND):
        return None
    packing = str(settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq").lower()
    return "gptq" if packing == "auto" or ("gptq" in packing and "gptqmodel" not in packing) else "gptq_v2"


def _refuse_lookalikes(settings: Mapping[str, Any]) -> None:
    """Refuse the settings under which familiar tensors would mean something else."""
    method = str(settings.get("quant_method") or "").lower()
    if method and not method.startswith(_METHODS):  # tools add suffixes, as in modelopt_fp4
        raise CheckpointError(
            f"quantization_config.quant_method is {method!r}, an unknown format. Use a checkpoint in {KNOWN}. "
            "If its tensors are in one of those formats, set quant_method with --hf-overrides."
        )
    if method.startswith("awq"):
        packing = str(settings.get("format") or settings.get("version") or "gemm").lower()
        if packing != "gemm":
            raise CheckpointError(
                f"quantization_config gives the AWQ packing as {packing!r}, and Flashover reads only 'gemm'. "
                "Use a checkpoint that was packed for GEMM."
            )
    if any(_values(settings, "desc_act")) and not settings.get("static_groups"):
        raise CheckpointError(
            "quantization_config.desc_act is true, so the columns of each group are scattered, which Flashover does "
            "not read. Use a checkpoint that was quantised without act-order."
        )
    if rotation := next((key for key in ("rotation_config", "hadamard_config") if settings.get(key)), None):
        raise CheckpointError(
            f"quantization_config.{rotation} rotates activations, which Flashover does not do. Use a checkpoint that "
            "was quantised without it."
        )
    for location in _values(settings.get("transform_config"), "location"):
        if location not in ("weight_input", "weight_output"):
            raise CheckpointError(
                f"quantization_config.transform_config rotates activations (at {location!r}), which Flashover "
                "does not do. Use a checkpoint whose transforms are all folded into its weights."
            )


def _is_block(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(isinstance(side, int) and side > 0 for side in pair)


def _values(tree: Any, *keys: str) -> Iterator[Any]:
    """Yield the values of `keys` at any depth, since each tool nests them its own way."""
    if isinstance(tree, dict):
        yield from (tree[key] for key in keys if key in tree)
        tree = list(tree.values())
    if isinstance(tree, list):
        for branch in tree:
            yield from _values(branch, *keys)
