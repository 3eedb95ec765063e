"""The one form of a conversation, into which every protocol is translated. Messages and tools have OpenAI's shape.

The functions here check it, and adapt what agents really send to what the chat template accepts.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic_core import from_json

from flashover.frontend import request_limits
from flashover.frontend.attachments import (
    KINDS,
    Attachment,
    Part,
    at_marks,
    kind_of,
    only_text,
    read_attachment,
    with_marks,
)
from flashover.frontend.reply.tool_calls import Schemas
from flashover.frontend.results import in_order_of_calls
from flashover.spec.errors import InvalidRequest

Objects = Sequence[Mapping[str, Any]]

STILL_THINKING = "still_thinking"  # set in an assistant's message whose content opened its thinking and never closed it

_FAILED = "[Error: this call failed.]"
_CLOSING_LINE = re.compile(r"^</think>[ \t\r]*$", re.MULTILINE)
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

    @cached_property
    def offer(self) -> "Offer":
        return read_offer(self)


@dataclass(frozen=True)
class Offer:
    """The tools that the model may call, and how."""

    schemas: Schemas
    strict: frozenset[str] = frozenset()  # the tools whose arguments must fit their schemas
    required: bool = False
    narrowed: bool = False  # the prompt lists other tools too
    parallel: bool = True


def read_messages(messages: Objects, found: list[Attachment], newest: set[Attachment]) -> list[dict[str, Any]]:
    """The template allows one system message, at the start, and needs a user's. System messages at the start are
    joined, and a later one becomes a user's turn, so that the earlier prompt stays a prefix.

    Attachments are added to `found`, and leave their marks in the text. Those of the user's message that is to be
    answered now are added to `newest` too.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequest("messages must be a list of at least one message.")
    request_limits.check_count("messages", messages, request_limits.MESSAGES)
    request_limits.check_json("messages", messages)
    conversation = [_read_message(given, f"messages[{index}]", found) for index, given in enumerate(messages)]
    if (asked := _being_answered(conversation)) is not None:
        newest.update(part for part in at_marks(asked["content"], found) if isinstance(part, Attachment))
    leading = next((index for index, message in enumerate(conversation) if message["role"] != "system"), None)
    system, rest = conversation[:leading], conversation[leading:] if leading is not None else []
    if system:
        system = [system[0] | {"content": "\n\n".join(message["content"] for message in system)}]
    rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]
    if not rest:
        return [system[0] | {"role": "user"}]
    if not any(map(_is_question, rest)):  # as after an agent has compacted its history
        rest.insert(0, {"role": "user", "content": ""})
    return system + in_order_of_calls(rest)


def _is_question(message: Mapping[str, Any]) -> bool:
    """Qwen's template takes a user's turn that is wrapped in these tags for a tool's result."""
    text = message["content"].strip() if message["role"] == "user" else None
    return text is not None and not (text.startswith("<tool_response>") and text.endswith("</tool_response>"))


def join_parts(parts: Iterable[str]) -> str:
    """Every protocol's parts are kept apart in this one way."""
    return "\n\n".join(filter(None, parts))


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
    request_limits.check_count("tools", tools, request_limits.TOOLS)
    functions: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(tools):
        request_limits.check_schema(f"tools[{index}]", tool, wrapping=2)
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


