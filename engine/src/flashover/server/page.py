"""The page at /, as one response that loads nothing else."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from fastapi import Response


def page(status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    html, policy = _assemble()
    return Response(html, status, {"Content-Security-Policy": policy, **(headers or {})}, "text/html")


@cache
def _assemble() -> tuple[str, str]:
    """The policy lets only this style and this script run, whatever might find its way into the document."""
    folder = Path(__file__).with_name("page_files")
    html, policy = (folder / "page.html").read_text("utf-8"), "default-src 'none'"
    for tag, name in ("style", "page.css"), ("script", "page.js"):
        text = (folder / name).read_text("utf-8")
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    return html, policy + "; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
