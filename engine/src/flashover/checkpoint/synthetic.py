"""`synthetic:FORMAT`: the geometry of Qwen3.8-Flash-Next, for weights that are made up at load time."""

from typing import Any, NamedTuple

from flashover.checkpoint.config.fields import Fields
from flashover.checkpoint.config.ngram_hash import ngram_hashes
from flashover.checkpoint.config.vision import parse_vision
from flashover.spec.census import Census
from flashover.spec.config import ModelConfig
from flashover.spec.dense import form_of, settle_forms
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import DENSE, NVFP4, ExpertFormats, Format, TableShape
from flashover.spec.shapes import HEAD, dense_shapes, mtp_shapes

PREFIX = "synthetic:"
_WIDTH = 2560
GENERATION = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "eos_token_id": [248_046, 248_044]}

FORMATS = {"nvfp4": NVFP4, "awq": Format("int4", (1, 32)), "fp8": Format("fp8", (128, 128)), "bf16": DENSE}
_UNQUANTISED = tuple(
    f"{module}.weight"
    for module in ("mlp.gate", "shared_expert_gate", "block_inject_weight", "index_qk_proj", "in_proj_a", "in_proj_b")
)


class _Mix(NamedTuple):
    experts: tuple[ExpertFormats, ...]  # which the layers take in turn
    table: str = "float8_e4m3fn"
    mtp: ExpertFormats | None = None
    dense: Format = DENSE
    head: Format | None = None


def _alike(name: str) -> ExpertFormats:
    return ExpertFormats(FORMATS[name], FORMATS[name])


def _layers(count: int, gate_up: str, down: str) -> tuple[ExpertFormats, ...]:
    return (ExpertFormats(Format.of_blocks(gate_up), Format.of_blocks(down)),) * count


def _dynamic(gate_up: str, wider: str, down: str) -> tuple[ExpertFormats, ...]:
    """Of 48 layers, one has a wider gate and up, and five have their down in Q8_0."""
    usual = _layers(2, gate_up, down)
    return usual + _layers(1, wider, "Q8_0") + (4 * usual + _layers(1, gate_up, "Q8_0")) * 4 + (5 * usual)[:9]


_Q8_0 = Format.of_blocks("Q8_0")
# These follow published checkpoints: the last three are bartowski's Q4_0, and unsloth's UD-Q4_K_XL and UD-IQ4_XS.
MIXES = {
    "nvfp4": _Mix((_alike("nvfp4"),), mtp=_alike("fp8")),
    "awq": _Mix((_alike("awq"),)),
    "fp8": _Mix((_alike("fp8"),)),
    "bf16": _Mix((_alike("bf16"),), "bfloat16"),
    "q4_0": _Mix(_layers(1, "Q4_0", "Q4_0"), "Q4_0", dense=_Q8_0),
    "q4_k_xl": _Mix(_dynamic("Q4_K", "Q5_K", "Q5_1"), "IQ4_NL", dense=_Q8_0),
    "iq4_xs": _Mix(_dynamic("IQ3_S", "IQ4_XS", "IQ4_NL"), "IQ4_NL", dense=_Q8_0, head=Format.of_blocks("Q6_K")),
}


def synthetic_config() -> dict[str, Any]:
    """Return what config.json would hold. Fields that `parse_config` has as defaults are left out."""
    text = {
        "hidden_size": _WIDTH,
        "num_hidden_layers": 48,
        "max_position_embeddings": 262_144,
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "num_attention_heads": 24,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "ple_layer_ids": [2],
        "eos_token_id": 248_044,
    }
    return {"model_type": "qwen4_exp", "text_config": text}


def synthetic_census(name: str, raw: dict[str, Any], config: ModelConfig) -> Census:
    # A model that overrides make narrower gets a tower only if they describe one for it.
    sighted = Fields(raw).section("vision_config").integer("out_hidden_size", _WIDTH) == config.hidden
    mix = _mix(name)
    experts = tuple(mix.experts[layer % len(mix.experts)] for layer in range(config.layers))
    for formats in dict.fromkeys(experts):
        for format, columns in (formats.gate_up, config.hidden), (formats.down, config.experts.width):
            if format.kind != "fp8" and columns % (group := format.block[1]):
                raise CheckpointError(
                    f"{name} has groups of {group}, which do not divide hidden_size ({config.hidden}) and "
                    f"moe_intermediate_size ({config.experts.width}). Override the two with multiples of {group}."
                )
    table = mix.table if config.ple.row_width % 32 == 0 or not mix.dense.name else "bfloat16"
    return Census(
        config=config,
        experts=experts,
        embedding=TableShape(config.vocabulary, config.hidden, mix.dense.name or "bfloat16"),
        ple_tables={
            layer: TableShape(hashed.rows, config.ple.row_width, table)
            for layer, hashed in ngram_hashes(raw, config).items()
        },
        vision=parse_vision(raw) if sighted else None,
        mtp=mix.mtp or mix.experts[0],
        dense=settle_forms({matrix: form_of(format) for matrix, format in dense_formats(name, config).items()}),
    )


def dense_formats(name: str, config: ModelConfig) -> dict[str, Format]:
    """Return the format of every dense matrix."""
    mix, formats = _mix(name), {}
    for matrix, shape in (dense_shapes(config) | mtp_shapes(config)).items():
        if len(shape) == 2:
            format = mix.head or mix.dense if matrix == HEAD else mix.dense
            kept = matrix.endswith(_UNQUANTISED) or (matrix == HEAD and config.tied_embedding)
            formats[matrix] = DENSE if kept or shape[1] % format.block[1] else format
    return formats


def _mix(name: str) -> _Mix:
    if (mix := MIXES.get(name.removeprefix(PREFIX).lower())) is None:
        raise CheckpointError(f"There is no {name}. Choose one of {', '.join(PREFIX + kind for kind in MIXES)}.")
    return mix
