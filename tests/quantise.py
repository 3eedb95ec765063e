"""Writes a model from `tests/oracle.py` as a checkpoint in any mix of formats.

Each packer returns a module's tensors and the float32 weight that they stand for. It computes that weight from
its own codes before packing them, so it shares nothing with the loader.
"""

import copy
import json
from functools import partial

import torch
from safetensors.torch import save_file

E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])


def plain(weight, dtype):
    return {"weight": weight.to(dtype)}, weight.to(dtype).float()


def fp8(weight, block, name="weight_scale"):
    """A side of `block` that is None covers the whole weight."""
    rows, columns = (side or size for side, size in zip(block, weight.shape, strict=True))
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = (largest / 440).bfloat16()
    down, across = (torch.arange(size, device=weight.device) for size in weight.shape)
    each = scales.float()[down // rows][:, across // columns]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, name: scales.reshape(()) if block == (None, None) else scales}, codes.float() * each


def nvfp4(weight, compressed):
    groups = weight.unflatten(1, (-1, 16))
    factor = 2.0 ** torch.ceil(torch.log2(weight.abs().max() / (6 * 448)))  # so that its reciprocal is exact
    factor = factor if compressed else weight.abs().max() / (6 * 440)
    scales = (groups.abs().amax(2, keepdim=True) / 6 / factor).to(torch.float8_e4m3fn)
    magnitudes = E2M1.to(weight.device)
    levels = ((groups / scales.float() / factor).abs()[..., None] - magnitudes).abs().argmin(-1)
    value = (magnitudes[levels] * groups.sign() * scales.float() * factor).flatten(1)
    codes = (levels + 8 * (groups < 0)).flatten(1)
    packed, scales = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales[..., 0]
    if compressed:
        overall = {"weight_global_scale": 1 / factor[None], "input_global_scale": torch.ones(1)}
        return {"weight_packed": packed, "weight_scale": scales, **overall}, value
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.ones(())}, value


def _int4(weight, group, symmetric, dtype):
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = (torch.maximum(-low, high) / 7.5 if symmetric else (high - low) / 15).to(dtype)
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    return codes.flatten(1), scales[..., 0], zeros[..., 0], ((codes - zeros) * scales).flatten(1)


def _words(codes, order=range(8)):
    """Pack the last dimension eight to an int32. Nibble `n` of a word takes its column `order[n]`."""
    columns = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8))
    return sum(columns[..., column] << 4 * nibble for nibble, column in enumerate(order)).to(torch.int32)


def autoawq(weight, group):
    codes, scales, zeros, value = _int4(weight, group, False, torch.float16)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}, value


def compressed_int4(weight, group, symmetric):
    codes, scales, zeros, value = _int4(weight, group, symmetric, torch.bfloat16)
    tensors = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return tensors if symmetric else tensors | {"weight_zero_point": _words(zeros.T).T}, value


FORMATS = {
    "float32": partial(plain, dtype=torch.float32),
    "bf16": partial(plain, dtype=torch.bfloat16),
    "fp8-block": partial(fp8, block=(128, 128), name="weight_scale_inv"),
    "fp8-block-16": partial(fp8, block=(16, 16), name="weight_scale_inv"),
    "fp8-row": partial(fp8, block=(1, None)),
    "fp8-tensor": partial(fp8, block=(None, None)),
    "nvfp4": partial(nvfp4, compressed=False),
    "nvfp4-compressed": partial(nvfp4, compressed=True),
    "awq-32": partial(autoawq, group=32),
    "awq-128": partial(autoawq, group=128),
    "int4-32": partial(compressed_int4, group=32, symmetric=True),
    "int4-128": partial(compressed_int4, group=128, symmetric=True),
    "int4-zeros-32": partial(compressed_int4, group=32, symmetric=False),
    "int4-zeros-128": partial(compressed_int4, group=128, symmetric=False),
}
EXPERT_FORMATS = ("stacked", *FORMATS)  # "stacked" is BF16 with a layer's experts in two tensors

