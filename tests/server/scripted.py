"""The routes in front of a scripted scheduler, for replies that a real model cannot be made to give."""

import socket
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import uvicorn

from flashover import SamplingParams
from flashover.checkpoint.opening import DEMO, open_checkpoint
from flashover.frontend.client import Client
from flashover.frontend.frontend import Frontend
from flashover.frontend.grammar_pool import Grammars
from flashover.frontend.template import ChatTemplate
from flashover.frontend.tokenizer import Tokenizer
from flashover.launch.serve import KEEP_ALIVE
from flashover.wire.grammars import Vocabulary
from flashover.wire.pictures import Pixels
from flashover.wire.requests import Load, Submit, Update, Updates
from flashover.wire.steps import Limits, TokenScore

TOKENIZER = Tokenizer(DEMO)
CENSUS = open_checkpoint("demo").census
VOCABULARY = CENSUS.config.vocabulary + 10  # as real models pad theirs, and not to a whole word
GRAMMARS = Grammars(Vocabulary(TOKENIZER.as_json(), VOCABULARY))  # its processes end with this one
END, END_OF_TEXT = TOKENIZER.encode("<|im_end|><|endoftext|>")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
ASK = {
    "model": "toy",
    "messages": [{"role": "user", "content": "Rain?"}],
    "tools": [{"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}],
}
CALLS = "Two cities.\n</think>\n\n" + "\n".join(
    f"<tool_call>\n<function=forecast>\n<parameter=city>\n{city}\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
    for city in ("Tromsø", "1770")
)
ARGUMENTS = [{"city": "Tromsø", "days": 3}, {"city": "1770", "days": 3}]


def scores(tokens):
    return [TokenScore(-token / 100, [(token, -token / 100)]) for token in tokens]


@cache
def compiled(template):
    """Compiling a template takes longer than most of these tests."""
    return ChatTemplate(template)


class Script:
    """Stands in for the channel to the scheduler. While `held`, it answers only when told to."""

    def __init__(self, template=DEMO):
        self.client, self.template = Client(self), compiled(template)
        self.text, self.finish, self.prompt, self.request = "", "stop", None, None
        self.pixels = []
        self.tokens = None  # in place of the text
        self.burst, self.cached, self.held, self.aborted = 1, 0, False, []

    def send(self, message):
        if isinstance(message, Pixels):
            self.pixels.append(message)
            return
        if not isinstance(message, Submit):
            self.aborted += message.ids
            return
        for request in message.requests:
            self.prompt = b"".join(map(TOKENIZER.spell, request.prompt)).decode(errors="replace")
            self.request = request
        if not self.held:
            threading.Thread(target=self.answer, args=message.requests).start()

    def answer(self, *requests):
        tokens = (self.tokens or TOKENIZER.encode(self.text)) + [END] * (self.finish == "stop")
        bursts = [tokens[start : start + self.burst] for start in range(0, len(tokens), self.burst)] or [[]]
        for request in requests:
            scored = request.sampling.logprobs is not None
            updates = [
                Update(
                    request.id,
                    burst,
                    scores(burst) if scored else [],
                    scores(request.prompt[1:]) if request.score_prompt and not index else [],
                    self.finish if index == len(bursts) - 1 else None,
                    0 if index else self.cached,
                )
                for index, burst in enumerate(bursts)
            ]
            self.client.dispatch(Updates(updates, Load()))

    def close(self):
        self.held = True

    def frontend(self, eyes=None):
        limits = Limits(slots=1, pages=64, page_size=64, max_model_len=4096, step_tokens=64)
        frontend = Frontend(
            self.client, limits, TOKENIZER, self.template, CENSUS, SamplingParams(), frozenset({END}), GRAMMARS
        )
        return replace(frontend, eyes=eyes) if eyes else frontend


@contextmanager
def listening(api):
    """Yield the address of the routes, on a free port of the loopback interface."""
    times = {"timeout_keep_alive": KEEP_ALIVE, "timeout_graceful_shutdown": 5}
    server = uvicorn.Server(uvicorn.Config(api.app, log_config=None, access_log=False, **times))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
