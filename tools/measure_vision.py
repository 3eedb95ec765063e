"""Times images on a server: the first token, and the gaps that they leave in another answer's stream.

python -m tools.measure_vision [URL]

It waits for the server to be ready, and prints each figure as soon as it has it.
"""

import base64
import itertools
import json
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from io import BytesIO
from random import Random
from statistics import median

import httpx
from PIL import Image, ImageDraw

REPEATS, SECONDS = 7, 1.5  # a figure is the median of so many requests, or of those that begin within this time
TO_LISTEN, TO_LOAD = 60.0, 1800.0  # seconds that the server has
_RNG = Random()  # no run meets another's cached prefixes

Part = dict[str, object]
Maker = Callable[[], bytes]  # of a request's body


def request(*parts: Part, max_tokens: int = 1) -> bytes:
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": max_tokens, "ignore_eos": True}
    return json.dumps(body | {"stream": True, "logprobs": max_tokens > 1}).encode()


def words(count: int) -> Part:
    """Each digit is a token."""
    return {"type": "text", "text": "".join(_RNG.choices("0123456789", k=count))}


def screen() -> Image.Image:
    """One of 1080p, full of text."""
    image = Image.new("RGB", (1920, 1080), (30, 30, 40))
    for top in range(0, image.height, 22):
        line = " ".join(f"{_RNG.getrandbits(_RNG.randint(8, 32)):x}" for _ in range(_RNG.randint(1, 32)))
        ImageDraw.Draw(image).text((10, top), line, (200, _RNG.randint(120, 220), 160), font_size=16)
    return image


def saved(image: Image.Image, format: str) -> bytes:
    image.save(file := BytesIO(), format)
    return file.getvalue()


def unseen(file: bytes) -> Part:
    """The server knows an image by its file, so a few bytes after the end make a new one."""
    url = f"data:;base64,{base64.b64encode(file + _RNG.randbytes(12)).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def wait_for(client: httpx.Client) -> None:
    """A server listens while it loads, so one that stops listening has failed."""
    began, heard = time.monotonic(), False
    while time.monotonic() - began < (TO_LOAD if heard else TO_LISTEN):
        try:
            if client.get("/health").is_success:
                return
            heard = True
        except httpx.TransportError:
            if heard:
                sys.exit(f"The server at {client.base_url} ended before it was ready. Its log says why.")
        time.sleep(0.1)
    sys.exit(f"No server became ready at {client.base_url}. Start `flashover serve`, or give its URL.")


def checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        sys.exit(f"The server answered {response.status_code}: {response.read().decode()}")
    return response


def tokens(client: httpx.Client, body: bytes) -> Generator[float]:
    """Yield when each event arrives that follows a step."""
    with client.stream("POST", "/v1/chat/completions", content=body) as response:
        for line in checked(response).iter_lines():
            if line.startswith("data: {"):
                if error := (event := json.loads(line[6:])).get("error"):
                    sys.exit(f"The server failed: {error['message']}")
                if any(map(event["choices"][0].get, ("finish_reason", "logprobs"))):
                    yield time.perf_counter()


def first_token(client: httpx.Client, body: bytes) -> float:
    sent, (first, *_) = time.perf_counter(), tokens(client, body)
    return first - sent


def counting(client: httpx.Client, body: bytes) -> float:
    sent = time.perf_counter()
    checked(client.post("/tokenize", content=body))
    return time.perf_counter() - sent


def usual(client: httpx.Client, make: Maker, timed: Callable[[httpx.Client, bytes], float] = first_token) -> float:
    times = list[float]()
    while len(times) < REPEATS and sum(times) < SECONDS:
        times.append(timed(client, make()))
    return median(times)


def beside_a_stream(client: httpx.Client, make: Maker) -> tuple[float, float]:
    """Return the usual wait for a first token, and the stream's longest gap."""
    stream, done = tokens(client, request(words(50), max_tokens=4000)), threading.Event()

    def listen(moments: list[float]) -> list[float]:
        for moment in stream:
            moments.append(moment)
            if done.is_set():
                break
        return moments

    with ThreadPoolExecutor(1) as thread, closing(stream):
        heard = thread.submit(listen, [next(stream)])
        try:
            wait = usual(client, make)
        finally:
            done.set()
            moments = heard.result()
    return wait, max(later - earlier for earlier, later in itertools.pairwise(moments))


def figures(client: httpx.Client) -> Iterator[tuple[str, float]]:
    image = screen()
    png, jpeg = saved(image, "PNG"), saved(image.resize((4032, 3024)), "JPEG")
    prompts: dict[str, Maker] = {
        (screenshot := "A 1080p screenshot, PNG"): lambda: request(unseen(png), words(8)),
        "Text of 2,040 tokens": lambda: request(words(2040)),
        "12 megapixels, JPEG": lambda: request(unseen(jpeg), words(8)),
        "Text of 4,096 tokens": lambda: request(words(4096)),
    }
    wait_for(client)
    yield f"{screenshot} | First token, the first time", first_token(client, prompts[screenshot]())
    for name, make in prompts.items():
        yield f"{name} | First token", usual(client, make)
        if name == screenshot:
            yield f"{name} | Of that, reading and decoding the file", usual(client, make, counting)
    for name, make in prompts.items():
        wait, gap = beside_a_stream(client, make)
        yield f"{name} | First token beside a stream", wait
        yield f"{name} | That stream's longest gap", gap


def main(url: str = "http://127.0.0.1:8000") -> None:
    print("| Prompt | Figure | Time |\n| --- | --- | ---: |", flush=True)
    with httpx.Client(base_url=url, headers={"Content-Type": "application/json"}, timeout=120) as client:
        for name, seconds in figures(client):
            print(f"| {name} | {1000 * seconds:,.0f} ms |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
