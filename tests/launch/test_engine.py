import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch
from safetensors.torch import load_file, save_file

from flashover import CheckpointError, Engine, EngineError, InvalidRequest, SamplingParams, SettingsError
from flashover.checkpoint.opening import DEMO
from flashover.frontend.output import join
from flashover.launch.progress import show_progress
from flashover.server.status import Status
from flashover.wire.requests import Request
from flashover.wire.startup import Progress
from tests.launch.running import all_gone, children_of, eventually
from tests.oracle import random_model

EXAMPLES = Path(__file__).parents[2] / "examples"
HELLO = [{"role": "user", "content": "Hello!"}]
SMALL = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4}


def greedy(max_tokens, **more):
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **more)


def shorten(config):
    config["max_position_embeddings"] = 4096


@pytest.fixture(scope="module")
def engine():
    """Without drafts, so that a step is one token."""
    with Engine(hf_overrides=shorten, speculative_tokens=0, **SMALL) as engine:
        yield engine


def test_a_callable_override_reaches_the_runner(engine):
    assert (engine.limits.max_model_len, engine.limits.slots) == (4096, 4)


def test_one_prompt_or_many_as_text_or_ids(engine):
    by_text, by_ids = engine.generate(["Once", [5, 6, 7]], [greedy(4), greedy(6, logprobs=2)])
    assert by_text == engine.generate("Once", greedy(4))
    assert by_ids.token_ids == engine.generate((5, 6, 7), greedy(6)).token_ids
    assert (by_ids.index, by_ids.finish_reason, len(by_ids.token_ids)) == (1, "length", 6)
    assert [score.top[0] for score in by_ids.logprobs] == [
        (token, score.logprob) for token, score in zip(by_ids.token_ids, by_ids.logprobs, strict=True)
    ]


def test_a_batch_shares_every_step(engine):
    engine._report()
    pieces = list(engine.stream([[1, 2], [3, 4], [5, 6]], greedy(5)))
    assert [(piece.index, len(piece.token_ids)) for piece in pieces] == [(0, 1), (1, 1), (2, 1)] * 5
    report = engine._report()
    assert (report.steps, report.decode_steps) == (5, 4)


def test_a_streamed_chat_is_the_whole_chat_in_pieces(engine):
    whole = engine.chat(HELLO, greedy(20))
    assert join(engine.stream_chat(HELLO, greedy(20)), 1) == [whole]
    assert whole.reasoning or whole.text


def test_threads_get_their_own_answers(engine):
    prompts = [[token, token + 1] for token in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda prompt: engine.generate(prompt, greedy(6)).token_ids, prompts))
    assert answers == [output.token_ids for output in engine.generate(prompts, greedy(6))]


def test_dropping_a_stream_aborts_it(engine):
    engine._report()
    for _ in engine.stream([[1]] * 6, greedy(4000)):
        break
    eventually(lambda: engine._leader.client.load.running == 0)
    assert engine._report().steps < 4000


def test_a_bad_request_is_refused_at_the_call(engine):
    with pytest.raises(InvalidRequest, match="is 4096 tokens"):
        engine.stream("a", greedy(5000))
    with pytest.raises(InvalidRequest, match="one for each prompt"):
        engine.generate(["a", "b"], [greedy(1)])
    with pytest.raises(InvalidRequest, match="is a dict"):
        engine.chat(HELLO, {"max_tokens": 1})


@pytest.mark.slow
def test_a_child_s_death_reaches_open_and_later_requests():
    with Engine(max_model_len=4096, **SMALL) as engine:
        stream = engine.stream(["a"] * 64, greedy(4000))  # one answer alone takes only seconds
        next(stream)
        children = engine._leader._node.children
        children["scheduler"].send_signal(signal.SIGHUP)
        with pytest.raises(EngineError, match="scheduler process was killed by SIGHUP"):
            list(stream)
        with pytest.raises(EngineError, match="scheduler process"):
            engine.generate("a")
        eventually(lambda: children["runner"].poll() is not None)


@pytest.mark.slow
def test_an_exception_in_a_step_reaches_the_caller():
    with Engine(max_model_len=64, **SMALL) as engine:
        events = SimpleQueue()
        engine._leader.client.submit([Request(id=-1, prompt=[10**6], max_tokens=1)], events.put)
        error = events.get()
    assert isinstance(error, EngineError)
    assert str(error).startswith("The runner failed with ")


@pytest.mark.slow
def test_a_failed_start_names_its_cause_and_leaves_no_process(tmp_path):
    before = children_of(os.getpid())
    shutil.copy(DEMO / "config.json", tmp_path)
    with pytest.raises(CheckpointError, match="safetensors"):
        Engine(tmp_path)
    with pytest.raises(SettingsError, match="cuda:99"):
        Engine(device="cuda:99")
    assert children_of(os.getpid()) == before


@pytest.mark.slow
def test_a_script_needs_no_guard_no_close_and_no_torch(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import json, sys\n"
        "from flashover import Engine, SamplingParams\n"
        f"engine = Engine(max_model_len=64, **{SMALL})\n"
        "tokens = engine.generate('a', SamplingParams(max_tokens=2, ignore_eos=True)).token_ids\n"
        "print(json.dumps([len(tokens), 'torch' in sys.modules]), flush=True)\n"
        "input()\n"
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline()) == [2, False]
        children = children_of(process.pid)
        process.communicate(b"\n")
    assert (process.returncode, len(children)) == (0, 2)
    assert all_gone(children)


def test_importing_a_layer_stays_light():
    probe = "import sys, flashover.spec.settings; print({'zmq', 'torch', 'tokenizers', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"


def test_progress_is_bars_on_a_terminal_and_a_few_lines_elsewhere(monkeypatch, capsys, caplog):
    def load():
        with caplog.at_level(logging.INFO, "flashover"), show_progress(Status()) as progress:
            for done in range(1001):
                progress(Progress("Weights", done, 1000))

    load()
    assert (caplog.messages[0], caplog.messages[-1]) == ("Weights: 0%", "Weights: 100%")
    assert len(caplog.messages) < 10
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    load()
    assert "━" in capsys.readouterr().err


@pytest.mark.slow
def test_the_example_runs():
    result = subprocess.run([sys.executable, EXAMPLES / "offline.py"], capture_output=True, text=True, check=True)
    assert "Answer:" in result.stdout


@pytest.mark.slow
def test_a_wrapper_with_a_nan_embedding_skips_its_tower_and_fails_one_request(tmp_path, caplog):
    model, poison = random_model(), 199
    model.get_input_embeddings().weight.data[poison] = float("nan")
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {"model.visual.pos_embed.weight": torch.ones(4, 8)}
    save_file(tensors, tmp_path / "model.safetensors")

    with Engine(tmp_path, max_model_len=128, **SMALL) as engine:
        assert "vision tower was skipped" in caplog.text
        expected = engine.generate([1, 2, 3], greedy(30)).token_ids
        beside = engine.stream([1, 2, 3], greedy(30))
        first = next(beside)
        with pytest.raises(EngineError, match="not finite"):
            engine.generate([poison] * 70, greedy(30))
        assert join([first, *beside], 1)[0].token_ids == expected
        reusing = engine.generate([[1, 2, 3]] * 4, greedy(30))
        assert [output.token_ids for output in reusing] == [expected] * 4