# A geometry that every format divides, and that has more than one block of 128 each way.
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 128, "num_experts": 4}

_DENSE_TARGETS = ("_proj", "in_proj_qkv", "in_proj_z", "lm_head")


def quantise(model, experts="stacked", dense="bf16", table="bf16"):
    """Return the checkpoint's tensors under text-only names, and a copy of the model with the values they hold.

    `experts` is one of EXPERT_FORMATS, or a function of the layer and "gate_up" or "down" that returns one.
    `dense` is one of FORMATS for the projections and the head, or a function of the module's name that returns one.
    `table` is "bf16", "fp8" or one of the NVFP4 formats. Everything else is rounded to BF16.
    """
    oracle, tensors = copy.deepcopy(model).float(), {}

    def pack(module, weight, format):
        parts, value = FORMATS[format](weight.clone())
        tensors.update({f"{module}.{part}": tensor for part, tensor in parts.items()})
        weight.copy_(value)

    for name, weight in oracle.state_dict().items():
        module, _, last = name.rpartition(".")
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if module.endswith("mlp.experts"):
            format = experts(int(name.split(".")[2]), last.removesuffix("_proj")) if callable(experts) else experts
            if format == "stacked":
                tensors[name] = weight.copy_(weight.bfloat16()).bfloat16()
                continue
            projections = ("gate_proj", "up_proj") if last == "gate_up_proj" else ("down_proj",)
            for expert, whole in enumerate(weight):
                for projection, part in zip(projections, whole.chunk(len(projections)), strict=True):
                    pack(f"{module}.{expert}.{projection}", part, format)
        elif module.endswith("ngram_embedding"):
            pack(module, weight, "fp8-tensor" if table == "fp8" else table)
            for part in ("weight", "weight_packed", *["weight_scale"] * table.startswith("nvfp4")):
                if (whole := tensors.pop(f"{module}.{part}", None)) is not None:
                    shards = enumerate(whole.chunk(model.config.split_ngram_parts))
                    tensors.update({f"{module}.shard_{index}.{part}": shard for index, shard in shards})
        elif module.endswith(_DENSE_TARGETS):
            pack(module, weight, dense(module) if callable(dense) else dense)
        else:
            tensors[name] = weight.copy_(weight.bfloat16()).bfloat16() if weight.is_floating_point() else weight
    return tensors, oracle


def wrap(tensors, config):
    """Return the tensors and configuration as the multimodal wrapper has them, with a token vision tower and MTP."""
    tensors = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
    tensors["model.visual.pos_embed.weight"] = torch.ones(4, 8, dtype=torch.bfloat16)
    tensors["mtp.pre_fc_norm_embedding.weight"] = torch.ones(config["hidden_size"], dtype=torch.bfloat16)
    wrapper = {"architectures": ["Qwen4ExpForConditionalGeneration"], "model_type": "qwen4_exp"}
    return tensors, wrapper | {"text_config": config, "vision_config": {"depth": 1}}


def save(folder, tensors, config, files=1):
    """Deal the tensors out over the files, so that no module is whole in one. Several files get an index."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    names = [f"model-{number + 1:05}-of-{files:05}.safetensors" for number in range(files)]
    places = {name: names[at % files] if files > 1 else "model.safetensors" for at, name in enumerate(tensors)}
    for file in set(places.values()):
        own = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def config_of(model):
    return json.loads(model.config.to_json_string(use_diff=False))


def write_checkpoint(model, folder, *, wrapper=False, files=1, **formats):
    """Write the model as `quantise` packs it, and return a transformers model with exactly the values written."""
    tensors, oracle = quantise(model, **formats)
    config = config_of(model)
    save(folder, *(wrap(tensors, config) if wrapper else (tensors, config)), files)
    return oracle
