"""`flashover chat`, a terminal client for a running server."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import httpx
import typer
from rich.console import Console

from flashover.cli.attaching import attach, take_dropped
from flashover.spec.errors import FlashoverError, InvalidRequest

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's output must not drive the terminal


def chat(
    url: Annotated[str, typer.Option(help="The server's address.")] = "http://127.0.0.1:8000/v1",
    api_key: Annotated[str | None, typer.Option(help="The server's key, if it has one.")] = None,
    system_prompt: Annotated[str | None, typer.Option(help="Starts the conversation.")] = None,
    quick: Annotated[str | None, typer.Option("--quick", "-q", help="Send this one message, and exit.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(help="An image or a video for the first message.", metavar="FILE")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    reasoning_effort: Annotated[str | None, typer.Option(help="none, low, medium or high.")] = None,
) -> None:
    """Talk to a running server. Thinking is shown dimmed, on standard error."""
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1"
    headers = {b"Authorization": os.fsencode(f"Bearer {api_key.strip()}")} if api_key else {}
    files = list(map(attach, image or ()))
    messages: list[dict[str, Any]] = [{"role": "system", "content": system_prompt}] if system_prompt else []
    try:
        with httpx.Client(base_url=base, headers=headers, timeout=httpx.Timeout(None, connect=10)) as client:
            model = _model(_checked(client.get("/models")))
            body = {"model": model, "stream": True, "temperature": temperature, "reasoning_effort": reasoning_effort}
            interactive = quick is None and sys.stdin.isatty()
            for line in [quick] if quick is not None else _typed(model) if interactive else sys.stdin:
                if not (line.strip() or (files and quick is not None)):
                    continue
                try:
                    # Only a person's own typing may name a file to be sent.
                    dropped, text = take_dropped(line) if interactive else ([], line)
                    parts, files = [*files, *dropped, {"type": "text", "text": text.strip()}], []
                    question = {"role": "user", "content": parts if len(parts) > 1 else text.strip()}
                    messages += [question, _show(_deltas(client, body | {"messages": [*messages, question]}))]
                except (KeyboardInterrupt, InvalidRequest) as error:
                    if not interactive:
                        raise
                    print(f"\n{error}", file=sys.stderr)
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise FlashoverError(
            f"No answer from {base} ({error}). Start a server with `flashover serve`, or name another with --url."
        ) from None


def _model(response: httpx.Response) -> str:
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise FlashoverError(f"{response.url} answered, but not with a list of models. Check --url.") from None


def _typed(model: str) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    print(f"Talking to {model}. Drop an image here to send it. Ctrl-C stops an answer, and Ctrl-D leaves.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> ")
    print()


def _deltas(client: httpx.Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    # Escaped to ASCII, so that even undecodable input reaches the server, which says what is wrong with it.
    content, headers = json.dumps(body), {"Content-Type": "application/json"}
    with client.stream("POST", "/chat/completions", content=content, headers=headers) as response:
        unread = b""
        for data in _checked(response).iter_bytes():
            *lines, unread = (unread + data).split(b"\n")  # `iter_lines` would also split at U+2028 in a string
            for event in (json.loads(line[5:]) for line in lines if line.startswith(b"data: {")):
                if "error" in event:
                    raise FlashoverError(event["error"]["message"])
                yield from (choice["delta"] for choice in event["choices"])


def _show(deltas: Iterator[dict[str, Any]]) -> dict[str, str]:
    """Print the answer as it comes, and return it as a message."""
    aside = Console(stderr=True, highlight=False)
    reasoning = content = ""
    for delta in deltas:
        if thought := delta.get("reasoning_content"):
            reasoning += thought
            aside.out(_CONTROLS.sub("", thought), style="dim", end="")
        if text := delta.get("content"):
            if reasoning and not content:
                aside.out("\n")
            content += text
            print(_CONTROLS.sub("", text), end="", flush=True)
    print()
    return {"role": "assistant", "content": content, "reasoning_content": reasoning}


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    try:
        message = json.loads(response.read())["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{response.url} answered {response.status_code}. Check --url."
    raise (InvalidRequest if response.status_code == 400 else FlashoverError)(message)
