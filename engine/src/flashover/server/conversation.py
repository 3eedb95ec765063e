"""The one form of a conversation, into which every protocol is translated. Messages and tools have OpenAI's shape.

The functions here check it, and adapt what agents really send to what the chat template accepts.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flashover.server import limits
from flashover.server.calls import Schemas
from flashover.spec.errors import InvalidRequest

Objects = Sequence[Mapping[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_NEAREST_EFFORT = {
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "xhigh",
    "xhigh": "xhigh",
    "max": "xhigh",
}


@dataclass(frozen=True)
class Conversation:
    messages: Objects
    tools: Objects | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_calls: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)  # the template's
    continued: bool = False  # the last message is the assistant's, and the answer goes on from its end


@dataclass(frozen=True)
class Offer:
    """The tools that the model may call, and how."""

    schemas: Schemas
    strict: frozenset[str] = frozenset()  # the tools whose arguments must fit their schemas
    required: bool = False
    narrowed: bool = False  # the prompt lists other tools too
    parallel: bool = True


def read_messages(messages: Objects) -> list[dict[str, Any]]:
    """The template allows one system message, at the start, and needs a user's. System messages at the start are
    joined, and a later one becomes a user's turn, so that the earlier prompt stays a prefix."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequest("messages must be a list of at least one message.")
    limits.check_count("messages", messages, limits.MESSAGES)
    limits.check_json("messages", messages)
    conversation = [_read_message(given, f"messages[{index}]") for index, given in enumerate(messages)]
    leading = next((index for index, message in enumerate(conversation) if message["role"] != "system"), None)
    system, rest = conversation[:leading], conversation[leading:] if leading is not None else []
    if system:
        system = [system[0] | {"content": "\n\n".join(message["content"] for message in system)}]
    rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]
    if not rest:
        return [system[0] | {"role": "user"}]
    if not any(message["role"] == "user" for message in rest):  # as after an agent has compacted its history
        rest.insert(0, {"role": "user", "content": ""})
    return system + rest


def read_offer(conversation: Conversation) -> Offer:
    functions = _read_functions(conversation.tools or ())
    mode, names = _read_choice(conversation.tool_choice)
    for name in names or ():
        if name not in functions:
            raise InvalidRequest(f"tool_choice names {name!r}, which is not in tools. Add it, or name another.")
    chosen = {} if mode == "none" else functions if names is None else {name: functions[name] for name in names}
    if mode in ("required", "named") and not chosen:
        raise InvalidRequest("tool_choice asks for a call, but there is no tool to call. Offer one in tools.")
    return Offer(
        schemas={name: function.get("parameters") or {} for name, function in chosen.items()},
        strict=frozenset(name for name, function in chosen.items() if function.get("strict") is True),
        required=mode in ("required", "named"),
        narrowed=0 < len(chosen) < len(functions),
        parallel=conversation.parallel_calls and mode != "named",
    )


def _read_functions(tools: Objects) -> dict[str, Mapping[str, Any]]:
    if not isinstance(tools, list | tuple):
        raise InvalidRequest("tools must be a list.")
    limits.check_count("tools", tools, limits.TOOLS)
    functions: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(tools):
        limits.check_schema(f"tools[{index}]", tool, wrapping=2)
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name:
                if name != name.strip() or set(name) & set("<>\n"):
                    raise InvalidRequest(f"The name of tools[{index}] cannot be called. Use letters, digits, _ and -.")
                if not isinstance(function.get("parameters") or {}, Mapping):
                    raise InvalidRequest(f"The parameters of tools[{index}] must be a JSON schema, as an object.")
                functions[name] = function
            case _:
                raise InvalidRequest(
                    f'tools[{index}] must have the form {{"type": "function", "function": {{"name": ...}}}}. '
                    "No other type of tool is supported."
                )
    return functions


