"""The parts of messages that are not text, and how they ride through a conversation's strings.

While messages are adapted and put in order, a mark stands in the text for each attachment. Marks are halves of
surrogate pairs, which no caller's text can hold.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from flashover.spec.errors import InvalidRequest

_OPEN, _CLOSE = "\udffd", "\udffe"
_MARK = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")
KINDS = ("image", "video", "audio", "file", "document")


@dataclass(frozen=True, eq=False)
class Attachment:
    kind: str  # "image", "video", or what a protocol calls something that the model cannot take
    source: str | bytes | None  # a URL or a file. None if the part has it in no form that is read here
    where: str  # its place in the request, for messages


Part = str | Attachment


class AttachmentRefused(InvalidRequest):
    """One in the user's newest message cannot be used."""

    def __init__(self, kind: str, where: str, reason: str, remedy: str) -> None:
        super().__init__(kind, where, reason, remedy)
        self.kind = kind

    def __str__(self) -> str:
        return "The {} in {} cannot be used: {}. {}.".format(*self.args)


def kind_of(part_type: str) -> str:
    return re.sub(r"^input_|_(url|pil)$", "", part_type)[:40]


def read_attachment(part: Mapping[str, Any], where: str) -> Attachment:
    """Read a part in any form that OpenAI's and Anthropic's APIs, vLLM or MCP have for it."""
    kind = kind_of(named := part["type"])
    match part.get("source") or part.get(f"{kind}_url") or part.get(named) or part:
        case str(url) | {"url": str(url)}:
            return Attachment(kind, url.strip(), where)
        case {"data": str(data)}:
            return Attachment(kind, data if data.startswith("data:") else f"data:;base64,{data}", where)
        case image if hasattr(image, "getexif"):
            return Attachment(kind, _as_file(image, where), where)
    return Attachment(kind, None, where)


def _as_file(image: Any, where: str) -> bytes:
    """One of Pillow's images, from a Python program."""
    file = BytesIO()
    try:
        if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
            image.save(file, "PNG", compress_level=1, exif=image.getexif())
        else:
            image.save(file, "TIFF", compression="tiff_lzw", tiffinfo={0x0112: image.getexif().get(0x0112, 1)})
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"The image in {where} cannot be used ({error}). Convert it to RGB.") from None
    return file.getvalue()


def left_out(kind: str, reason: str) -> str:
    """What the model reads in an attachment's place."""
    return f"[The {kind} was left out: {reason}.]"


def only_text(parts: Iterable[Part]) -> list[str]:
    """For a message in which the chat template has no place for a picture."""
    reason = "only a user's message or a tool's result can hold one"
    return [part if isinstance(part, str) else left_out(part.kind, reason) for part in parts]


def as_content(parts: Iterable[Part]) -> list[Any]:
    """Return a message's content, for a protocol that has read the parts itself."""
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def with_marks(parts: Iterable[Part], found: list[Attachment]) -> str:
    """Join the parts, and add the attachments to `found`. Only texts are kept apart, as a picture has its own ends."""
    pieces, after_text = [], False
    for part in parts:
        if isinstance(part, Attachment):
            pieces.append(f"{_OPEN}{len(found)}{_CLOSE}")
            found.append(part)
        elif part:
            pieces.append("\n\n" * after_text + part)
        after_text = isinstance(part, str) and (after_text or bool(part))
    return "".join(pieces)


def at_marks(text: str, found: list[Attachment]) -> list[Part]:
    """The reverse of `with_marks`."""
    if _OPEN not in text:
        return [text]
    return [found[int(piece)] if place % 2 else piece for place, piece in enumerate(_MARK.split(text)) if piece]
