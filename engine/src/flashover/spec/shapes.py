"""The name and shape of every tensor that a configuration calls for, apart from routed experts and tables."""

from flashover.spec.config import Mixer, ModelConfig

Shapes = dict[str, tuple[int, ...]]

EMBEDDING = "embed_tokens"
HEAD = "lm_head.weight"
MTP = "mtp"
HASH_CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")


def layer_module(config: ModelConfig, layer: int) -> str:
    """The MTP layer counts as the one after the last."""
    return f"{MTP}.layers.0" if layer == config.layers else f"layers.{layer}"


def layer_mixer(config: ModelConfig, layer: int) -> Mixer:
    return "attention" if layer == config.layers else config.mixers[layer]


def ple_embedding(layer: int) -> str:
    return f"layers.{layer}.ple.ple_embedding"


def ple_table(layer: int) -> str:
    return f"{ple_embedding(layer)}.ngram_embedding"


def expert_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Return [out, in] of each projection of one routed expert."""
    width, hidden = config.experts.width, config.hidden
    return {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}


def layer_shapes(config: ModelConfig, layer: int) -> Shapes:
    ple = _under("ple", _ple(config)) if layer in config.ple.layers else {}
    return _under(layer_module(config, layer), _layer(config, layer_mixer(config, layer)) | ple)


def dense_shapes(config: ModelConfig) -> Shapes:
    shapes: Shapes = {}
    for layer in range(config.layers):
        shapes |= layer_shapes(config, layer)
    return shapes | head_shapes(config)


def head_shapes(config: ModelConfig) -> Shapes:
    return _under("hyper_connection_mixer", _read(config)) | {HEAD: (config.vocabulary, config.hidden)}


def mtp_shapes(config: ModelConfig) -> Shapes:
    hidden = config.hidden
    fusion: Shapes = {
        "pre_fc_norm_embedding.weight": (hidden,),
        "pre_fc_norm_hidden.weight": (config.streams * hidden,),
        "fc_embedding.weight": (hidden, hidden),
        "fc_hidden.weight": (hidden, hidden),
    }
    return layer_shapes(config, config.layers) | _under(MTP, fusion | _under("hyper_connection_mixer", _read(config)))


def _under(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _layer(config: ModelConfig, mixer: Mixer) -> Shapes:
    connection = _read(config) | {"block_inject_weight.weight": (config.streams, config.streams * config.hidden)}
    mixing = _under("linear_attn", _deltanet(config)) if mixer == "deltanet" else _under("self_attn", _sparse(config))
    return (
        _under("attn_hyper_connection", connection)
        | mixing
        | _under("mlp_hyper_connection", connection)
        | _under("mlp", _router_and_shared_expert(config))
    )


def _read(config: ModelConfig) -> Shapes:
    wide = config.streams * config.hidden
    return {
        "hc_norm.weight": (wide,),
        "input_mix_weight_down.weight": (config.stream_rank, wide),
        "input_mix_weight_up.weight": (wide, config.stream_rank),
    }


def _deltanet(config: ModelConfig) -> Shapes:
    net, hidden = config.deltanet, config.hidden
    return {
        "in_proj_qkv.weight": (net.channels, hidden),
        "in_proj_z.weight": (net.values, hidden),
        "in_proj_a.weight": (net.value_heads, hidden),
        "in_proj_b.weight": (net.value_heads, hidden),
        "conv1d.weight": (net.channels, 1, net.taps),
        "A_log": (net.value_heads,),
        "dt_bias": (net.value_heads,),
        "norm.weight": (net.value_width,),
        "out_proj.weight": (hidden, net.values),
    }


def _sparse(config: ModelConfig) -> Shapes:
    attention, hidden = config.attention, config.hidden
    queries, keys = attention.heads * attention.width, attention.key_heads * attention.width
    return {
        "q_proj.weight": (2 * queries, hidden),
        "k_proj.weight": (keys, hidden),
        "v_proj.weight": (keys, hidden),
        "o_proj.weight": (hidden, queries),
        "q_norm.weight": (attention.width,),
        "k_norm.weight": (attention.width,),
        "indexer.index_qk_proj.weight": ((attention.index_heads + 1) * attention.index_width, hidden),
        "indexer.q_layernorm.weight": (attention.index_width,),
        "indexer.k_layernorm.weight": (attention.index_width,),
    }


def _router_and_shared_expert(config: ModelConfig) -> Shapes:
    shared, hidden = config.experts.shared_width, config.hidden
    return {
        "gate.weight": (config.experts.count, hidden),
        "shared_expert.gate_proj.weight": (shared, hidden),
        "shared_expert.up_proj.weight": (shared, hidden),
        "shared_expert.down_proj.weight": (hidden, shared),
        "shared_expert_gate.weight": (1, hidden),
    }


def _ple(config: ModelConfig) -> Shapes:
    ple, wide = config.ple, config.streams * config.hidden
    return {
        "key_proj.weight": (wide, ple.width),
        "value_proj.weight": (config.hidden, ple.width),
        "norm_key.weight": (wide,),
        "norm_query.weight": (wide,),
        "norm_conv.weight": (wide,),
        "conv1d.weight": (wide, 1, ple.taps),
        "ple_embedding.layer_multipliers": (ple.ngram,),
        "ple_embedding.ngram_heads_vocab_sizes": (ple.heads,),
        "ple_embedding.ngram_heads_offsets": (ple.heads,),
    }
