"""The official client against `flashover serve demo`. Nothing here depends on what the demo has learnt."""

import json
import re
import socket
from contextlib import ExitStack

import httpx
import openai
import pytest

from tests.launch.running import SMALL, Server, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # how the openai client marks /v1/completions

HELLO = [{"role": "user", "content": "Hello! My name is Quillon."}]
FIXED = {"model": "demo", "temperature": 0, "extra_body": {"ignore_eos": True}}
WILD = {"model": "demo", "temperature": 20, "top_p": 1, "extra_body": {"ignore_eos": True, "top_k": -1}}


@pytest.fixture
def complete(server):
    return server.client.completions.create


@pytest.fixture
def chat(server):
    return server.client.chat.completions.create


def test_models(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("demo", 4096)
    assert server.client.models.retrieve("demo") == model
    with pytest.raises(openai.NotFoundError, match="Ask for 'demo'"):
        server.client.completions.create(model="other", prompt="a")


def test_the_key_guards_all_but_the_probes(server):
    paths = "/health", "/metrics", "/v1/models", "/other"
    assert [httpx.get(server.url + path, timeout=120).status_code for path in paths] == [200, 200, 401, 401]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def test_a_streamed_chat_is_the_whole_chat_in_pieces(chat):
    request = {"messages": HELLO, "max_completion_tokens": 40, "logprobs": True, "top_logprobs": 3, **FIXED}
    whole = chat(**request)
    *chunks, last = chat(**request, stream=True, stream_options={"include_usage": True})
    choice, pieces = whole.choices[0], [chunk.choices[0] for chunk in chunks]

    assert pieces[0].delta.role == choice.message.role == "assistant"
    for field in "content", "reasoning", "reasoning_content":
        streamed = "".join(getattr(piece.delta, field, None) or "" for piece in pieces)
        assert streamed == (getattr(choice.message, field) or "")
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.total_tokens - whole.usage.prompt_tokens == whole.usage.completion_tokens == 40
    assert len({chunk.id for chunk in chunks}) == 1

    entries = choice.logprobs.content
    assert [entry for piece in pieces[1:] for entry in piece.logprobs.content] == entries
    assert [len(entry.top_logprobs) for entry in entries] == [3] * 40
    assert all(
        (entry.bytes, entry.logprob) == (entry.top_logprobs[0].bytes, entry.top_logprobs[0].logprob)
        for entry in entries
    )


def test_thinking_can_be_turned_off(chat):
    request = {"model": "demo", "messages": HELLO, "max_tokens": 8, "temperature": 0}
    by_effort = chat(**request, reasoning_effort="none").choices[0].message
    by_variable = chat(**request, extra_body={"chat_template_kwargs": {"enable_thinking": False}}).choices[0].message
    assert by_effort == by_variable
    assert by_effort.content
    assert by_effort.reasoning_content is None


def test_a_seed_repeats_an_answer_and_choices_differ(complete):
    def texts(**more):
        return [choice.text for choice in complete(prompt="Once", **WILD, **more).choices]

    first, second = texts(seed=7, n=2)
    assert [first] == texts(seed=7)
    assert len({first, second, *texts(seed=8), *texts(), *texts()}) == 5


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_each_filter_at_its_narrowest_is_greedy(complete, narrow):
    narrowed = complete(prompt="Once", **WILD | {"extra_body": WILD["extra_body"] | narrow})
    assert narrowed.choices[0].text == complete(prompt="Once", **FIXED).choices[0].text


def test_lists_of_prompts_in_both_forms(complete):
    by_text = complete(prompt=["a", "b c"], n=2, max_tokens=3, **FIXED)
    assert [choice.index for choice in by_text.choices] == [0, 1, 2, 3]
    assert (
        by_text.choices[2].text
        == by_text.choices[3].text
        == complete(prompt="b c", max_tokens=3, **FIXED).choices[0].text
    )
    usage = complete(prompt=[[5, 6], [7]], n=2, max_tokens=3, **FIXED).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (3, 12)


def test_a_stop_string_across_tokens_is_never_sent(complete):
    request = {"prompt": "Once", "max_tokens": 30, "seed": 1, **WILD}
    free = complete(**request, logprobs=0).choices[0]
    boundary = free.logprobs.text_offset[20]
    stop = free.text[boundary - 2 : boundary + 2]
    expected = free.text[: free.text.index(stop)]

    stopped = complete(**request, stop=["no such text", stop])
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (expected, "stop")
    assert stopped.usage.completion_tokens < 30
    assert "".join(chunk.choices[0].text for chunk in complete(**request, stop=stop, stream=True)) == expected


def test_a_stop_token_ends_the_answer_and_is_not_in_its_text(server):
    body = {"prompt": "Once", "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    tokens = server.post("/v1/completions", json=body).json()["choices"][0]["token_ids"]
    (choice,) = server.post("/v1/completions", json=body | {"stop_token_ids": tokens[:1]}).json()["choices"]
    assert len(tokens) == 16
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == (tokens[:1], "", "stop")


def test_echo(complete):
    prompt = "Good morning, 🦊"
    plain = complete(prompt=prompt, max_tokens=4, **FIXED)
    echoed = complete(prompt=prompt, max_tokens=4, echo=True, logprobs=1, **FIXED).choices[0]
    streamed = complete(prompt=prompt, max_tokens=4, echo=True, stream=True, **FIXED)
    assert echoed.text == prompt + plain.choices[0].text == "".join(chunk.choices[0].text for chunk in streamed)
    assert len(echoed.logprobs.tokens) == plain.usage.total_tokens
    assert echoed.logprobs.token_logprobs[0] is None
    assert echoed.logprobs.text_offset[plain.usage.prompt_tokens] == len(prompt)

    scored = complete(prompt=prompt, max_tokens=0, echo=True, logprobs=1, **FIXED)
    assert (scored.choices[0].text, scored.usage.completion_tokens) == (prompt, 0)
    assert scored.choices[0].logprobs.token_logprobs == echoed.logprobs.token_logprobs[:-4]


def said(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    "body, complaint",
    [
        (said({"type": "image_url", "image_url": {"url": "data:,"}}), "The image in"),
        (said({"type": "input_audio", "input_audio": {}}), "audio"),
        (said({"type": "text", "text": "\ud83d"}), "surrogate"),
        (said({"type": "text"}), "messages[0].content[0]"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "role"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}]}, "tool_calls[0]"),
        ({"messages": HELLO, "tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
        ({"messages": HELLO, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"messages": HELLO, "response_format": {"type": "yaml"}}, "response_format"),
        ({"messages": HELLO, "logit_bias": {"1": 500}}, "logit_bias"),
        ({"messages": HELLO, "reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"messages": HELLO, "top_logprobs": 2}, "needs logprobs"),
        ({"messages": HELLO, "max_tokens": 0}, "max_tokens"),
        ({"prompt": [1, 10**6]}, "token id 1000000"),
        ({"prompt": [[1], [-1]]}, "token id -1"),
        ({"prompt": [1.5]}, "token ids"),
        ({"prompt": None}, "token ids"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [1] * 4096, "max_tokens": None}, "4096 tokens"),
        ({"prompt": [1] * 4000, "max_tokens": 100, "stream": True}, "Remove 4 "),
        ({"prompt": "a", "temperature": float("nan")}, "temperature"),
        ({"prompt": "a", "top_p": "high"}, "top_p"),
        ({"prompt": "a", "n": 0}, "n: "),
        ({"prompt": "a", "stop_token_ids": [2**70]}, "stop_token_ids"),
        ({}, "prompt: Field required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, body, complaint):
    response = server.post(
        "/v1/chat/completions" if "messages" in body else "/v1/completions", content=json.dumps(body)
    )
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert complaint in error["message"]


@pytest.mark.parametrize("content", [b"{", b"[]", b"", b"\xff"])
def test_a_body_that_is_no_object_gets_a_400(server, content):
    response = server.post("/v1/completions", content=content)
    assert (response.status_code, list(response.json())) == (400, ["error"])


def test_fields_that_change_nothing_are_accepted(chat):
    harmless = {"user": "u", "store": False, "logit_bias": {}, "response_format": {"type": "text"}, "stop": None}
    assert chat(messages=HELLO, max_tokens=1, **harmless, **FIXED).usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_memory(server, stream):
    def load():
        return server.metric("requests_running"), server.metric("requests_waiting")

    def connect(n):
        body = json.dumps({"prompt": "a", "n": n, "max_tokens": 4000, "ignore_eos": True, "stream": stream})
        connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {server.key}\r\n"
        connection.sendall(
            f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        return connection

    aborted = server.metric("requests_total", reason="abort")
    with ExitStack() as connections:
        connections.enter_context(connect(n=4))
        eventually(lambda: load() == (4, 0))
        with connect(n=1):
            eventually(lambda: load() == (4, 1))
        eventually(lambda: load() == (4, 0))
        assert server.metric("pages_used") >= 4
    eventually(lambda: load() == (0, 0))
    assert server.metric("pages_used") == 0
    assert server.metric("requests_total", reason="abort") == aborted + 5


def test_metrics_count_tokens_and_time_them(server, complete):
    names = "prompt_tokens_total", "generation_tokens_total"
    names += "time_to_first_token_seconds_count", "inter_token_latency_seconds_count"
    complete(prompt=[1], max_tokens=1, **FIXED)  # steps end in order, so none that an earlier client left is uncounted
    before = [server.metric(name) for name in names]
    complete(prompt=[1, 2, 3], max_tokens=5, **FIXED)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 5, 1, 4]


def test_the_log_holds_no_prompt_key_or_traceback(server, chat):
    chat(messages=HELLO, max_tokens=1, **FIXED)
    assert not [secret for secret in ("Quillon", server.key, "Traceback") if secret in server.log]


@pytest.mark.slow
def test_a_synthetic_model_borrows_the_demo_s_tokenizer_and_template():
    sizes = {"num_hidden_layers": 4, "hidden_size": 128, "vocab_size": 8192, "num_experts": 16, "ple_embed_dim": 256}
    sizes |= {"ngram_vocab_size_base": 1000, "eos_token_id": 7}
    with Server("synthetic:bf16", *SMALL, "--hf-overrides", json.dumps(sizes), "--served-model-name", "demo") as server:
        reply = server.ready().client.chat.completions.create(messages=HELLO, max_tokens=8, seed=0, **WILD)
    assert re.search(r"<\d{4}>", reply.choices[0].message.reasoning_content)
