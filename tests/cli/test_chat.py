import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from PIL import Image

from flashover.cli.attaching import take_dropped
from tests.launch.running import FLASHOVER, SMALL, Server

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def server():
    with Server(*SMALL) as server:
        yield server.ready()


def chat(*flags, typed=""):
    return subprocess.run([*FLASHOVER, "chat", *flags], input=typed, capture_output=True, text=True)


def test_a_conversation_shows_thinking_and_remembers_its_turns(server):
    messages, replies = [], []
    for question in "Hello!", "What is 2 + 3?":
        messages.append({"role": "user", "content": question})
        replies.append(server.client.chat.completions.create(model="demo", messages=messages, temperature=0))
        messages.append(replies[-1].choices[0].message.model_dump())
    before = server.metric("prompt_tokens_total")

    result = chat("--url", server.url, "--temperature", "0", typed="Hello!\n\nWhat is 2 + 3?\n")
    assert (result.returncode, result.stdout) == (0, "".join(f"{message['content']}\n" for message in messages[1::2]))
    assert messages[-1]["reasoning"] in result.stderr
    assert server.metric("prompt_tokens_total") - before == sum(reply.usage.prompt_tokens for reply in replies)


def test_the_server_s_refusal_is_shown(server):
    result = chat("--url", f"{server.url}/v1", "--quick", "Hello!", "--reasoning-effort", "heroic")
    assert result.returncode == 1
    assert result.stderr.startswith("error: reasoning_effort is 'heroic'")


def test_undecodable_input_is_refused_without_a_traceback(server):
    result = chat("--url", server.url, "--api-key", "clé", "--quick", b"caf\xe9")
    assert result.returncode == 1
    assert result.stderr.startswith("error: The text holds")
    assert "not UTF-8" in result.stderr


def test_no_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        result = chat("--url", f"127.0.0.1:{reserved.getsockname()[1]}")
    assert result.returncode == 1
    assert "Start a server with `flashover serve`" in result.stderr


def test_a_server_of_another_kind():
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n<html>")

    with HTTPServer(("127.0.0.1", 0), Page) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        result = chat("--url", f"127.0.0.1:{other.server_port}")
    assert result.returncode == 1
    assert result.stderr.endswith("not with a list of models. Check --url.\n")


def test_the_client_example_runs(server):
    command = [sys.executable, EXAMPLES / "openai_client.py", f"{server.url}/v1"]
    assert "Answer:" in subprocess.check_output(command, text=True)


def test_an_image_goes_with_the_first_message(server, tmp_path):
    Image.new("RGB", (640, 480), "yellow").save(file := tmp_path / "a photo.JPG")
    result = chat("--url", server.url, "--image", file, typed="What colour is this?\nHello!\n")
    assert result.stdout == "The picture is yellow.\nHello! How can I help?\n"


def test_a_file_that_is_dropped_on_the_terminal_is_attached(tmp_path):
    (file := tmp_path / "it's at 9\u202fAM.png").write_bytes(b"abc")
    for spelling in f'"{file}"', str(file).replace(" ", "\\ ").replace("'", "\\'"):
        (part,), rest = take_dropped(f"See {spelling} but not {tmp_path}/gone.png or {__file__}")
        assert part["image_url"]["url"] == "data:image/png;base64,YWJj"
        assert rest == f"See  but not {tmp_path}/gone.png or {__file__}"
