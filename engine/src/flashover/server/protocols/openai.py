"""OpenAI's two completion routes: their requests, and outputs in their form. vLLM's routes for tokens are here too."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import Field

from flashover.frontend import request_limits
from flashover.frontend.choice import Choice
from flashover.frontend.conversation import Conversation
from flashover.frontend.output import Output, ToolCall, spell_json
from flashover.frontend.params import SamplingParams
from flashover.frontend.tokenizer import Detokenizer, Tokenizer
from flashover.server.protocols.base import Body, CallPart, Chatting, Encoder, Generating, Json, in_order, new_id
from flashover.spec.errors import InvalidRequest
from flashover.wire.steps import TokenScore

COMPLETION_TOKENS = 16  # OpenAI's default for a plain completion

_HELLO = [[{"role": "user", "content": "Hello!"}]]


class _Completing(Generating):
    n: int | None = Field(None, ge=1, le=request_limits.CHOICES)
    stream_options: dict[str, bool | None] | None = None
    return_token_ids: bool | None = None
    echo: bool | None = None
    prompt_logprobs: int | None = None

    def _params(self, json_schema: Json | None = None, **own: Any) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs cannot be streamed. Set stream to false.")
        return super()._params(json_schema, prompt_logprobs=self.prompt_logprobs, **own)


class CompletionBody(_Completing):
    prompt: Any = Field(description="Text, token ids, or a list of either.", examples=["Once"])
    max_tokens: int | None = None
    logprobs: int | None = None

    def params(self) -> SamplingParams:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequest("max_tokens is 0, which needs echo. Ask for at least one token, or set echo.")
        return self._params(max_tokens=self.max_tokens, logprobs=self.logprobs)


class _Messages(Chatting):
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def _conversation(self, messages: list[Any]) -> Conversation:
        variables, continued = self._variables(self.reasoning_effort), bool(self.continue_final_message)
        if self.add_generation_prompt is False and not continued:
            variables["add_generation_prompt"] = False
        parallel = self.parallel_tool_calls is not False
        return Conversation(messages, self.tools, self.tool_choice, parallel, variables, continued)


class ChatBody(_Completing, _Messages):
    messages: list[Any] = Field(examples=_HELLO)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=request_limits.LOGPROBS)

    def conversation(self) -> Conversation:
        return self._conversation(self.messages)

    def params(self) -> SamplingParams:
        if self.echo:
            raise InvalidRequest("This server does not support echo in a chat. Use /v1/completions.")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs. Set logprobs to true.")
        alternatives = (self.top_logprobs or 0) if self.logprobs else None
        return self._params(max_tokens=self.max_completion_tokens or self.max_tokens, logprobs=alternatives)


class TokenizeBody(_Messages):
    prompt: str | None = None
    messages: list[Any] | None = Field(None, examples=_HELLO)
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def conversation(self) -> Conversation:
        if self.messages is None:
            raise InvalidRequest("Give either prompt or messages.")
        return self._conversation(self.messages)


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)


LEAST_LOGPROB = -9999.0  # JSON has no infinity


class _ChoicesEncoder(Encoder):
    """Each kind turns a whole answer, or a piece of one, into a choice."""

    last_words = b"data: [DONE]\n\n"
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, choices: list[Choice], model: str, body: ChatBody | CompletionBody, tokenizer: Tokenizer
    ) -> None:
        super().__init__(choices)
        self._tokenizer, self._n, self._with_ids = tokenizer, body.n or 1, body.return_token_ids
        self._envelope = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        options = body.stream_options or {}
        self._with_usage, self._running_usage = options.get("include_usage"), options.get("continuous_usage_stats")

    def whole(self, outputs: list[Output]) -> Json:
        choices = [self._whole(output) | self._ids(output) for output in outputs]
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def events(self, output: Output) -> Iterator[Json]:
        """As at OpenAI, the chunk with the finish reason adds nothing. Some clients do not read what it holds."""
        if output.finish_reason and self._says_something(output):
            unfinished = replace(output, finish_reason=None)
            yield self._event(self._chunk(unfinished) | self._ids(unfinished))
            output = Output(index=output.index, finish_reason=output.finish_reason)
        yield self._event(self._chunk(output) | self._ids(output))

    def ending(self) -> Iterator[Json]:
        if self._with_usage:
            yield self._event() | {"usage": self._usage()}

    @abstractmethod
    def _whole(self, output: Output) -> Json: ...

    @abstractmethod
    def _chunk(self, output: Output) -> Json: ...

    def _says_something(self, output: Output) -> bool:
        return bool(output.text or output.reasoning or output.tool_calls or output.call_piece)

    def _event(self, *choices: Json) -> Json:
        usage = {"usage": self._usage() if self._running_usage else None} if self._with_usage else {}
        return self._envelope | {"object": self.chunk_object, "choices": choices} | usage

    def _ids(self, output: Output) -> Json:
        return {"token_ids": output.token_ids} if self._with_ids else {}

    def _prompt_logprobs(self, output: Output) -> Json:
        """In vLLM's form: for each token but the first, the token itself and then the likeliest, by their ids."""
        choice = self.choices[output.index]
        if choice.params.prompt_logprobs is None:
            return {}
        tables: list[Json | None] = [None]
        for token, score in zip(choice.request.prompt[1:], output.prompt_logprobs, strict=True):
            ranked = [(token, score.logprob, score.rank), *((*other, rank) for rank, other in enumerate(score.top, 1))]
            tables.append({str(each[0]): self._ranked(*each) for each in ranked})
        return {"prompt_logprobs": tables}

    def _ranked(self, token: int, logprob: float, rank: int) -> Json:
        text = self._tokenizer.spell(token).decode(errors="replace")
        return {"logprob": max(logprob, LEAST_LOGPROB), "rank": rank, "decoded_token": text}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self._n]
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        generated = sum(choice.generated for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached for choice in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(choice.thought for choice in self.choices)},
        }


