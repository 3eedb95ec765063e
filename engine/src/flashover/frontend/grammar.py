"""What a request asks of its output's form, and the check that a finished output keeps what was promised."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from flashover.frontend import request_limits
from flashover.frontend.conversation import Offer
from flashover.frontend.grammar_pool import Grammars, Lease
from flashover.frontend.output import Output
from flashover.frontend.params import SamplingParams
from flashover.spec.errors import EngineError, InvalidRequest
from flashover.wire.grammars import Grammar, Refused, Tool, Valid, Validate

TAGS = ("</think>", "<tool_call>", "</tool_call>")  # each is one token, which no text or pattern can match

_NO_PARAMETERS = {"additionalProperties": False}


def grammar_of(params: SamplingParams, offer: Offer, thinking: bool) -> Grammar | None:
    """Return None if the output is free. `thinking` says that the prompt has opened it."""
    schema = None if params.json_schema is None else _as_json(params.json_schema)
    if not (params.has_form or offer.required or offer.narrowed or offer.strict):
        return None
    tools = tuple(
        Tool(name, _as_json(parameters or _NO_PARAMETERS), "strict" if name in offer.strict else "guided")
        if name in offer.strict or offer.required
        else Tool(name, "", "free")
        for name, parameters in offer.schemas.items()
    )
    if (
        sum(map(len, (schema or "", params.regex or params.grammar or "", *(tool.schema for tool in tools))))
        > request_limits.SCHEMA_CHARACTERS
    ):
        raise InvalidRequest(
            f"The schemas and patterns are larger than {request_limits.SCHEMA_CHARACTERS >> 20} MiB. Send less."
        )
    return Grammar(thinking, schema, params.regex, tools, offer.required, offer.parallel, params.grammar)


class Constraints:
    """The grammars of one generation's choices. Its methods yield futures, and go on once each is done."""

    def __init__(self, grammars: Grammars, wanted: list[Grammar | None]) -> None:
        self._grammars, self.wanted = grammars, wanted
        self._leases: dict[Grammar, Lease] = {}
        self._texts: dict[int, list[str]] = defaultdict(list)

    def compile(self) -> Iterator[Future[Any]]:
        """Call `release` afterwards, whatever happens."""
        for grammar in filter(None, self.wanted):
            if grammar not in self._leases:
                self._leases[grammar] = self._grammars.lease(grammar)
                yield self._leases[grammar].compiled

    def address(self, index: int) -> bytes | None:
        return self._leases[grammar].compiled.result().address if (grammar := self.wanted[index]) else None

    def check(self, output: Output) -> Iterator[Future[Any]]:
        """Validate what this piece finishes, since masks cannot enforce every keyword and a stop can cut an answer."""
        if (grammar := self.wanted[output.index]) is None:
            return
        lease, text = self._leases[grammar], self._texts[output.index]
        for index, call in enumerate(output.tool_calls):
            if any(tool.name == call.name and tool.arguments == "strict" for tool in grammar.tools):
                yield (verdict := lease.validate(Validate(json.dumps(call.arguments), call.name, call.texts)))
                arguments = _value(verdict.result(), f"The model's call to the strict tool {call.name!r}")
                output.tool_calls[index] = replace(call, arguments=arguments)
        if grammar.required and output.finish_reason == "stop":  # with a call, the reason would be "tool_calls"
            raise EngineError(
                "A call was required, but a stop cut it short. Remove the stops that can occur in a call."
            )
        if grammar.schema is not None:
            text.append(output.text)
            if output.finish_reason == "stop" or (output.finish_reason == "tool_calls" and any(text)):
                yield (verdict := lease.validate(Validate("".join(text))))
                _value(verdict.result(), "The model's answer")

    def release(self) -> None:
        while self._leases:
            self._leases.popitem()[1].release()


def _value(verdict: Valid | Refused, what: str) -> Any:
    if isinstance(verdict, Refused):
        raise EngineError(
            f"{what} does not fit its schema: {verdict.reason}. Try again, state the rule in the prompt, or remove any "
            "stop string that can occur inside the answer."
        )
    return json.loads(verdict.value)


def _as_json(schema: Mapping[str, Any]) -> str:
    try:
        return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"A schema must be plain JSON: {error}.") from None
