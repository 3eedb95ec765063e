"""Real processes, for tests."""

import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

FLASHOVER = [sys.executable, "-X", "faulthandler", "-m", "flashover"]
SMALL = ["--device", "cpu", "--dtype", "float32", "--max-num-seqs", "4", "--max-model-len", "4096"]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def free_port():
    """Return a port that the system gives to nobody else for a minute, though a server that names it can listen there.

    The end of a connection that closes first stays behind in TIME_WAIT, and that holds the port.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


def processes():
    """Return (pid, parent, command) for each live process."""
    listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,ppid=,stat=,args="], text=True, errors="replace")
    rows = (line.split(None, 3) for line in listing.splitlines())
    return [(int(row[0]), int(row[1]), row[-1]) for row in rows if not row[2].startswith("Z")]


def children_of(parent):
    """Return the pid and the channels' folder of each of an engine's children, by role."""
    commands = ((pid, command) for pid, ppid, command in processes() if ppid == parent)
    matches = ((pid, re.search(r"flashover\.launch\.child (\w+) (.+)", command)) for pid, command in commands)
    return {match[1]: (pid, Path(match[2])) for pid, match in matches if match}


def all_gone(children):
    alive = {pid for pid, _, _ in processes()}
    return not any(pid in alive or folder.exists() for pid, folder in children.values())


class Server:
    """`flashover serve`, on a free port of the loopback interface."""

    def __init__(self, *arguments, key=None, prefix=()):
        self.key, self._arguments = key, list(map(str, arguments))
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command = [*FLASHOVER, "serve", "--port", "0", *self._arguments, *(["--api-key", key] if key else [])]
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*prefix, *command], stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        """pytest shows what is printed only for a test that failed, which a fixture cannot know."""
        if failure:
            self._abort()
        print(f"--- flashover serve {' '.join(self._arguments)}\n{self.log}")
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def wait(self):
        """Return the exit status. A server that lingers is made to write every thread's stack into its log."""
        try:
            return self.process.wait(120)
        except subprocess.TimeoutExpired:
            self._abort()
            raise AssertionError(f"The server did not exit. Its log:\n{self.log}") from None

    def _abort(self):
        if self.process.poll() is None:
            resource.prlimit(self.process.pid, resource.RLIMIT_CORE, (0, 0))
            self.process.send_signal(signal.SIGABRT)
            self.process.wait()

    def probe(self, path="/health"):
        """Return the status and the body, or nothing until the server has said where it listens."""
        if address := re.search(r"(?:Serving|Probes are) at (http://[^/\s]+)", self.log):
            response = httpx.get(address[1] + path, timeout=120, verify=False)  # no certificates to load
            return response.status_code, response.json()

    def ready(self):
        eventually(lambda: "Serving at" in self.log or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"Serving at (\S+)/v1", self.log)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)
        return self

    def post(self, path, **request):
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        return httpx.post(self.url + path, headers=headers, timeout=120, verify=False, **request)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", timeout=120, verify=False).text)
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if each.name == f"flashover_{name}" and each.labels == labels)
