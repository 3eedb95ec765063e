"""Answers, parked sequences and the tiers on the real model, against the path that has none of them."""

import os
import shutil

import pytest
from msgspec.structs import replace

from flashover.spec.errors import SettingsError
from flashover.wire.copies import Fetch
from tests.local import Local, prompt, tokens_of
from tests.runner.test_speculation import DEVICES, HOT

pytestmark = pytest.mark.slow

PAGE = 64 * 2 * (2 * 2 * 32 + 8) * 4  # with the MTP layer
TIGHT = {"kv_cache_memory_bytes": 6 * PAGE, "max_model_len": 320}


def run(engine, plain, *wishes, **more):
    """Return the tokens and the cached count of each, once its tokens and scores are those of a cold engine."""
    found, expected = (
        own.updates(*(own.request(tokens, count, HOT, **more) for tokens, count in wishes)) for own in (engine, plain)
    )
    assert list(map(tokens_of, found)) == list(map(tokens_of, expected))
    scores = [
        [score.logprob for own in each for update in own for score in update.scores] for each in (found, expected)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    return [(tokens_of(own), own[0].cached) for own in found]


@pytest.mark.parametrize("device", DEVICES)
def test_a_turn_goes_on_from_the_end_of_the_answer_wherever_that_falls_in_a_round(saved, plain, device):
    """At this heat most drafts are right, so they would run past the end."""
    engine, hot = Local(saved[0], device=device), replace(HOT, temperature=30)
    (whole,) = plain.generate([prompt(57)], 12, hot)
    for count in range(7, 13):  # the first of them ends its page
        for stops in frozenset(), frozenset(whole[count - 1 : count]):
            salt = f"{count} {stops}"
            (answer,) = engine.generate([prompt(57)], 30 if stops else count, hot, stop_tokens=stops, salt=salt)
            assert answer == whole[:count]
            ((_, cached),) = run(engine, plain, (prompt(57) + answer + prompt(3, 1), 2), salt=salt)
            assert cached >= 57 + count - 1 or 57 + count - 1 < 64
    assert engine.scheduler.load.accepted > 40


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keys", ["auto", "int8"])
def test_pages_come_back_from_the_host_beside_a_stream(saved, device, keys, monkeypatch):
    monkeypatch.setattr("flashover.runner.snapshots.PAGE_BUFFER", 2 * PAGE + 999)
    tight = TIGHT | {"kv_cache_memory_bytes": 6 * PAGE // (3 if keys == "int8" else 1)}
    engine, roomy = (Local(saved[0], device=device, kv_cache_dtype=keys, **more) for more in (tight, {}))
    prompts, beside = [prompt(200 + index, index) for index in range(3)], []
    for each in prompts:
        engine.generate([each], 1), roomy.generate([each], 1)

    def turn_after_a_few_steps(own):
        def after_launch(plan):
            beside.extend(copy for copy in plan.beside if isinstance(copy, Fetch))
            if plan.verify and turn.id not in sent:
                sent.append(turn.id)
                own.scheduler.add(turn)

        turn, sent, own.after_launch = own.request(prompts[0] + prompt(5), 6, HOT), [], after_launch
        own.updates(own.request(prompt(5), 30, HOT))
        return own.heard[turn.id]

    found, expected = turn_after_a_few_steps(engine), turn_after_a_few_steps(roomy)
    assert (found[0].cached, tokens_of(found)) == (199, tokens_of(expected))
    assert found[0].scores[0].logprob == pytest.approx(expected[0].scores[0].logprob, abs=1e-4)
    assert sum(len(copy.pages) for copy in beside) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_an_evicted_sequence_goes_on_from_where_it_was_parked(saved, plain, device):
    engine, tokens = Local(saved[0], device=device, **TIGHT), []
    engine.after_launch = lambda plan: tokens.extend(row.count for row in plan.rows if row.count > 1 + plan.verify)
    run(engine, plain, (prompt(115, 1), 90), (prompt(170, 2), 40))
    load = engine.scheduler.load
    assert load.parked == load.evictions > 0 and sum(tokens) <= 115 + 170


@pytest.mark.parametrize("device", DEVICES)
def test_a_restart_keeps_a_conversation_only_for_the_same_weights_types_and_tenant(saved, plain, device, tmp_path):
    model = shutil.copytree(saved[0], tmp_path / "model")

    def started(**more):
        return Local(model, device=device, prefix_cache_dir=tmp_path / "kept", **more)

    ((answer, _),) = run(started(), plain, (prompt(150), 6), salt="ours")
    turn, engine = (prompt(150) + answer + prompt(4), 3), started()
    assert [run(engine, plain, turn, salt=salt)[0][1] >= 155 for salt in ("theirs", "ours")] == [False, True]
    assert engine.scheduler.load.loaded_tokens == 128

    for file in (tmp_path / "kept").glob("*/*"):  # a flipped bit in each
        file.write_bytes(file.read_bytes()[:-300] + bytes([file.read_bytes()[-300] ^ 1]) + file.read_bytes()[-299:])
    assert run(started(), plain, turn, salt="ours")[0][1] == 0
    assert started().scheduler.load.snapshots > 0

    for other in {"kv_cache_dtype": "int8"}, {"dense_dtype": "int8"}, {"speculative_tokens": 0}:
        assert started(**other).scheduler.load.snapshots == 0
    os.utime(model / "model.safetensors")
    assert started().scheduler.load.snapshots == 0


@pytest.mark.parametrize(
    "settings, remedy",
    [
        ({"snapshot_host_memory": 0}, "Set --snapshot-host-memory to 1Mi or more"),
        ({"prefix_cache_size": 1000}, "--prefix-cache-size is too small for any prefix. Raise it to 1Mi"),
        ({"enable_prefix_caching": False}, "Leave one of them out"),
        ({"prefix_cache_dir": None, "prefix_cache_size": "1Gi"}, "Set prefix_cache_dir too"),
        ({"prefix_cache_dir": __file__}, "Cannot keep prefixes in .*: File exists. Give --prefix-cache-dir a folder"),
    ],
)
def test_a_disk_tier_that_cannot_work_is_refused(saved, tmp_path, settings, remedy):
    with pytest.raises(SettingsError, match=remedy):
        Local(saved[0], **{"prefix_cache_dir": tmp_path} | settings)