def _being_answered(messages: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The last message, apart from the system's, if it is the user's."""
    last = next((message for message in reversed(messages) if message["role"] != "system"), None)
    return last if last and last["role"] == "user" else None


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


def with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Lay a request's variables over the server's. To name an effort is to ask for thinking."""
    variables, below = read_variables(given), read_variables(defaults)
    if "reasoning_effort" in variables:
        below.pop("enable_thinking", None)
    return below | variables


def _read_message(given: Mapping[str, Any], where: str, found: list[Attachment]) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise InvalidRequest(f"{where} must be an object whose role is one of {', '.join(_ROLES)}.")
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    if "audio" in message:
        raise InvalidRequest(f"{where} holds audio, which the model cannot take. Remove the audio.")
    role = message["role"]
    if "content" not in message and role not in ("assistant", "tool"):
        raise InvalidRequest(f"{where} has no content. Only an assistant's or a tool's message may leave it out.")

    parts, thinking = _read_content(message.get("content", ""), f"{where}.content", role == "tool")
    text = with_marks(parts if role in ("user", "tool") else only_text(parts), found)
    if not isinstance(reasoning := message.get("reasoning_content") or message.get("reasoning") or thinking, str):
        raise InvalidRequest(f"The reasoning in {where} must be a string.")
    message.pop(STILL_THINKING, None)
    if role == "assistant" and (split := _split_thinking(text, bool(reasoning))):
        inline, closed, text = split
        reasoning = reasoning if inline.strip() in reasoning else join_parts([reasoning, inline])
        if not closed:
            message |= {STILL_THINKING: True, "reasoning_content": ""}
    if role == "tool" and (message.get("is_error") is True or message.get("status") in ("error", "failed")):
        text = f"{_FAILED}\n{text}"
    message["content"] = text
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise InvalidRequest(f"{where}.tool_calls must be a list.")
        message["tool_calls"] = [_read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _split_thinking(text: str, known: bool) -> tuple[str, bool, str] | None:
    """Return the thinking that a client left in an answer's text, whether it is closed, and the answer.

    A server that does not split it off sends no opening tag, since that was in the prompt. Then the closing tag counts
    only on a line of its own, outside code, in a message whose thinking is not `known` already.
    """
    if (rest := text.lstrip()).startswith("<think>"):
        thinking, closed, answer = rest.removeprefix("<think>").partition("</think>")
        return thinking.strip("\n") if closed else thinking.lstrip("\n"), bool(closed), answer.lstrip("\r\n")
    if known or not (tag := _CLOSING_LINE.search(text)):
        return None
    thinking = text[: tag.start()]
    if "<think>" in thinking or thinking.count("```") % 2:
        return None
    return thinking.strip("\n"), True, text[tag.end() :].lstrip("\n")


def _read_content(content: object, where: str, from_tool: bool) -> tuple[list[Part], str]:
    """Return the texts and attachments, and the text of any thinking blocks."""
    if isinstance(content, str):
        return [content], ""
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{where} must be a string or a list of parts.")
    parts, thoughts = list[Part](), []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(piece)} | {"type": "refusal", "refusal": str(piece)}:
                parts.append(piece)
            case {"type": "thinking", "thinking": str(piece)} | {"type": "reasoning", "text": str(piece)}:
                thoughts.append(piece)
            case {"type": "redacted_thinking"}:
                pass
            case Attachment():
                parts.append(part)
            case {"type": str(kind)} if kind_of(kind) in KINDS or (from_tool and kind != "text"):
                parts.append(read_attachment(part, f"{where}[{index}]"))
            case _:
                raise InvalidRequest(f'{where}[{index}] must have the form {{"type": "text", "text": "..."}}.')
    return parts, join_parts(thoughts)


def _read_call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **function}, **rest}:
            arguments = _read_arguments(function.get("arguments"))
        case {"custom": {"name": str(name), "input": str(text)}, **rest}:
            arguments = {"input": text}
        case _:
            raise InvalidRequest(f'{where} must have the form {{"function": {{"name": ..., "arguments": ...}}}}.')
    return {**rest, "function": {"name": name, "arguments": arguments}}  # type: ignore[dict-item]


def _read_arguments(given: object) -> Mapping[str, Any]:
    """An earlier call is sent again with every turn, so a refusal would end the session.

    Of JSON that was cut off, the model is shown the part that is there. Anything else that is no object is shown whole.
    """
    value = given
    for _ in range(2):  # some clients encode the arguments twice
        if isinstance(text := value, str) and sum(map(text.count, ",[{")) <= request_limits.JSON_MARKS:
            with suppress(ValueError):
                parsed = from_json(text, allow_partial="trailing-strings")
                request_limits.check_json("arguments", parsed)
                value = parsed
    if isinstance(value, Mapping) and value:
        return value
    blank = given is None or "".join(str(given).split()).strip('"') in ("", "{}", "[]", "null")
    return {} if blank else {"arguments": given}
