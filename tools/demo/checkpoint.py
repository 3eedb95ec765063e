"""The demo's geometry, its first weights, and its files."""

import copy
import json
from pathlib import Path

import safetensors.torch
import torch
from transformers import (
    GenerationConfig,
    PreTrainedTokenizerFast,
    Qwen4ExpForCausalLM,
    Qwen4ExpTextConfig,
    Qwen4ExpVisionConfig,
    Qwen4ExpVisionModel,
)

from tools.demo.pictures import MERGE, MOST_TOKENS, PATCH

POSITIONS = 8192
GEOMETRY = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "max_position_embeddings": POSITIONS,
    "hc_count": 4,
    "hc_lowrank": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "output_gate_type": "sigmoid",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
    "ple_layer_ids": [1],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 6000,
    "split_ngram_parts": 16,  # more than ten, so that joining the shards in text order gives wrong answers
}
TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "num_position_embeddings": 64,
    "out_hidden_size": GEOMETRY["hidden_size"],
    "patch_size": PATCH,
    "spatial_merge_size": MERGE,
}
_TOKEN = (PATCH * MERGE) ** 2  # pixels
_SIZES = {
    "preprocessor_config.json": {"shortest_edge": 4 * _TOKEN, "longest_edge": MOST_TOKENS * _TOKEN},
    "video_preprocessor_config.json": {"shortest_edge": 4 * _TOKEN, "longest_edge": 2 * MOST_TOKENS * _TOKEN},
}
_VISUAL = "model.visual."


def new_tower() -> Qwen4ExpVisionModel:
    tower = Qwen4ExpVisionModel(Qwen4ExpVisionConfig(**TOWER))
    with torch.no_grad():
        for name, parameter in tower.named_parameters():
            if parameter.ndim > 1 and "pos_embed" not in name:
                parameter.normal_(0.0, 0.6 * parameter[0].numel() ** -0.5)
        tower.patch_embed.proj.bias.normal_(0.0, 0.3)  # or the norms would make all greys alike
    return tower


def load_tower(folder: Path) -> Qwen4ExpVisionModel:
    tower, tensors = new_tower(), safetensors.torch.load_file(folder / "model.safetensors")
    tower.load_state_dict({name.removeprefix(_VISUAL): tensors[name] for name in tensors if name.startswith(_VISUAL)})
    return tower.eval()


def new_model(tokenizer: PreTrainedTokenizerFast) -> Qwen4ExpForCausalLM:
    boundary = tokenizer.pad_token_id
    config = Qwen4ExpTextConfig(vocab_size=len(tokenizer), bos_token_id=boundary, eos_token_id=boundary, **GEOMETRY)
    model = Qwen4ExpForCausalLM(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-3.0, -0.5, len(parameter)))  # memories of 1 to 15 tokens
            elif "embed_tokens" in name:
                parameter.normal_(0.0, 0.3)
            elif "ngram_embedding" in name:
                parameter.normal_(0.0, 0.03)
            elif parameter.ndim > 1:
                scale = 0.1 if "ple.conv1d" in name else 0.6
                parameter.normal_(0.0, scale * parameter.shape[-1] ** -0.5)
    model.lm_head.weight = model.model.embed_tokens.weight  # copying a rare token then needs no training of its own
    return model


def save(
    model: Qwen4ExpForCausalLM, tower: Qwen4ExpVisionModel, tokenizer: PreTrainedTokenizerFast, folder: Path
) -> None:
    """Write the layout of the published BF16 checkpoint: stacked experts, PLE shards and an untied head."""
    tensors = {}
    for name, tensor in (model.state_dict() | tower.state_dict(prefix=_VISUAL)).items():
        tensor = tensor.to("cpu", torch.bfloat16 if tensor.is_floating_point() else None, copy=True)
        if name.endswith("ngram_embedding.weight"):
            for number, shard in enumerate(tensor.chunk(model.config.split_ngram_parts)):
                tensors[name.replace(".weight", f".shard_{number}.weight")] = shard.clone()
        else:
            tensors[name] = tensor
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.vision_config = TOWER
    config.save_pretrained(folder)
    for name, size in _SIZES.items():
        fields = {
            "size": size,
            "patch_size": PATCH,
            "merge_size": MERGE,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        (folder / name).write_text(json.dumps(fields, indent=2) + "\n")
    GenerationConfig(
        bos_token_id=tokenizer.pad_token_id,
        eos_token_id=[tokenizer.eos_token_id, tokenizer.pad_token_id],
        pad_token_id=tokenizer.pad_token_id,
        do_sample=True,
        temperature=0.6,
        top_k=20,
        top_p=0.8,
    ).save_pretrained(folder)
    tokenizer.model_max_length = POSITIONS
    tokenizer.save_pretrained(folder)
