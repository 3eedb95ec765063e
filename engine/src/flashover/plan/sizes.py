"""The bytes that each part of a model takes on the device. `itemsize` is that of the activations."""

from math import ceil

from flashover.spec.config import DeltaNetConfig, ModelConfig
from flashover.spec.formats import RECORD_UNIT, ExpertFormats, item_size
from flashover.spec.shapes import expert_shapes

SCORES_AT_ONCE = 1 << 26  # index scores that a prefill step holds at a time
WIDENED_AT_ONCE = 3 << 24  # 8-bit weights that a large product holds in the activations' type; any layer's matrix fits
PAGE_BUFFER = 32 << 20  # bytes through which pages pass between the card and the host


def ring_length(reach: int, depth: int = 0) -> int:
    """A ring holds the `reach` values before a token, the token's own and those of its `depth` drafts.

    One kernel can therefore read and write it, and a rejected draft overwrites nothing that is still needed.
    """
    return 1 << (reach + depth).bit_length()


def correction_width(config: DeltaNetConfig) -> int:
    """A token's deferred update of one head: its key, its correction and its decay, padded to 16 bytes."""
    return config.key_width + config.value_width + 4


def layer_parameters(config: ModelConfig) -> int:
    """The layers' matrices that every token reads."""
    hidden, wide = config.hidden, config.streams * config.hidden
    delta, attention, experts = config.deltanet, config.attention, config.experts
    mixers = {
        "deltanet": delta.channels + 2 * delta.values + 2 * delta.value_heads,
        "attention": (3 * attention.heads + 2 * attention.key_heads) * attention.width
        + (attention.index_heads + 1) * attention.index_width,
    }
    reads = 2 * wide * (2 * config.stream_rank + config.streams)
    layer = reads + hidden * (experts.count + 3 * experts.shared_width + 1)
    ple = len(config.ple.layers) * config.ple.width * (wide + hidden)
    return sum(layer + hidden * mixers[mixer] for mixer in config.mixers) + ple


def head_parameters(config: ModelConfig, width: int = 1) -> int:
    """The last hyper-connection and one rank's rows of the output head. The input embedding stays on the host."""
    return (2 * config.streams * config.stream_rank + ceil(config.vocabulary / width)) * config.hidden


def coarse_columns(columns: int) -> int:
    """A copy of the output head in 4 bits rotates at least 64 of them together."""
    return ceil(columns / 64) * 64


