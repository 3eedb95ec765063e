"""Files that go with a message of `flashover chat`."""

import base64
import os
import re
from pathlib import Path
from typing import Any

from flashover.spec.errors import InvalidRequest
from flashover.wire.media import FILE_BYTES

_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic")
_VIDEOS = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mpg", ".mpeg", ".flv", ".ogv")
# A terminal types a dropped file's whole path, in quotes or with backslashes.
_PATH = re.compile(r"""(?<!\S)(?:'(~?/[^']+)'|"(~?/[^"]+)"|(~?/(?:\\.|[^ \t\\])+))""")

Part = dict[str, Any]


def attach(path: str) -> Part:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(FILE_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be read: {error.strerror}. Check its path.") from None
    if len(data) > FILE_BYTES:
        raise InvalidRequest(f"{path} is larger than {FILE_BYTES >> 20} MiB. Send a smaller file.")
    kind, suffix = "video" if path.lower().endswith(_VIDEOS) else "image", Path(path).suffix[1:].lower()
    url = f"data:{kind}/{suffix if suffix.isalnum() else 'png'};base64,{base64.b64encode(data).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def take_dropped(line: str) -> tuple[list[Part], str]:
    """Return the images and videos whose paths are in a typed line, and the rest of the line."""
    parts = []

    def take(found: re.Match[str]) -> str:
        path = found[1] or found[2] or re.sub(r"\\(.)", r"\1", found[3])
        if not (path.lower().endswith(_IMAGES + _VIDEOS) and os.path.isfile(os.path.expanduser(path))):
            return found[0]
        parts.append(attach(path))
        return ""

    return parts, _PATH.sub(take, line)
