"""Turns a GGUF's keys into what a checkpoint's JSON files would say."""

from typing import Any, TypeVar

from flashover.checkpoint.gguf.finding import ARCHITECTURE, Gguf
from flashover.checkpoint.gguf.header import Array
from flashover.spec.errors import CheckpointError

_T = TypeVar("_T")
_MOST_LAYERS = 1 << 12
_PUBLISHED_RATIO = 4

INTEGERS = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
PLE_INTEGERS = {
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
}
HASH_KEYS = "ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets"
_YARN = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class Keys:
    """A name that does not start with `general.` or `tokenizer.` is one of the architecture's own."""

    def __init__(self, model: Gguf) -> None:
        self._model = model

    def __contains__(self, name: str) -> bool:
        return _whole(name) in self._model.keys

    def get(self, name: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self._model.keys.get(_whole(name), default)
        if not isinstance(value, kind):
            raise self.refuse(name, "is missing" if value is None else "has the wrong type")
        return value

    def list_of(self, name: str, kind: type[_T]) -> list[_T]:
        values = self.get(name, Array).values()
        if values and not isinstance(values[0], kind):
            raise self.refuse(name, "has the wrong type")
        return values

    def values_of(self, name: str) -> set[int]:
        """Some keys may have a number for each layer, with 0 for the layers that they do not apply to."""
        listed = isinstance(self._model.keys.get(_whole(name)), Array)
        return (set(self.list_of(name, int)) if listed else {self.get(name, int)}) - {0}

    def positive(self, name: str) -> int:
        values = self.values_of(name)
        if len(values) != 1 or min(values) < 0:
            raise self.refuse(name, "is not one positive number for all layers")
        return values.pop()

    def numbers(self, prefix: str, names: dict[str, str]) -> dict[str, Any]:
        """Return those that are there, under other names."""
        found = {ours: self._model.keys.get(_whole(prefix + theirs)) for ours, theirs in names.items()}
        return {ours: value for ours, value in found.items() if isinstance(value, int | float)}

    def refuse(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(
            f"The key {_whole(name)} of {self._model.first} {problem}. Download the file again, or convert the model "
            "with a current llama.cpp."
        )


def count_layers(model: Gguf) -> int:
    """Without the MTP layer, which the file counts as its last block."""
    keys = Keys(model)
    layers = keys.positive("block_count") - keys.get("nextn_predict_layers", int, 0)
    if not 0 < layers <= _MOST_LAYERS:
        raise keys.refuse("block_count", f"leaves {layers:,} layers")
    return layers


def model_config(model: Gguf) -> dict[str, Any]:
    """No key names DeltaNet's gate or the scaling of the router's weights. Those are as llama.cpp has them."""
    keys, layers = Keys(model), count_layers(model)
    text: dict[str, Any] = {ours: keys.positive(theirs) for ours, theirs in INTEGERS.items()}
    # Under transformers 5.27, the converter takes no layer for a sparse one, and writes a ratio of 0 for them all.
    ratios = "attention.compress_ratios"
    text["indexer_compress_ratio"] = keys.positive(ratios) if keys.values_of(ratios) else _PUBLISHED_RATIO
    if "attention.recurrent_layers" in keys:
        recurrent = keys.list_of("attention.recurrent_layers", int)[:layers]
        text["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
    rope = {
        "rope_theta": keys.get("rope.freq_base", float),
        "partial_rotary_factor": keys.positive("rope.dimension_count") / text["head_dim"],
        "mrope_section": keys.list_of("rope.dimension_sections", int)[:3],
    }
    if (scaling := keys.get("rope.scaling.type", str, "none")) != "none":
        rope |= {"rope_type": scaling} | keys.numbers("rope.scaling.", _YARN)
    embedding = model.tensors.get("token_embd.weight")
    text |= {
        "num_hidden_layers": layers,
        "vocab_size": embedding.shape[0] if embedding else keys.get("tokenizer.ggml.tokens", Array).count,
        "full_attention_interval": keys.get("full_attention_interval", int, 4),
        "linear_value_head_dim": keys.positive("ssm.inner_size") // text["linear_num_value_heads"],
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "output_gate_type": "sigmoid",
        "norm_topk_prob": True,
        "rope_parameters": rope,
    }
    return {"model_type": "qwen4_exp", "text_config": text | _ple(keys, model)}


def sampling_defaults(model: Gguf) -> dict[str, Any]:
    return Keys(model).numbers("general.sampling.", _SAMPLING)


def _ple(keys: Keys, model: Gguf) -> dict[str, Any]:
    if "ple.layers" not in keys or not (layers := keys.list_of("ple.layers", int)):
        return {}
    if len(layers) > 1:
        raise keys.refuse("ple.layers", "lists several layers, though the file has room for one table")
    found = {ours: keys.positive(theirs) for ours, theirs in PLE_INTEGERS.items()}
    heads = (found["ngram_size"] - 1) * found["heads_per_ngram"]
    return found | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": heads * keys.positive("embedding_length_per_layer_input"),
        "eos_token_id": keys.get("ple.eos_token_id", int),
    }


def _whole(name: str) -> str:
    return name if name.startswith(("general.", "tokenizer.")) else f"{ARCHITECTURE}.{name}"
