"""As much of the Hugging Face Hub as a download needs, serving one folder."""

import hashlib
import itertools
import json
import shutil
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlparse

from huggingface_hub import constants, hf_api
from safetensors.torch import load_file

from flashover.checkpoint.opening import DEMO
from tests.quantise import save

NAME, COMMIT = "maker/small", "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        hub.paths.append(path)
        fault = hub.fault(self.command, path)
        commit = next((commit for commit in hub.earlier if commit in path), hub.commit)
        commit = hub.tags.get(path.rpartition("/revision/")[2], commit)
        folder = hub.earlier.get(commit, hub.folder)
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        if fault == "drop":
            self.close_connection = True
        elif fault:
            self.answer(fault[0], b"", fault[1])
        elif hub.failing:
            self.answer(400, b"")
        elif NAME not in path or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path and path.rpartition("/")[2] not in ("main", "v1", commit):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            self.answer(200, json.dumps(listed).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(data)} | _large(name, data) for name, data in files.items()]
            self.answer(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        else:
            data, status, first = files[name := path.partition("/resolve/")[2].partition("/")[2]], 200, 0
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
            if hub.ranges and "Range" in self.headers:
                first, last = (int(end or len(data)) for end in self.headers["Range"].removeprefix("bytes=").split("-"))
                data, status = data[first : last + 1], 206
            hub.sent.append(len(data) * (self.command == "GET"))
            self.answer(status, data, headers, hub.mishap(name, first, data))

    do_HEAD = do_GET

    def answer(self, status, body, headers=None, instead=None):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body if instead is None else instead)

    def log_message(self, *_):
        pass


def _large(name, data):
    pointer = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
    return {"lfs": pointer} if name.endswith((".safetensors", ".gguf")) else {}


@contextmanager
def serving(folder, host="127.0.0.1"):
    """`mishap(name, first byte, data)` may wait, or return other bytes to send.

    `fault(method, path)` may return a status and its headers, or "drop" to close the connection without an answer.
    """
    hub = ThreadingHTTPServer((host, 0), Handler)
    hub.folder, hub.url, hub.sent, hub.paths = folder, f"http://{host}:{hub.server_port}", [], []
    hub.ranges, hub.failing, hub.token, hub.mishap = True, False, None, lambda *_: None
    hub.fault, hub.commit, hub.earlier = lambda *_: None, COMMIT, {}  # the last holds folders by commit
    hub.tags = {}  # commits by name
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()


def use(hub, cache, monkeypatch):
    """Point this process's huggingface_hub at the mock."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def skip_waits(monkeypatch):
    """Return the list that gets the seconds which Flashover would have waited. The library's own waits are skipped."""
    waits = []
    monkeypatch.setattr("flashover.checkpoint.backoff.time", SimpleNamespace(sleep=waits.append))
    for module in ("utils._http", "file_download"):
        monkeypatch.setattr(f"huggingface_hub.{module}.time", mock.Mock(wraps=time, sleep=lambda _: None))
    return waits


def failing_every_other_time(fault):
    """A `fault` for the first, the third and so on of the requests of each kind."""
    counts = defaultdict(itertools.count)
    return lambda *request: None if next(counts[request]) % 2 else fault


def sharded_demo(folder, files=3):
    shutil.copytree(DEMO, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    return save(folder, load_file(DEMO / "model.safetensors"), json.loads((DEMO / "config.json").read_text()), files)
