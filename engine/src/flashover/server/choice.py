"""One answer on its way from tokens to text. Tokens are read one at a time, however many a step brings."""

from flashover.server.output import FinishReason, Output
from flashover.server.params import SamplingParams
from flashover.server.reply import END_THINK, ReplyParser
from flashover.server.stops import StopStrings
from flashover.server.tokenizer import Detokenizer, Tokenizer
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
        self.generated = self.thought = self.cached = 0  # tokens
        self.prompt_scores: list[TokenScore] = []
        self.stops = StopStrings(params.stop)
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens)
        self._parser, self._end_of_thinking = parser, tokenizer.find(END_THINK)

    def advance(self, update: Update, output: Output) -> None:
        """Write into `output` what the update adds to the answer."""
        if update.finish == "failed":
            raise EngineError(update.error or _NOT_FINITE)
        self.prompt_scores += update.prompt_scores
        if not self.generated:
            self.cached = output.cached_tokens = update.cached
        if self.params.max_tokens == 0:  # only the prompt's scores were wanted, and the one token drawn is dropped
            output.finish_reason = "length"
            return

        for token in update.tokens:
            output.token_ids.append(token)
            if self._parser:
                self.thought += self._parser.thinking
                self._parser.sealed &= token != self._end_of_thinking
            if token not in self.request.stop_tokens:
                self._add(self.stops.feed(self._detokenizer.feed(token)), output)
            if self.stops.found:
                break
        self.generated += len(output.token_ids)
        output.logprobs = update.scores[: len(output.token_ids)]
        if not (update.finish or self.stops.found):
            return

        rest = "" if self.stops.found else self.stops.feed(self._detokenizer.flush()) + self.stops.flush()
        finish: FinishReason | None = "stop" if self.stops.found else update.finish
        self._add(rest, output, finish)
        output.finish_reason = "tool_calls" if finish == "stop" and self._parser and self._parser.called else finish

    def _add(self, text: str, output: Output, finish: FinishReason | None = None) -> None:
        if self._parser:
            self._parser.feed(text, output, finish)
        else:
            output.text += text
