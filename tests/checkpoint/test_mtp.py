"""The MTP layer of a checkpoint: in every format, or not whole."""

import pytest
import torch

from flashover.checkpoint.opening import open_checkpoint
from flashover.checkpoint.summary import summarise
from flashover.spec.errors import CheckpointError, SettingsError
from tests.local import Local
from tests.mtp import greedy_drafts
from tests.oracle import random_model, randomise
from tests.quantise import EXPERT_FORMATS, WIDE, config_of, quantise, save, wrap
from tools.demo.mtp import Mtp

PROMPT = list(range(3, 33))


def write(folder, experts, dense="bf16", prefix="mtp.", without=None, **geometry):
    model = random_model(
        num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], ple_layer_ids=[1], **geometry
    )
    tensors, oracle = quantise(model, experts="nvfp4")
    own, mtp = quantise(randomise(Mtp(model.config), 1), experts=experts, dense=dense)
    tensors, config = wrap(tensors, config_of(model))
    del tensors["mtp.pre_fc_norm_embedding.weight"]
    save(folder, tensors | {prefix + name: tensor for name, tensor in own.items() if name != without}, config, 2)
    return oracle, mtp


def assert_drafts_by_the_definition(folder, model, mtp):
    engine, found = Local(folder), []
    engine.after_launch = lambda plan: found.append(engine.runner.lanes.decode._logits[0].clone())
    (answer,) = engine.generate([PROMPT], 2)
    torch.testing.assert_close(found[0], greedy_drafts(model, mtp, PROMPT + answer[:1], 4)[1][-1], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("format", EXPERT_FORMATS)
def test_each_format_of_experts(tmp_path, format):
    assert_drafts_by_the_definition(tmp_path, *write(tmp_path, format, **WIDE))


def test_quantised_projections_under_the_models_prefix(tmp_path):
    assert_drafts_by_the_definition(tmp_path, *write(tmp_path, "fp8-block", "fp8-row", "model.mtp."))


@pytest.mark.parametrize("missing", ["layers.0.mlp.experts.5.down_proj.weight", "fc_hidden.weight"])
def test_a_missing_tensor_stops_only_a_start_that_would_speculate(tmp_path, missing):
    write(tmp_path, "fp8-block", without=missing)
    for asked in None, 2:
        with pytest.raises(CheckpointError, match=rf"mtp\.{missing} is missing.*--speculative-tokens 0"):
            Local(tmp_path, speculative_tokens=asked)
    assert len(Local(tmp_path, speculative_tokens=0).generate([PROMPT], 3)[0]) == 3
    summary = summarise(open_checkpoint(tmp_path))
    assert (summary["has_mtp"], missing in summary["mtp_fault"]) == (False, True)


def test_drafts_cannot_be_asked_of_a_checkpoint_without_the_layer(tmp_path):
    random_model().save_pretrained(tmp_path)
    limits = [Local(tmp_path, speculative_tokens=asked).runner.limits for asked in (None, 0)]
    assert [(each.drafts, each.depth) for each in limits] == [(0, 12), (0, 0)]
    with pytest.raises(SettingsError, match="no MTP layer"):
        Local(tmp_path, speculative_tokens=2)
