"""The demo's geometry, its first weights, and its files."""

import copy
from pathlib import Path

import safetensors.torch
import torch
from transformers import GenerationConfig, PreTrainedTokenizerFast, Qwen4ExpForCausalLM, Qwen4ExpTextConfig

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


def save(model: Qwen4ExpForCausalLM, tokenizer: PreTrainedTokenizerFast, folder: Path) -> None:
    """Write the layout of the published BF16 checkpoint: stacked experts, PLE shards and an untied head."""
    tensors = {}
    for name, tensor in model.state_dict().items():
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
    config.save_pretrained(folder)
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