def _read_choice(choice: object) -> tuple[str, list[str] | None]:
    """Return the mode, and the tools that it is limited to."""
    match choice:
        case None | "auto" | "none" | "required":
            return str(choice or "auto"), None
        case {"type": "function", "function": {"name": str(name)}}:
            return "named", [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            each = [_read_choice(tool)[1] for tool in tools]
            return mode, [name for names in each for name in names or ()]
    raise InvalidRequest('tool_choice must be "auto", "none", "required", one function or a set of allowed tools.')


def unreadable(where: str, kind: str) -> InvalidRequest:
    return InvalidRequest(
        f"{where} is of type {kind!r}, but this server runs the language model only and cannot "
        "read an image, video, audio or a file. Send text alone."
    )


def left_out(kind: str) -> str:
    """What stands for a picture in a tool's result. A refusal would end the agent's session, since it is sent again
    with every later turn."""
    return f"[The tool's {kind} was left out: this model reads only text.]"


def read_variables(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the template's variables, with `reasoning_effort` as the nearest level that it knows."""
    try:
        variables = dict(given)
    except (TypeError, ValueError):
        raise InvalidRequest("chat_template_kwargs must be an object, which gives each variable its value.") from None
    if (thinking := variables.get("enable_thinking")) is None:
        variables.pop("enable_thinking", None)
    elif not isinstance(thinking, bool):
        raise InvalidRequest(f"enable_thinking is {thinking!r}, but must be true or false, without quotes.")
    effort = variables.pop("reasoning_effort", None)
    if effort is None:
        return variables
    if effort == "none":
        return {"enable_thinking": False} | variables
    if not isinstance(effort, str) or effort not in _NEAREST_EFFORT:
        raise InvalidRequest(f"reasoning_effort is {effort!r}, but must be one of none, {', '.join(_NEAREST_EFFORT)}.")
    return variables | {"reasoning_effort": _NEAREST_EFFORT[effort]}


def _read_message(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise InvalidRequest(f"{where} must be an object whose role is one of {', '.join(_ROLES)}.")
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    if "audio" in message:
        raise InvalidRequest(f"{where} holds audio, but this server reads only text. Remove the audio.")
    if "content" not in message and message["role"] != "assistant":
        raise InvalidRequest(f"{where} has no content. Only an assistant's message may leave it out.")

    content, from_tool = message.get("content", ""), message["role"] == "tool"
    message["content"], thinking = _read_content(content, f"{where}.content", from_tool)
    if reasoning := message.get("reasoning_content") or message.get("reasoning") or thinking:
        if not isinstance(reasoning, str):
            raise InvalidRequest(f"The reasoning in {where} must be a string.")
        message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise InvalidRequest(f"{where}.tool_calls must be a list.")
        message["tool_calls"] = [_read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _read_content(content: object, where: str, from_tool: bool) -> tuple[str, str]:
    """Return the text, and the text of any thinking blocks."""
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{where} must be a string or a list of parts.")
    text = thinking = ""
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(piece)} | {"type": "refusal", "refusal": str(piece)}:
                text += piece
            case {"type": "thinking", "thinking": str(piece)}:
                thinking += piece
            case {"type": str(kind)} if kind != "text":
                if not from_tool:
                    raise unreadable(f"{where}[{index}]", kind)
                text += left_out(kind)
            case _:
                raise InvalidRequest(f'{where}[{index}] must have the form {{"type": "text", "text": "..."}}.')
    return text, thinking


def _read_call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **function}, **rest}:
            arguments = function.get("arguments") or {}
        case _:
            raise InvalidRequest(f'{where} must have the form {{"function": {{"name": ..., "arguments": ...}}}}.')
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise InvalidRequest(f"{where}.function.arguments is not valid JSON. Send a JSON object.") from None
        limits.check_json(f"{where}.function.arguments", arguments)
    if not isinstance(arguments, Mapping):
        raise InvalidRequest(f"{where}.function.arguments must be a JSON object.")
    return {**rest, "function": {"name": name, "arguments": arguments}}  # type: ignore[dict-item]
