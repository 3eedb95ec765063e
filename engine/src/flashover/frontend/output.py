"""What a caller gets back, whichever protocol carries it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from flashover.wire.steps import TokenScore

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    texts: dict[str, str] = field(default_factory=dict, compare=False, repr=False)  # each argument as it was written
    previewed: str = field(default="", compare=False, repr=False)  # the start of its JSON, if a stream has sent that


@dataclass(frozen=True)
class CallPiece:
    """More of the JSON of a call that is still being written. The whole call follows, unless it is cut short."""

    name: str
    json: str
    first: bool


def spell_json(value: object) -> str:
    """A call's preview and the whole call must be spelled alike."""
    return json.dumps(value, ensure_ascii=False)


@dataclass(kw_only=True)
class Output:
    """A whole answer or, in a stream, what is new in one."""

    index: int = 0  # which of the prompts it answers
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # a stop token is here, but not in the text
    logprobs: list[TokenScore] = field(default_factory=list)  # one for each token, when asked for
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    call_piece: CallPiece | None = field(default=None, repr=False)  # only in HTTP's streams; it follows `tool_calls`
    finish_reason: FinishReason | None = None  # set on the last piece
    cached_tokens: int = 0  # of the prompt, which were not computed again; set on the first piece
    prompt_logprobs: list[TokenScore] = field(default_factory=list)  # from the prompt's second token; likewise


def join(pieces: Iterable[Output], count: int) -> list[Output]:
    """Put together the `count` answers of a stream."""
    groups: list[list[Output]] = [[] for _ in range(count)]
    for piece in pieces:
        groups[piece.index].append(piece)
    return [
        Output(
            index=index,
            text="".join(piece.text for piece in group),
            token_ids=[token for piece in group for token in piece.token_ids],
            logprobs=[score for piece in group for score in piece.logprobs],
            reasoning="".join(piece.reasoning for piece in group),
            tool_calls=[call for piece in group for call in piece.tool_calls],
            finish_reason=group[-1].finish_reason,
            cached_tokens=group[0].cached_tokens,
            prompt_logprobs=group[0].prompt_logprobs,
        )
        for index, group in enumerate(groups)
    ]
