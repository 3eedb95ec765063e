"""A bfloat16 checkpoint whose streams pass float16's range, and which has a trained model's outliers, in float16."""

import pytest
import torch

from flashover.kernels.kernel_set import Kernels
from tests.driver import Driver
from tests.kernels.cases import DEVICE, v100_set
from tests.model.test_oracle import expected_logits, prompt
from tests.oracle import SMALL, random_model

LARGEST = 65_504


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """Every expert is chosen and every block seen, so that no rounding can tip a choice."""
    model = random_model(
        num_experts=3,
        indexer_budget=128,
        layer_types=["linear_attention", "full_attention"],
        num_hidden_layers=2,
        ple_layer_ids=[1],
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("out_proj.weight", "o_proj.weight", "down_proj", "down_proj.weight")):
                parameter *= 20_000
                parameter[..., 5, :] = 60_000 * parameter[..., 5, :].sign()  # a channel of massive activations
            elif "embed_tokens" in name:
                parameter *= 20_000
                parameter[7, 5] = 1e6
            elif name.endswith("hc_norm.weight"):
                parameter[11 :: SMALL["hidden_size"]] = 10
            assert parameter.abs().max() < LARGEST or "embed_tokens" in name
    folder = tmp_path_factory.mktemp("loud")
    model.bfloat16().save_pretrained(folder)
    return model.float(), folder


@pytest.mark.parametrize("kernels", [Kernels, pytest.param(v100_set, marks=pytest.mark.slow)], ids=["twins", "v100"])
def test_logits_agree_with_float32(loud, kernels):
    (model, folder), tokens, outputs = loud, prompt(21), []
    hooks = [layer.mlp.register_forward_hook(lambda *given: outputs.append(given[2])) for layer in model.model.layers]
    expected = expected_logits(model, tokens)
    for hook in hooks:
        hook.remove()
    assert min(output.abs().max() for output in outputs) > 2 * LARGEST

    device = "cpu" if kernels is Kernels else DEVICE.type
    driver = Driver(folder, kernels(), device=device, dtype="float16")
    (found,) = driver.logits([tokens], [{0: 18}, {0: 2}, {0: 1}])
    error = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < 0.01 and error.mean() < 2e-3

    # These steps go through the decode lane, and on a GPU through its graphs.
    (answer,) = driver.generate([tokens[:2]], 2)
    logits = expected_logits(model, tokens[:2] + answer)[1:-1]
    assert (logits.max(1).values - logits[range(2), answer]).max() < 0.05
