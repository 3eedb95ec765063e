"""Puts the real HTTP server in front of an engine, on loopback, and has another process read its streams."""

import json
import subprocess
import sys
from pathlib import Path

from flashover.launch import serve
from flashover.launch.engine import Engine
from flashover.server.app import Api
from flashover.spec.errors import EngineError
from flashover.spec.settings import ServerSettings

_CLIENT = Path(__file__).with_name("stream_client.py")


def arrivals(engine: Engine, prompts: list[list[int]], answer: int) -> list[list[float]]:
    """The moments at which the client had each token of each answer."""
    bodies = [
        {"prompt": prompt, "max_tokens": answer, "ignore_eos": True, "seed": seed, "stream": True}
        for seed, prompt in enumerate(prompts)
    ]
    api = Api(["benchmark"])
    api.open(engine._frontend)
    http = ServerSettings(port=0)
    with serve.listen(http) as listener, serve.answering(api.app, listener, http):
        command = [sys.executable, "-I", str(_CLIENT), str(listener.getsockname()[1])]
        client = subprocess.run(command, input=json.dumps(bodies), capture_output=True, text=True)
    if client.returncode:
        cause = client.stderr.strip().rpartition("\n")[2] or f"the client ended with status {client.returncode}"
        raise EngineError(f"A stream over HTTP failed: {cause}")
    moments: list[list[float]] = json.loads(client.stdout)
    return moments
