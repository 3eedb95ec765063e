"""Checks prompts and conversations, and turns them into generations. HTTP and the `Engine` both enter here."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from msgspec import structs

from flashover.frontend import request_limits
from flashover.frontend.attachments import Attachment
from flashover.frontend.authorship import MARKS, as_written, marked
from flashover.frontend.choice import Choice
from flashover.frontend.client import Client
from flashover.frontend.conversation import STILL_THINKING, Conversation, Offer, read_messages, with_defaults
from flashover.frontend.generation import Generation
from flashover.frontend.grammar import TAGS, Constraints, grammar_of
from flashover.frontend.grammar_pool import Grammars
from flashover.frontend.params import FRESH, SamplingParams, resolve
from flashover.frontend.pictures import Eyes, Gallery, Shown
from flashover.frontend.reply.parser import THINK, ReplyParser
from flashover.frontend.steering import banned_runs, budget_of
from flashover.frontend.template import ChatTemplate
from flashover.frontend.tokenizer import Tokenizer
from flashover.spec.census import Census
from flashover.spec.errors import InvalidRequest
from flashover.wire.grammars import Grammar
from flashover.wire.requests import Request, Steering
from flashover.wire.steps import Limits

Prompt = str | Sequence[int]

_START_OF_MESSAGE = "<|im_start|>"
_CUT = "\udfff"  # follows the text that is continued. It is half of a surrogate pair, so no caller's text holds it


class ContextExceeded(InvalidRequest):
    """Clients match OpenAI's words, and numbers without commas, to know when to compact a history."""

    def __init__(self, detail: str, tokens: int, context: int) -> None:
        super().__init__(detail, tokens, context)
        self.tokens, self.context = tokens, context

    def __str__(self) -> str:
        return (
            f"This model's maximum context length is {self.context} tokens. However, {self.args[0]}, "
            "or restart with a larger --max-model-len."
        )


def is_batch(prompts: object) -> bool:
    """Tell a list of prompts from one prompt, which may itself be a list of token ids."""
    return isinstance(prompts, list | tuple) and bool(prompts) and isinstance(prompts[0], Sequence)


def _too_long(count: str, needed: int, context: int) -> ContextExceeded:
    detail = f"your messages resulted in {count} tokens, which leaves no room for an answer."
    return ContextExceeded(f"{detail} Please reduce the length of the messages", needed, context)


def _opens_thinking(prompt: str, continued: bool) -> bool:
    """Whether the prompt ends inside thinking that the template has opened."""
    _, opened, rest = marked(prompt).rpartition(marked(as_written(THINK)))
    return bool(opened) and (MARKS["<"] not in rest if continued else not rest.strip())


