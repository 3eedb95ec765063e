"""The kernels on block types: experts in planes, dense matrices in steps, and tables as the file has them."""

from dataclasses import replace

import pytest
import torch

from flashover.kernels.operands import BlockOutput, StreamWeights
from flashover.offload.table import HostTable
from flashover.spec.blocks import GGUF_TYPES
from flashover.spec.dense import form_of
from flashover.spec.formats import Format, TableShape
from flashover.weights.random_codes import random_packed
from flashover.weights.stepped import Stepped
from tests.kernels.cases import CONFIG, DEVICE, GPU, TWINS, assert_close, make_batch, randn
from tests.kernels.test_experts import compare
from tests.kernels.test_ple import HASHING, SIZES, batch_with_boundaries

pytestmark = pytest.mark.slow

BLOCKS = {name: Format.of_blocks(name) for name in GGUF_TYPES if name != "NVFP4"} | {
    "int8 by 32": Format.of_blocks("int8", 32),
    "int8 with zeros by 128": Format.of_blocks("int8 with zeros", 128),
    "mxfp4": Format.of_blocks("mxfp4"),
}
# One for each form of a step, and one for each meaning of the widest.
DENSE = {name: Format.of_blocks(name) for name in ("Q8_0", "IQ4_XS", "Q6_K", "Q2_K")} | {"fp8": Format("fp8", (1, 32))}


def packed(format, *shape, gain=1.0):
    return random_packed(format, shape, torch.Generator(DEVICE).manual_seed(sum(shape)), gain)


def stepped(format, rows, columns, dtype):
    """Rows are drawn in whole blocks, and then cut."""
    wide = -(-columns // 256) * 256
    whole = Stepped.of(packed(format, 1, rows, wide), form_of(format), (rows, wide), dtype)
    return whole.take(1, torch.arange(columns, device=DEVICE))


def joined(format, rows, columns, dtype):
    plain = [randn(count, columns, dtype=dtype, scale=columns**-0.5) for count in (3, 2)]
    return Stepped.join([plain[0], stepped(format, rows - 5, columns, dtype), plain[1]])


@pytest.mark.parametrize("name", BLOCKS)
def test_experts_of_every_type(either_set, kernels, name):
    """A row of 768 takes a second word of every plane, and leaves some half empty."""
    dtype = torch.bfloat16 if GPU and either_set is kernels else torch.float16
    width = max(BLOCKS[name].block[1], 64)
    config = replace(CONFIG.experts, count=2, active=2, width=width)
    compare(either_set, dtype, BLOCKS[name], 2, 768 if width > 64 or GPU else 384, config)


@pytest.mark.parametrize("tokens", [1, 20, 300] if GPU else [1, 9])
@pytest.mark.parametrize("gate_up, down", [("Q4_K", "Q5_1"), ("IQ3_S", "Q8_0"), ("Q2_0", "IQ4_NL")])
def test_experts_in_every_tile(either_set, dtype, tokens, gate_up, down):
    hidden, config = (CONFIG.hidden, CONFIG.experts) if GPU else (256, replace(CONFIG.experts, width=32, active=1))
    config = replace(config, count=14 if GPU else 2)
    compare(either_set, dtype, BLOCKS[gate_up], tokens, hidden, config, down_form=BLOCKS[down])


@pytest.mark.parametrize("name", BLOCKS)
def test_planes_take_what_the_plan_counts_and_little_more_than_the_file(kernels, name):
    for columns in {2560, 2560 if BLOCKS[name].block[1] == 256 else 640}:
        stored = packed(BLOCKS[name], 1, 2, columns)
        size = kernels.arrange_experts(stored, torch.float16).codes.nbytes
        assert size == BLOCKS[name].card_bytes(2, columns, 2) <= 1.1 * stored.codes.nbytes


@pytest.mark.parametrize("tokens", [1, 3, 70])
@pytest.mark.parametrize("name", DENSE)
def test_products(either_set, dtype, tokens, name):
    rows, columns = (1029, 2560) if GPU else (21, 352)
    x, weight = randn(tokens, columns, dtype=dtype), joined(DENSE[name], rows, columns, dtype)
    assert_close(either_set.linear(x, weight), TWINS.linear(x, weight), dtype)
    exact = TWINS.linear_parts(x, weight)[0]
    assert_close(either_set.linear_parts(x, weight).sum(0), exact, torch.float32 if tokens == 1 else dtype)


def test_a_prompt_pads_a_ragged_matrix(kernels):
    x, weight = randn(260, 64, dtype=torch.float16), joined(DENSE["Q8_0"], 21, 64, torch.float16)
    assert_close(kernels.linear_parts(x, weight), TWINS.linear_parts(x, weight), torch.float16)


@pytest.mark.parametrize("name", DENSE)
def test_products_with_only_some_rows(kernels, name):
    x, weight = randn(2, 352, dtype=torch.float16), stepped(DENSE[name], 70, 352, torch.float16)
    wanted, (found, expected) = randn(2, 70) > 1.2, torch.full((2, 2, 70), torch.nan, device=DEVICE)
    kernels.linear_where(x, weight, wanted, found)
    TWINS.linear_where(x, weight, wanted, expected)
    assert_close(found * wanted, expected * wanted, torch.float32)


@pytest.mark.parametrize("name", DENSE)
def test_hyper_connections(either_set, name):
    count, hidden, rank = (CONFIG.streams, CONFIG.hidden, CONFIG.stream_rank) if GPU else (2, 96, 96)
    dtype = torch.float16
    down, up = (
        joined(DENSE[name], rank + count, count * hidden, dtype),
        stepped(DENSE[name], count * hidden, rank, dtype),
    )
    weights = StreamWeights(1e-6, 1 + randn(count, hidden, scale=0.3), down, up)
    streams, update = randn(1, count, hidden), BlockOutput(randn(1, count), randn(2, 1, hidden))
    for pair in zip(*(each.read_token(streams.clone(), update, weights) for each in (either_set, TWINS)), strict=True):
        assert_close(*pair, dtype)
    for tokens in (5, 300) if GPU else (5,):
        normed, lowered = randn(tokens, count, hidden, dtype=dtype), randn(2, tokens, rank + count, scale=4)
        assert_close(*(each.mix_streams(normed, lowered, up)[0] for each in (either_set, TWINS)), dtype)


def table_of(name, rows, width):
    table = HostTable(TableShape(rows, width, name), DEVICE)

    def fill(memory):
        memory.copy_(packed(Format.of_blocks(name, width), 1, rows, width, gain=width**0.5).codes[0])
        return 0.5

    table.load(fill)
    return table


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_an_embedding_of_every_type(kernels, name):
    table, (batch, _) = table_of(name, 20, 512), make_batch([(0, 3), (4, 2)])
    batch.history.remainder_(20)
    assert_close(*(each.embed(table, 2, batch) for each in (kernels, TWINS)), torch.float32)


@pytest.mark.parametrize("name", ["IQ4_NL", "Q8_0", "nvfp4 rows"])
def test_a_ple_table(kernels, name):
    table, batch = table_of(name, sum(SIZES), 160), batch_with_boundaries()
    assert torch.equal(*(each.gather_ngrams(table, HASHING, batch, torch.float16) for each in (kernels, TWINS)))
