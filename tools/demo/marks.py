"""Notes for the trainer that ride through the chat template as private-use characters.

The model never sees them. They say which text it must learn to write, and where it copies from.
"""

import itertools
import re
from dataclasses import dataclass, field

TEACH = "\ue000"  # learn from here to the end of the turn
GAP = "\ue001"  # positions may jump here, which stands in for thousands of tokens of filler
CLOSE = "\ue002"
_FIRST_LABEL, _LABELS = 0xE100, 0x1000
_MARK = re.compile("[\ue000-\uf0ff]")
_serial = itertools.count()


def label(text: str) -> str:
    """Label a value. Wherever the result appears again, it counts as a copy of its first appearance."""
    return chr(_FIRST_LABEL + next(_serial) % _LABELS) + text + CLOSE


def plain(text: str) -> str:
    return _MARK.sub("", text)


@dataclass
class Marks:
    """Character offsets into the plain text."""

    lessons: list[int] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)
    copies: list[tuple[range, range]] = field(default_factory=list)  # source, copy


def read_marks(text: str) -> Marks:
    marks = Marks()
    sources: dict[str, range] = {}
    name, start = "", 0
    for earlier, match in enumerate(_MARK.finditer(text)):
        mark, offset = match.group(), match.start() - earlier
        if mark == TEACH:
            marks.lessons.append(offset)
        elif mark == GAP:
            marks.gaps.append(offset)
        elif mark != CLOSE:
            name, start = mark, offset
        elif name in sources:
            marks.copies.append((sources[name], range(start, offset)))
        else:
            sources[name] = range(start, offset)
    return marks
