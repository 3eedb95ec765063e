"""What all protocols share: reading a body, and spelling outputs. The frontend checks a body's values."""

import dataclasses
import json
import re
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from flashover.frontend import request_limits
from flashover.frontend.choice import Choice
from flashover.frontend.conversation import Conversation
from flashover.frontend.output import CallPiece, Output, ToolCall, spell_json
from flashover.frontend.params import SamplingParams, plain_number
from flashover.server.errors import ApiError
from flashover.server.protocols.spellings import UNSUPPORTED, Unsupported, respell
from flashover.spec.errors import EngineError, InvalidRequest

Json = dict[str, Any]

_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")
_PIECE = 32 << 10
_SAMPLING = {field.name for field in dataclasses.fields(SamplingParams)}


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    # These are refused unless the route has a field of that name. Other unknown fields, such as `store`, change no
    # answer and are passed over.
    unsupported: ClassVar[Unsupported] = {}

    model: str | None = None

    @classmethod
    def read(cls, data: bytes | bytearray) -> Self:
        """It takes time in proportion to the body, so it is for a worker thread."""
        if not isinstance(fields := _parse(data), dict):
            raise InvalidRequest("The body must be a JSON object.")
        request_limits.check_json("The body", fields)
        known = cls.model_fields
        fields = respell(fields, known)
        for name, (harmless, remedy) in cls.unsupported.items():
            if name not in known and fields.get(name) is not None and fields[name] not in harmless:
                raise ApiError(400, f"This server does not support {name} as given. {remedy}", param=name)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            field = ".".join(map(str, problem["loc"]))
            raise ApiError(400, f"{field}: {problem['msg']}.", param=field) from None

    @model_validator(mode="before")
    @classmethod
    def _read_numbers(cls, body: Json) -> Json:
        return {name: plain_number(body[name]) for name in cls.model_fields if name in body}


def _marks(data: bytes | bytearray) -> int:
    """Count commas and opening brackets. An image's base64 has none, and searching is far quicker than counting."""
    pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    return sum(piece.count(mark) for piece in pieces for mark in b",[{" if mark in piece)


def _parse(data: bytes | bytearray) -> object:
    if _marks(data) > request_limits.JSON_MARKS:
        raise InvalidRequest(f"The body has more than {request_limits.JSON_MARKS:,} commas and brackets. Send less.")
    decoder = json.JSONDecoder()
    if len(data) > request_limits.LARGE_BODY:  # the scanner in C would keep the interpreter's lock for up to a second
        decoder.scan_once = py_make_scanner(decoder)  # type: ignore[attr-defined]
    try:
        return decoder.decode(data.decode(json.detect_encoding(data)))
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error.msg}, at character {error.pos}.") from None
    except RecursionError:
        raise request_limits.too_deep("The body") from None
    except UnicodeError as error:
        raise InvalidRequest(f"The body cannot be read ({error}). Send JSON, encoded as UTF-8.") from None
    except ValueError:  # Python's own limit on an integer's length
        raise InvalidRequest(
            f"The body has a number of over {sys.get_int_max_str_digits()} digits. Send it as a string."
        ) from None


