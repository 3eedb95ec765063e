"""Splits a chat reply into thinking, content and tool calls. The result does not depend on how the text is cut up.

Two kinds of call are held, with all that follows them, until more is known. One made while thinking was only quoted if
the thinking closes, and was meant if the reply ends first. One that needed a repair, or that more text could have
given another meaning, counts only if no limit cuts the reply.

A stream may ask for a preview of the open call. That cannot be taken back, so a call that has been previewed and then
proves to be none is left unfinished, and is not sent again as text.
"""

from flashover.frontend.output import CallPiece, FinishReason, Output, ToolCall
from flashover.frontend.reply.passages import Passage, Passages
from flashover.frontend.reply.preview import Preview
from flashover.frontend.reply.tool_calls import Reading, Schemas, Tools
from flashover.frontend.stops import StopStrings, overlap
from flashover.spec.errors import EngineError

THINK, END_THINK, START_CALL = "<think>", "</think>", "<tool_call>"

_STAND_INS = range(0xD800, 0xE000)  # halves of surrogate pairs, which no decoded text holds


class ReplyParser:
    def __init__(
        self,
        schemas: Schemas,
        thinking: bool,
        parallel_calls: bool = True,
        sealed: bool = False,
        exact: frozenset[str] = frozenset(),
        verbatim: bool = False,
    ) -> None:
        """`thinking` says that the prompt has already opened the thinking. A grammar writes the `exact` tools' calls.

        While `sealed`, every tag is plain text. A grammar sees the thinking end only at the tag's own token, so the
        caller unseals at that token, and the two cannot disagree about where the answer starts.

        While `verbatim`, the answer is a schema's or a pattern's, and is passed on to the letter. The grammar may
        allow calls in its place, and the caller clears this at the token that opens one.
        """
        self.thinking, self.sealed, self.verbatim, self.called = thinking, sealed, verbatim, False
        self.stops = StopStrings(())  # they are sought in the answer alone
        self._tools, self._parallel_calls = Tools(schemas, exact), parallel_calls
        self._passages = Passages(self._tools)
        self._may_open_thinking = not (thinking or verbatim)
        self._unread = ""  # what may become one of the thinking's tags
        self._before_answer = False  # the newlines that follow the thinking are no part of the answer
        self._separator = "\n\n" if thinking else ""  # what a grammar has yet to write before the answer
        self._held: list[Passage] = []
        self._doubts_end = False  # a `</think>` stood in what may be an argument
        self._special: dict[str, str] = {}  # the character that stands in for each special token
        self._written: list[str] = []
        self._space: list[str] = []  # held, because it is dropped if a tag follows
        self._after_tag = thinking  # newlines are dropped here
        self.out_of_budget = False  # a `</think>` was forced on the model, so it is no part of an argument
        self._preview: Preview | None = None
        self._abandoned = False  # the call that was previewed proved to be none

    def feed(self, text: str, output: Output, finish: FinishReason | None = None) -> None:
        """Add to `output` whatever `text` settles. With `finish`, that is everything."""
        text, self._unread = self._unread + text, ""
        if self._may_open_thinking:
            if finish is None and len(text) < len(THINK) and THINK.startswith(text):
                self._unread = text
                return
            self._may_open_thinking = False
            if text.startswith(THINK):
                text, self.thinking, self._after_tag = text[len(THINK) :], True, True
        if self.thinking:
            text = self._think(text, output, finish)
        if self.verbatim and not self.thinking:
            self._pass_on(text, finish)
        elif not self.thinking:
            self._answer(text, output, finish)
        self._send(output)
        if self._abandoned and finish == "length":
            if self._preview and (rest := self._preview.read()):
                output.call_piece = CallPiece(self._preview.name, rest, first=False)
        elif self._abandoned:
            cause = "was cut short by a stop" if self.stops.found else "was not finished, or its markup cannot be read"
            raise EngineError(f"The model's call to a tool {cause}, so its arguments are incomplete. Try again.")

    def preview(self, output: Output) -> None:
        """Add to `output` what has been settled of the open call's arguments."""
        pieces = self._passages.open_call
        if pieces is None or self.thinking or self._held or (self.called and not self._parallel_calls):
            return
        if self._preview is None or self._preview.pieces is not pieces:
            if self._preview and self._preview.begun:
                return  # the earlier call is being held as text
            self._preview = Preview(pieces, self._tools, self._respell)
        first = not self._preview.begun
        if piece := self._preview.read():
            output.call_piece = CallPiece(self._preview.name, piece, first)

    def feed_special(self, spelling: str, output: Output) -> None:
        """Add a special token, which is kept in an argument and left out anywhere else."""
        if self._passages.holding and len(self._special) < len(_STAND_INS):
            self.feed(self._special.setdefault(spelling, chr(_STAND_INS[len(self._special)])), output)

    def _think(self, text: str, output: Output, finish: FinishReason | None) -> str:
        """Return what follows the thinking, if it closes in this text."""
        if self.sealed:
            self._write(text)
            return ""
        position = 0
        while (end := text.find(END_THINK, position)) >= 0:
            self._take(self._passages.feed(text[position:end]), output)
            if self.out_of_budget or not self._passages.in_value:
                self._held += [*self._passages.finish(), END_THINK]
                return self._close_thinking(output) + text[end + len(END_THINK) :]
            self._doubts_end, position = True, end + len(END_THINK)
            self._take(self._passages.feed(END_THINK), output)
        safe = len(text) - (0 if finish else overlap(text[position:], [END_THINK]))
        self._unread = text[safe:]
        self._take(self._passages.feed(text[position:safe]), output)
        if finish is None:
            return ""
        self._held += self._passages.finish()
        if any(map(_closes_thinking, self._held)):
            return self._close_thinking(output)
        self._release(output, calls=finish != "length")  # thinking that was cut short might yet have closed
        return ""

    def _close_thinking(self, output: Output) -> str:
        """End the thinking at the first `</think>` among the held passages, and return the text after it."""
        sources = list(map(_source, self._held))
        index = next(index for index, passage in enumerate(self._held) if _closes_thinking(passage))
        thought, _, answer = sources[index].partition(END_THINK)
        self._write("".join(sources[:index]) + thought)
        self._send(output)
        self._passages, self._held, self._space = Passages(self._tools), [], []
        self.thinking, self._doubts_end, self._before_answer = False, False, True
        return answer + "".join(sources[index + 1 :])

    def _pass_on(self, text: str, finish: FinishReason | None) -> None:
        while self._separator and text:
            text, self._separator = text.removeprefix("\n"), self._separator[1:]
        if not self.stops.found:
            self._written += [self.stops.feed(text), self.stops.flush() if finish else ""]

    def _answer(self, text: str, output: Output, finish: FinishReason | None) -> None:
        if self._before_answer:
            text = text.lstrip("\n")
            self._before_answer = self._after_tag = not text
        if not self.stops.found:
            self._take(self._passages.feed(self.stops.feed(text)), output)
        if finish is None:
            return
        self._held += self._passages.feed(self.stops.flush()) + self._passages.finish()
        self._release(output, cut=finish == "length" or self.stops.found)
        if not (self.called or self._abandoned):
            self._written += self._space

    def _take(self, passages: list[Passage], output: Output) -> None:
        for passage in passages:
            if self._held or self._doubts_end or (isinstance(passage, Reading) and (self.thinking or not passage.sure)):
                self._held.append(passage)
            elif isinstance(passage, Reading):
                self._call(passage, output)
            else:
                self._write(passage)

    def _release(self, output: Output, calls: bool = True, cut: bool = False) -> None:
        for passage in self._held:
            if isinstance(passage, Reading) and calls and (passage.sure or not cut):
                self._call(passage, output)
            else:
                self._write(_source(passage))
        self._held = []

    def _call(self, reading: Reading, output: Output) -> None:
        previewed, self._preview = self._preview, None
        if (self._parallel_calls or not self.called) and not self._abandoned:
            texts = {self._respell(key): self._respell(text) for key, text in reading.texts.items()}
            name, said = self._respell(reading.name), previewed.said if previewed else ""
            output.tool_calls.append(ToolCall(name, self._tools.parameters(name).read(texts), texts, said))
        self.called = self._after_tag = True

    def _respell(self, text: str) -> str:
        return text.translate({ord(stand_in): spelling for spelling, stand_in in self._special.items()})

    def _write(self, text: str) -> None:
        self._abandoned |= bool(text and self._preview and self._preview.begun)
        if self._abandoned:
            return
        if self._special:
            text = text.translate(dict.fromkeys(map(ord, self._special.values())))
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        if body := text.rstrip():
            self._written += [*self._space, body]
            self._space = []
        self._space.append(text[len(body) :])

    def _send(self, output: Output) -> None:
        if self.thinking:
            output.reasoning += "".join(self._written)
        else:
            output.text += "".join(self._written)
        self._written = []


def _source(passage: Passage) -> str:
    return passage if isinstance(passage, str) else passage.source


def _closes_thinking(passage: Passage) -> bool:
    """The tag is part of an argument only in a call that is sound without any repair."""
    return END_THINK in _source(passage) and (isinstance(passage, str) or passage.repaired)
