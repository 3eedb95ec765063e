"""A served model against transformers, with too few pages for the requests that it is given."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.launch.running import Server
from tests.oracle import SMALL, random_model

PAGES = 5
# Of float32, in the one attention layer: keys and values, and an index key for each block.
TOKEN_BYTES = 4 * (
    2 * SMALL["num_key_value_heads"] * SMALL["head_dim"] + SMALL["indexer_head_dim"] // SMALL["indexer_compress_ratio"]
)


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    model.save_pretrained(folder)
    flags = "--device cpu --dtype float32 --max-model-len 192 --max-num-seqs 4 --max-num-batched-tokens 24"
    memory = PAGES * 64 * TOKEN_BYTES
    with Server(folder, *flags.split(), "--kv-cache-memory-bytes", memory, "--served-model-name", "small") as server:
        yield server.ready()


def prompt_of(length):
    return torch.randint(SMALL["vocab_size"], (length,), generator=torch.Generator().manual_seed(length)).tolist()


def logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def generate(server, prompt, max_tokens, **more):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return server.post("/v1/completions", json=body | more).raise_for_status().json()["choices"]


def test_greedy_tokens_survive_waiting_and_eviction(server, model):
    assert server.metric("pages") <= PAGES
    batches = [[prompt_of(length) for length in lengths] for lengths in ((61, 50, 7), (100,), (33, 1))]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda prompts: generate(server, prompts, 90), batches))
    for prompts, choices in zip(batches, answers, strict=True):
        for prompt, choice in zip(prompts, choices, strict=True):
            best = logits(model, prompt + choice["token_ids"]).argmax(-1)
            assert choice["token_ids"] == best[len(prompt) - 1 : len(prompt) + 89].tolist()
    assert server.metric("evictions_total") > 0
    assert server.metric("pages_used") == 0


def test_a_seeded_and_penalised_answer_survives_eviction(server):
    sampling = {"temperature": 1, "seed": 3, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    prompts, evictions = [prompt_of(60), prompt_of(62)], server.metric("evictions_total")
    together = generate(server, prompts, 80, **sampling)
    assert server.metric("evictions_total") > evictions
    assert together[1]["token_ids"] == generate(server, prompts[1], 80, **sampling)[0]["token_ids"]


def test_logprobs_of_a_chunked_prompt_and_its_answer(server, model):
    prompt = prompt_of(73)
    (choice,) = generate(server, prompt, 5, echo=True, logprobs=3)
    tokens, table = prompt + choice["token_ids"], choice["logprobs"]
    expected = logits(model, tokens)[:-1].log_softmax(-1)
    assert table["tokens"] == [f"<{token}>" for token in tokens]
    assert table["token_logprobs"][1:] == pytest.approx(expected[range(77), tokens[1:]].tolist(), abs=1e-4)
    for top, row in zip(table["top_logprobs"][1:], expected, strict=True):
        assert list(top.values())[:3] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_is_applied_as_defined(server, model, name):
    prompt, strength = prompt_of(20), -0.7 if name != "repetition_penalty" else 0.6
    tokens = generate(server, prompt, 30, **{name: strength})[0]["token_ids"]
    rows = logits(model, prompt + tokens)[len(prompt) - 1 : -1]
    assert tokens != rows.argmax(-1).tolist()
    for done, row in enumerate(rows):
        seen = tokens[:done] + (prompt if name == "repetition_penalty" else [])
        counts = torch.bincount(torch.tensor(seen, dtype=torch.long), minlength=len(row))
        if name == "repetition_penalty":
            row = torch.where(counts > 0, torch.where(row > 0, row / strength, row * strength), row)
        else:
            row = row - strength * (counts if name == "frequency_penalty" else counts > 0)
        assert tokens[done] == row.argmax()


def test_the_checkpoint_s_end_token_stops_an_answer(server):
    end = SMALL["eos_token_id"]
    sampling = {"temperature": 100, "seed": 0, "n": 4}
    free = [choice["token_ids"] for choice in generate(server, [1], 120, **sampling)]
    stopped = [choice["token_ids"] for choice in generate(server, [1], 120, **sampling, ignore_eos=False)]
    assert stopped == [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in free] != free
