"""Two real routers on loopback addresses of their own, with a name server that stands for the cluster's."""

import itertools
import os
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from flashover_operator.api.names import ROUTER_STATUS_PORT
from flashover_operator.router.process import cluster_domain, find_haproxy
from tests.launch.running import eventually

PORT = 18_000
_DOMAIN = cluster_domain(Path("/etc/resolv.conf").read_text())
_REPLICAS, _ROUTERS = "qwen-replicas.ai.svc", "qwen-router.ai.svc"
_numbers = itertools.count(1)


def address():
    """One that no other process of the suite has, so that ports can be fixed, as they are in pods."""
    return f"127.{100 + os.getpid() // 256 % 100}.{os.getpid() % 256}.{next(_numbers)}"


class _Answer(socketserver.BaseRequestHandler):
    def handle(self):
        query, connection = self.request
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        known = self.server.names.get(".".join(labels).removesuffix(f".{_DOMAIN}"), [])
        found = known if query[at + 1 : at + 3] == b"\0\1" else []  # only A records
        head = query[:2] + struct.pack(">5H", 0x8580 if known else 0x8583, 1, len(found), 0, 0)
        records = (struct.pack(">3HIH", 0xC00C, 1, 1, 5, 4) + socket.inet_aton(each) for each in found)
        self.server.asked += 1
        if not self.server.silent:
            connection.sendto(head + query[12 : at + 5] + b"".join(records), self.client_address)


class Routers:
    def __init__(self, dns, replicas):
        self.dns, self.hosts, self.processes = dns, [address(), address()], {}
        self.urls = [f"http://{host}:{PORT}" for host in self.hosts]
        self.http = httpx.Client(trust_env=False, timeout=120)
        dns.names = {f"qwen-router-{at}.{_ROUTERS}": [host] for at, host in enumerate(self.hosts)}
        self.publish(replicas)

    def publish(self, replicas):
        self.dns.names[_REPLICAS] = list(replicas)

    def start(self, at):
        flags = {"routers": _ROUTERS, "replicas": _REPLICAS, "name": f"qwen-router-{at}", "host": self.hosts[at]}
        flags |= {"port": PORT, "nameserver": f"127.0.0.1:{self.dns.server_address[1]}"}
        command = [sys.executable, "-c", "from flashover_operator.cli import main; main()", "route"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        self.processes[at] = subprocess.Popen(command, start_new_session=True)

    def kill(self, at):
        with suppress(ProcessLookupError):
            os.killpg(self.processes[at].pid, signal.SIGKILL)
        self.processes[at].wait()

    def status(self, at, path):
        with suppress(httpx.TransportError):
            return self.http.get(f"http://{self.hosts[at]}:{ROUTER_STATUS_PORT}{path}")
        assert self.processes[at].poll() is None

    def figure(self, at, name):
        lines = reply.text.splitlines() if (reply := self.status(at, "/metrics?scope=backend&scope=sticktable")) else []
        return next((int(line.split()[-1]) for line in lines if line.startswith(f"haproxy_{name}")), None)

    def wait_for(self, replicas):
        """Until both routers count this many as ready."""
        name = 'backend_active_servers{proxy="replicas"}'
        eventually(lambda: [self.figure(at, name) for at in (0, 1)] == [replicas] * 2, 60)

    def wait_until_open(self, requests):
        """A router counts a request for a moment after its client has had the answer."""
        eventually(lambda: self.figure(0, 'backend_current_sessions{proxy="replicas"}') == requests, 60)

    def wait_until_they_agree(self):
        names = [f'sticktable_used{{name="routers/{table}"' for table in ("requests", "histories", "stores")]
        eventually(lambda: all(self.figure(0, name) == self.figure(1, name) is not None for name in names), 60)


@contextmanager
def running(replicas):
    if sys.platform != "linux" or not find_haproxy():
        pytest.skip("needs Linux and HAProxy: apt-get install haproxy")
    with socketserver.UDPServer(("127.0.0.1", 0), _Answer) as dns:
        dns.silent, dns.asked = False, 0
        routers = Routers(dns, replicas)
        threading.Thread(target=dns.serve_forever, args=(0.02,), daemon=True).start()
        try:
            for at in 0, 1:
                routers.start(at)
            yield routers
        finally:
            for at in routers.processes:
                routers.kill(at)
            routers.http.close()
            dns.shutdown()
