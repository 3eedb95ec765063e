"""`flashover serve --dry-run`: all of a start that needs no card, no port and next to no memory."""

import logging

from flashover.checkpoint.config.overrides import Overrides
from flashover.launch.boot import read_files
from flashover.launch.defaults import serving_defaults
from flashover.server.tls import tls_context
from flashover.spec.settings import NodeSettings, ServerSettings, Settings
from flashover.wire.link import Secret

log = logging.getLogger("flashover")


def rehearse(settings: Settings, http: ServerSettings, hf_overrides: Overrides, nodes: NodeSettings) -> None:
    """Raise what a real start would raise before it opens a card."""
    serving_defaults(http)
    tls_context(http)
    if nodes.nnodes > 1:
        Secret(nodes.link_secret_file or "")
    checkpoint, *_ = read_files(settings, hf_overrides, http.chat_template)
    log.info("The flags are valid, and the files of %s are in order. No card was tried.", checkpoint.name)
