"""Anthropic's Messages API: its requests as conversations, and outputs as its content blocks."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from flashover.frontend import request_limits
from flashover.frontend.attachments import Part, as_content, only_text, read_attachment
from flashover.frontend.choice import Choice
from flashover.frontend.conversation import Conversation, join_parts
from flashover.frontend.output import Output
from flashover.frontend.params import SamplingParams
from flashover.server.protocols.base import Chatting, Encoder, Generating, Json, function, in_order, new_id, read_format
from flashover.server.protocols.spellings import effort_of
from flashover.spec.errors import InvalidRequest

_BILLING = "x-anthropic-billing-header:"  # it changes with every request, and would spoil every cached prefix
_SIGNATURE = "unsigned"  # some clients drop thinking that has none. What comes back is not checked
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class CountBody(Chatting):
    messages: list[Any] = Field(examples=[[{"role": "user", "content": "Hello!"}]])
    system: Any = Field(None, description="Text, or a list of text blocks.")
    tools: list[Any] | None = None
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: Json | None = None

    def conversation(self) -> Conversation:
        if not self.messages:
            raise InvalidRequest("messages must be a list of at least one message.")
        request_limits.check_count("messages", self.messages, request_limits.MESSAGES)
        texts = only_text(_parts(self.system or [], "system"))
        system = join_parts(map(_without_billing, texts))
        messages = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += _read_message(message, f"messages[{index}]")
        tools = [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools or ())]
        parallel = (self.tool_choice or {}).get("disable_parallel_tool_use") is not True
        continued = messages[-1]["role"] == "assistant"
        if (variables := self._variables(self._effort()))["reasoning_effort"] is None:
            variables.setdefault("enable_thinking", True)  # whatever the server's default is
        return Conversation(messages, tools, self._choice(), parallel, variables, continued)

    def _choice(self) -> str | Json:
        match self.tool_choice or {"type": "auto"}:
            case {"type": "auto" | "none" as mode}:
                return str(mode)
            case {"type": "any"}:
                return "required"
            case {"type": "tool", "name": str(name)}:
                return function(name, None, None)
        raise InvalidRequest('The type of tool_choice must be "auto", "any", "none", or "tool" along with a name.')

    def _effort(self) -> object:
        """As at Anthropic, there is no thinking unless it is asked for."""
        effort = (self.output_config or {}).get("effort")
        match self.thinking or {"type": "disabled"}:
            case {"type": "disabled"}:
                return "none"
            case {"type": "enabled", "budget_tokens": int(budget)}:
                return effort or effort_of(budget)
            case {"type": "enabled" | "adaptive" | "between_tools"}:
                return effort
        raise InvalidRequest('The type of thinking must be "enabled", "adaptive" or "disabled".')


class MessagesBody(Generating, CountBody):
    max_tokens: int = Field(ge=1)
    stop_sequences: list[Any] | None = None
    output_format: Json | None = None

    def params(self) -> SamplingParams:
        given = (self.output_config or {}).get("format") or self.output_format
        schema = read_format(given, "output_config.format")
        return self._params(max_tokens=self.max_tokens, stop=self.stop_sequences, json_schema=schema)


def _blocks(content: object, where: str) -> list[tuple[Any, str]]:
    if isinstance(content, str):
        return [({"type": "text", "text": content}, where)]
    if not isinstance(content, list):
        raise InvalidRequest(f"{where} must be a string or a list of blocks.")
    return [(block, f"{where}[{index}]") for index, block in enumerate(content)]


def _parts(content: object, where: str, from_tool: bool = False) -> list[Part]:
    return [part for block, place in _blocks(content, where) for part in _read_block(block, place, from_tool)]


def _read_block(block: Any, where: str, from_tool: bool = False) -> list[Part]:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return [text]
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [name]
        case {"type": "search_result", "content": list(content)}:
            return _parts(content, f"{where}.content")
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return _parts(content, f"{where}.source.content", from_tool)
        case {"type": str(kind)} if kind in ("image", "document") or (from_tool and kind != "text"):
            return [read_attachment(block, where)]
    raise InvalidRequest(f"{where} is not a block that this server reads here. Send text, thinking and tool blocks.")


def _without_billing(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text


def _read_message(message: object, where: str) -> list[Json]:
    """A user's message becomes its tools' results, and then whatever the user said."""
    match message:
        case {"role": "user" | "assistant" | "system" as role, "content": content}:
            pass
        case _:
            raise InvalidRequest(f'{where} must have content, and the role "user" or "assistant".')
    parts, thoughts, calls, results = list[Part](), [], [], []
    for block, place in _blocks(content, f"{where}.content"):
        match role, block:
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case "assistant", {"type": "redacted_thinking"}:
                pass
            case "assistant", {"type": "tool_use", "name": str(name)}:
                calls.append({"id": block.get("id"), "function": {"name": name, "arguments": block.get("input")}})
            case "assistant", {"type": str(kind)} if kind.endswith(("_tool_use", "_tool_result")):
                pass  # a tool that ran at Anthropic, earlier in the session
            case "user", {"type": "tool_result"}:
                returned = _parts(block.get("content") or "", f"{place}.content", from_tool=True)
                result = {"role": "tool", "tool_call_id": block.get("tool_use_id"), "is_error": block.get("is_error")}
                results.append(result | {"content": as_content(returned)})
            case _:
                parts += _read_block(block, place)
    said = {"role": role, "content": as_content(parts)}
    if role == "assistant":
        return [said | {"reasoning_content": join_parts(thoughts), "tool_calls": calls}]
    return results + ([said] if parts or not results else [])


def _read_tool(tool: object, where: str) -> Json:
    match tool:
        case {"name": str(name), "input_schema": dict(schema), **rest}:
            return function(name, rest.get("description"), schema, rest.get("strict"))
    raise InvalidRequest(f"{where} needs a name and an input_schema. Anthropic's built-in tools do not run here.")


class MessagesEncoder(Encoder):
    def __init__(self, choices: list[Choice], model: str) -> None:
        super().__init__(choices)
        self._message = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._started, self._index = False, -1
        self._open: str | None = None  # the type of the block that is being written

    def whole(self, outputs: list[Output]) -> Json:
        (output,) = outputs
        content: list[Json] = []
        if output.reasoning:
            content.append({"type": "thinking", "thinking": output.reasoning, "signature": _SIGNATURE})
        if output.text:
            content.append({"type": "text", "text": output.text})
        content += [_tool_use(call.name, call.arguments) for call in output.tool_calls]
        return self._message | {"content": content, "usage": self._usage()} | self._stop(output)

    def events(self, output: Output) -> Iterator[Json]:
        yield from self._start()  # not sooner, because only the first token says how much of the prompt was cached
        if output.reasoning:
            yield from self._enter({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta("thinking_delta", thinking=output.reasoning)
        for part in in_order(output):
            if isinstance(part, str):
                yield from self._enter({"type": "text", "text": ""})
                yield self._delta("text_delta", text=part)
                continue
            if part.first:
                yield from self._enter(_tool_use(part.name, {}))
            yield self._delta("input_json_delta", partial_json=part.json)
            if part.whole:
                yield from self._leave()
        if output.finish_reason:
            yield from self._leave()
            yield {"type": "message_delta", "delta": self._stop(output), "usage": self._usage()}
            yield {"type": "message_stop"}

    def waiting(self) -> Iterator[Json]:
        yield from self._start()
        yield {"type": "ping"}

    def _start(self) -> Iterator[Json]:
        if not self._started:
            self._started = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
            yield {"type": "message_start", "message": self._message | empty}

    def _enter(self, block: Json) -> Iterator[Json]:
        if self._open != block["type"]:
            yield from self._leave()
            self._open, self._index = block["type"], self._index + 1
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _leave(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open:
            self._open = None
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}

    def _stop(self, output: Output) -> Json:
        sequence = self.choices[0].stops.match if output.finish_reason == "stop" else None
        reason = "stop_sequence" if sequence else _STOP_REASONS[output.finish_reason or "stop"]
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Here, unlike at OpenAI, the input does not include what was cached."""
        (choice,) = self.choices
        return {
            "input_tokens": len(choice.request.prompt) - choice.cached,
            "cache_read_input_tokens": choice.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": choice.generated,
        }


def _tool_use(name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}
