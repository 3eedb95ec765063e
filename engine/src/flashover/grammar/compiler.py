"""Compiles the grammar of a whole output: the thinking, and then an answer or tool calls."""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from flashover.grammar.formulas import Document, Subschema
from flashover.grammar.gbnf import as_lark
from flashover.grammar.rules import ANY_TEXT, Rules
from flashover.grammar.scalars import literal
from flashover.grammar.validation import InvalidSchema, Validator
from flashover.wire.grammars import Advance, Allowed, Grammar, Refused, Tool, Valid, Validate

# The process's own limits on time and memory take the place of the library's, which refuse some ordinary schemas.
_LIMITS = LLParserLimits(
    max_items_in_row=1_000_000,
    step_max_items=10_000_000,
    initial_lexer_fuel=100_000_000,
    step_lexer_fuel=20_000_000,
    max_grammar_size=2_000_000,
    verbose_errors=False,
)
_FREE = '{"additionalProperties": true}'


class CompiledGrammar:
    """A grammar and one sequence's place in it. Creating it raises `InvalidSchema` if it cannot be enforced."""

    def __init__(self, grammar: Grammar, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._validators: dict[str | None, Validator] = {}  # by tool, and under None for the answer
        try:
            self._compile(grammar, guided=True)
        except InvalidSchema:
            if not any(tool.arguments == "guided" for tool in grammar.tools):
                raise
            self._compile(grammar, guided=False)

    def advance(self, message: Advance) -> Allowed | Refused:
        matcher, stop_tokens = self._matcher, message.stop_tokens
        if message.tokens:
            matcher.consume_tokens(message.tokens)
            self._next = self._mask()
        masks = [self._with_stops(self._next, stop_tokens)]
        for draft in message.drafts:
            if draft in stop_tokens or not masks[-1][draft >> 3] >> (draft & 7) & 1:
                break
            matcher.consume_token(draft)
            masks.append(self._with_stops(self._mask(), stop_tokens))
        if len(masks) > 1:
            matcher.rollback(len(masks) - 1)  # a copy would cost more with every token of a long answer
        if matcher.is_error():  # its own message would quote the output
            return Refused("it proved too complex")
        if bytes(len(masks[0])) in masks:
            return Refused("no token can follow the output so far")
        return Allowed(masks)

    def validate(self, message: Validate) -> Valid | Refused:
        validator = self._validators[message.tool]
        try:
            value = json.loads(message.value)
        except ValueError:
            return Refused("it is not whole JSON")
        if message.tool is not None:
            value = validator.read_arguments(value, message.texts)
        problem = validator.problem(value)
        return Refused(problem) if problem else Valid("null" if message.tool is None else json.dumps(value))

    def _compile(self, grammar: Grammar, guided: bool) -> None:
        self._matcher = LLMatcher(self._tokenizer, self._write(grammar, guided), log_level=0, limits=_LIMITS)
        self._next = self._mask()  # the first mask builds much of the lexer
        if self._matcher.is_error():
            cause = re.split(r"\n +[0-9]+ \| ", self._matcher.get_error())[0]  # less the lines of Lark that it quotes
            raise InvalidSchema(" ".join(cause.split())[:300].rstrip("."))

    def _write(self, grammar: Grammar, guided: bool) -> str:
        rules, answer = Rules(), None
        if grammar.regex is not None:
            answer = f"/{regex_to_lark(grammar.regex)}/"
        elif grammar.rules is not None:
            answer = "@answer"
        elif grammar.schema is not None:
            answer = self._promise(None, grammar.schema, rules.json)
        functions = [f"{literal(tool.name)} {self._parameters(tool, rules, guided)}" for tool in grammar.tools]
        calls = 'call ("\\n" call)*' if grammar.parallel else "call"
        if grammar.required:
            body = calls
        elif answer:
            body = f"({answer} | {calls})" if functions else answer
        else:  # text may follow a call, or one that is only quoted could not close its code fence
            body = f"{ANY_TEXT} (call {ANY_TEXT}){'*' if grammar.parallel else '?'}"
        lines = [f'start: {ANY_TEXT} </think> "\\n\\n" {body}' if grammar.thinking else f"start: {body}", rules.source]
        lines += [f'call: <tool_call> "\\n<function=" ({" | ".join(functions)}) </tool_call>'] * bool(functions)
        texts = grammar.schema, grammar.regex, grammar.rules, *(each.schema for each in grammar.tools)
        if any("<" in (text or "") for text in texts):
            # Fixed text is usually forced as the tokenizer would cut it, which would make "<think>" the control token.
            lines.insert(0, '%llguidance {"no_forcing": true}')
        parts = [{"lark_grammar": "\n".join(lines)}]
        if grammar.rules is not None:
            parts.append({"name": "answer", "lark_grammar": as_lark(grammar.rules)})
        return json.dumps({"grammars": parts})

    def _parameters(self, tool: Tool, rules: Rules, guided: bool) -> str:
        if tool.arguments == "strict":
            try:
                return self._promise(tool.name, tool.schema, rules.parameters)
            except InvalidSchema as error:
                raise InvalidSchema(f"in the tool {tool.name[:200]!r}, {error}") from None
        if tool.arguments == "guided" and guided:
            with suppress(InvalidSchema):
                root = _read(tool.schema)[1]
                return rules.parameters(root, listed_only=not root.contents.get("additionalProperties"))
        return rules.parameters(_read(_FREE)[1])

    def _promise(self, tool: str | None, schema: str, write: Callable[[Subschema], str]) -> str:
        self._validators[tool], root = _read(schema)
        return write(root)

    def _mask(self) -> tuple[bytes, bool]:
        """Return the tokens that can go on with the output, and whether it may end instead."""
        return self._matcher.compute_bitmask(), self._matcher.is_accepting()

    def _with_stops(self, found: tuple[bytes, bool], stop_tokens: frozenset[int]) -> bytes:
        mask, may_end = bytearray(found[0][: -(-self._tokenizer.vocab_size // 32) * 4]), found[1]
        for token in self._tokenizer.eos_tokens:  # the library's guess, which the request's own tokens replace
            mask[token >> 3] &= ~(1 << (token & 7))
        for token in stop_tokens if may_end else ():
            if token < self._tokenizer.vocab_size:
                mask[token >> 3] |= 1 << (token & 7)
        return bytes(mask)


def _read(schema: str) -> tuple[Validator, Subschema]:
    validator = Validator(json.loads(schema))
    return validator, Document(validator.schema, validator.draft).root
