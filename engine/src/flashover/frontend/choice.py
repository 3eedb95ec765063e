"""One answer on its way from tokens to text. Tokens are read one at a time, however many a step brings."""

from msgspec.structs import replace

from flashover.frontend.output import FinishReason, Output
from flashover.frontend.params import SamplingParams
from flashover.frontend.reply.parser import END_THINK, START_CALL, ReplyParser
from flashover.frontend.stops import StopStrings
from flashover.frontend.tokenizer import Detokenizer, Tokenizer
from flashover.spec.errors import EngineError
from flashover.wire.requests import Request, Update
from flashover.wire.steps import TokenScore

_NOT_FINITE = (
    "The model's logits for this request were not finite. If the engine runs in float16, try bfloat16 or "
    "float32; otherwise the checkpoint may be damaged."
)


class Choice:
    def __init__(
        self, request: Request, params: SamplingParams, tokenizer: Tokenizer, parser: ReplyParser | None = None
    ) -> None:
        self.request, self.params = request, params
        self.previews = False  # whether a call's arguments are passed on as they are written
        self.generated = self.thought = self.cached = 0  # tokens
        self.prompt_scores: list[TokenScore] = []
        self.stops = StopStrings(params.stop)
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens)
        self._parser, self._end_of_thinking = parser, tokenizer.find(END_THINK)
        self._tokenizer, self._start_of_call = tokenizer, tokenizer.find(START_CALL)
        if parser:
            parser.stops = self.stops

    def advance(self, update: Update, output: Output) -> None:
        """Write into `output` what the update adds to the answer."""
        if update.finish == "failed":
            raise EngineError(update.error or _NOT_FINITE)
        self.prompt_scores += _trimmed(update.prompt_scores, self.params.logprobs)
        if not self.generated:
            self.cached = output.cached_tokens = update.cached
            output.prompt_logprobs = _trimmed(update.prompt_scores, self.params.prompt_logprobs)
        if self.params.max_tokens == 0:  # only the prompt's scores were wanted, and the one token drawn is dropped
            output.finish_reason = "length"
            return

        for token in update.tokens:
            output.token_ids.append(token)
            count = self.generated + len(output.token_ids)
            self.stops.armed = count > (self.params.min_tokens or 0)
            if self._parser:
                budget = self.request.steering and self.request.steering.budget
                self._parser.out_of_budget = bool(budget and count > budget.free)
                self.thought += self._parser.thinking
                self._parser.sealed &= token != self._end_of_thinking
                self._parser.verbatim &= self._parser.thinking or token != self._start_of_call
            if token not in self.request.stop_tokens:
                self._read(token, output)
            if self.stops.found:
                break
        self.generated += len(output.token_ids)
        output.logprobs = _trimmed(update.scores[: len(output.token_ids)], self.params.logprobs)
        if not (update.finish or self.stops.found):
            if self._parser and self.previews:
                self._parser.preview(output)
            return

        rest = "" if self.stops.found else self._detokenizer.flush()
        if self._parser:
            cut = update.finish == "length" or self._ends_at_listed_token(update)
            self._parser.feed(rest, output, "length" if cut else "stop")
        elif not self.stops.found:
            output.text += self.stops.feed(rest) + self.stops.flush()
        finish: FinishReason | None = "stop" if self.stops.found else update.finish
        output.finish_reason = "tool_calls" if finish == "stop" and self._parser and self._parser.called else finish

    def _read(self, token: int, output: Output) -> None:
        if not self._parser:
            output.text += self.stops.feed(self._detokenizer.feed(token))
        elif self.params.skip_special_tokens and token in self._tokenizer.special:
            self._parser.feed_special(self._tokenizer.spell(token).decode(), output)
        else:
            self._parser.feed(self._detokenizer.feed(token), output)

    def _ends_at_listed_token(self, update: Update) -> bool:
        """One of `stop_token_ids` cuts the reply as a limit does, unless it is a special one, which ends a turn."""
        last = update.tokens[-1] if update.tokens else None
        return last in self.params.stop_token_ids and last not in self._tokenizer.special


def _trimmed(scores: list[TokenScore], alternatives: int | None) -> list[TokenScore]:
    """The prompt's scores and the answer's come with as many alternatives as either asked for."""
    if alternatives is None:
        return []
    return [each if len(each.top) <= alternatives else replace(each, top=each.top[:alternatives]) for each in scores]