class Generating(Body):
    """The fields that every protocol takes, whether or not its makers have them."""

    unsupported: ClassVar[Unsupported] = UNSUPPORTED

    stream: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    stop: Any = Field(None, description="A string, or a list of them.")
    stop_token_ids: list[int] | None = Field(None, max_length=request_limits.TOKEN_IDS)
    logit_bias: Json | None = None
    skip_special_tokens: bool | None = None
    response_format: Json | None = None
    structured_outputs: Json | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Any = None
    guided_grammar: str | None = None
    min_tokens: int | None = None
    bad_words: Any = Field(None, description="A list of strings.")
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    cache_salt: str | None = None
    user: str | int | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: Any = None

    def _params(self, json_schema: Json | None = None, **own: Any) -> SamplingParams:
        """The arguments are what the protocol has fields of its own for."""
        shared = {name: getattr(self, name) for name in Generating.model_fields.keys() & _SAMPLING}
        sources: tuple[Json, ...] = shared, own, self._constraint(json_schema), {"user": self._end_user()}
        return SamplingParams(**{name: value for each in sources for name, value in each.items() if value is not None})

    def _end_user(self) -> str | None:
        """Two requests have the same user only if all the names that they give agree."""
        named = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        names = {str(name) for name in (self.user, self.safety_identifier, named) if name not in (None, "")}
        return "\0".join(sorted(names)) or self.prompt_cache_key

    def _constraint(self, schema: Json | None) -> Json:
        guided = {"json": self.guided_json, "regex": self.guided_regex, "choice": self.guided_choice}
        asked = [*guided.items(), ("grammar", self.guided_grammar or None), *(self.structured_outputs or {}).items()]
        asked += ("json", schema), ("json", read_format(self.response_format, "response_format"))
        match [(kind, value) for kind, value in asked if value is not None and value is not False]:
            case []:
                return {}
            case [("json", str(text))]:
                try:
                    return {"json_schema": json.loads(text)}
                except (ValueError, RecursionError):
                    raise InvalidRequest("The JSON schema is not valid JSON. Send it as an object.") from None
            case [("json", given)]:
                return {"json_schema": given}
            case [("json_object", _)]:
                return {"json_schema": {"type": "object"}}
            case [("regex", pattern)]:
                return {"regex": pattern}
            case [("choice", choices)]:
                return {"regex": any_of(choices)}
            case [("grammar", rules)]:
                return {"grammar": rules}
        raise InvalidRequest(
            f"Constrain the output in one way: by response_format, or one of {', '.join(_CONSTRAINTS)} in "
            "structured_outputs."
        )

    @abstractmethod
    def params(self) -> SamplingParams: ...


class Chatting(Body):
    chat_template_kwargs: Json | None = None

    def _variables(self, effort: object) -> Json:
        return {"reasoning_effort": effort} | (self.chat_template_kwargs or {})

    @abstractmethod
    def conversation(self) -> Conversation: ...


def read_format(given: Json | None, where: str) -> Json | None:
    """Return the JSON schema that an answer must fit. The three protocols differ only in where they put it."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict(schema)} if schema:  # llama.cpp's spelling
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return schema
    raise InvalidRequest(f'The type of {where} must be "text", "json_object", or "json_schema" along with a schema.')


def any_of(choices: object) -> str:
    """Return a pattern for exactly these strings."""
    if not isinstance(choices, list) or not choices or not all(isinstance(choice, str) for choice in choices):
        raise InvalidRequest("A choice must be a list of at least one string.")
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", choice) for choice in choices)


def function(name: object, description: object, parameters: object, strict: object = None) -> Json:
    """A tool in the form that the template expects."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class CallPart(NamedTuple):
    """What a stream sends of a call at one time."""

    name: str
    json: str
    first: bool
    whole: ToolCall | None  # with the last part


def in_order(output: Output) -> Iterator[str | CallPart]:
    """Yield the answer's text and the parts of calls. A call that an earlier output began is finished first."""
    parts = list(map(_rest_of, output.tool_calls))
    if parts and not parts[0].first:
        yield parts.pop(0)
    if output.text:
        yield output.text
    yield from parts
    match output.call_piece:
        case CallPiece(name, piece, first):
            yield CallPart(name, piece, first, None)


def _rest_of(call: ToolCall) -> CallPart:
    if not (whole := spell_json(call.arguments)).startswith(call.previewed):
        raise EngineError(f"The model's call to {call.name!r} changed arguments that were already sent. Try again.")
    return CallPart(call.name, whole[len(call.previewed) :], not call.previewed, call)


class Encoder(ABC):
    """How a protocol spells the one stream of outputs. An event with a `type` is sent under that name."""

    last_words = b""
    slow = False  # its events can take long enough to hold up other streams

    def __init__(self, choices: list[Choice]) -> None:
        self.choices = choices
        self.headers: dict[str, str] = {}

    @abstractmethod
    def whole(self, outputs: list[Output]) -> Json: ...

    @abstractmethod
    def events(self, output: Output) -> Iterable[Json]: ...

    def ending(self) -> Iterable[Json]:
        return ()

    def waiting(self) -> Iterable[Json]:
        """Events that say nothing new. Without any, a comment is sent."""
        return ()

    def failure(self, error: Json) -> Iterable[Json]:
        return [error]

    def close(self) -> None:  # noqa: B027
        """Called once a stream has ended, even if the client has left."""
