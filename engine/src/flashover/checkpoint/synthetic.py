"""`synthetic:FORMAT`: the geometry of Qwen3.8-Flash-Next, for weights that are made up at load time."""

from typing import Any

from flashover.checkpoint.config.fields import Fields
from flashover.checkpoint.config.ngram_hash import ngram_hashes
from flashover.checkpoint.config.vision import parse_vision
from flashover.spec.census import Census
from flashover.spec.config import ModelConfig
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import DENSE, NVFP4, ExpertFormats, Format, TableShape

PREFIX = "synthetic:"
_WIDTH = 2560
GENERATION = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "eos_token_id": [248_046, 248_044]}

FORMATS = {"nvfp4": NVFP4, "awq": Format("int4", (1, 32)), "fp8": Format("fp8", (128, 128)), "bf16": DENSE}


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
    format = FORMATS.get(name.removeprefix(PREFIX))
    if format is None:
        raise CheckpointError(f"There is no {name}. Choose one of {', '.join(PREFIX + kind for kind in FORMATS)}.")
    group = format.block[1]
    if format.kind != "fp8" and (config.hidden % group or config.experts.width % group):
        raise CheckpointError(
            f"{name} has groups of {group}, which do not divide hidden_size ({config.hidden}) and "
            f"moe_intermediate_size ({config.experts.width}). Override the two with multiples of {group}."
        )
    mtp = FORMATS["fp8"] if format == NVFP4 else format  # as in the published checkpoints
    # A model that overrides make narrower gets a tower only if they describe one for it.
    sighted = Fields(raw).section("vision_config").integer("out_hidden_size", _WIDTH) == config.hidden
    return Census(
        config=config,
        experts=(ExpertFormats(format, format),) * config.layers,
        embedding=TableShape(config.vocabulary, config.hidden, "bfloat16"),
        ple_tables={
            layer: TableShape(table.rows, config.ple.row_width, "bfloat16" if format == DENSE else "float8_e4m3fn")
            for layer, table in ngram_hashes(raw, config).items()
        },
        mtp=ExpertFormats(mtp, mtp),
        vision=parse_vision(raw) if sighted else None,
    )
