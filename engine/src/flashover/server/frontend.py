"""Checks prompts and conversations, and turns them into generations. HTTP and the `Engine` both enter here."""

import operator
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from flashover.server import limits
from flashover.server.choice import Choice
from flashover.server.client import Client
from flashover.server.constraints import TAGS, write_grammar
from flashover.server.conversation import Conversation, Offer, read_messages, read_offer, read_variables
from flashover.server.generation import Generation
from flashover.server.params import SamplingParams, resolve
from flashover.server.reply import THINK, ReplyParser
from flashover.server.template import ChatTemplate
from flashover.server.tokenizer import Tokenizer
from flashover.spec.census import Census
from flashover.spec.errors import InvalidRequest
from flashover.wire.requests import Grammar, Request
from flashover.wire.steps import Limits

Prompt = str | Sequence[int]

_START_OF_MESSAGE = "<|im_start|>"


class ContextExceeded(InvalidRequest):
    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context


def is_batch(prompts: object) -> bool:
    """Tell a list of prompts from one prompt, which may itself be a list of token ids."""
    return isinstance(prompts, list | tuple) and bool(prompts) and isinstance(prompts[0], Sequence)


@dataclass(frozen=True)
class Frontend:
    client: Client
    limits: Limits
    tokenizer: Tokenizer
    template: ChatTemplate
    census: Census
    defaults: SamplingParams
    stop_tokens: frozenset[int]

    @property
    def _vocabulary(self) -> int:
        return self.census.config.vocabulary

    def with_default_length(self, max_tokens: int | None) -> "Frontend":
        """Return a frontend that uses this length where a request gives none. A default shrinks to fit the context."""
        return replace(self, defaults=replace(self.defaults, max_tokens=max_tokens or self.defaults.max_tokens))

    def complete(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams], n: int = 1, score_prompt: bool = False
    ) -> Generation:
        """Choices are in the order of the prompts, with `n` for each."""
        choices = []
        grammars = {id(own): own for own in params}
        compiled = {key: self._grammar(own, Offer({}), thinking=False) for key, own in grammars.items()}
        for prompt, own in zip(prompts, params, strict=True):
            tokens = self.tokens(prompt)
            for draw in range(n):
                request = self._request(tokens, own, self.stop_tokens, draw, compiled[id(own)], score_prompt)
                choices.append(Choice(request, own, self.tokenizer))
        return Generation(self.client, choices)

    def chat(self, conversation: Conversation, params: SamplingParams, n: int = 1) -> Generation:
        offer = read_offer(conversation)
        text = self.render(conversation)
        tokens = self.tokens(self.encode(text, rendered=True))
        thinking = text.rstrip().endswith(THINK)
        grammar, ends = self._grammar(params, offer, thinking), self._ends_of_turn()
        opener = self.tokenizer.find(_START_OF_MESSAGE)
        boundaries = [position for position, token in enumerate(tokens) if position and token == opener]
        choices = [
            Choice(
                self._request(tokens, params, ends, draw, grammar, boundaries=boundaries),
                params,
                self.tokenizer,
                ReplyParser(offer.schemas, thinking, offer.parallel, sealed=thinking and grammar is not None),
            )
            for draw in range(n)
        ]
        return Generation(self.client, choices)

    def render(self, conversation: Conversation) -> str:
        """Return the prompt, in which all that came from the caller is shielded from being read as control tokens."""
        offered = bool(read_offer(conversation).schemas)
        limits.check_json("chat_template_kwargs", conversation.variables)
        messages, variables = read_messages(conversation.messages), read_variables(conversation.variables)
        begun = ""
        if conversation.continued:
            if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
                raise InvalidRequest("Only an assistant's text can be continued. End the messages with some.")
            begun, variables["enable_thinking"] = messages.pop()["content"], False
        shield = self.tokenizer.shield
        tools = shield(conversation.tools) if offered else None
        return self.template.render(shield(messages), tools, shield(variables)) + shield(begun)

    def encode(
        self, text: str, rendered: bool = False, whole: bool = False, add_special_tokens: bool = False
    ) -> list[int]:
        """Text that is far too long is refused from its first part. `whole` lets it exceed the context."""
        context = self.limits.max_model_len
        most = max(context, limits.TOKENS // 2) if whole else context
        if (count := self.tokenizer.count_past(text, most)) is not None:
            raise ContextExceeded(
                f"The prompt has more than {most:,} tokens, and the maximum context length is {context:,} tokens. "
                "Shorten it, or restart with a larger --max-model-len.",
                count,
                context,
            )
        return self.tokenizer.encode_shielded(text) if rendered else self.tokenizer.encode(text, add_special_tokens)

    def tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.encode(prompt, add_special_tokens=True)
        try:
            if isinstance(prompt, bytes | Mapping | Set) or bool in set(map(type, prompt)):
                raise TypeError
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise InvalidRequest("A prompt must be a string or a list of token ids.") from None
        if not tokens:
            raise InvalidRequest("The prompt is empty. Give it at least one token.")
        self.check_ids("The prompt", tokens)
        return tokens

    def check_ids(self, holder: str, tokens: Collection[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocabulary:
                raise InvalidRequest(
                    f"{holder} holds the token id {token}, but this model's ids run from 0 to {self._vocabulary - 1}."
                )

    def _ends_of_turn(self) -> frozenset[int]:
        """Qwen's config.json, and a generation_config.json that is saved from it, name only the end of a document."""
        token = self.tokenizer.find(self.template.end_of_turn) if self.template.end_of_turn else None
        return self.stop_tokens if token is None else self.stop_tokens | {token}

    def _grammar(self, params: SamplingParams, offer: Offer, thinking: bool) -> Grammar | None:
        if (source := write_grammar(params, offer, thinking)) is None:
            return None
        if not self.tokenizer.byte_level or None in map(self.tokenizer.find, TAGS):
            raise InvalidRequest(
                "Output can be constrained only with Qwen's kind of tokenizer, which this checkpoint lacks. "
                "Describe the format in the prompt instead."
            )
        return Grammar(source, str(self.tokenizer.file.absolute()))

    def _request(
        self,
        prompt: list[int],
        params: SamplingParams,
        ends: frozenset[int],
        draw: int,
        grammar: Grammar | None,
        score_prompt: bool = False,
        boundaries: list[int] | None = None,
    ) -> Request:
        self.check_ids("stop_token_ids", params.stop_token_ids)
        self.check_ids("logit_bias", params.logit_bias or ())
        endless = params.ignore_eos and grammar is None  # nothing can follow the end of a grammar
        return Request(
            id=next(self.client.ids),
            prompt=prompt,
            max_tokens=self._max_tokens(len(prompt), params.max_tokens),
            sampling=resolve(params, self.defaults, self._vocabulary, draw),
            stop_tokens=frozenset(params.stop_token_ids).union(() if endless else ends),
            score_prompt=score_prompt,
            grammar=grammar,
            salt=params.cache_salt or "",
            boundaries=boundaries or [],
        )

    def _max_tokens(self, prompt_tokens: int, wanted: int | None) -> int:
        context = self.limits.max_model_len
        room = context - prompt_tokens
        if room < 1:
            raise ContextExceeded(
                f"The prompt ({prompt_tokens:,} tokens) leaves no room for an answer in the maximum context length of "
                f"{context:,} tokens. Shorten it by at least {1 - room:,}, or restart with a larger --max-model-len.",
                prompt_tokens + 1,
                context,
            )
        if wanted is None:
            return min(room, self.defaults.max_tokens or room)
        if wanted > room:
            raise ContextExceeded(
                f"The prompt ({prompt_tokens:,} tokens) and max_tokens ({wanted:,}) exceed the maximum context length "
                f"of {context:,} tokens. Remove {wanted - room:,} from the two together, or restart with a larger "
                "--max-model-len.",
                prompt_tokens + wanted,
                context,
            )
        return max(wanted, 1)
