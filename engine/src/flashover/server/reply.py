"""Splits a chat reply into thinking, content and tool calls. The result does not depend on how the text is cut up.

A call is passed on only once it is whole. One made while thinking is held, with all that follows, until it is known
whether the thinking closes: if so the call was only quoted, and if the reply ends first the call was meant.
"""

from flashover.server.calls import CLOSE, OPEN, Schemas, may_be_call, read_call
from flashover.server.output import FinishReason, Output, ToolCall
from flashover.server.stops import overlap

THINK, END_THINK = "<think>", "</think>"


class ReplyParser:
    def __init__(self, schemas: Schemas, thinking: bool, parallel_calls: bool = True, sealed: bool = False) -> None:
        """`thinking` says that the prompt has already opened the thinking.

        While `sealed`, every tag is plain text. A grammar sees the thinking end only at the tag's own token, so the
        caller unseals at that token, and the two cannot disagree about where the answer starts.
        """
        self.called, self.sealed = False, sealed
        self._schemas, self.thinking, self._parallel_calls = schemas, thinking, parallel_calls
        self._may_open_thinking = not thinking
        self._unread = ""
        self._searched = 0  # no call ends within this much of the unread text
        self._undecided: list[tuple[str, ToolCall | None]] = []  # the thinking, from its first call on
        self._space = ""  # held, because it is dropped if a tag follows
        self._after_tag = thinking  # newlines are dropped here

    def feed(self, text: str, output: Output, finish: FinishReason | None = None) -> None:
        """Add to `output` whatever `text` settles. With `finish`, that is everything."""
        self._unread += text
        while self._unread and self._read(output, final=finish is not None):
            pass
        if finish is None:
            return
        if self.thinking:
            self._decide(output, quoted=finish == "length")  # thinking that was cut short might yet have closed
        elif not self.called:
            output.text += self._space

    def _read(self, output: Output, final: bool) -> bool:
        """Consume the start of the unread text, and return whether that was possible."""
        unread = self._unread
        if self._may_open_thinking:
            if not final and len(unread) < len(THINK) and THINK.startswith(unread):
                return False
            self._may_open_thinking = False
            if unread.startswith(THINK):
                self.thinking = self._after_tag = True
                self._take(len(THINK))
                return True

        tags = [] if self.sealed else [END_THINK] * self.thinking + [OPEN] * bool(self._schemas)
        starts = [start for tag in tags if (start := unread.find(tag)) >= 0]
        plain = min(starts, default=len(unread) - (0 if final else overlap(unread, tags)))
        if plain:
            self._text(self._take(plain), output)
        elif not starts:
            return False
        elif unread.startswith(OPEN):
            return self._read_call(output, final)
        else:
            self._take(len(END_THINK))
            self._decide(output, quoted=True)
            self.thinking, self._space, self._after_tag = False, "", True
        return True

    def _read_call(self, output: Output, final: bool) -> bool:
        may_end = self._unread.find(CLOSE, self._searched) >= 0
        if found := may_end and read_call(self._unread, self._schemas):
            call, length = found
            source = self._take(length)
            if self.thinking:
                self._undecided.append((source, call))
            else:
                self._call(call, output)
        elif final or not may_be_call(self._unread):
            self._text(self._take(len(OPEN)), output)
        else:
            self._searched = max(0, len(self._unread) - len(CLOSE) + 1)
            return False
        return True

    def _take(self, length: int) -> str:
        taken, self._unread, self._searched = self._unread[:length], self._unread[length:], 0
        return taken

    def _decide(self, output: Output, quoted: bool) -> None:
        undecided, self._undecided = self._undecided, []
        for source, call in undecided:
            if call is None or quoted:
                self._text(source, output)
            else:
                self._call(call, output)

    def _call(self, call: ToolCall, output: Output) -> None:
        if self._parallel_calls or not self.called:
            output.tool_calls.append(call)
        self.called, self._after_tag = True, True

    def _text(self, text: str, output: Output) -> None:
        if self._undecided:
            self._undecided.append((text, None))
            return
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        text = self._space + text
        body = text.rstrip()
        self._space = text[len(body) :]
        if self.thinking:
            output.reasoning += body
        else:
            output.text += body
