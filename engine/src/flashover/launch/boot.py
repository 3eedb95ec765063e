"""From settings to an engine that can generate."""

import logging
from collections.abc import Callable

from flashover.checkpoint.config.overrides import Overrides
from flashover.checkpoint.opening import DEMO, Checkpoint, open_checkpoint
from flashover.frontend.decoders import Decoders
from flashover.frontend.frontend import Frontend
from flashover.frontend.grammar_pool import Grammars
from flashover.frontend.params import read_defaults
from flashover.frontend.pictures import Eyes, sizes_for
from flashover.frontend.template import ChatTemplate
from flashover.frontend.tokenizer import Tokenizer
from flashover.launch.leader import Leader
from flashover.launch.progress import finish_boot, show_progress
from flashover.spec.census import Census
from flashover.spec.settings import Settings
from flashover.wire.grammars import Vocabulary
from flashover.wire.steps import Limits

log = logging.getLogger("flashover")


def read_files(
    settings: Settings, hf_overrides: Overrides, chat_template: str | None
) -> tuple[Checkpoint, Tokenizer, ChatTemplate]:
    checkpoint = open_checkpoint(settings.model, hf_overrides, settings.hub)
    folder = checkpoint.texts or DEMO  # a synthetic model borrows the demo's tokenizer and template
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
    if checkpoint.census.vision_fault and not settings.language_model_only:
        log.warning("The vision tower was skipped, so only text is served. %s", checkpoint.census.vision_fault)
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
        eyes=_open_eyes(leader, settings, checkpoint.census, ready.limits),
    )
    if open_routes:  # before /health says that they are open
        open_routes(frontend)
    finish_boot(leader.status, checkpoint.name, ready.warm)
    return frontend


def _open_eyes(leader: Leader, settings: Settings, census: Census, limits: Limits) -> Eyes:
    if settings.language_model_only:
        return Eyes(blind="this server runs with --language-model-only")
    if census.vision is None:
        return Eyes(blind="this checkpoint's vision tower could not be loaded") if census.vision_fault else Eyes()
    if limits.vision is None:
        log.warning("The card has no room for the vision tower beside what the flags ask for, so only text is served.")
        return Eyes(blind="this server has no room for the vision tower")
    decoders = Decoders(sizes_for(limits.vision, limits))
    leader.others.callback(decoders.close)
    return Eyes(decoders, settings.allowed_media_domains, settings.limit_mm_per_prompt or {})
