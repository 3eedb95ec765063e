"""From settings to an engine that can generate."""

import logging
from collections.abc import Callable

from flashover.checkpoint.config.overrides import Overrides
from flashover.checkpoint.opening import DEMO, Checkpoint, open_checkpoint
from flashover.frontend.frontend import Frontend
from flashover.frontend.grammar_pool import Grammars
from flashover.frontend.params import read_defaults
from flashover.frontend.template import ChatTemplate
from flashover.frontend.tokenizer import Tokenizer
from flashover.launch.leader import Leader
from flashover.launch.progress import finish_boot, show_progress
from flashover.spec.settings import Settings
from flashover.wire.grammars import Vocabulary

log = logging.getLogger("flashover")


def read_files(
    settings: Settings, hf_overrides: Overrides, chat_template: str | None
) -> tuple[Checkpoint, Tokenizer, ChatTemplate]:
    checkpoint = open_checkpoint(settings.model, hf_overrides, settings.hub)
    folder = checkpoint.folder or DEMO  # a synthetic model borrows the demo's tokenizer and template
    return checkpoint, Tokenizer(folder, borrowed=checkpoint.folder is None), ChatTemplate(folder, chat_template)


def boot(
    leader: Leader,
    settings: Settings,
    hf_overrides: Overrides,
    chat_template: str | None,
    open_routes: Callable[[Frontend], None] | None = None,
) -> Frontend:
    """Whatever can be refused from files alone is refused before the runner allocates anything."""
    leader.status.begin("Reading the checkpoint")
    checkpoint, tokenizer, template = read_files(settings, hf_overrides, chat_template)
    defaults = read_defaults(checkpoint.generation)
    if checkpoint.has_vision:
        log.warning("The vision tower was skipped: %s is served as a text model.", checkpoint.name)
    if not tokenizer.present:
        log.warning("%s has no tokenizer.json, so prompts must be token ids.", checkpoint.name)

    with show_progress(leader.status) as progress:
        ready = leader.start(settings, checkpoint, progress)
    for line in ready.summary:
        log.info("%s", line)
    grammars = Grammars(Vocabulary(tokenizer.as_json(), checkpoint.config.vocabulary))
    leader.others.callback(grammars.close)
    frontend = Frontend(
        client=leader.client,
        limits=ready.limits,
        tokenizer=tokenizer,
        template=template,
        census=checkpoint.census,
        defaults=defaults,
        stop_tokens=frozenset(checkpoint.stop_tokens),
        grammars=grammars,
    )
    if open_routes:  # before /health says that they are open
        open_routes(frontend)
    finish_boot(leader.status, checkpoint.name, ready.warm)
    return frontend
