"""Addresses for pods: a namespace each on a bridge of our own or, without the privilege, a loopback address each."""

import itertools
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from tools.setup_env import ROOT


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def privileged():
    """A trial in namespaces that end with it."""
    trial = "mount -t tmpfs tmpfs /srv && mount -o remount,bind,ro / && ip link add trial type bridge"
    readable = all(each.stat().st_mode & 4 for each in (ROOT, Path(__file__), Path(sys.prefix)))  # by a pod's user
    able = os.geteuid() == 0 and all(map(shutil.which, ("ip", "unshare")))
    return (
        readable and able and subprocess.run(["unshare", "-mn", "sh", "-c", trial], capture_output=True).returncode == 0
    )


class Network:
    def __init__(self, hosts):
        self.isolated, self.hosts = privileged(), hosts
        self._name, self._numbers, self._lock = f"fo{os.getpid()}", itertools.count(2), threading.Lock()
        self._addresses, self._plugged = {}, set()
        hosts.write_text("127.0.0.1 localhost\n")
        hosts.chmod(0o644)
        if not self.isolated:
            self._prefix, self.host = f"127.77.{os.getpid() % 250}", "127.0.0.1"
            return
        # This range is set aside for tests. A pod has no route out of it.
        prefixes = (f"198.18.{(os.getpid() + step) % 250}" for step in range(250))
        self._prefix = next(prefix for prefix in prefixes if f"{prefix}." not in ip("route"))
        self.host = f"{self._prefix}.1"
        ip("link", "add", self._name, "address", "02:00:00:00:00:01", "type", "bridge")
        ip("address", "add", f"{self.host}/24", "dev", self._name)
        ip("link", "set", self._name, "up")

    def address(self, namespace, pod):
        with self._lock:
            if (namespace, pod) not in self._addresses:
                self._addresses[namespace, pod] = f"{self._prefix}.{next(self._numbers)}"
            return self._addresses[namespace, pod]

    def publish(self, address, *names):
        with self.hosts.open("a") as file:
            file.write(f"{address} {' '.join(names)}\n")

    def plug(self, address):
        """Return the name of the namespace that has this address. It lasts as long as the network."""
        name = f"{self._name}-{address.rpartition('.')[2]}"
        if name not in self._plugged:
            self._plugged.add(name)
            ip("netns", "add", name)
            ip("link", "add", name, "master", self._name, "up", "type", "veth", "peer", "name", "eth0", "netns", name)
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        return name

    def close(self):
        for name in self._plugged:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
        if self.isolated:
            ip("link", "delete", self._name)
