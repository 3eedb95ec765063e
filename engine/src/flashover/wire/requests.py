"""Messages between the server and the scheduler. Each request ends with one `Update` that has `finish` set, unless
it is aborted first."""

from typing import Literal

from msgspec import Struct

from flashover.wire.pictures import Picture
from flashover.wire.steps import Sampling, TokenScore

Finish = Literal["stop", "length", "failed"]


class Budget(Struct, frozen=True):
    """Thinking that is still open after `free` generated tokens is made to end with `closing`."""

    free: int
    closing: list[int]  # the last of these also ends thinking that stops by itself
    opener: int | None = None  # the prompt has not opened the thinking, and this does if it is the first token


class Steering(Struct, frozen=True):
    least: int = 0  # tokens before a stop token may come
    banned: list[list[int]] = []  # runs of tokens that are never completed
    budget: Budget | None = None


class Request(Struct, frozen=True):
    """The sender has checked that the prompt is not empty and that it fits the context along with `max_tokens`."""

    id: int
    prompt: list[int]
    max_tokens: int  # at least 1
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    score_prompt: bool = False
    grammar: bytes | None = None  # the address of the compiled grammar that the generated tokens must spell
    salt: str = ""  # requests share cached prefixes only if their salts are equal
    boundaries: list[int] = []  # rising positions at which a later prompt may part from this one: messages' starts
    user: str = ""  # requests of different users share no more than their first `common` tokens
    common: int = 0
    steering: Steering | None = None
    pictures: list[Picture] = []  # in order. The prompt does not end with one


class Submit(Struct, frozen=True, tag=True):
    requests: list[Request]


class Abort(Struct, frozen=True, tag=True):
    ids: list[int]  # those that have already finished are passed over


class Update(Struct, frozen=True, omit_defaults=True):
    id: int
    tokens: list[int] = []  # a stop token is included
    scores: list[TokenScore] = []  # one for each token, when the request asked for them
    prompt_scores: list[TokenScore] = []  # with the first token: one for each of the prompt's tokens but the first
    finish: Finish | None = None
    cached: int = 0  # with the first token: how many of the prompt's tokens were not computed again
    error: str = ""  # why it failed, unless its logits were not finite
    wants: list[bytes] = []  # the digests of pictures whose `Pixels` are needed. Such an update has nothing else


class Load(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    pages_used: int = 0
    pages_cached: int = 0  # held only for prefix reuse
    snapshots: int = 0
    reading: bool = False  # a step in flight has a part of a prompt
    host_cells: int = 0  # this and the next hold prefixes
    disk_cells: int = 0
    unwritten: int = 0  # 0 once the disk has all that it is to get
    evictions: int = 0  # this and the rest count from the start
    parked: int = 0
    fetched_tokens: int = 0  # whose keys came from host memory
    loaded_tokens: int = 0  # whose keys came to host memory from the disk
    prompt_tokens: int = 0
    cached_tokens: int = 0
    rounds: int = 0  # rows that verified drafts
    drafted: int = 0
    accepted: int = 0
    read_tokens: int = 0  # of prompts, counted as each step ends. Cached and recomputed ones are left out
    read_seconds: float = 0.0  # that those steps took


class Updates(Struct, frozen=True, tag=True):
    """Sent when a step ends or the load changes."""

    updates: list[Update]
    load: Load
