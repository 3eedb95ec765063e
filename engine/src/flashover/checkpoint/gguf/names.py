"""What llama.cpp's converter calls each of the model's tensors."""

from flashover.spec.dense import split_name

# For a tensor in a layer. Each name is without `.weight`.
_IN_LAYER = {
    **{
        f"{ours}_hyper_connection.{module}": f"hc_{theirs}_{part}"
        for ours, theirs in (("attn", "attn"), ("mlp", "ffn"))
        for module, part in (
            ("hc_norm", "norm"),
            ("input_mix_weight_down", "down"),
            ("input_mix_weight_up", "up"),
            ("block_inject_weight", "inject"),
        )
    },
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"self_attn.indexer.{x}_proj": f"indexer.{x}_proj" for x in "qk"},
    **{f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    **{f"ple.{x}_proj": f"ple_{x}" for x in ("key", "value")},
    **{f"ple.{x}": f"ple_{x}" for x in ("conv1d", "norm_key", "norm_query", "norm_conv")},
}
_WITHOUT_SUFFIX = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}
_READ = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_OUTSIDE = {"lm_head": "output", **{f"hyper_connection_mixer.{ours}": f"output_hc_{x}" for ours, x in _READ.items()}}
_MTP = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    **{f"mtp.hyper_connection_mixer.{ours}": f"nextn.hc_head_{x}" for ours, x in _READ.items()},
}

# Matrices that a file may hold as one, the first above the second.
JOINED = {
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def gguf_name(name: str, mtp_block: int) -> str:
    module, rest = split_name(name)
    if rest in _OUTSIDE:
        return f"{_OUTSIDE[rest]}.weight"
    block = mtp_block if name.startswith("mtp.") else module.removeprefix("layers.")
    return f"blk.{block}.{_WITHOUT_SUFFIX.get(rest) or (_MTP.get(rest) or _IN_LAYER[rest]) + '.weight'}"
