"""The forms in which a card holds dense matrices that a checkpoint quantised. `weights/stepped.py` has their bits."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal

from flashover.spec.formats import Format

# Each has a byte for a code. A step is a float16, a float32 or two float32, and the last has e4m3 codes and a float32.
Form = Literal["half", "single", "double", "e4m3"]
DenseForms = Mapping[str, Mapping[str, Form]]  # by `split_name`, which makes them short when they are compressed

GROUP = 32  # columns
_STEP_BYTES: dict[Form, int] = {"half": 2, "single": 4, "double": 8, "e4m3": 4}

# The matrices that run as one product.
_JOINED = (
    ("input_mix_weight_down", "block_inject_weight"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("q_proj", "k_proj", "v_proj", "indexer.index_qk_proj"),
    ("gate", "shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert_gate"),
    ("key_proj", "value_proj"),
)


def form_of(format: Format) -> Form | None:
    """Return the smallest form that holds a format's values as they are. None stands for the activations' type."""
    wide = format.block[1]
    match format.kind:
        case "dense":
            return None
        case "fp8":
            return None if wide % GROUP else "e4m3"
        case "nvfp4" | "int4":
            return None if wide % 16 else "double" if wide % GROUP else "single"
        case "blocks":
            type = format.block_type
            if type.has_offset or (type.multipliers or type.scale).per % GROUP:
                return "double"
            return "half" if type.scale_type == "float16" and not type.multipliers else "single"


def row_bytes(form: Form | None, columns: int, itemsize: int) -> int:
    return columns + columns // GROUP * _STEP_BYTES[form] if form else columns * itemsize


def _widest(forms: Iterable[Form | None]) -> Form | None:
    """Return the form that can hold all of these that have whole numbers for codes, if there are any."""
    found = set(forms)
    order: tuple[Form, ...] = "double", "single", "half", "e4m3"
    return next((form for form in order if form in found), None)


def shared_form(forms: list[Form | None]) -> Form | None:
    """Return the form that can hold every one of these, if there is one."""
    return None if None in forms or len({form == "e4m3" for form in forms}) > 1 else _widest(forms)


def settle_forms(forms: Mapping[str, Form | None]) -> DenseForms:
    """Given each matrix's own form by its name, give one form to those that run as one product."""
    settled: dict[str, dict[str, Form]] = {}
    for names in products(tuple(forms)):
        shared = _widest(forms[name] for name in names)
        for name in names:
            if shared and forms[name] and (forms[name] == "e4m3") == (shared == "e4m3"):
                module, rest = split_name(name)
                settled.setdefault(module, {})[rest] = shared
    return settled


@lru_cache(maxsize=256)
def products(names: tuple[str, ...]) -> list[list[str]]:
    """Gather the names of matrices by the product that they are part of."""
    found: dict[str, list[str]] = {}
    for name in names:
        ends = ((f".{each}.weight", joined[0]) for joined in _JOINED for each in joined)
        key = next((f"{name.removesuffix(end)}.{first}.weight" for end, first in ends if name.endswith(end)), name)
        found.setdefault(key, []).append(name)
    return list(found.values())


def split_name(name: str) -> tuple[str, str]:
    """Return a matrix's layer, as `layer_module` names it or else empty, and its name there."""
    before, layers, after = name.removesuffix(".weight").partition("layers.")
    number, _, rest = after.partition(".")
    return (before + layers + number, rest) if layers else ("", before)