@dataclass(frozen=True)
class Frontend:
    client: Client
    limits: Limits
    tokenizer: Tokenizer
    template: ChatTemplate
    census: Census
    defaults: SamplingParams
    stop_tokens: frozenset[int]
    grammars: Grammars
    variables: Mapping[str, Any] = field(default_factory=dict)  # the template's, where a request does not set them
    longest_answer: int | None = None  # tokens, whatever a request asks for
    seeds: Random = FRESH
    tenant: str = ""  # requests of different tenants share no cached prefix
    eyes: Eyes = field(default_factory=Eyes)

    @property
    def _vocabulary(self) -> int:
        return self.census.config.vocabulary

    def with_default_length(self, max_tokens: int | None) -> "Frontend":
        """Return a frontend that uses this length where a request gives none. A default shrinks to fit the context."""
        return replace(self, defaults=replace(self.defaults, max_tokens=max_tokens or self.defaults.max_tokens))

    def complete(
        self, prompts: Iterable[Prompt], params: Sequence[SamplingParams], n: int = 1, score_prompt: bool = False
    ) -> Generation:
        """Choices are in the order of the prompts, with `n` for each."""
        choices, wanted = [], list[Grammar | None]()
        distinct = {id(own): own for own in params}
        grammars = {key: self._grammar(own, Offer({}), thinking=False) for key, own in distinct.items()}
        bans = {key: banned_runs(own, self.tokenizer) for key, own in distinct.items()}
        for prompt, own in zip(prompts, params, strict=True):
            tokens, grammar = self.tokens(prompt, own), grammars[id(own)]
            for request in self._requests(tokens, own, self.stop_tokens, n, grammar, bans[id(own)], score_prompt):
                choices.append(Choice(request, own, self.tokenizer))
            wanted += [grammar] * n
        return Generation(self.client, choices, Constraints(self.grammars, wanted))

    def chat(self, conversation: Conversation, params: SamplingParams, n: int = 1) -> Generation:
        """Agents ask for the same large max_tokens on every turn, so here it shrinks to fit the context."""
        offer = conversation.offer
        text, whole, gallery = self.prompt(conversation, whole=params.truncate_prompt_tokens is not None)
        tokens = self.tokens(whole, params)
        if len(tokens) < len(whole):
            first = len(whole) - len(tokens) if params.truncation_side == "left" else 0
            gallery = gallery.cut(first, first + len(tokens))
        if params.max_tokens:
            most = max(1, params.min_tokens or 0, min(params.max_tokens, self.limits.max_model_len - len(tokens)))
            params = replace(params, max_tokens=most)
        end_is_cut = params.truncation_side == "right" and len(tokens) < len(whole)
        thinking = _opens_thinking(text, conversation.continued) and not end_is_cut
        grammar, ends = self._grammar(params, offer, thinking), self._ends_of_turn()
        exact, sealed = frozenset(offer.schemas if grammar else ()), thinking and grammar is not None
        opener = self.tokenizer.find(_START_OF_MESSAGE)
        boundaries = [position for position, token in enumerate(tokens) if position and token == opener]
        banned = banned_runs(params, self.tokenizer)
        choices = [
            Choice(
                structs.replace(request, pictures=gallery.pictures),
                params,
                self.tokenizer,
                ReplyParser(offer.schemas, thinking, offer.parallel, sealed, exact, params.has_form),
            )
            for request in self._requests(tokens, params, ends, n, grammar, banned, boundaries=boundaries)
        ]
        return Generation(self.client, choices, Constraints(self.grammars, [grammar] * n), gallery)

    def prompt(self, conversation: Conversation, whole: bool = False) -> tuple[str, list[int], Gallery]:
        """Return a conversation's text, its tokens, and their pictures. `whole` lets it exceed the context."""
        text, shown = self.render(conversation, whole)
        tokens = self.encode(text, rendered=True, whole=whole)
        return text, *self.eyes.spell_out(tokens, shown, self.tokenizer)

    def render(self, conversation: Conversation, whole: bool = False) -> tuple[str, list[Shown]]:
        """Return the prompt, which knows the template's own parts from the caller's, and what its pads stand for."""
        tools = conversation.tools if conversation.offer.schemas else None
        request_limits.check_json("chat_template_kwargs", conversation.variables)
        found, newest = list[Attachment](), set[Attachment]()
        messages = read_messages(conversation.messages, found, newest)
        variables = with_defaults(conversation.variables, self.variables)
        if isinstance(shown := self.eyes.settle(messages, found, newest, self.tenant, self._most(whole)), int):
            raise self._past_the_most(f"more than {shown}", shown, whole)
        if not conversation.continued:
            return self.template.render(messages, tools, variables), shown
        if (last := messages[-1])["role"] != "assistant" or "tool_calls" in last:
            raise InvalidRequest("Only an assistant's text can be continued. End the messages with some.")
        last["reasoning_content" if last.get(STILL_THINKING) else "content"] += _CUT
        text = self.template.render(messages, tools, variables | {"add_generation_prompt": False})
        if _CUT not in text:
            raise InvalidRequest("The chat template leaves the last message out, so it cannot be continued.")
        return text[: text.index(_CUT)], shown

    def encode(
        self, text: str, rendered: bool = False, whole: bool = False, add_special_tokens: bool = False
    ) -> list[int]:
        """Text that is far too long is refused from its first part. `whole` lets it exceed the context."""
        most = self._most(whole)
        tokenizer, count = self.tokenizer, self.tokenizer.count_past(text, most, rendered)
        if count is None:
            tokens = tokenizer.encode_rendered(text) if rendered else tokenizer.encode(text, add_special_tokens)
            if len(tokens) <= most:
                return tokens
        said, count = (f"about {count}", count) if count else (str(len(tokens)), len(tokens))
        raise self._past_the_most(said, count, whole)

    def _most(self, whole: bool) -> int:
        return max(self.limits.max_model_len, whole * request_limits.TOKENS // 2)

    def _past_the_most(self, said: str, count: int, whole: bool) -> InvalidRequest:
        if not whole:
            return _too_long(said, count, self.limits.max_model_len)
        return InvalidRequest(
            f"The text has {said} tokens, and the most that are counted is {self._most(whole):,}. Split it."
        )

    def tokens(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        """Return the prompt's tokens, or as many of them as `truncate_prompt_tokens` keeps."""
        if isinstance(prompt, str):
            prompt = self.encode(prompt, whole=params.truncate_prompt_tokens is not None, add_special_tokens=True)
        try:
            if isinstance(prompt, bytes | Mapping | Set) or bool in set(map(type, prompt)):
                raise TypeError
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise InvalidRequest("A prompt must be a string or a list of token ids.") from None
        if not tokens:
            raise InvalidRequest("The prompt is empty. Give it at least one token.")
        self.check_ids("The prompt", tokens)
        if (kept := params.truncate_prompt_tokens) == -1:
            kept = self.limits.max_model_len - (params.max_tokens or 1)
        if kept is None or kept < 1:  # no prompt leaves that much room, and the request is refused for it
            return tokens
        return tokens[-kept:] if params.truncation_side == "left" else tokens[:kept]

    def check_ids(self, holder: str, tokens: Collection[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocabulary:
                raise InvalidRequest(
                    f"{holder} holds the token id {token}, but this model's ids run from 0 to {self._vocabulary - 1}."
                )

    def _system_length(self, prompt: list[int], boundaries: list[int]) -> int:
        """The tokens of the system's messages at the start of a chat's prompt, which hold the tools too."""
        heading = f"{_START_OF_MESSAGE}system\n".encode()
        for start in 0, *boundaries:
            if not b"".join(map(self.tokenizer.spell, prompt[start : start + len(heading)])).startswith(heading):
                break
        return start

    def _ends_of_turn(self) -> frozenset[int]:
        """Qwen's config.json, and a generation_config.json that is saved from it, name only the end of a document."""
        token = self.tokenizer.find(self.template.end_of_turn) if self.template.end_of_turn else None
        return self.stop_tokens if token is None else self.stop_tokens | {token}

    def _grammar(self, params: SamplingParams, offer: Offer, thinking: bool) -> Grammar | None:
        if (grammar := grammar_of(params, offer, thinking)) is None:
            return None
        if not self.tokenizer.byte_level or None in map(self.tokenizer.find, TAGS):
            raise InvalidRequest(
                "Output can be constrained only with Qwen's kind of tokenizer, which this checkpoint lacks. "
                "Describe the format in the prompt instead."
            )
        return grammar

    def _requests(
        self,
        prompt: list[int],
        params: SamplingParams,
        ends: frozenset[int],
        n: int,
        grammar: Grammar | None,
        banned: list[list[int]],
        score_prompt: bool = False,
        boundaries: list[int] | None = None,
    ) -> list[Request]:
        """One for each of the prompt's `n` choices."""
        self.check_ids("stop_token_ids", params.stop_token_ids)
        self.check_ids("logit_bias", params.logit_bias or ())
        endless = params.ignore_eos and grammar is None  # nothing can follow the end of a grammar
        stop_tokens = frozenset(params.stop_token_ids).union(() if endless else ends)
        least = params.min_tokens or 0
        most = self._max_tokens(len(prompt), params.max_tokens, least)
        steering = Steering(least if stop_tokens else 0, banned, budget_of(params, self.tokenizer, prompt))
        self.check_ids("bad_words", [token for run in banned for token in run])
        self.check_ids("The end of the thinking", steering.budget.closing if steering.budget else ())
        salt = params.cache_salt or ""
        return [
            Request(
                id=next(self.client.ids),
                prompt=prompt,
                max_tokens=min(most, self.longest_answer or most),
                sampling=resolve(params, self.defaults, self._vocabulary, draw, self.seeds),
                stop_tokens=stop_tokens,
                score_prompt=score_prompt or params.prompt_logprobs is not None,
                salt=f"{self.tenant}:{salt}" if self.tenant else salt,
                boundaries=boundaries or [],
                user=params.user or "",
                common=self._system_length(prompt, boundaries or []),
                steering=None if steering == Steering() else steering,
            )
            for draw in range(n)
        ]

    def _max_tokens(self, prompt_tokens: int, wanted: int | None, least: int) -> int:
        context = self.limits.max_model_len
        room = context - prompt_tokens
        if room < 1:
            raise _too_long(str(prompt_tokens), prompt_tokens + 1, context)
        if wanted is None:
            wanted = max(least, min(room, self.defaults.max_tokens or room))
        if wanted > room:
            raise ContextExceeded(
                f"you requested {prompt_tokens + wanted} tokens ({prompt_tokens} in your prompt; {wanted} for the "
                f"completion). Remove {wanted - room} from the two together",
                prompt_tokens + wanted,
                context,
            )
        return max(wanted, 1)