def coarse_bytes(rows: int, columns: int) -> int:
    """Of that copy, with a scale for each row, and a centre and a spread for each column."""
    return rows * (coarse_columns(columns) // 2 + 4) + 8 * columns


def draft_rows(config: ModelConfig, asked: int | None, width: int) -> int:
    """The first rows of the output head that every draft reads, at least one a rank. 0 stands for the whole head."""
    return max(asked, width) if asked and asked < config.vocabulary else 0


def fusion_parameters(config: ModelConfig) -> int:
    """What the MTP layer has besides a layer's own matrices: two projections and a last hyper-connection."""
    return 2 * (config.hidden + config.streams * config.stream_rank) * config.hidden


def dense_rows(config: ModelConfig, head: int, fusion: bool) -> int:
    """The rows of the matrices above, with `head` rows of the output head. In 8 bits, each has a scale."""
    hidden, wide = config.hidden, config.streams * config.hidden
    delta, attention, experts = config.deltanet, config.attention, config.experts
    mixers = {
        "deltanet": delta.channels + delta.values + 2 * delta.value_heads,
        "attention": 2 * (attention.heads + attention.key_heads) * attention.width
        + (attention.index_heads + 1) * attention.index_width,
    }
    read = wide + config.stream_rank
    layer = 2 * (read + config.streams + hidden + experts.shared_width) + experts.count + 1
    layers = sum(layer + mixers[mixer] for mixer in config.mixers) + len(config.ple.layers) * (wide + hidden)
    return layers + (head and head + read) + fusion * (2 * hidden + read)


def expert_bytes(config: ModelConfig, formats: ExpertFormats, itemsize: int) -> int:
    """One routed expert."""
    return sum(formats.of(name).card_bytes(*shape, itemsize) for name, shape in expert_shapes(config).items())


def record_bytes(config: ModelConfig, formats: ExpertFormats, itemsize: int) -> int:
    """One routed expert in the cache, where each part of gate and up together, and of down, is padded to a unit."""
    shapes, units = expert_shapes(config), 0
    for name, weights in ("gate_proj", 2), ("down_proj", 1):
        units += sum(
            ceil(weights * size / RECORD_UNIT) for size in formats.of(name).part_bytes(*shapes[name], itemsize)
        )
    return units * RECORD_UNIT


def key_bytes(config: ModelConfig, itemsize: int, int8: bool = False) -> int:
    """One token's keys and values in one layer. In 8 bits, each has a scale in the activations' type."""
    attention = config.attention
    return 2 * attention.key_heads * (attention.width + itemsize if int8 else attention.width * itemsize)


def token_bytes(config: ModelConfig, itemsize: int, int8: bool = False) -> int:
    """The keys, values and share of an index key that each token of context keeps."""
    index = ceil(config.attention.index_width / config.attention.block) * itemsize
    return config.mixers.count("attention") * (key_bytes(config, itemsize, int8) + index)


def memory_bytes(config: ModelConfig) -> int:
    """One sequence's DeltaNet matrices, which are float32."""
    return config.mixers.count("deltanet") * config.deltanet.values * config.deltanet.key_width * 4


def state_bytes(config: ModelConfig, itemsize: int, depth: int, mtp: bool) -> int:
    """All that a sequence keeps outside its pages, and that its tokens alone cannot give back."""
    delta, attention = config.deltanet, config.attention
    rings = (
        config.mixers.count("deltanet") * ring_length(delta.taps - 1, depth) * delta.channels
        + config.mixers.count("attention") * ring_length(attention.block - 1, depth) * attention.index_width
        + len(config.ple.layers) * ring_length(config.ple.reach, depth) * config.streams * config.hidden
    )
    last_streams = 4 * config.streams * config.hidden if mtp else 0
    return memory_bytes(config) + rings * itemsize + last_streams


def cell_bytes(snapshot: int, page: int, cells: int) -> int:
    """A cell of host memory holds a page, and so many of them hold a snapshot."""
    return ceil(max(page, snapshot / cells) / 64) * 64


def slot_bytes(config: ModelConfig, itemsize: int, depth: int, mtp: bool) -> int:
    history = 4 * config.positions
    sampling = 32 * config.vocabulary  # the tokens seen, their biases and masks, and both lanes' float32 logits
    heads = config.mixers.count("deltanet") * config.deltanet.value_heads
    corrections = 4 * (depth + 1) * heads * correction_width(config.deltanet) if depth else 0
    return state_bytes(config, itemsize, depth, mtp) + history + sampling + corrections


def workspace_bytes(config: ModelConfig, tokens: int, dtype: str) -> int:
    """An upper bound on the tensors that are alive at once during a step."""
    itemsize, hidden, delta, attention = item_size(dtype), config.hidden, config.deltanet, config.attention
    parts = (config.experts.active + 1) * hidden * (2 if dtype == "bfloat16" else 4)
    largest_block = max(
        (2 * delta.channels + 3 * delta.values + 130 * delta.value_heads) * itemsize,
        (4 * attention.heads + 2 * attention.key_heads) * attention.width * itemsize + 4 * attention.blocks,
        (2 * config.streams + 2) * hidden * itemsize,
        parts + config.experts.active * config.experts.width * itemsize + 4 * config.experts.count,
    )
    streams = config.streams * hidden * (4 + itemsize)
    scores = 4 * min(SCORES_AT_ONCE, tokens * config.positions // attention.block)
    return tokens * (streams + parts + largest_block) + scores
