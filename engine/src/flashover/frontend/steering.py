"""Spells `min_tokens`, `bad_words` and a budget for thinking in tokens, for the scheduler to enforce."""

from flashover.frontend import request_limits
from flashover.frontend.params import SamplingParams
from flashover.frontend.reply.parser import END_THINK, THINK
from flashover.frontend.tokenizer import Tokenizer
from flashover.spec.errors import InvalidRequest
from flashover.wire.requests import Budget


def banned_runs(params: SamplingParams, tokenizer: Tokenizer) -> list[list[int]]:
    """A word has other tokens after a space than at the start of a line, and both are banned."""
    spellings = dict.fromkeys(space + word.lstrip() for word in params.bad_words for space in ("", " "))
    runs = [run for run in map(tokenizer.encode, spellings) if run]
    if (count := sum(map(len, runs))) > request_limits.BANNED_TOKENS:
        raise InvalidRequest(
            f"bad_words has {count:,} tokens, counted with and without a space before each word, and the limit is "
            f"{request_limits.BANNED_TOKENS:,}. Send fewer."
        )
    return runs


def budget_of(params: SamplingParams, tokenizer: Tokenizer, prompt: list[int]) -> Budget | None:
    """The model closes its thinking on a line of its own, and those two tokens count towards the budget."""
    if params.thinking_token_budget in (None, -1):
        return None
    opener, end = tokenizer.find(THINK), tokenizer.find(END_THINK)
    if opener is None or end is None:
        raise InvalidRequest(f"This checkpoint has no token {END_THINK}, so its thinking cannot be given a budget.")
    opened = next((token for token in reversed(prompt) if token in (opener, end)), None) == opener
    closing = [*tokenizer.encode("\n"), end]
    free = max((params.thinking_token_budget or 0) - len(closing), 0 if opened else 1)
    return Budget(free, closing, None if opened else opener)
