from dataclasses import replace

import pytest

from flashover.checkpoint.opening import open_checkpoint
from flashover.plan import roofline
from flashover.plan.memory import RankFootprint

WHOLE = RankFootprint(open_checkpoint("synthetic:nvfp4").census, range(48), 1, "bfloat16", True, {})
TEN = [10] * 48


def test_a_step_follows_the_storage_types():
    assert roofline.step_bytes(WHOLE, 1, 1152, TEN) == pytest.approx(10.20e9, rel=0.001)
    assert roofline.step_bytes(replace(WHOLE, int8_dense=True), 0, 0, TEN) == pytest.approx(5.64e9, rel=0.002)
    wide, narrow = (roofline.step_bytes(replace(WHOLE, int8_keys=keys), 1, 65536, TEN) for keys in (False, True))
    assert wide - narrow == 12 * 2048 * 2 * 2 * (512 - 258)  # layers, the budget, keys and values, heads


def test_a_rank_reads_its_own_share():
    rank = replace(WHOLE, width=4)
    assert roofline.step_bytes(rank, 1, 0, [2.5] * 48) == pytest.approx(roofline.decode_bytes(rank))


def test_a_round_reads_the_head_for_each_draft_and_the_state_again():
    def moved(drafts, vocabulary=None):
        return roofline.round_bytes(replace(WHOLE, drafts=drafts, draft_vocabulary=vocabulary), 1024, TEN)

    head, draft = 248_320 * (1280 + 4) + 8 * 2560, moved(2) - moved(1)  # in 4 bits, with its scales
    assert moved(4) == pytest.approx(roofline.step_bytes(WHOLE, 1, 1024, TEN) + (108 << 20) + 4 * draft)
    assert 0.2e9 < draft - head < 0.25e9  # one layer, its two projections and ten FP8 experts
    assert moved(4) - moved(4, 32_768) == 4 * (head - 32_768 * 2560 * 2)
    assert moved(4, 10**6) - moved(4) == 4 * (248_320 * 2560 * 2 - head)
