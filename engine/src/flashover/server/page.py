"""The page at /, as one response that loads nothing else."""

import base64
import hashlib
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from fastapi import Response


def page(status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    html, policy = _assemble()
    return Response(html, status, {"Content-Security-Policy": policy, **(headers or {})}, "text/html")


@cache
def _assemble() -> tuple[str, str]:
    """Each style and script of page.html names its file. The policy lets only those run, and lets nothing load."""
    folder, hashes = Path(__file__).with_name("page_files"), {"style": "", "script": ""}

    def include(found: re.Match[str]) -> str:
        tag, text = found[1], (folder / found[2]).read_text("utf-8")
        hashes[tag] += f" 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        return f"<{tag}>{text}</{tag}>"

    html = re.sub(r"<(style|script)>(.+)</\1>", include, (folder / "page.html").read_text("utf-8"))
    policy = f"default-src 'none'; style-src{hashes['style']}; script-src{hashes['script']}; connect-src 'self'"
    return html, policy + "; img-src data:; frame-ancestors 'none'; form-action 'none'"
