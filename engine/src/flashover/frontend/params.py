"""How a caller wants tokens drawn, and how that combines with the checkpoint's defaults."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from random import Random, SystemRandom
from typing import Any

from flashover.checkpoint.config.fields import Fields
from flashover.frontend import request_limits
from flashover.spec.errors import CheckpointError, InvalidRequest
from flashover.wire.steps import Sampling

COLDEST = 1e-5  # a lower temperature is greedy, since dividing by it could overflow
FRESH = SystemRandom()  # gives the seeds of requests that have none

_NUMBERS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
DEFAULTABLE = (*_NUMBERS, "top_k", "max_new_tokens", "do_sample")  # the fields of generation_config.json that count
_INTEGERS = {
    "max_tokens": (0, 2**63 - 1),
    "top_k": (-1, 2**63 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, request_limits.LOGPROBS),
    "prompt_logprobs": (0, request_limits.LOGPROBS),
    "min_tokens": (0, 2**63 - 1),
    "thinking_token_budget": (-1, 2**63 - 1),
    "truncate_prompt_tokens": (-1, 2**63 - 1),
}


def plain_number(value: Any) -> Any:
    """JSON does not tell 20.0 from 20, and NumPy has numbers of its own. Anything else is returned as it is."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    if isinstance(value, Integral):
        return int(value)
    number = float(value)
    return int(number) if number.is_integer() else number


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A field left as `None` takes its value from the checkpoint's `generation_config.json`, or else has no effect."""

    max_tokens: int | None = None
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 and -1 are off
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None  # -1 is none, as in vLLM and llama.cpp
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token
    skip_special_tokens: bool = True
    logit_bias: Mapping[int, float] | None = None  # by token id, from -100 to 100
    json_schema: Mapping[str, Any] | None = (
        None  # this, regex or grammar holds the answer to a form. Thinking stays free
    )
    regex: str | None = None
    cache_salt: str | None = None  # requests share cached prefixes only if their salts are equal
    user: str | None = None  # requests of different users share only the cached system prompt and tools
    grammar: str | None = None  # in GBNF or Lark
    min_tokens: int | None = None  # nothing ends the output sooner, but the context or the end of a grammar
    bad_words: Sequence[str] = ()
    thinking_token_budget: int | None = None  # -1 is none
    prompt_logprobs: int | None = None  # how many alternatives to report beside each of the prompt's tokens
    truncate_prompt_tokens: int | None = None  # how many of them to keep. -1 is as many as fit
    truncation_side: str = "left"  # where the others are taken from

    def __post_init__(self) -> None:
        for ranges, types, noun in (_NUMBERS, (int, float), "a number"), (_INTEGERS, (int,), "a whole number"):
            for name, (least, most) in ranges.items():
                value = plain_number(getattr(self, name))
                object.__setattr__(self, name, value)
                if value is None or (isinstance(value, types) and type(value) is not bool and least <= value <= most):
                    continue
                bounds = f"of at least {least}" if most == 2**63 - 1 else f"from {least} to {most}"
                raise InvalidRequest(f"{name} is {value!r}, but must be {noun} {bounds}.")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise InvalidRequest("stop must be a string or a list of strings, and none may be empty.")
        given = self.stop_token_ids.tolist() if hasattr(self.stop_token_ids, "tolist") else self.stop_token_ids or ()
        tokens = tuple(map(plain_number, given)) if isinstance(given, Sequence) else None
        if tokens is None or not all(type(token) is int for token in tokens):
            raise InvalidRequest("stop_token_ids must be a list of token ids.")
        request_limits.check_count("stop", stop, request_limits.STOPS)
        request_limits.check_count("stop_token_ids", tokens, request_limits.TOKEN_IDS)
        if any(len(text) > request_limits.STOP_LENGTH for text in stop):
            raise InvalidRequest(
                f"A string in stop is longer than {request_limits.STOP_LENGTH} characters. Shorten it."
            )
        object.__setattr__(self, "stop", tuple(stop))
        object.__setattr__(self, "stop_token_ids", tokens)
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _read_biases(self.logit_bias))
        self._check_texts()
        self._check_lengths()
        object.__setattr__(self, "bad_words", _read_words(self.bad_words))

    @property
    def has_form(self) -> bool:
        return (self.json_schema, self.regex, self.grammar) != (None, None, None)

    def _check_lengths(self) -> None:
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise InvalidRequest(f"min_tokens is {self.min_tokens}, but must be at most max_tokens, {self.max_tokens}.")
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens is 0. Keep at least one token, or give -1 for all that fit.")
        if self.truncation_side not in ("left", "right"):
            raise InvalidRequest('truncation_side must be "left" or "right".')

    def _check_texts(self) -> None:
        for name in "ignore_eos", "skip_special_tokens":
            if isinstance(getattr(self, name), str):
                raise InvalidRequest(f"{name} must be true or false, without quotes.")
        for name in "cache_salt", "user":
            if not isinstance(text := getattr(self, name), str | None) or len(text or "") > request_limits.SALT_LENGTH:
                raise InvalidRequest(f"{name} must be a string of at most {request_limits.SALT_LENGTH:,} characters.")
            request_limits.check_text(text or "")
        if not isinstance(self.json_schema, Mapping | None):
            raise InvalidRequest("json_schema must be a JSON schema, as an object.")
        if self.regex is not None and (not isinstance(self.regex, str) or self.json_schema is not None):
            raise InvalidRequest("regex must be a string, and cannot be given along with json_schema.")
        alone = self.json_schema is None and self.regex is None
        if self.grammar is not None and not (isinstance(self.grammar, str) and self.grammar.strip() and alone):
            raise InvalidRequest("grammar must be a text in GBNF or Lark, and cannot be given with a schema or regex.")
        request_limits.check_schema("The schema", (self.json_schema, self.regex, self.grammar), wrapping=1)


