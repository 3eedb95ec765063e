import pytest
import torch

from flashover.kernels.coarse import Coarse
from flashover.kernels.int8 import Int8
from flashover.kernels.twins.coarse import BEST, HANDS
from flashover.plan.sizes import coarse_bytes
from flashover.spec.dense import form_of
from flashover.spec.formats import Format
from flashover.weights.random_codes import random_packed
from flashover.weights.stepped import Stepped
from tests.kernels.cases import DEVICE, GPU, TWINS, assert_close, randn

pytestmark = pytest.mark.slow

WIDTH = 2560


def like_a_trained_head(rows, columns, tokens, dtype=torch.float32):
    """Its rows have much in common, and the largest inputs meet its smallest columns."""
    sizes = randn(columns).exp()
    return ((randn(rows, columns) + 2 * randn(columns)) * sizes / 50).to(dtype), (randn(tokens, columns) / sizes).to(
        dtype
    )


@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 12, 32])
@pytest.mark.parametrize("columns", [WIDTH if GPU else 512, 70])
def test_the_coarse_product_is_its_twin_s(either_set, dtype, tokens, columns):
    rows = 31_001 if GPU else 69 if tokens < 8 else 13
    weight, x = like_a_trained_head(rows, columns, tokens, dtype)
    copy = Coarse.of(weight)
    found, expected = (each.linear_coarse(x, copy, randn(tokens, rows) * torch.nan) for each in (either_set, TWINS))
    assert_close(found, expected, dtype)


def test_the_copy_is_as_near_as_4_bits_allow_and_as_large_as_planned():
    weight, x = like_a_trained_head(3000, 510, 4)
    copy, exact = Coarse.of(weight), x @ weight.T
    errors = TWINS.linear_coarse(x, copy, torch.empty_like(exact)) - exact
    assert (errors.square().mean(1).sqrt() / exact.std(1)).max() < 0.115  # 0.107 at best, for a normal distribution
    assert copy.nbytes == coarse_bytes(*weight.shape)


def test_a_head_of_like_rows_is_copied_exactly():
    weight, x = torch.ones(4, 8, device=DEVICE), randn(1, 8)
    assert_close(TWINS.linear_coarse(x, Coarse.of(weight), randn(1, 4)), x @ weight.T, torch.float32)


@pytest.mark.parametrize("tails", ["normal", "heavy"])
def test_the_20_highest_logits_are_exact(tails):
    rows = 248_320 if GPU else 8000
    weight, x = randn(rows, WIDTH), randn(8, WIDTH)
    if tails == "heavy":  # Student's t with 3 degrees of freedom
        weight /= (sum(randn(rows, WIDTH).square_() for _ in range(3)) / 3).sqrt()
    exact = x @ weight.T
    TWINS.rescore(found := TWINS.linear_coarse(x, Coarse.of(weight), torch.empty_like(exact)), x, weight)
    assert torch.equal(found.topk(20).indices, exact.topk(20).indices)


def head_of(kind, rows, columns, dtype):
    if kind in ("plain", "int8"):
        weight = randn(rows, columns, dtype=dtype)
        return weight if kind == "plain" else Int8.of(weight)
    format = Format.of_blocks(kind)
    packed = random_packed(format, (1, rows, columns), torch.Generator(DEVICE).manual_seed(0))
    return Stepped.of(packed, form_of(format), (rows, columns), dtype)


@pytest.mark.parametrize(("kind", "rows"), [("plain", 5), ("plain", 900), ("int8", 300), ("Q8_0", 20), ("Q5_1", 20)])
def test_rescoring_is_its_twin_s(either_set, kind, rows):
    rows, columns, tokens = (248_320, WIDTH, 3) if GPU and rows > 5 else (rows, 96, 1 + (rows < 100))
    weight, x = head_of(kind, rows, columns, torch.float16), randn(tokens, columns, dtype=torch.float16)
    before = randn(tokens, rows).round() + 0.5  # with many ties
    found, expected = before.clone(), before.clone()
    either_set.rescore(found, x, weight)
    TWINS.rescore(expected, x, weight)
    assert_close(found, expected, torch.float32)
    assert (found != before).sum(1).tolist() == [min(rows, HANDS * BEST)] * tokens


@pytest.mark.parametrize("value", [0.0, torch.nan, -torch.inf])
def test_logits_that_are_all_alike_have_no_more_rows_read(kernels, value):
    logits = torch.full((1, 700), value, device=DEVICE)
    kernels.rescore(logits, logits.new_ones(1, 16), logits.new_ones(700, 16))
    assert (logits[0] == 16).nonzero().flatten().tolist() == list(range(HANDS * BEST))
