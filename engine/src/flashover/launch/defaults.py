"""What the server's flags say of requests that leave something out."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random

from flashover.checkpoint.files import Folder, read_json
from flashover.frontend.conversation import read_variables
from flashover.frontend.frontend import Frontend
from flashover.frontend.params import DEFAULTABLE, FRESH, read_defaults
from flashover.spec.errors import CheckpointError, InvalidRequest, SettingsError
from flashover.spec.settings import ServerSettings

log = logging.getLogger("flashover")


def serving_defaults(http: ServerSettings) -> Callable[[Frontend], Frontend]:
    """Check the flags now, and return what applies them once the model has loaded."""
    variables, changes = http.default_chat_template_kwargs or {}, http.override_generation_config or {}
    try:
        read_variables(variables)
    except InvalidRequest as error:
        raise SettingsError(f"In --default-chat-template-kwargs, {error}") from None
    try:
        overrides = read_defaults(changes, "--override-generation-config")
    except CheckpointError as error:
        raise SettingsError(str(error)) from None
    if unused := sorted(changes.keys() - set(DEFAULTABLE)):
        log.warning("--override-generation-config has no use for %s.", ", ".join(unused))
    changed = {name: value for name, value in vars(overrides).items() if isinstance(value, int | float)}
    other = None if http.generation_config == "auto" else read_defaults(_generation_config(http.generation_config))

    def apply(frontend: Frontend) -> Frontend:
        return replace(
            frontend,
            defaults=replace(other or frontend.defaults, **changed),  # type: ignore[arg-type]
            variables=variables,
            longest_answer=overrides.max_tokens,
            seeds=FRESH if http.seed is None else Random(http.seed),
        )

    return apply


def _generation_config(source: str) -> dict[str, object]:
    if source == "vllm":
        return {}
    folder = Path(source).expanduser()
    if not folder.is_dir() or (found := read_json(Folder(folder), "generation_config.json")) is None:
        raise SettingsError(
            f"There is no generation_config.json in {source}. Name a folder that has one, auto or vllm."
        )
    return found
