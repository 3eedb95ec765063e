"""Send a server a long, mixed load with cancellations, and check that it ends as it began.

    python -m tools.soak [--requests 10000] [--clients 256] [-- FLAGS OF flashover serve]

It starts its own server on loopback. Memory and descriptors are read from /proc, for the server and its children.
"""

import argparse
import asyncio
import gc
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

CANCELLED = 0.2
PATIENCE = 900.0  # seconds for one request
# Allocators keep some of what is freed. This much is allowed, in bytes: a leak of 4 KiB a request is more.
GROWTH = 32 << 20

_WEATHER = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"]}
_LAST_WORDS = ("data: [DONE]", "event: message_stop", "event: response.completed", "event: response.incomplete")


@dataclass(frozen=True)
class Footprint:
    memory: int  # resident bytes
    descriptors: int


@dataclass(frozen=True)
class Result:
    outcomes: Counter[str]
    before: Footprint
    after: Footprint
    seconds: float

    def problems(self) -> list[str]:
        expected = ("answered", "cancelled", "refused")
        found = [f"{count} x {outcome}" for outcome, count in self.outcomes.items() if outcome not in expected]
        if (growth := self.after.memory - self.before.memory) > GROWTH:
            found.append(f"memory grew by {growth >> 20} MiB")
        if (more := self.after.descriptors - self.before.descriptors) > 0:
            found.append(f"{more} more descriptors are open")
        return found


def draw_request(rng: random.Random) -> tuple[str, dict[str, Any], int]:
    """Return a route, a body, and the status that it should get."""
    filler = "The sky is blue. " * rng.choice([0, 0, 2, 12])  # shared by many, so that prefixes are reused
    text = f"{filler}What is {rng.randrange(100)} + {rng.randrange(100)}?"
    messages, length = [{"role": "user", "content": text}], rng.randint(1, 16)
    tool = {"name": "get_weather", "parameters": _WEATHER}
    chat = {"messages": messages, "max_tokens": length}
    forced = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required", "reasoning_effort": "none"}
    shaped = {"response_format": {"type": "json_schema", "schema": _WEATHER}, "reasoning_effort": "none"}
    path, body, status = rng.choice(
        [
            ("/v1/chat/completions", chat, 200),
            ("/v1/chat/completions", chat | {"n": 2, "logprobs": True, "top_logprobs": 2, "stop": "+"}, 200),
            ("/v1/chat/completions", chat | forced, 200),
            ("/v1/chat/completions", chat | shaped, 200),
            ("/v1/completions", {"prompt": text, "max_tokens": length, "logit_bias": {"5": 2}}, 200),
            (
                "/v1/responses",
                {"input": text, "max_output_tokens": length, "tools": [{"type": "function", **tool}]},
                200,
            ),
            ("/v1/messages", chat | {"thinking": {"type": "adaptive"}, "cache_salt": str(rng.randrange(4))}, 200),
            ("/v1/messages", {"messages": [{"role": "robot", "content": text}], "max_tokens": length}, 400),
        ]
    )
    return path, body | {"stream": rng.random() < 0.6, "seed": rng.randrange(2**32)}, status


async def send(client: httpx.AsyncClient, seed: int, typical: list[float]) -> str:
    """Return how the request ended. One that is to be cancelled asks for a long answer, and leaves part-way."""
    rng, began = random.Random(seed), time.monotonic()
    cancelled = rng.random() < CANCELLED
    path, body, status = draw_request(rng)
    while cancelled and (status != 200 or body.keys() & {"stop", "tool_choice", "response_format"}):
        path, body, status = draw_request(rng)
    if cancelled:
        body |= {"ignore_eos": True, "max_output_tokens" if "input" in body else "max_tokens": 512}
    try:
        async with (
            asyncio.timeout(rng.uniform(0, 1.2) * typical[0] if cancelled else PATIENCE),
            client.stream("POST", path, json=body) as response,
        ):
            text = (await response.aread()).decode()
    except TimeoutError:
        return "cancelled" if cancelled else "no answer"
    except httpx.TransportError as error:
        return type(error).__name__
    if response.status_code != status:
        return "refused" if response.status_code == 429 else f"status {response.status_code}: {text[:200]}"
    if status != 200:
        return "refused"
    typical[0] += (time.monotonic() - began - typical[0]) / 20
    if not body["stream"]:
        return "answered" if json.loads(text)["usage"] else "no usage"
    return "answered" if any(map(text.__contains__, _LAST_WORDS)) and '"error":{' not in text else "broken stream"


async def load(url: str, seeds: range, clients: int, headers: dict[str, str]) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    pending, typical = iter(seeds), [0.2]  # the second is a running mean of the seconds that an answer takes

    async def client() -> None:
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=None, verify=False) as own:  # no TLS
            for seed in pending:
                outcome = await send(own, seed, typical)
                outcomes[outcome] += 1

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes


def footprint(url: str, pid: int, descriptors: int | None = None) -> Footprint:
    """Wait until the engine is idle and holds no page for a sequence, and a while for the descriptors to fall."""
    gc.collect()  # a request that was cancelled as it connected may have left its socket to the collector
    deadline = time.monotonic() + PATIENCE
    busy = re.compile(r"^flashover_(requests_running|requests_waiting|pages_used) (?!0\.0$)", re.MULTILINE)
    while held := busy.search(httpx.get(f"{url}/metrics", timeout=PATIENCE).text):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{held[1]} never came back to 0")
        time.sleep(0.1)
    children = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(pid)], text=True).split()
    folders = [Path("/proc", str(each)) for each in (pid, *children)]
    counts = []
    for _ in range(10 if descriptors is None else 600):  # the last connections take a moment to close
        counts.append(sum(len(list((folder / "fd").iterdir())) for folder in folders))
        if counts[-1] <= (descriptors or 0):
            break
        time.sleep(0.1)
    pages = sum(int((folder / "statm").read_text().split()[1]) for folder in folders)
    return Footprint(pages * resource.getpagesize(), min(counts))


def soak(url: str, pid: int, requests: int, clients: int, key: str | None = None) -> Result:
    """A warm-up of the same load comes first, since pools and caches fill once and are then kept."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    asyncio.run(load(url, range(-max(2 * clients, requests // 10), 0), clients, headers))
    before, began = footprint(url, pid), time.monotonic()
    outcomes = asyncio.run(load(url, range(requests), clients, headers))
    seconds = time.monotonic() - began
    return Result(outcomes, before, footprint(url, pid, before.descriptors), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("flags", nargs="*", help="for flashover serve, after --")
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "flashover", "serve", *arguments.flags, "--host", "127.0.0.1", "--port", "0"]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as server:
        log = Path(file.name)
        try:
            while not (address := re.search(r"Serving at (\S+)/v1", log.read_text())):
                if server.poll() is not None:
                    sys.exit(1)
                time.sleep(0.1)
            result = soak(address[1], server.pid, arguments.requests, arguments.clients)
        finally:
            server.terminate()
            print(log.read_text(), file=sys.stderr)
    print(f"{result.outcomes.total():,} requests in {result.seconds:.0f} s: {dict(result.outcomes)}")
    for name, own in ("Before", result.before), ("After", result.after):
        print(f"{name}: {own.memory / 2**20:.1f} MiB, {own.descriptors} descriptors")
    sys.exit("\n".join(result.problems()) or None)


if __name__ == "__main__":
    main()
