"""What the benchmark imposes, against the published figures that it stands for."""

import pytest
import torch

from flashover.checkpoint.opening import open_checkpoint
from flashover.runner.measure.imposed import Imposer, mixed_routing
from flashover.wire.startup import Imposed
from tests.local import Local, tokens_of

CPU = torch.device("cpu")


def test_windows_of_mixed_routing_touch_as_many_experts_as_the_fitted_model():
    """The counts are those of the preset's own simulation. Published traces of code give 28, 45, 70, 106 and 158."""
    text, rejected = mixed_routing(6, open_checkpoint("synthetic:nvfp4").config.experts, 1024, CPU)
    for window, expected in zip((4, 8, 16, 32, 64), (28, 46, 72, 111, 163), strict=True):
        windows = text.transpose(0, 1).reshape(-1, window * 10)
        assert sum(len(each.unique()) for each in windows) / len(windows) == pytest.approx(expected, rel=0.04)
    shared = (text[..., None] == rejected[..., None, :]).sum() / text.numel()
    assert 10 / 512 * 5 < shared < 0.4  # far above chance, and below what the next token shares


def test_the_engine_routes_and_accepts_as_imposed(saved):
    engine = Local(saved[0], speculative_tokens=4)
    imposer, stage, rounds = Imposer(engine.runner.lanes, Imposed("mixed", True)), engine.runner.stage, []

    def check(plan):
        chosen = imposer._chosen.flatten(1)
        assert torch.equal(stage.expert_counts, torch.stack([each.bincount(minlength=8) for each in chosen]))
        rounds.append(plan.verify)

    engine.after_launch = check
    (updates,) = engine.updates(engine.request(range(20), 30))
    place, lengths = 20, []
    while sum(lengths) < 20:
        lengths.append(1 + min(4, int(imposer._accepted[-1, place])))
        place += lengths[-1]
    assert [len(update.tokens) for update in updates[1 : 1 + len(lengths)]] == lengths and 4 in rounds
    assert 1 + imposer._accepted[-1].clamp(max=4).float().mean() == pytest.approx(2.47, rel=0.03)


@pytest.mark.slow
def test_a_prompts_first_token_chooses_the_text(saved):
    engine = Local(saved[0], speculative_tokens=4)
    Imposer(engine.runner.lanes, Imposed("mixed", texts=True))
    prompts = [[first, *range(100, 200)] for first in range(3)]
    usual, hard, copy = engine.updates(*(engine.request(each, 101) for each in prompts))
    assert 101 / len(usual) == pytest.approx(2.47, rel=0.15)
    assert len(hard) == 101
    assert tokens_of(copy) == prompts[2]
