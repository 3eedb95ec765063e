"""Schemas and patterns that crash, stall or swell whatever works on them, sent to a real server beside a stream."""

import json
import os
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import httpx
import jsonschema
import pytest

from flashover.checkpoint.opening import DEMO
from tests.launch.running import SMALL, Server, eventually, processes

CHAIN = {f"d{at}": {"type": "object", "properties": {"n": {"$ref": f"#/$defs/d{at + 1}"}}} for at in range(600)}
DOUBLING = {f"d{at}": {"allOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(40)} | {"d40": {"const": 1}}
ENDLESS = {"$ref": "#/$defs/d0", "$defs": DOUBLING}
WIDE = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(1000)}}
BOOLEAN = {"type": "boolean"}
LOADS = {  # the request's fields, and how many are sent at once
    "chained references": ({"guided_json": {"$ref": "#/$defs/d0", "$defs": CHAIN | {"d600": {}}}}, 1),
    "many required names": ({"guided_json": {"type": "object", "required": [f"k{at}" for at in range(32000)]}}, 1),
    "slow masks": ({"guided_regex": "xy" + "a?" * 10000}, 24),
    "many choices": ({"guided_json": WIDE, "n": 64}, 1),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its checkpoint is removed before it has seen a schema."""
    folder = shutil.copytree(DEMO, tmp_path_factory.mktemp("isolation") / "model")
    with Server(folder, *SMALL, "--ple-host-memory", "1G") as server:
        server.ready()
        shutil.rmtree(folder)
        yield server


def family(pid):
    """Return a process and its descendants."""
    with suppress(OSError):
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        return {pid}.union(*(family(int(child)) for child in " ".join(lists).split()))
    return set()


def grammar_processes(server):
    own = family(server.process.pid)
    return {pid for pid, _, command in processes() if pid in own and "flashover.grammar" in command}


def has_ended(pid):
    """A killed process loses its command line at once, but keeps its sockets until its last thread has had a turn."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True
    return "State:\tZ" in status and "Threads:\t1\n" in status


def peak_memories(server):
    found = {}
    for pid in family(server.process.pid):
        with suppress(OSError, IndexError):
            found[pid] = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    return found


def complete(server, **fields):
    body = {"prompt": "Hello", "max_tokens": 6, **fields}
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=300, verify=False)  # no certificates to load


@contextmanager
def abandoned(server, **fields):
    host, port = server.url.removeprefix("http://").split(":")
    body = json.dumps({"prompt": "Hello", **fields}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nContent-Type: application/json\r\n"
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        yield


def longest_gap(server, meanwhile):
    """Return the longest wait of a stream while `meanwhile` runs, and its result."""
    times, enough = [], threading.Event()

    def listen():
        body = {"prompt": "Hi", "max_tokens": 4000, "stream": True, "ignore_eos": True}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as events:
            for _ in filter(None, events.iter_lines()):
                times.append(time.monotonic())
                if enough.is_set():
                    return

    with ThreadPoolExecutor() as threads:
        listener = threads.submit(listen)
        eventually(lambda: len(times) > 2 or listener.done())
        try:
            result = meanwhile()
        finally:
            enough.set()
        listener.result()
    return max(later - earlier for earlier, later in pairwise(times)), result


def test_the_first_schema_needs_none_of_the_checkpoint_s_files(server):
    assert complete(server, guided_json=BOOLEAN).json()["choices"][0]["text"] in ("true", "false")


@pytest.mark.clocked
@pytest.mark.parametrize("load", LOADS)
def test_no_schema_stops_the_server_or_holds_up_a_stream(server, load):
    """The usual gap is measured beside as many requests without a grammar, whose prompts lengthen the steps too."""
    fields, count = LOADS[load]

    def send(**fields):
        with ThreadPoolExecutor(count) as threads:
            answers = [threads.submit(complete, server, **fields) for _ in range(count)]
            while wait(answers, 0.2).not_done:
                peaks.update(peak_memories(server))
        peaks.update(peak_memories(server))
        return [answer.result() for answer in answers]

    before, peaks = peak_memories(server), {}
    usual, _ = longest_gap(server, lambda: (send(n=fields.get("n", 1)), time.sleep(0.5)))
    gap, answers = longest_gap(server, lambda: send(**fields))
    growth = max(peak - before.get(pid, 0) for pid, peak in peaks.items())
    print(f"{load}: a gap of {gap * 1000:.0f} ms, against {usual * 1000:.0f}, and a growth of {growth >> 20} MiB")
    assert all(answer.status_code == 200 or "cannot be held to" in answer.text for answer in answers)
    assert server.probe()[0] == 200
    assert gap < 3 * usual and growth < 500 << 20


@pytest.mark.clocked
def test_work_on_a_grammar_is_shared_holds_up_no_other_and_ends_when_its_clients_leave(server):
    assert complete(server, guided_json=BOOLEAN).status_code == 200
    time.sleep(0.2)  # for that request's own processes to end
    idle = grammar_processes(server)
    with abandoned(server, guided_json=ENDLESS), abandoned(server, guided_json=ENDLESS, n=4):
        eventually(lambda: grammar_processes(server) - idle)
        assert complete(server, guided_json=BOOLEAN).status_code == 200
        eventually(lambda: len(grammar_processes(server) - idle) == 1, seconds=5)
    eventually(lambda: grammar_processes(server) <= idle, seconds=5)


def test_requests_go_on_after_every_grammar_s_process_is_killed(server):
    assert complete(server, guided_json=BOOLEAN).status_code == 200
    for pid in (killed := grammar_processes(server)):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: all(map(has_ended, killed)))
    assert complete(server, guided_json=BOOLEAN).status_code == 200


@pytest.mark.parametrize("strict", [False, True])
def test_the_demo_s_forced_call_fits_a_schema_with_lengths_formats_and_branches(server, strict):
    city = {"type": "string", "maxLength": 64}
    day = {"type": "string", "format": "date"}
    branches = [{"properties": {"city": city, key: day}, "required": ["city", key]} for key in ("from", "until")]
    schema = {"type": "object", "anyOf": [branch | {"additionalProperties": False} for branch in branches]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": schema, "strict": strict}}]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply = server.client.chat.completions.create(
        model="", messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0
    )
    (call,) = reply.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), schema, format_checker=jsonschema.FormatChecker())
