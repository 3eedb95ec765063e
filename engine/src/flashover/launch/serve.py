"""Runs the engine behind HTTP until a signal or a failure stops it.

The main thread loads and then waits, so a signal interrupts it at any point. HTTP has a thread of its own.
"""

import faulthandler
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from types import FrameType
from typing import Any

from flashover.checkpoint.config.overrides import Overrides
from flashover.frontend import request_limits
from flashover.launch.boot import boot
from flashover.launch.defaults import serving_defaults
from flashover.launch.leader import Leader
from flashover.launch.member import Member
from flashover.launch.node import WATCH_INTERVAL
from flashover.server.status import Status
from flashover.server.tls import tls_context
from flashover.spec.errors import FlashoverError, SettingsError
from flashover.spec.settings import ALONE, NodeSettings, ServerSettings, Settings
from flashover.spec.sockets import in_url, listening

log = logging.getLogger("flashover")

GRACE = 5.0  # seconds for open requests' errors to be sent
LONGEST_EXIT = 30.0  # seconds from a failure, or from the decision to stop, to the end of the process
KEEP_ALIVE = 75  # seconds; longer than clients keep an idle connection, or they would reuse one as it closes
BACKLOG = 2048
ECHO = 0.25  # seconds in which SIGTERM again is the same signal, passed on by a wrapper that got it too


def serve(
    settings: Settings, http: ServerSettings, hf_overrides: Overrides = None, nodes: NodeSettings = ALONE
) -> None:
    """Return after Ctrl-C or SIGTERM, and raise `FlashoverError` for anything else that stops the engine.

    The process has to end soon afterwards, and is ended if it does not.
    """
    status, stopping = Status(), threading.Event()
    threading.Thread(target=_bound_exit, args=(status, stopping), name="flashover-exit", daemon=True).start()
    with suppress(KeyboardInterrupt), _on_signals(signal.default_int_handler), ExitStack() as stack:
        try:
            with_defaults = serving_defaults(http)
            listener = stack.enter_context(listen(http))
            web = stack.enter_context(ExitStack())  # left after the engine, whose last errors it has to deliver
            # The web's modules are imported only once a runner is spawned, so that its import of torch overlaps them.
            if nodes.node_rank:
                with _signals_held():
                    member = stack.enter_context(closing(Member(nodes, status)))
                    from flashover.server.probes import Probes

                    web.enter_context(answering(Probes(status).app, listener, http))
                log.info("Probes are at %s", _url(http, listener))
                _drain_on_sigterm(status, lambda: member.joined)
                member.run(settings, hf_overrides)
                return
            with _signals_held():
                leader = stack.enter_context(closing(Leader(nodes, status)))
                from flashover.server.app import Api

                names, keys = http.served_model_name or [settings.model], http.api_key or ()
                api = Api(names, keys, status, http.max_num_queued_seqs, http.response_store_memory)
                web.enter_context(answering(api.app, listener, http))
            _drain_on_sigterm(status, lambda: status.boot_seconds is not None)
            frontend = boot(
                leader, settings, hf_overrides, http.chat_template, lambda ready: api.open(with_defaults(ready))
            )
            if frontend.eyes.decoders:
                frontend.eyes.decoders.start_one()
            log.info("Serving at %s/v1", _url(http, listener))
            leader.wait(lambda: status.draining)
            time.sleep(ECHO)  # so that a signal which follows the next line counts as a second one
            log.info("Draining: %d open requests have up to %g seconds.", status.open_requests, http.drain_timeout)
            deadline = time.monotonic() + http.drain_timeout
            leader.wait(lambda: not status.open_requests or time.monotonic() > deadline)
        except FlashoverError as error:
            status.fail(error)
            raise
        finally:
            stopping.set()


def _bound_exit(status: Status, stopping: threading.Event) -> None:
    """A node that lingers holds its cards and its port, and nothing restarts it."""
    while status.error is None and not stopping.wait(WATCH_INTERVAL):
        pass
    time.sleep(LONGEST_EXIT)
    log.warning("Stopping has taken %.0f seconds, and is cut short. Please report these stacks.", LONGEST_EXIT)
    faulthandler.dump_traceback()
    if status.error:
        print(f"error: {status.error}", file=sys.stderr, flush=True)
    os._exit(1 if status.error else 0)


@contextmanager
def answering(app: Any, listener: socket.socket, http: ServerSettings) -> Iterator[None]:
    import uvicorn

    from flashover.server.connection import Connection
    from flashover.server.hosts import guard_hosts
    from flashover.server.reach import under_root, with_cors

    sys.setswitchinterval(0.001)  # the longest that a thread busy with a large request holds up each turn of the loop
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # shells allow 1,024, which is fewer than the queue holds
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    config = uvicorn.Config(
        guard_hosts(with_cors(under_root(app, http.root_path), http), http, listener.getsockname()[0]),
        http=Connection,
        ws="none",
        loop="uvloop",
        lifespan="off",
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE,
        log_config=None,
        access_log=False,
    )
    config.load()
    config.ssl = tls_context(http)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="flashover-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(GRACE)


def _drain_on_sigterm(status: Status, possible: Callable[[], bool]) -> None:
    """Another node's drain does not make this one's first signal a second, since a whole group is often signalled."""
    first: float | None = None

    def drain(*_: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            if not possible():
                raise KeyboardInterrupt
            status.draining = True
        elif time.monotonic() - first >= ECHO:
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, drain)


@contextmanager
def _on_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """SIGINT is set as well as SIGTERM, because a shell starts its background jobs with it ignored."""
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def _signals_held() -> Iterator[None]:
    """An interrupt could orphan a child as it is spawned, and a library's import could swallow one."""
    heard: list[int] = []
    with _on_signals(lambda number, _: heard.append(number)):
        yield
    if heard:
        raise KeyboardInterrupt


def _url(http: ServerSettings, listener: socket.socket) -> str:
    return f"http{'s' * bool(http.ssl_certfile)}://{in_url(http.host)}:{listener.getsockname()[1]}"


def listen(http: ServerSettings) -> socket.socket:
    try:
        listener = listening(http.host, http.port, BACKLOG)
    except OSError as error:
        cause = error.strerror.partition(" (while")[0] if error.strerror else error
        raise SettingsError(
            f"Cannot listen on {http.host} port {http.port}: {cause}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited, so each token leaves at once
    if sys.platform == "linux":  # also inherited: the kernel drops a client that takes nothing for this long
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * request_limits.BODY_SECONDS))
    return listener
