"""Times images on a running server: the first token, and the gaps that they leave in another answer's stream.

python -m tools.measure_vision [URL]
"""

import base64
import itertools
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from io import BytesIO
from random import Random
from statistics import median

import httpx
from PIL import Image, ImageDraw

REPEATS = 7
_RNG = Random()  # no run meets another's cached prefixes


def request(*parts: object, max_tokens: int = 1) -> bytes:
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": max_tokens, "ignore_eos": True}
    return json.dumps(body | {"stream": True, "logprobs": max_tokens > 1}).encode()


def words(count: int) -> dict[str, str]:
    """Each digit is a token."""
    return {"type": "text", "text": "".join(_RNG.choices("0123456789", k=count))}


def picture(width: int, height: int, format: str) -> dict[str, object]:
    """A screen full of text."""
    image, file = Image.new("RGB", (width, height), (30, 30, 40)), BytesIO()
    for top in range(0, height, 22):
        line = " ".join(f"{_RNG.getrandbits(_RNG.randint(8, 32)):x}" for _ in range(_RNG.randint(1, width // 60)))
        ImageDraw.Draw(image).text((10, top), line, (200, _RNG.randint(120, 220), 160), font_size=16)
    image.save(file, format)
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"}}


def tokens(client: httpx.Client, body: bytes) -> Iterator[float]:
    """Yield when each event arrives that follows a step."""
    with client.stream("POST", "/v1/chat/completions", content=body) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {") and any(
                map(json.loads(line[6:])["choices"][0].get, ("finish_reason", "logprobs"))
            ):
                yield time.perf_counter()


def first_token(client: httpx.Client, body: bytes) -> float:
    sent, (first, *_) = time.perf_counter(), tokens(client, body)
    return first - sent


def beside_a_stream(client: httpx.Client, bodies: list[bytes]) -> tuple[float, float]:
    """Return the median wait for a first token, and the stream's longest gap."""
    moments, started, done = list[float](), threading.Event(), threading.Event()

    def listen() -> None:
        for moment in tokens(client, request(words(50), max_tokens=4000)):
            moments.append(moment)
            started.set()
            if done.is_set():
                return

    (listener := threading.Thread(target=listen)).start()
    started.wait(60)
    waits = [first_token(client, body) for body in bodies]
    done.set()
    listener.join()
    return median(waits), max(later - earlier for earlier, later in itertools.pairwise(moments))


PROMPTS: dict[str, Callable[[], bytes]] = {
    "Text of 2,040 tokens": lambda: request(words(2040)),
    "Text of 4,096 tokens": lambda: request(words(4096)),
    "A 1080p screenshot, PNG": lambda: request(picture(1920, 1080, "PNG"), words(8)),
    "12 megapixels, JPEG": lambda: request(picture(4032, 3024, "JPEG"), words(8)),
}


def main(url: str = "http://127.0.0.1:8000") -> None:
    print("| Prompt | First token | Beside a stream | That stream's longest gap |\n| --- | ---: | ---: | ---: |")
    with httpx.Client(base_url=url, headers={"Content-Type": "application/json"}, timeout=120) as client:
        for name, make in PROMPTS.items():
            bodies = [make() for _ in range(2 * REPEATS)]
            alone = median(first_token(client, body) for body in bodies[:REPEATS])
            figures = alone, *beside_a_stream(client, bodies[REPEATS:])
            print(f"| {name} | " + " | ".join(f"{1000 * each:,.0f} ms" for each in figures) + " |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