def _read_words(given: object) -> tuple[str, ...]:
    words = (given,) if isinstance(given, str) and given else given or ()
    if not isinstance(words, Sequence) or not all(isinstance(word, str) and word.strip() for word in words):
        raise InvalidRequest("bad_words must be a list of strings, and none may be blank.")
    request_limits.check_count("bad_words", words, request_limits.BAD_WORDS)
    if any(len(word) > request_limits.STOP_LENGTH for word in words):
        raise InvalidRequest(f"One of bad_words is longer than {request_limits.STOP_LENGTH} characters. Shorten it.")
    return tuple(words)


def _read_biases(given: object) -> dict[int, float]:
    """JSON's keys are strings."""
    refusal = InvalidRequest('logit_bias must give token ids a number from -100 to 100 each, as in {"17": -5}.')
    if not isinstance(given, Mapping):
        raise refusal
    request_limits.check_count("logit_bias", given, request_limits.TOKEN_IDS)
    biases = {}
    for token, bias in given.items():
        number = type(plain_number(bias)) in (int, float)
        if not re.fullmatch(r"[0-9]{1,18}", str(token)) or not number or not -100 <= bias <= 100:
            raise refusal
        biases[int(token)] = float(bias)
    return biases


def read_defaults(generation: Mapping[str, Any], source: str = "generation_config.json") -> SamplingParams:
    """Translate a `generation_config.json`."""
    values = {name: generation.get(name) for name in (*_NUMBERS, "top_k")}
    if not Fields(generation, source).flag("do_sample", True):
        values["temperature"] = 0.0
    try:
        return SamplingParams(max_tokens=generation.get("max_new_tokens"), **values)  # type: ignore[arg-type]
    except InvalidRequest as error:
        raise CheckpointError(f"In {source}, {error}") from None


def resolve(
    params: SamplingParams, defaults: SamplingParams, vocabulary: int, draw: int = 0, seeds: Random = FRESH
) -> Sampling:
    """Settle every value. `draw` numbers the choices made for one prompt, which must not share a seed."""
    sampling = {
        name: float(value)
        for source in (defaults, params)
        for name in _NUMBERS
        if (value := getattr(source, name)) is not None
    }
    top_k = (defaults.top_k if params.top_k is None else params.top_k) or 0
    if sampling.setdefault("temperature", 1.0) < COLDEST or sampling.get("top_p") == 0:
        sampling |= {"temperature": 0.0, "top_p": 1.0}
    seed = (
        seeds.getrandbits(64) if params.seed is None or params.seed == -1 else params.seed + draw * 0x9E3779B97F4A7C15
    )
    asked = [count for count in (params.logprobs, params.prompt_logprobs) if count is not None]
    return Sampling(
        **sampling,
        top_k=top_k if 0 < top_k < vocabulary else 0,
        seed=(seed + 2**63) % 2**64 - 2**63,
        logprobs=min(max(asked), vocabulary) if asked else None,
        logit_bias=dict(params.logit_bias or {}),
    )
