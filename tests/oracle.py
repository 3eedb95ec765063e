"""Small Qwen4Exp models in transformers, with every parameter randomised."""

import torch
from transformers import Qwen4ExpForCausalLM, Qwen4ExpTextConfig

# Many index heads keep ReLU's ties at zero away from the indexer's cut, where transformers' order is not fixed.
SMALL = {
    "vocab_size": 200,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "max_position_embeddings": 512,
    "hc_count": 4,
    "hc_lowrank": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "output_gate_type": "sigmoid",
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
    "ple_layer_ids": [2],
    "ple_embed_dim": 64,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "make_ngram_vocab_size_divisible_by": 12,
    "split_ngram_parts": 12,
    "eos_token_id": 7,
}


def randomise(model, seed=0):
    """transformers starts the norms, the router and the PLE convolution at zero, which would hide faults in them."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("linear_attn.norm.weight"):
                parameter.normal_(1.0, 0.3)
            elif name.endswith("A_log"):
                parameter.uniform_(-4.0, 1.0)
            elif parameter.ndim == 1:
                parameter.normal_(0.0, 0.3)
            elif "embed_tokens" in name or "ngram_embedding" in name:
                parameter.normal_(0.0, 1.0)
            else:
                parameter.normal_(0.0, parameter.shape[-1] ** -0.5)
    return model.eval()


def random_model(seed=0, **changes):
    return randomise(Qwen4ExpForCausalLM(Qwen4ExpTextConfig(**(SMALL | changes))), seed)
