import pytest
import torch

from tests.kernels.cases import GPU, TWINS, assert_close, randn

SHAPES = [(324, 10240), (2560, 6144), (1793, 2560), (2560, 640), (70, 200)] if GPU else [(70, 200), (9, 2048)]


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 3, 33, pytest.param(300, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rows, columns", SHAPES)
def test_products(either_set, dtype, tokens, rows, columns):
    x, weight = randn(tokens, columns, dtype=dtype), randn(rows, columns, dtype=dtype, scale=0.1)
    assert_close(either_set.linear(x, weight), TWINS.linear(x, weight), dtype)
    exact = TWINS.linear_parts(x, weight)[0]
    assert_close(either_set.linear_parts(x, weight).sum(0), exact, torch.float32)
    assert_close(either_set.linear(x, weight, torch.full_like(exact, torch.nan)), exact, torch.float32)


@pytest.mark.parametrize("following", [0, 1, 2])
def test_rows_that_follow_a_matrix_in_memory_do_not_count(kernels, following):
    x, memory = randn(300, 64), randn(70 + following, 64)
    memory[70:] = torch.nan
    assert_close(kernels.linear_parts(x, memory[:70])[0], TWINS.linear_parts(x, memory[:70])[0], torch.float32)


@pytest.mark.gpu
def test_a_kernel_for_aligned_inputs_is_not_launched_again_on_others(kernels):
    values, weight = randn(520, dtype=torch.float16), randn(70, 512, dtype=torch.float16)
    for start in (0, 8, 1, 3, 0):
        x = values[None, start : start + 512]
        assert_close(kernels.linear(x, weight), TWINS.linear(x, weight), torch.float16)
