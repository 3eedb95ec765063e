"""Reads a tool call as the model writes it, and gives each argument the type that the tool's schema asks for.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

Nothing is escaped. A value ends only at a `</parameter>` that starts a line and is followed by the next parameter or
the end of the call, so it may hold any of the tags.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from flashover.server.output import ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's parameters, by the tool's name

_HEAD = re.compile(r"<tool_call>\s*<function=([^<>\n]+)>")
_TAIL = re.compile(r"\s*</function>\s*</tool_call>")
_PARAMETER = re.compile(
    r"\s*<parameter=(?P<key>[^<>\n]+)>"
    r"(?:\n(?:(?P<lines>.*?)\n)??|(?!\n)(?P<inline>.*?))"
    rf"</parameter>(?=\s*<parameter=|{_TAIL.pattern})",
    re.DOTALL,
)
_PYTHON_WORDS = {"None": None, "True": True, "False": False}
_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


def may_be_call(text: str) -> bool:
    """Whether text that starts with `<tool_call>` goes on as a call does, as far as it goes."""
    return "<function=".startswith(text[len(OPEN) :].lstrip()[: len("<function=")])


def read_call(text: str, schemas: Schemas) -> tuple[ToolCall, int] | None:
    """Return the whole call that `text` starts with, and its length. More text cannot change a call once found."""
    if not (head := _HEAD.match(text)):
        return None
    values, position = {}, head.end()
    while parameter := _PARAMETER.match(text, position):
        values[parameter["key"].strip()] = parameter["lines"] or parameter["inline"] or ""
        position = parameter.end()
    if not (tail := _TAIL.match(text, position)):
        return None
    name = head[1].strip()
    return ToolCall(name, _type_arguments(values, schemas.get(name, {}))), tail.end()


def _type_arguments(values: dict[str, str], schema: Mapping[str, Any]) -> dict[str, Any]:
    forms = branches(schema, schema)
    required = [key for branch in forms if isinstance(keys := branch.get("required"), list) for key in keys]
    arguments: dict[str, Any] = {}
    for key, text in values.items():
        leaves: list[Mapping[str, Any]] = []
        for branch in forms:
            if isinstance(properties := branch.get("properties"), Mapping):
                leaves += branches(properties.get(key), schema)
        types = {name for leaf in leaves for name in types_of(leaf)}
        nothing = types and "string" not in types and text.strip() in ("", "None", "null")
        if any(text in listed_values(leaf) for leaf in leaves):
            arguments[key] = text
        elif nothing and "null" in types:
            arguments[key] = None
        elif not nothing or key in required:
            arguments[key] = _convert(text, types)
    return arguments


def _convert(text: str, types: set[str]) -> Any:
    """Text that is none of the types stays as it came, so that the tool can say what is wrong with it."""
    word = text.strip()
    try:
        value = _PYTHON_WORDS[word] if word in _PYTHON_WORDS else json.loads(word)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON can carry
    except (ValueError, RecursionError):
        return int(word) if types == {"integer"} and re.fullmatch(r"[+-]?[0-9]{1,18}", word) else text
    if isinstance(value, float) and value.is_integer() and "number" not in types:
        value = int(value) if "integer" in types else value
    if not types:
        return value if type(value) in _JSON_TYPES and word not in _PYTHON_WORDS else text
    return value if _JSON_TYPES.get(type(value), set()) & types else text


def listed_values(schema: Mapping[str, Any]) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def types_of(schema: Mapping[str, Any]) -> set[str]:
    declared = schema.get("type")
    if declared is not None:
        return {name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)}
    if examples := listed_values(schema):
        return {name for example in examples for name in _JSON_TYPES.get(type(example), {"string"})}
    return {"object"} if "properties" in schema else {"array"} if "items" in schema else set()


def branches(schema: object, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return a schema and all that it reaches through `$ref`, `anyOf`, `oneOf` and `allOf`."""
    found: dict[int, Mapping[str, Any]] = {}
    pending = [schema]
    while pending:
        branch = pending.pop()
        if not isinstance(branch, Mapping) or id(branch) in found:
            continue
        found[id(branch)] = branch
        pending += inner_branches(branch, root)
    return list(found.values())


def inner_branches(schema: Mapping[str, Any], root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return those that it reaches in one step."""
    inner = []
    for keyword in "anyOf", "oneOf", "allOf":
        if isinstance(schema.get(keyword), list):
            inner += schema[keyword]
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        inner.append(target)
    return [branch for branch in inner if isinstance(branch, Mapping)]
