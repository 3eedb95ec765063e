"""Small GGUF models, written by the `gguf` package. `test_llama_cpp.py` holds their layout to llama.cpp's converter."""

import copy
import json
import re

import gguf
import numpy as np
import torch

from flashover.checkpoint.opening import DEMO
from flashover.spec.formats import Format
from flashover.weights.random_codes import random_packed
from tests.oracle import random_model, randomise
from tools.demo.mtp import Mtp

# Every matrix is a multiple of 256 wide, apart from the hyper-connections' ways up and the shared expert's way down.
GEOMETRY = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "hc_lowrank": 32,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_attention_heads": 8,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 64,
    "ple_embed_dim": 256,
    "eos_token_id": 1015,
}
_RENAMES = (
    (r"model\.embed_tokens", "token_embd"),
    (r"lm_head", "output"),
    (r".*ngram_embedding", "per_layer_token_embd"),
    (r"model\.hyper_connection_mixer\.", "output_hc_"),
    (r"model\.layers\.", "blk."),
    (r"attn_hyper_connection\.", "hc_attn_"),
    (r"mlp_hyper_connection\.", "hc_ffn_"),
    (r"hyper_connection_mixer\.", "nextn.hc_head_"),
    (r"_hc_norm(?<!output_hc_norm)|_input_mix_weight(?=_)", lambda found: "_norm" if "norm" in found[0] else ""),
    (r"block_inject_weight", "inject"),
    (r"linear_attn\.in_proj_(qkv|z|a|b)", lambda found: _DELTANET[found[1]]),
    (r"linear_attn\.(A_log|dt_bias)", lambda found: "ssm_a" if found[1] == "A_log" else "ssm_dt.bias"),
    (r"linear_attn\.([a-z1]+)(_proj)?", r"ssm_\1"),
    (r"self_attn\.indexer\.(\w)_layernorm", r"indexer.\1_norm"),
    (r"self_attn\.indexer", "indexer"),
    (r"self_attn\.o_proj", "attn_output"),
    (r"self_attn\.([qkv])(_proj)?", r"attn_\1"),
    (r"mlp\.shared_expert_gate", "ffn_gate_inp_shexp"),
    (r"mlp\.shared_expert\.(\w+)_proj", r"ffn_\1_shexp"),
    (r"mlp\.experts\.(\w+)_proj", r"ffn_\1_exps.weight"),
    (r"mlp\.gate", "ffn_gate_inp"),
    (r"ple\.(\w+?)(_proj)?\.", r"ple_\1."),
    (r"pre_fc_norm_(\w)\w+", r"nextn.\1norm"),
)
_DELTANET = {"qkv": "attn_qkv", "z": "attn_gate", "a": "ssm_alpha", "b": "ssm_beta"}
_JOINS = (
    ("hc_attn_down", "hc_attn_inject", "hc_attn_down_inject"),
    ("hc_ffn_down", "hc_ffn_inject", "hc_ffn_down_inject"),
    ("attn_qkv", "attn_gate", "attn_qkv_gate"),
    ("ssm_beta", "ssm_alpha", "ssm_beta_alpha"),
)


def small_model(**changes):
    """Return a model whose `mtp` is its MTP layer."""
    model = random_model(**(GEOMETRY | changes))
    model.mtp = randomise(Mtp(model.config), 1)
    return model


def is_matrix(name, tensor):
    return tensor.ndim > 1 and "linear_attn.conv1d" not in name and tensor.is_floating_point()


def numbered(model):
    """Return a copy in which each matrix's values are their own places among those of all its matrices."""
    model, first = copy.deepcopy(model), 0
    for name, tensor in model.state_dict().items():
        if is_matrix(name, tensor):
            tensor.copy_(torch.arange(first, first := first + tensor.numel()).view_as(tensor))
    assert first < 2**24
    return model


def with_values(model, places, values):
    """Return a copy with a file's `values`, given the same tensors as they were written for the numbered model."""
    model = copy.deepcopy(model)
    matrices = [tensor for name, tensor in model.state_dict().items() if is_matrix(name, tensor)]
    flat = torch.cat([tensor.flatten() for tensor in matrices])
    for name, own in places.items():
        if own.ndim > 1 and "ssm_conv1d" not in name:
            flat[torch.as_tensor(own).long().flatten()] = torch.as_tensor(values[name]).float().flatten()
    for tensor, new in zip(matrices, flat.split([each.numel() for each in matrices]), strict=True):
        tensor.copy_(new.view_as(tensor))
    return model


