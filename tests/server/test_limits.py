"""The server under more than it should be given, with a scripted scheduler."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from flashover.frontend import request_limits
from flashover.frontend.frontend import Frontend
from flashover.frontend.tokenizer import Tokenizer
from flashover.server import streaming
from flashover.server.app import Api
from flashover.wire.requests import Load, Update, Updates
from tests.launch.running import eventually
from tests.server.scripted import ASK, listening

pytestmark = pytest.mark.slow

SAY = {"messages": ASK["messages"], "max_tokens": 9}
BODIES = {"/v1/chat/completions": SAY, "/v1/messages": SAY, "/v1/responses": {"input": "Rain?"}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def error_of(response):
    body = response.json()
    assert ("type" in body) == response.url.path.startswith("/v1/messages")
    return response.status_code, body["error"]["type"], body["error"]["message"]


@pytest.mark.parametrize(
    "fields, complaint",
    [
        ({"user": nested(request_limits.JSON_DEPTH)}, "nested more than 128"),
        ({"user": [0] * request_limits.JSON_MARKS}, "commas and brackets"),
        (
            {"response_format": {"type": "json_schema", "schema": nested(request_limits.SCHEMA_DEPTH + 1)}},
            "more than 64",
        ),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": nested(65)}}]}, "more than 64"),
        (
            {"guided_json": {"properties": dict.fromkeys(range(request_limits.SCHEMA_WIDTH + 1), True)}},
            "more than 1,024 keys",
        ),
        ({"messages": SAY["messages"] * (request_limits.MESSAGES + 1)}, "limit is 16,384"),
        ({"tools": ASK["tools"] * (request_limits.TOOLS + 1)}, "limit is 1,024"),
        ({"stop": ["a"] * (request_limits.STOPS + 1)}, "limit is 64"),
        ({"stop": "a" * (request_limits.STOP_LENGTH + 1)}, "longer than 256"),
        ({"logit_bias": {str(token): 1 for token in range(request_limits.TOKEN_IDS + 1)}}, "limit is 1,024"),
        ({"cache_salt": "a" * (request_limits.SALT_LENGTH + 1)}, "at most 1,024"),
        ({"prompt": ["a"] * 9, "n": 128}, "limit is 1,024"),
        ({"prompt": [[5] * 4000] * 5, "n": 128}, "Split the request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_told_the_limit(http, script, fields, complaint):
    path = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
    status, kind, message = error_of(http.post(path, json=SAY | fields))
    assert (status, kind, complaint in message, script.request) == (400, "invalid_request_error", True, None)


def test_what_a_long_session_sends_is_within_the_limits(http, script):
    schema = {"properties": {f"p{number}": nested(20) for number in range(20)}}
    tools = [{"type": "function", "function": {"name": f"f{number}", "parameters": schema}} for number in range(200)]
    assert http.post("/tokenize", json={"messages": SAY["messages"] * 4000, "tools": tools}).json()["count"] > 20000


@pytest.mark.parametrize("announced", [True, False])
def test_a_body_that_is_too_large_gets_a_413(http, script, announced):
    for path, kind in ("/v1/responses", "invalid_request_error"), ("/v1/messages", "request_too_large"):
        body = b" " * (request_limits.BODY_BYTES + 1)
        assert error_of(http.post(path, content=body if announced else iter([body])))[:2] == (413, kind)


def test_deep_brackets_and_a_body_that_never_comes(url, http, script, monkeypatch):
    assert "nested" in error_of(http.post("/v1/messages", content=b"[" * 10**6))[2]
    monkeypatch.setattr(request_limits, "BODY_SECONDS", 0.01)
    with connect(url, "/v1/messages", b"{", length=99) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def connect(url, path, body, length=None):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=120)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return connection


def test_a_full_queue_gets_a_429_until_a_place_is_free(url, http, script):
    script.held = True
    with connect(url, "/v1/chat/completions", json.dumps(SAY | {"n": 3}).encode()):
        eventually(lambda: script.client.open == 3)
        for path, body in BODIES.items():
            response = http.post(path, json=body)
            assert (*error_of(response)[:2], response.headers["Retry-After"]) == (429, "rate_limit_error", "1")
        assert http.post("/tokenize", json={"prompt": "a"}).is_success
    eventually(lambda: len(script.aborted) == 3)
    script.held = False
    assert http.post("/v1/messages", json=SAY).is_success
    assert "flashover_requests_refused_total 3.0" in http.get("/metrics").text


def test_bodies_that_fill_the_memory_for_them_get_a_429(url, http, script, monkeypatch):
    monkeypatch.setattr(request_limits, "OPEN_BODY_BYTES", 1000)
    with connect(url, "/v1/messages", b" " * 990, length=999):
        eventually(lambda: http.post("/v1/messages", json=SAY).status_code == 429)
    eventually(lambda: http.post("/v1/messages", json=SAY).is_success)


def test_a_huge_prompt_is_refused_from_its_first_part(http, script, monkeypatch):
    read, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, *more: read.append(len(text)) or encode(self, text))
    response = http.post("/v1/responses", json={"input": "many words " * 10**6})
    assert (response.json()["error"]["code"], sum(read) < 10**5) == ("context_length_exceeded", True)


@pytest.mark.parametrize("field", ["prompt", "messages"])
def test_text_of_many_tokens_to_a_character_is_refused_a_slice_at_a_time(http, script, monkeypatch, field):
    read, encode, text = [], Tokenizer.encode, "語" * 200_000
    monkeypatch.setattr(request_limits, "TOKENS", 1 << 17)
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, *more: read.append(len(text)) or encode(self, text))
    given = text if field == "prompt" else [{"role": "user", "content": text}]
    assert (http.post("/tokenize", json={field: given}).status_code, read) == (400, [1 << 16])


def test_the_limit_on_tokens_to_count_is_exact(http, script, monkeypatch):
    monkeypatch.setattr(request_limits, "TOKENS", 10_000)
    assert [http.post("/tokenize", json={"prompt": "7" * n}).status_code for n in (5000, 5001)] == [200, 400]


def test_a_batch_is_refused_at_the_prompt_that_passes_the_limit(http, script, monkeypatch):
    read, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, *more: read.append(text) or encode(self, text))
    response = http.post("/v1/completions", json={"prompt": ["7" * 4000] * 1000, "echo": True, "logprobs": 20})
    assert ("with echo and this many logprobs is 47,662" in response.text, len(read)) == (True, 12)


def test_large_requests_hold_up_no_small_one(url, http, script, monkeypatch):
    entered, release, render = threading.Semaphore(0), threading.Event(), Frontend.render

    def slowly(self, conversation, whole):
        if len(str(conversation.messages)) > 1000:
            entered.release()
            release.wait(120)
        return render(self, conversation, whole)

    monkeypatch.setattr(Frontend, "render", slowly)
    with ThreadPoolExecutor(12) as pool:
        large = [pool.submit(http.post, "/v1/responses", json={"input": "a " * 200_000}) for _ in range(12)]
        assert entered.acquire(timeout=120) and entered.acquire(timeout=120)
        small = http.post("/v1/messages", json=SAY)
        unanswered = not any(each.done() for each in large)
        release.set()
    assert (small.status_code, unanswered, {each.result().status_code for each in large}) == (200, True, {400})


def test_a_client_that_stops_reading_is_cut_off(url, script, monkeypatch):
    monkeypatch.setattr(request_limits, "UNREAD_UPDATES", 100)
    monkeypatch.setattr(request_limits, "UNREAD_SECONDS", 0.2)
    script.held, sent = True, []
    body = json.dumps({"prompt": "a", "stream": True, "return_token_ids": True}).encode()
    with connect(url, "/v1/completions", body) as connection:
        request = eventually(lambda: script.request)

        def overflows():
            sent.append(script.client.dispatch(Updates([Update(request.id, [300] * 500)] * 40, Load())))
            return script.aborted

        assert eventually(overflows) == [request.id]
        received = b""
        while b"[DONE]" not in received[-100:]:
            received += connection.recv(1 << 20)
    assert b"stopped reading" in received[-500:]


@pytest.mark.parametrize("stream", [True, False])
def test_the_backlog_of_a_pause_of_the_server_s_own_is_not_blamed_on_the_client(http, script, monkeypatch, stream):
    monkeypatch.setattr(request_limits, "UNREAD_UPDATES", 10)
    script.text, submit = "a b c " * 100, script.client.submit

    def pause(requests, listener):  # it runs on the server's loop, which thus reads nothing until all has come
        submit(requests, listener)
        script.answer(*requests)

    script.held, script.client.submit = True, pause
    response = http.post("/v1/completions", json={"prompt": "a", "n": 3, "max_tokens": 999, "stream": stream})
    assert (response.text.count('"finish_reason":"stop"'), "error" in response.text) == (3, False)


@pytest.mark.parametrize(
    "path, sign",
    [("/v1/chat/completions", ": keep-alive"), ("/v1/messages", "event: ping"), ("/v1/responses", "in_progress")],
)
def test_a_stream_is_kept_alive_through_a_long_prefill(http, script, monkeypatch, path, sign):
    monkeypatch.setattr(streaming, "KEEP_ALIVE", 0.01)
    script.held, script.text = True, "Yes\u2028"
    with http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        lines, seen = response.iter_lines(), []
        while sum(sign in line and not line.startswith("data") for line in seen) < 3:
            seen.append(next(lines))
        script.answer(script.request)
        seen += lines
    events = [json.loads(line[6:]) for line in seen if line.startswith("data: {")]
    assert "Y" in json.dumps(events)
    assert events[0].get("type") in (None, "message_start", "response.created")
    assert [event.get("type") for event in events].count("message_start") <= 1


def test_the_key_guards_everything_but_the_probes():
    api = Api(["toy"], ["secret"])
    with listening(api) as url, httpx.Client(base_url=url, timeout=120) as http:
        routes = {(min(route.methods), route.path) for route in api.app.routes}
        opened = {path for method, path in routes if http.request(method, path).status_code != 401}
        assert opened == {"/health", "/live", "/metrics"}
        assert error_of(http.post("/v1/messages", headers={"x-api-key": "wrong"}))[:2] == (401, "authentication_error")
        for headers in {"x-api-key": "secret"}, {"Authorization": "bearer secret", "x-api-key": "other"}:
            assert http.get("/status", headers=headers).status_code == 200


def test_a_fault_of_the_server_s_own_logs_no_prompt(http, script, monkeypatch, caplog):
    def fail(self, conversation, whole):
        raise KeyError(conversation.messages[0]["content"])

    monkeypatch.setattr(Frontend, "render", fail)
    assert error_of(http.post("/v1/messages", json=SAY))[:2] == (500, "api_error")
    assert ("KeyError" in caplog.text, "Rain" in caplog.text) == (True, False)
