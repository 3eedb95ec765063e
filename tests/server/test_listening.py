"""Which connections and names the server answers."""

import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest
from fastapi.testclient import TestClient

from flashover.frontend import request_limits
from flashover.launch import serve
from flashover.server.app import Api
from flashover.server.connection import Connection
from flashover.server.hosts import guard_hosts
from flashover.spec.settings import ServerSettings

LIVE = b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n"


@contextmanager
def serving(api, **settings):
    http = ServerSettings(port=0, **settings)
    with serve.listen(http) as listener, serve.answering(api.app, listener, http):
        yield listener.getsockname()


def test_without_a_key_loopback_answers_to_no_stranger_s_name(api, script):
    own = "localhost:8000", "LOCALHOST.", "a.localhost", "127.0.0.1:1", "[::1]:8000", "host.docker.internal"
    strangers = "evil.example", "localhost.evil.example:8000", "127.0.0.1.evil.example", "evillocalhost"
    with serving(api) as (_, port), httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http:
        for path in "/v1/models", "/metrics", "/":
            statuses = [http.get(path, headers={"Host": name}).status_code for name in own + strangers]
            assert statuses == [200] * len(own) + [403] * len(strangers)
        error = http.post("/v1/messages", headers={"Host": "evil.example"}).json()["error"]
    assert (error["type"], "--allowed-hosts" in error["message"]) == ("permission_error", True)


@pytest.mark.parametrize(
    "address, settings, answered",
    [
        ("::1", {}, []),
        ("127.0.0.1", {"allowed_hosts": ("*.svc",)}, ["model.team.svc"]),
        ("127.0.0.1", {"allowed_hosts": ("*",)}, ["model.team.svc", "llm.example"]),
        ("127.0.0.1", {"api_key": "k"}, ["model.team.svc", "llm.example"]),
        ("0.0.0.0", {}, ["model.team.svc", "llm.example"]),
        ("0.0.0.0", {"allowed_hosts": ("llm.example",)}, ["llm.example"]),
    ],
)
def test_where_names_are_checked(api, address, settings, answered):
    client = TestClient(guard_hosts(api.app, ServerSettings(**settings), address))
    names = "10.1.2.3", "model.team.svc", "llm.example"  # a kubelet's probe names the pod's address
    assert [name for name in names if client.get("/live", headers={"Host": name}).is_success] == [names[0], *answered]


def wait_until_closed(connection):
    """The close comes as a reset if bytes reached the server after it."""
    with suppress(ConnectionError):
        while connection.recv(4096):
            pass


@pytest.mark.parametrize("sent", [b"", LIVE[:20]])
def test_a_connection_that_never_finishes_a_request_s_head_is_closed(api, monkeypatch, sent):
    monkeypatch.setattr(request_limits, "HEAD_SECONDS", 0.5)
    with serving(api) as address, socket.create_connection(address, timeout=20) as connection:
        connection.sendall(sent)
        wait_until_closed(connection)


def test_a_connection_that_never_finishes_its_second_head_is_closed(api, monkeypatch):
    monkeypatch.setattr(serve, "KEEP_ALIVE", 0.5)
    with serving(api) as address, socket.create_connection(address, timeout=20) as connection:
        connection.sendall(LIVE + LIVE[:20])
        assert connection.recv(12) == b"HTTP/1.1 200"
        connection.sendall(b"x")
        wait_until_closed(connection)


def test_a_slow_answer_outlasts_the_time_for_a_head(api, script, monkeypatch):
    expired, expire = threading.Event(), Connection._close_if_idle

    def expire_after_the_head(self):
        """On a busy machine, the head itself may take longer than this test allows for one."""
        if script.request is None:
            self.loop.call_later(0.01, expire_after_the_head, self)
        else:
            expire(self)
            expired.set()

    monkeypatch.setattr(request_limits, "HEAD_SECONDS", 0.1)
    monkeypatch.setattr(Connection, "_close_if_idle", expire_after_the_head)
    script.held, script.text = True, "Late."
    body = {"prompt": "a", "stream": True}
    with (
        serving(api) as address,
        httpx.stream("POST", f"http://127.0.0.1:{address[1]}/v1/completions", json=body, timeout=120) as response,
    ):
        assert expired.wait(120)
        script.answer(script.request)
        assert response.read().endswith(b"[DONE]\n\n")


def test_other_sites_are_let_in_only_if_they_are_named():
    api, asking = Api(["toy"], ["key"]), {"Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization, content-type"

    def let_in(port, origin):
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        replies = (
            httpx.options(url, headers=asking | {"Origin": origin}, timeout=120, verify=False),
            httpx.post(url, headers={"Origin": origin}, timeout=120, verify=False),
        )
        assert replies[1].status_code == 401
        return [reply.headers.get("access-control-allow-origin") == origin for reply in replies]

    with serving(api) as (_, port):
        assert let_in(port, "https://a.example") == [False, False]
    with serving(api, allowed_origins=["https://a.example/"]) as (_, port):
        assert let_in(port, "https://a.example") + let_in(port, "https://b.example") == [True, True, False, False]


def test_a_root_path_may_be_passed_on_or_taken_off_and_the_key_guards_both():
    with (
        serving(Api(["toy"], ["key"]), root_path="llm/") as (_, port),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, verify=False) as http,
    ):
        paths = "/live", "/llm/live", "/llm/status", "/llmlive", "/llm/llm/live"
        assert [http.get(path).status_code for path in paths] == [200, 200, 401, 401, 401]
        assert http.get("/llm/openapi.json", headers={"x-api-key": "key"}).json()["servers"] == [{"url": "/llm"}]


def test_https_with_a_client_s_certificate(api, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = {"ssl_certfile": certificate, "ssl_keyfile": key, "ssl_ca_certs": certificate}
    trusting = ssl.create_default_context(cafile=certificate)
    with serving(api, **files) as (_, port):
        assert httpx.get(f"https://127.0.0.1:{port}/live", timeout=120, verify=trusting).status_code == 200
    with serving(api, **files, ssl_cert_reqs=2) as (_, port):
        for scheme in "http", "https":
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{scheme}://127.0.0.1:{port}/live", timeout=120, verify=trusting)
        trusting.load_cert_chain(certificate, key)
        assert httpx.get(f"https://127.0.0.1:{port}/live", timeout=120, verify=trusting).status_code == 200
