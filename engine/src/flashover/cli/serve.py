"""`flashover serve`."""

import json
import os
from dataclasses import replace
from typing import Annotated

import typer

from flashover.checkpoint.files import read_small
from flashover.cli import options
from flashover.spec.errors import SettingsError
from flashover.spec.settings import NodeSettings, ServerSettings, Settings


def _find_keys(typed: tuple[str, ...] | None, file: str | None) -> tuple[str, ...] | None:
    """Wherever a key seems to be meant and none is found, the start stops."""
    if file is None:
        if typed is not None or (variable := os.environ.get("VLLM_API_KEY")) is None:
            return typed
        if not variable.strip():
            raise SettingsError("VLLM_API_KEY is empty. Give it a key, or unset it to serve without one.")
        return (variable,)
    if typed is not None:
        raise SettingsError("Both --api-key and --api-key-file are set. Leave one out.")
    data = read_small(file, "key file")
    lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    keys = tuple(filter(None, map(str.strip, lines)))
    remarks = len(keys) > 1 and any(" " in key or key.startswith("#") for key in keys)  # each would be a valid key
    if not keys or remarks or not all(key.isprintable() and "\N{REPLACEMENT CHARACTER}" not in key for key in keys):
        raise SettingsError(f"The key file {file} must hold one line of UTF-8 for each key, and no comments.")
    return keys


@options.takes_settings
def serve(
    settings: Settings,
    http: ServerSettings,
    nodes: NodeSettings,
    api_key_file: Annotated[
        str | None, typer.Option(help="A file that holds a key on each line.", metavar="PATH")
    ] = None,
    hf_token: Annotated[str | None, typer.Option(help="Stands for HF_TOKEN.", metavar="TOKEN")] = None,
    hf_overrides: options.HfOverrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the flags and the files, and stop. It needs no card.")
    ] = False,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs. What is not set is computed from the model and hardware."""
    from flashover.launch import serve as launch  # the other commands start faster without it
    from flashover.launch.rehearsal import rehearse

    if hf_token:
        os.environ["HF_TOKEN"] = hf_token
    http = replace(http, api_key=_find_keys(http.api_key, api_key_file))
    (rehearse if dry_run else launch.serve)(settings, http, options.read_overrides(hf_overrides), nodes)