class ChatEncoder(_ChoicesEncoder):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, choices: list[Choice], model: str, body: ChatBody, tokenizer: Tokenizer) -> None:
        super().__init__(choices, model, body, tokenizer)
        self._logprobs, self._unopened = body.logprobs, set(range(len(choices)))
        self._calls: Counter[int] = Counter()

    def whole(self, outputs: list[Output]) -> Json:
        return super().whole(outputs) | self._prompt_logprobs(outputs[0])

    def events(self, output: Output) -> Iterator[Json]:
        if output.index in self._unopened:  # benchmarks time the first event, so the role waits for the first token
            self._unopened.remove(output.index)
            role = {"role": "assistant", "content": ""}
            yield self._event({"index": output.index, "delta": role, "logprobs": None, "finish_reason": None})
        yield from super().events(output)

    def _whole(self, output: Output) -> Json:
        message: Json = {"role": "assistant", "content": output.text, "refusal": None}
        message["reasoning_content"] = message["reasoning"] = output.reasoning or None
        if output.tool_calls:
            message |= {"content": output.text or None, "tool_calls": [_call(call) for call in output.tool_calls]}
        return self._choice(output) | {"message": message}

    def _chunk(self, output: Output) -> Json:
        delta: Json = {"content": output.text} if output.text else {}
        if output.reasoning:
            delta["reasoning_content"] = delta["reasoning"] = output.reasoning
        if calls := [self._part(output.index, part) for part in in_order(output) if isinstance(part, CallPart)]:
            delta["tool_calls"] = calls
        return self._choice(output) | {"delta": delta}

    def _part(self, index: int, part: CallPart) -> Json:
        self._calls[index] += part.first
        heading = {"id": new_id("call_"), "type": "function"} if part.first else {}
        function = {"name": part.name} if part.first else {}
        return {"index": self._calls[index] - 1, **heading, "function": function | {"arguments": part.json}}

    def _choice(self, output: Output) -> Json:
        logprobs = None
        if self._logprobs:
            content = [
                self._entry(token, score.logprob) | {"top_logprobs": [self._entry(*other) for other in score.top]}
                for token, score in zip(output.token_ids, output.logprobs, strict=True)
            ]
            logprobs = {"content": content, "refusal": None}
        return {"index": output.index, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self._tokenizer.spell(token)
        text = spelling.decode(errors="replace")
        return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(spelling)}


class CompletionEncoder(_ChoicesEncoder):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, choices: list[Choice], model: str, body: CompletionBody, tokenizer: Tokenizer) -> None:
        super().__init__(choices, model, body, tokenizer)
        self._logprobs, self.slow = body.logprobs is not None, bool(body.echo)
        self._to_echo = set(range(len(choices)) if body.echo else ())
        self._offsets = [0] * len(choices)
        self._readers = [Detokenizer(tokenizer, choice.params.skip_special_tokens) for choice in choices]

    def _whole(self, output: Output) -> Json:
        index, choice = output.index, self.choices[output.index]
        text, tokens, scores = output.text, output.token_ids, list[TokenScore | None](output.logprobs)
        pieces = [self._readers[index].feed(token) for token in tokens] if self._logprobs else []
        if index in self._to_echo:
            self._to_echo.remove(index)
            self.slow = bool(self._to_echo)
            reader = Detokenizer(self._tokenizer, skip_special_tokens=False)
            echoed = [reader.feed(token) for token in choice.request.prompt]
            echoed[-1] += reader.flush()
            text, tokens, pieces = "".join(echoed) + text, choice.request.prompt + tokens, echoed + pieces
            scores = [None, *choice.prompt_scores, *scores]
        logprobs = self._table(index, tokens, scores, pieces) if self._logprobs else None
        whole = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}
        return whole | self._prompt_logprobs(output)

    _chunk = _whole

    def _says_something(self, output: Output) -> bool:
        return bool(output.text) or output.index in self._to_echo

    def _table(self, index: int, tokens: list[int], scores: list[TokenScore | None], pieces: list[str]) -> Json:
        """`pieces` holds the text that each token added."""
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, score, piece in zip(tokens, scores, pieces, strict=True):
            top = None
            if score is not None:
                alternatives = [*score.top, (token, score.logprob)]  # OpenAI always lists the token itself
                top = {self._name(other): max(logprob, LEAST_LOGPROB) for other, logprob in alternatives}
            table["tokens"].append(self._name(token))
            table["token_logprobs"].append(top and top[self._name(token)])
            table["top_logprobs"].append(top)
            table["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(piece)
        return table

    def _name(self, token: int) -> str:
        """Parts of characters are spelled out, or they would all be the same key."""
        spelling = self._tokenizer.spell(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": spell_json(call.arguments)}
    return {"id": new_id("call_"), "type": "function", "function": function}
