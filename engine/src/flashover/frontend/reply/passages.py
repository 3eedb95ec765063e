"""Divides text that arrives in pieces into prose and tool calls, in time that is linear in its length.

A call within Markdown's code is held until the code closes, which shows that it was only quoted. Marks in its values
close nothing. If the code never closes, its calls were meant if a stray backtick opened it, or if the reply ends with
them and no fence was opened just for them.
"""

from dataclasses import replace

from flashover.frontend.reply.exact import ExactReader
from flashover.frontend.reply.quoting import Quoting, is_indented
from flashover.frontend.reply.tags import Kind, Tag, TagFinder
from flashover.frontend.reply.tool_calls import CallReader, Reading, Tools

Passage = str | Reading


class Passages:
    def __init__(self, tools: Tools, heeds_code: bool = True) -> None:
        self._tools, self._heeds_code = tools, heeds_code
        self._finder, self._quoting = TagFinder(), Quoting()
        self._reader: CallReader | ExactReader | None = None
        self._pieces: list[Tag | str] = []  # that the reader has taken
        self._indented = False  # the line that the reader's call starts on
        self._quoted: list[Tag | str] = []  # the open code, from its first call on
        self._value: list[Tag | str] = []  # a quoted call's open value, which follows that
        self._depth = 0  # of the parameters' tags in that value
        self._skips_values = True
        self._eager = False
        self._rereading = not heeds_code  # the end of the text has shown that the first reading was wrong
        self._settled: list[Passage] = []

    @property
    def holding(self) -> bool:
        """Whether the text so far may end within a call."""
        return self._reader is not None or bool(self._quoted)

    @property
    def in_value(self) -> bool:
        return isinstance(self._reader, ExactReader) or (self._reader is not None and self._reader.in_value)

    @property
    def open_call(self) -> list[Tag | str] | None:
        """The pieces of the call that is being written, unless it may be quoted. It is one list for each call."""
        return self._pieces if self._reader and not (self._indented or self._rereading) else None

    def feed(self, text: str) -> list[Passage]:
        """Return the passages that this text settles."""
        if not self._tools.schemas:
            return [text]
        for piece in self._finder.feed(text):
            self._add(piece)
        settled, self._settled = self._settled, []
        return settled

    def finish(self) -> list[Passage]:
        if rest := self._finder.flush():
            self._add(rest)
        pieces, self._value, self._skips_values = self._value, [], False
        for piece in pieces:  # the value never closed, so the marks in it count after all
            self._rereading = True
            self._add(piece)
        while self._reader:
            self._end_call(followed=False)
        quoting, quoted = self._quoting, _join(self._quoted)
        quoting.end_run("\n")
        if quoting.holds_call and (quoting.in_span or not quoting.opened_for_call):
            again = Passages(self._tools, heeds_code=False)
            passages = again.feed(quoted) + again.finish()
            last = next(each for each in reversed(passages) if isinstance(each, Reading) or each.strip())
            if isinstance(last, Reading) or (quoting.in_span and not quoting.opened_for_call):
                return [*self._settled, *passages]
        return [*self._settled, quoted]

    def _add(self, piece: Tag | str) -> None:
        if isinstance(self._reader, CallReader) and (name := self._reader.exact_name(piece)):
            self._reader = ExactReader(name)
        if self._reader:
            self._pieces.append(piece)
        if isinstance(self._reader, ExactReader):
            if not self._reader.add(piece):
                self._end_call(followed=False)
        elif self._reader:
            if not self._reader.add(piece):
                following = self._reader.hand_back()
                self._end_call(followed=True)
                for each in [*following, piece]:
                    self._add(each)
        elif self._value or self._starts_quoted_value(piece):
            self._skip(piece)
        elif isinstance(piece, Tag) and self._starts_call(piece):
            self._start_call(piece)
        else:
            self._prose(piece)

    def _starts_call(self, tag: Tag) -> bool:
        return tag.opens(Kind.CALL) or (tag.opens(Kind.FUNCTION) and tag.name in self._tools.schemas)

    def _starts_quoted_value(self, piece: Tag | str) -> bool:
        if not (self._skips_values and isinstance(piece, Tag) and piece.opens(Kind.PARAMETER)):
            return False
        self._quoting.end_run("<")
        return self._quoting.holds_call

    def _skip(self, piece: Tag | str) -> None:
        self._value.append(piece)
        if isinstance(piece, Tag) and piece.kind is Kind.PARAMETER:
            self._depth += -1 if piece.closes else 1
        if not self._depth:
            self._quoted += self._value
            self._value = []

    def _start_call(self, tag: Tag) -> None:
        self._quoting.end_run("<")
        self._prose("")
        if self._heeds_code and self._quoting.inside:
            self._quoting.start_call()
            self._prose(tag)
        else:
            self._reader, self._indented = CallReader(tag, self._tools, self._eager), self._quoting.indented
            self._pieces = [tag]

    def _end_call(self, followed: bool) -> None:
        reader, self._reader = self._reader, None
        if isinstance(reader, ExactReader):
            source = "".join(reader.source)
            reading, after = (Reading(reader.name, reader.texts, source, False), "") if reader.whole else (None, source)
        elif reader and not followed and reader.swallowed_calls():
            self._eager = self._rereading = True  # for the rest of the reply, so that nothing is read a third time
            for piece in reader.pieces():
                self._add(piece)
            return
        else:
            assert reader
            reading, after = reader.read(followed)
        if reading and self._indented and all(map(is_indented, filter(str.strip, reading.source.split("\n")[1:]))):
            after = reading.source + after  # an indented block is code too
        elif reading:
            self._settled.append(replace(reading, doubtful=True) if self._rereading else reading)
            self._quoting = Quoting()
        self._prose(after)

    def _prose(self, piece: Tag | str) -> None:
        self._quoting.feed(_join([piece]))
        self._quoted.append(piece)
        if isinstance(piece, Tag) and piece.ends(Kind.CALL):
            self._quoting.end_call()
        if self._quoting.strayed:
            self._unquote()
        elif not self._quoting.holds_call:
            self._settled.append(_join(self._quoted))
            self._quoted = []

    def _unquote(self) -> None:
        pieces, self._quoted, self._quoting, self._heeds_code = self._quoted, [], Quoting(), False
        for piece in pieces:
            self._add(piece)
        self._heeds_code = True


def _join(pieces: list[Tag | str]) -> str:
    return "".join(piece if isinstance(piece, str) else piece.text for piece in pieces)
