"""Writes a GGUF with the real widths and one of the synthetic mixes, whose bytes are all on the disk.

The weights are random and the PLE table is small, so it is only good for timing. It has no tokenizer.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy
import torch

from flashover.checkpoint.config.ngram_hash import ngram_hashes
from flashover.checkpoint.gguf import keys
from flashover.checkpoint.gguf.header import row_bytes
from flashover.checkpoint.gguf.names import gguf_name
from flashover.checkpoint.opening import Checkpoint, open_checkpoint
from flashover.checkpoint.synthetic import dense_formats
from flashover.spec.formats import DENSE, Format
from flashover.spec.shapes import HASH_CONSTANTS, dense_shapes, expert_shapes
from flashover.weights.random_codes import random_packed


def tensors_of(checkpoint: Checkpoint) -> Iterator[tuple[str, tuple[int, ...], Format]]:
    config, census = checkpoint.config, checkpoint.census
    formats = dense_formats(checkpoint.location, config)
    for name, table in (
        ("token_embd", census.embedding),
        *(("per_layer_token_embd", t) for t in census.ple_tables.values()),
    ):
        yield f"{name}.weight", (table.rows, table.width), Format.of_blocks(table.dtype)
    for name, shape in dense_shapes(config).items():
        if "index_qk" in name:
            for part, rows in ("q", shape[0] - config.attention.index_width), ("k", config.attention.index_width):
                yield gguf_name(name.replace("index_qk", part), 0), (rows, shape[1]), DENSE
        elif not name.endswith(HASH_CONSTANTS):
            yield gguf_name(name, 0), shape, formats.get(name, DENSE)
    for layer, own in enumerate(census.experts):
        for name, shape in expert_shapes(config).items():
            yield (
                f"blk.{layer}.ffn_{name.removesuffix('_proj')}_exps.weight",
                (config.experts.count, *shape),
                own.of(name),
            )


def add_keys(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    delta, attention, experts, ple = config.deltanet, config.attention, config.experts, config.ple
    sizes = (
        config.hidden, config.positions, attention.heads, attention.key_heads, attention.width, config.streams,
        config.stream_rank, delta.taps, delta.key_width, delta.key_heads, delta.value_heads, attention.index_heads,
        attention.index_width, attention.budget, experts.count, experts.active, experts.width, experts.shared_width,
        ple.ngram, ple.heads_per_ngram, ple.taps,
    )  # fmt: skip
    own = dict(zip((keys.INTEGERS | keys.PLE_INTEGERS).values(), sizes, strict=True)) | {
        "block_count": config.layers,
        "attention.compress_ratios": [attention.block * (mixer == "attention") for mixer in config.mixers],
        "attention.layer_norm_rms_epsilon": config.epsilon,
        "rope.freq_base": float(attention.rotary.base),
        "rope.dimension_count": attention.rotary.features,
        "rope.dimension_sections": [*attention.rotary.sections, 0],
        "ssm.inner_size": delta.values,
        "ple.layers": list(ple.layers),
        "ple.eos_token_id": ple.boundary_token,
        "embedding_length_per_layer_input": ple.row_width,
    }
    for name, value in own.items():
        writer.add_key_value(f"qwen4exp.{name}", value, gguf.GGUFValueType.get_type(value))
    [hashed] = ngram_hashes(checkpoint.raw_config, config).values()
    for name, values in zip(keys.HASH_KEYS, (hashed.multipliers, hashed.sizes, hashed.offsets), strict=True):
        writer.add_key_value(f"qwen4exp.{name}", list(values), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)


def draw(name: str, shape: tuple[int, ...], format: Format, generator: torch.Generator) -> torch.Tensor:
    if format == DENSE:
        values = torch.randn(shape, generator=generator, device=generator.device) * shape[-1] ** -0.5
        return (-values.exp() if name.endswith("ssm_a") else values + ("norm" in name)).view(torch.uint8)
    return random_packed(format, (shape[0] if shape[2:] else 1, shape[-2], shape[-1]), generator).codes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.random_gguf", description=__doc__)
    parser.add_argument("file", type=Path, help="a new .gguf file")
    parser.add_argument("--mix", default="iq4_xs", choices=("q4_0", "q4_k_xl", "iq4_xs"))
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--device", default="cuda", help="where the weights are drawn")
    options = parser.parse_args()
    if options.file.exists():
        parser.error(f"{options.file} exists. Name a new file, so that nothing is overwritten.")
    changes = {"num_hidden_layers": options.layers, "ngram_vocab_size_base": 100_000}
    checkpoint, generator = open_checkpoint(f"synthetic:{options.mix}", changes), torch.Generator(options.device)
    writer, tensors = gguf.GGUFWriter(options.file, "qwen4exp"), list(tensors_of(checkpoint))
    add_keys(writer, checkpoint)
    for name, shape, format in tensors:
        type = format.name or "F32"
        size = torch.Size((*shape[:-1], row_bytes(type, shape[-1])))
        writer.add_tensor_info(name, size, numpy.dtype("uint8"), size.numel(), gguf.GGMLQuantizationType[type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(draw(*tensor, generator).cpu().numpy())
    writer.close()


if __name__ == "__main__":
    main()
