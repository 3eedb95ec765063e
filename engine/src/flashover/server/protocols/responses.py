"""The requests of OpenAI's Responses API, as conversations."""

import base64
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar, Literal

import msgspec
from pydantic import Field

from flashover.frontend.attachments import Part, as_content, only_text, read_attachment
from flashover.frontend.conversation import Conversation, join_parts
from flashover.frontend.params import SamplingParams
from flashover.server.protocols.base import Chatting, Generating, Json, function, read_format
from flashover.server.protocols.recall import recall
from flashover.server.protocols.spellings import UNSUPPORTED, Unsupported
from flashover.server.store import Store
from flashover.spec.errors import InvalidRequest

_PACKED = "flashover-1:"  # then the thinking or a summary in base64, in `encrypted_content`
_SUMMARISE = (
    "The conversation so far is about to be replaced by your summary of it, and only my own messages will be kept. "
    "Write that summary now: the goal, what has been done and found, the decisions made, and what is left to do. Keep "
    "the names, paths and figures that further work needs. Write nothing else."
)
_SUMMARY = "The rest of our conversation so far has been replaced by this summary:"
_FREEFORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ResponsesBody(Generating, Chatting):
    unsupported: ClassVar[Unsupported] = {
        **UNSUPPORTED,
        "conversation": ((), "Use previous_response_id."),
        "prompt": ((), "Send the prompt as instructions and input."),
        "background": ((False,), "Use stream."),
    }

    input: Any = Field(None, description="Text, or a list of items.", examples=["Hello!"])
    previous_response_id: str | None = None
    store: bool | None = None
    max_tool_calls: int | None = None  # it bounds only tools that run at OpenAI
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning: Json | None = None
    text: Json | None = None
    include: list[Any] | None = None
    metadata: Json | None = None

    @property
    def items(self) -> list[Any]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not isinstance(items, list | None) or not (items or self.instructions or self.previous_response_id):
            raise InvalidRequest("input must be a string, or a list of at least one item.")
        return items or []

    def recall(self, store: Store) -> list[bytes]:
        """Make the input the whole conversation, and return its items as JSON. Call it before anything else."""
        given = recall(store, self.previous_response_id, self.items)
        self.input = list(map(msgspec.json.decode, given))
        return given

    @cached_property
    def callable_tools(self) -> dict[str, Json]:
        """By the name that the model sees. Tools that run at OpenAI, which agents offer unasked, are passed over."""
        found, entries = {}, list(self.tools or ())
        for item in self.items:
            match item:
                case {"type": "additional_tools", "tools": list(more)}:
                    entries += more
        for index, entry in enumerate(entries):
            match entry:
                case {"type": "namespace", "name": str(namespace), "tools": list(tools)}:
                    pass
                case _:
                    namespace, tools = "", [entry]
            for tool in tools:
                match tool:
                    case {"type": "function" | "custom", "name": str()}:
                        found[_full_name(tool | {"namespace": namespace})] = tool | {"namespace": namespace}
                    case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                        pass
                    case _:
                        raise InvalidRequest(f'tools[{index}] must have the form {{"type": "function", "name": ...}}.')
        return found

    def conversation(self) -> Conversation:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self.items):
            _add_item(messages, item, f"input[{index}]")
        tools = [_as_function(name, tool) for name, tool in self.callable_tools.items()]
        variables = self._variables((self.reasoning or {}).get("effort"))
        return Conversation(
            messages, tools, _choice(self.tool_choice), self.parallel_tool_calls is not False, variables
        )

    def params(self) -> SamplingParams:
        if "message.output_text.logprobs" in (self.include or ()):
            raise InvalidRequest("This server does not support logprobs in include. Use /v1/chat/completions.")
        schema = read_format((self.text or {}).get("format"), "text.format")
        return self._params(max_tokens=self.max_output_tokens, json_schema=schema)


class CompactBody(ResponsesBody):
    model: str
    stream: Literal[False] | None = None

    def conversation(self) -> Conversation:
        messages = [*super().conversation().messages, {"role": "user", "content": _SUMMARISE}]
        return Conversation(messages, variables=self._variables("none"))


def pack(text: str) -> str:
    return _PACKED + base64.b64encode(text.encode()).decode()


def _unpack(item: Json) -> str | None:
    if isinstance(packed := item.get("encrypted_content"), str) and packed.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return None


def _full_name(tool: Json) -> str:
    return f"{tool['namespace']}.{tool['name']}" if tool.get("namespace") else str(tool["name"])


def _as_function(name: str, tool: Json) -> Json:
    """A custom tool takes free text, which the model gives as the one parameter of a function."""
    if tool["type"] == "function":
        return function(name, tool.get("description"), tool.get("parameters"), tool.get("strict"))
    description = str(tool.get("description") or "")
    match tool.get("format"):
        case {"definition": str(grammar)}:
            description += f"\nThe input follows this grammar:\n{grammar}"
    return function(name, description, _FREEFORM)


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "function" | "custom", "name": str()}:
            return function(_full_name(choice), None, None)
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(_choice, tools))}}
    return choice


def _add_item(messages: list[Json], item: Any, where: str) -> None:
    """The thinking, text and calls of one turn are separate items, and become one message."""

    def turn(new: bool = False) -> Json:
        if new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    match item:
        case {"type": "reasoning"}:
            turn(new=True)["reasoning_content"] = _thinking(item, where)
        case {"type": "function_call", "name": str()} | {"type": "custom_tool_call", "name": str()}:
            arguments = item.get("arguments") if item["type"] == "function_call" else {"input": item.get("input")}
            call = {"id": item.get("call_id"), "function": {"name": _full_name(item), "arguments": arguments}}
            turn()["tool_calls"].append(call)
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            result = {"role": "tool", "tool_call_id": item.get("call_id"), "status": item.get("status")}
            returned = as_content(_parts(item.get("output") or "", f"{where}.output"))
            messages.append(result | {"content": returned, "is_error": item.get("is_error")})
        case {"role": "assistant", "content": content}:
            turn()["content"] += as_content(_parts(content, f"{where}.content"))
        case {"role": "user" | "system" | "developer" as role, "content": content}:
            messages.append({"role": role, "content": as_content(_parts(content, f"{where}.content"))})
        case {"type": "compaction"} if (summary := _unpack(item)) is not None:
            messages.append({"role": "user", "content": join_parts([_SUMMARY, summary])})
        case {"type": "compaction"}:
            raise InvalidRequest(f"{where} is a summary that only OpenAI can read. Send the turns that it stands for.")
        case {"type": str(kind)} if kind not in ("message", "function_call", "custom_tool_call", "item_reference"):
            pass  # the work of a tool that this server does not offer, or a note of OpenAI's own
        case _:
            raise InvalidRequest(f"{where} must be a message, reasoning, a tool's call or a tool's output.")


def _parts(content: object, where: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise InvalidRequest(f"{where} must be a string or a list of parts.")
    parts: list[Part] = []
    for index, part in enumerate(content):
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                parts.append(text)
            case {"type": str(kind)} if not kind.endswith("text"):
                parts.append(read_attachment(part, f"{where}[{index}]"))
            case _:
                raise InvalidRequest(f'{where}[{index}] must have the form {{"type": "input_text", "text": "..."}}.')
    return parts


def _thinking(item: Json, where: str) -> str:
    if (text := _unpack(item)) is not None:
        return text
    field = "content" if item.get("content") else "summary"
    return join_parts(only_text(_parts(item.get(field) or "", f"{where}.{field}")))
