"""Which tokens a grammar allows next. Masks are worked out as integers, with bit `t` for token `t`."""

import threading
from functools import cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from flashover.spec.errors import EngineError
from flashover.wire.requests import Grammar

# The defaults give up on an object of a few hundred optional keys. These still keep a mask to milliseconds.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000)
_loading = threading.Lock()


@cache
def _tokenizer(path: str, vocabulary: int) -> LLTokenizer:
    return LLTokenizer(Path(path).read_text(encoding="utf-8-sig").lstrip(), n_vocab=vocabulary)


class Matcher:
    """One sequence's place in its grammar. A stop token is allowed wherever the output may end."""

    def __init__(self, grammar: Grammar, vocabulary: int, stop_tokens: frozenset[int]) -> None:
        try:
            with _loading:
                tokenizer = _tokenizer(grammar.tokenizer, vocabulary)
        except (OSError, ValueError) as error:
            raise EngineError(f"Output cannot be constrained with {grammar.tokenizer}: {error}") from None
        self._inner = LLMatcher(
            tokenizer, grammar.source, log_level=0, limits=_LIMITS
        )  # its log would quote the output
        self._stop_tokens, self._bytes = stop_tokens, -(-vocabulary // 32) * 4
        self._everything = (1 << vocabulary) - 1
        self._stops = sum(1 << token for token in stop_tokens if token < vocabulary)
        self._text = self._everything & ~sum(1 << token for token in tokenizer.eos_tokens)
        self._allowed()  # the first mask builds much of the lexer
        if self._inner.is_error():
            raise EngineError(f"The grammar does not compile: {self._inner.get_error().splitlines()[0]}")

    def masks(self, drafts: list[int]) -> bytes:
        """Return a mask for the state after each prefix of the drafts, the empty one first, in 32-bit words.

        Nothing after a forbidden draft or a stop token can be kept, so from there on the masks allow everything.
        """
        masks, walked = [self._allowed()], 0
        for draft in drafts:
            if draft in self._stop_tokens or not masks[-1] >> draft & 1 or not self._inner.consume_token(draft):
                break
            walked += 1
            masks.append(self._allowed())
        if walked:
            self._inner.rollback(walked)  # a copy would cost more with every token of a long answer
        masks += [self._everything] * (1 + len(drafts) - len(masks))
        return b"".join(mask.to_bytes(self._bytes, "little") for mask in masks)

    def accept(self, tokens: list[int]) -> bool:
        """Consume generated tokens. Return False once one broke the grammar, or the grammar proved too complex."""
        for token in tokens:
            if token in self._stop_tokens or not self._inner.consume_token(token):
                break
        return not self._inner.is_error()

    def _allowed(self) -> int:
        mask = int.from_bytes(self._inner.compute_bitmask(), "little") & self._text
        if self._inner.is_error():
            return self._everything
        return (mask | self._stops if self._inner.is_accepting() else mask) or self._everything