def converted(model, joined=False, fused=False):
    """Return the tensors as a GGUF has them, in float32."""
    config, tensors = model.config, {}
    block, keys = f"blk.{config.num_hidden_layers}.", 2 * config.linear_num_key_heads * config.linear_key_head_dim

    def tiled(x, axis=0):
        each = config.linear_num_value_heads // config.linear_num_key_heads
        return x.unflatten(axis, (config.linear_num_key_heads, each, -1)).transpose(axis, axis + 1).reshape(x.shape)

    for name, x in model.state_dict().items():
        if not x.is_floating_point():
            continue
        name = re.sub(r"^mtp\.(layers\.0\.)?", block, name)
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        name, x = name.replace("output_hc_hc_", "output_hc_"), x.squeeze(1) if "conv1d" in name else x
        if "norm" in name and "ssm" not in name:
            x = x + 1
        if re.search(r"attn_qkv|ssm_conv1d", name):
            x = torch.cat((x[:keys], tiled(x[keys:])))
        elif re.search(r"attn_gate|ssm_(alpha|beta|a$|dt|out)", name):
            x = tiled(-x.exp() if name.endswith("ssm_a") else x, int("ssm_out" in name))
        if "index_qk" in name:
            tensors[name.replace("index_qk", "q")], x = x.split(
                [len(x) - config.indexer_head_dim, config.indexer_head_dim]
            )
            name = name.replace("index_qk", "k")
        elif "gate_up" in name and not fused:
            tensors[name.replace("gate_up", "gate")], x = x.chunk(2, 1)
            name = name.replace("gate_up", "up")
        tensors[name] = x
    fusion = [tensors.pop(f"{block}fc_{part}.weight") for part in ("embedding", "hidden")]
    tensors[f"{block}nextn.eh_proj.weight"] = torch.cat(fusion, 1)
    for first, second, both in _JOINS if joined else ():
        for name in [name for name in tensors if f".{first}.weight" in name]:
            tensors[name.replace(first, both)] = torch.cat(
                (tensors.pop(name), tensors.pop(name.replace(first, second)))
            )
    if config.tie_word_embeddings:
        del tensors["output.weight"]
    return {name: x.contiguous().numpy() for name, x in tensors.items()}


def keys_of(model):
    config, rope = model.config, model.config.rope_parameters
    layers, hashing = config.num_hidden_layers, model.model.layers[1].ple.ple_embedding
    recurrent = [kind == "linear_attention" for kind in config.layer_types] + [False]
    own = {
        "block_count": layers + 1,
        "nextn_predict_layers": 1,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.recurrent_layers": recurrent,
        "attention.compress_ratios": [0 if each else config.indexer_compress_ratio for each in recurrent],
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "ple.layers": [1],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.eos_token_id,
        "embedding_length_per_layer_input": hashing.ngram_embedding.weight.shape[1],
        "ple.layer_multipliers": hashing.layer_multipliers,
        "ple.head_offsets": hashing.ngram_heads_offsets,
        "ple.head_vocab_sizes": hashing.ngram_heads_vocab_sizes,
    }
    return {f"qwen4exp.{name}": value for name, value in own.items()} | demo_tokenizer_keys()


def demo_tokenizer_keys():
    tokenizer = json.loads((DEMO / "tokenizer.json").read_text())
    known = {number: (token, 1) for token, number in tokenizer["model"]["vocab"].items()}
    known |= {each["id"]: (each["content"], 3 if each["special"] else 4) for each in tokenizer["added_tokens"]}
    tokens, types = map(list, zip(*(known.get(number, (f"[PAD{number}]", 5)) for number in range(1024)), strict=True))
    own = {"model": "gpt2", "pre": "qwen35", "tokens": tokens, "token_type": types}
    own |= {"merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]]}
    own |= {"eos_token_id": tokens.index("<|im_end|>"), "padding_token_id": tokens.index("<|endoftext|>")}
    template = {"tokenizer.chat_template": (DEMO / "chat_template.jinja").read_text()}
    return {f"tokenizer.ggml.{name}": value for name, value in own.items()} | template


def in_type(values, type):
    """Return an array in one of the package's types, and its values by the package. It can quantise only to a few."""
    kind = gguf.GGMLQuantizationType[type]
    try:
        data = gguf.quantize(values, kind)
    except NotImplementedError:
        shape, gain = (1, values[..., 0].size, values.shape[-1]), values.std() * values.shape[-1] ** 0.5
        blocks = random_packed(Format.of_blocks(type), shape, torch.Generator().manual_seed(values.size), float(gain))
        data = blocks.codes.numpy().reshape(*values.shape[:-1], -1)
    return (data, kind), gguf.dequantize(data, kind)


def write(path, keys, tensors, architecture="qwen4exp", **splitting):
    """`tensors` holds arrays, or pairs from `in_type`. Return the first file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for name, value in keys.items():
        if isinstance(value, torch.Tensor):
            writer.add_key_value(name, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        else:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def quantised(model, type_of, **layout):
    """Return the tensors with the types that `type_of(name, columns)` gives, and a model with exactly their values."""
    tensors, values = converted(model, **layout), {}
    for name, tensor in tensors.items():
        values[name] = tensor
        if tensor.ndim > 1 and "conv1d" not in name and (type := type_of(name, tensor.shape[-1])):
            tensors[name], values[name] = in_type(tensor, type)
    return tensors, with_values(model, converted(numbered(model), **layout), values)


def mixed(types):
    """Return a `type_of` that deals these types out, to experts and to other matrices, wherever their blocks fit."""
    turns = {}

    def type_of(name, columns):
        if "gate_inp" in name or "inject" in name.replace("down_inject", "") or "indexer.k" in name:
            return None
        fitting = [each for each in types if columns % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[each]][0] == 0]
        own = turns.setdefault(("exps" in name, len(fitting)), {})
        return fitting[own.setdefault(name.replace("ffn_up_exps", "ffn_gate_exps"), len(own)) % len(fitting)]

    return type_of
