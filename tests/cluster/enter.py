"""Turns this process into a container: its pod's network, its volumes, a read-only root and its own user."""

import ctypes
import json
import os
import signal
import socket
import sys
from pathlib import Path

NEW_MOUNTS, NEW_HOST_NAME, NETWORK = 0x20000, 0x4000000, 0x40000000
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE = 1, 32, 4096, 16384, 1 << 18
SIGNAL_ON_PARENTS_DEATH = 1
libc = ctypes.CDLL(None, use_errno=True)


def call(function, *arguments):
    if function(*(os.fsencode(each) if isinstance(each, str | Path) else each for each in arguments)):
        raise OSError(ctypes.get_errno(), f"{function.__name__}{arguments}")


def bind(descriptor, target, read_only):
    source = Path(f"/proc/self/fd/{descriptor}")
    target.parent.mkdir(parents=True, exist_ok=True)
    if not target.exists():
        target.mkdir() if source.is_dir() else target.touch()
    call(libc.mount, source, target, None, BIND, None)
    if read_only:
        call(libc.mount, None, target, None, REMOUNT | BIND | READ_ONLY, None)


def enter(network, host_name, user, mounts, image):
    """`image` lists the folders that stand for the image. They stay in sight, whatever is mounted above them."""
    call(libc.setns, os.open(f"/run/netns/{network}", os.O_RDONLY), NETWORK)
    call(libc.unshare, NEW_MOUNTS | NEW_HOST_NAME)
    call(libc.mount, None, "/", None, RECURSIVE | PRIVATE, None)
    socket.sethostname(host_name)
    os.umask(0o022)
    wanted = [(os.open(source, os.O_PATH), Path(target).resolve(), fixed) for source, target, fixed in mounts]
    wanted += [(os.open(folder, os.O_PATH), Path(folder), True) for folder in image]
    closed = {above for folder in image for above in Path(folder).parents if not above.stat().st_mode & 1}
    for folder in sorted({Path("/srv"), Path("/run"), *closed}):  # so that no mount point is made on the host
        if folder.exists():
            call(libc.mount, "tmpfs", folder, "tmpfs", 0, "mode=755")
    for mount in wanted:
        bind(*mount)
    call(libc.mount, None, "/", None, REMOUNT | BIND | READ_ONLY, None)
    os.chdir("/")
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


if __name__ == "__main__":
    if container := json.loads(sys.argv[1]):
        enter(**container)
    call(libc.prctl, SIGNAL_ON_PARENTS_DEATH, signal.SIGKILL)
    os.execvp(sys.argv[2], sys.argv[2:])
