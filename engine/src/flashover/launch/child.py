"""The entry point of a child process: `python -m flashover.launch.child NAME FOLDER`.

The name is a role, followed by a number for each of a node's runners but the first. The child's standard input is a
pipe that the parent holds open and never writes to. However the parent ends, the pipe closes, and the child removes the
channels' folder and exits.

SIGTERM and SIGINT are for the parent to act on. systemd and Slurm send them to every process of a service, and a child
that died of one would cut the streams that the parent is draining.
"""

import fcntl
import gc
import os
import resource
import shutil
import signal
import string
import sys
import threading
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from flashover.spec.errors import FlashoverError, PeerLost
from flashover.spec.logs import format_lines
from flashover.wire.channels import Outbox
from flashover.wire.health import INTERVAL, Pulse
from flashover.wire.startup import Failure


def main(name: str, folder: Path) -> None:
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    format_lines()
    role = name.rstrip(string.digits)
    threading.Thread(target=_follow_parent, args=(folder,), name="lifeline", daemon=True).start()
    # The role's own channels belong to its threads. These are connected now, while the socket file still exists.
    threading.Thread(target=_pulse, args=(name, Outbox(folder, "launcher")), name="pulse", daemon=True).start()
    launcher, reporting = Outbox(folder, "launcher"), threading.Lock()

    def fail(error: BaseException | None) -> None:
        reporting.acquire()  # never released: only the first cause is worth telling
        message, secondary = str(error), isinstance(error, PeerLost | ConnectionError)
        if not isinstance(error, FlashoverError):
            if not secondary:
                traceback.print_exception(error)
            message = f"The {role} failed with {type(error).__name__}: {error}"
        launcher.send(Failure(type(error).__name__, message, name, secondary))
        threading.Event().wait()

    threading.excepthook = lambda hook: fail(hook.exc_value)
    try:
        gc.disable()  # what is imported stays, and searching it for garbage would take a third of torch's import
        process = import_module(f"flashover.{role}.process")
        gc.freeze()
        gc.enable()
        process.run(folder, *([int(name[len(role) :])] if name != role else []))
    except Exception as error:
        fail(error)


def _pulse(name: str, launcher: Outbox) -> NoReturn:
    reads = 0
    while True:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, reads = reads, usage.ru_majflt + usage.ru_inblock
        launcher.send(Pulse(name, reads > before))
        time.sleep(INTERVAL)


def _follow_parent(folder: Path) -> NoReturn:
    pipe = sys.stdin.fileno()
    if sys.platform == "linux":  # have the pipe's closing wake this process, should it be stopped at the time
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
    os.read(pipe, 1)
    for _ in range(20):  # the other threads and children may yet add their sockets
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
