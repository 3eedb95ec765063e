"""Other ways to reach the routes, each off unless it is asked for: under a proxy's prefix, and from other sites."""

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from flashover.spec.settings import ServerSettings


def under_root(app: FastAPI, root_path: str | None) -> ASGIApp:
    """A proxy may pass the prefix on or take it off."""
    if (root := f"/{(root_path or '').strip('/')}") == "/":
        return app
    app.servers = [{"url": root}]

    async def without_prefix(scope: Scope, receive: Receive, send: Send) -> None:
        if f"{scope['path']}/".startswith(f"{root}/"):
            scope = {**scope, "path": scope["path"].removeprefix(root) or "/"}
        await app(scope, receive, send)

    return without_prefix


def with_cors(app: ASGIApp, http: ServerSettings) -> ASGIApp:
    """It goes outside the check of the key, since a browser sends none when it asks for leave."""
    if not http.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[origin.removesuffix("/") for origin in http.allowed_origins],
        allow_methods=[method.upper() for method in http.allowed_methods],
        allow_headers=http.allowed_headers,
        allow_credentials=http.allow_credentials,
    )
