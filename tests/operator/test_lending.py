"""One node's download copies from another's folder, over real connections."""

import asyncio
import threading
from contextlib import contextmanager
from functools import partial

import httpx
import pytest
from aiohttp import web

from flashover.spec.errors import CheckpointError, SettingsError
from flashover_operator.jobs import borrowing, lending, origins, receipt
from flashover_operator.jobs.fetching import fetch
from tests import mock_hub
from tests.launch.running import free_port

SHARD, HOST = "model-00002-of-00003.safetensors", "127.0.0.1"
origin = partial(origins.find, mock_hub.NAME, mock_hub.COMMIT)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return mock_hub.sharded_demo(tmp_path_factory.mktemp("published") / "model")


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    monkeypatch.setattr(borrowing, "WAITS", (0, 0))
    with mock_hub.serving(published) as server:
        mock_hub.use(server, tmp_path / "cache", monkeypatch)
        yield server


@pytest.fixture
def first(hub, tmp_path):
    """The folder of the node that has downloaded."""
    (tmp_path / "first").mkdir()
    fetch(origin, None, tmp_path / "first", HOST, 0)
    hub.paths.clear()
    return tmp_path / "first"


def proofs(folder, secret="the link secret"):
    (file := folder.parent / "secret").write_text(secret)
    return lending.Proofs(file)


@contextmanager
def lent(folder, *middlewares, **options):
    app, loop, port = lending.application(folder, proofs(folder, **options)), asyncio.new_event_loop(), free_port()
    app.middlewares.extend(middlewares)
    loop.run_until_complete((runner := web.AppRunner(app)).setup())
    loop.run_until_complete(web.TCPSite(runner, HOST, port).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield port
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def copy(first, port):
    (second := first.parent / "second").mkdir(exist_ok=True)
    fetch(origin, lambda: borrowing.Borrowed(HOST, port, proofs(first), mock_hub.COMMIT, origin), second, HOST, 0)
    return contents(second)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def from_outside(hub):
    return {path.rpartition("/")[2] for path in hub.paths if "/resolve/" in path}


def test_a_copy_needs_nothing_from_outside_and_can_be_lent_on(hub, first):
    sums = {name: entry.sha256 for name, entry in receipt.Receipt.parse(contents(first)[receipt.NAME]).files.items()}
    with lent(first) as port:
        assert copy(first, port) == contents(first) and not hub.paths
    assert sums.items() > origin().checksums.items()


def test_a_folder_without_a_receipt_is_checked_against_the_origins_sums(hub, first):
    whole = contents(first)
    (first / receipt.NAME).unlink()
    with lent(first) as port:
        assert copy(first, port) == whole
    assert from_outside(hub) == {name for name in contents(hub.folder) if not name.endswith(".safetensors")}


@pytest.mark.parametrize("with_receipt", [True, False])
def test_only_a_file_that_has_rotted_is_downloaded(hub, first, with_receipt):
    whole, large = contents(first), []
    (first / SHARD).write_bytes(whole[SHARD][:-1] + bytes([whole[SHARD][-1] ^ 1]))
    if not with_receipt:
        (first / receipt.NAME).unlink()
    hub.mishap = lambda name, _, data: large.append(name) if len(data) > 500_000 else None
    with lent(first) as port:
        assert copy(first, port) == whole and large == [SHARD]


def test_a_lender_that_is_lost_leaves_the_rest_to_the_origin(hub, first):
    @web.middleware
    async def failing(request, handler):
        if not request.path.endswith(SHARD) or (request.http_range.stop or 0) < 500_000:
            return await handler(request)
        await (reply := web.StreamResponse(status=206, headers={"Content-Length": "9999999"})).prepare(request)
        await reply.write((first / SHARD).read_bytes()[request.http_range.start : 500_000])
        request.transport.close()
        return reply

    starts = []
    hub.mishap = lambda name, start, data: starts.append(start) if name == SHARD and len(data) > 100_000 else None
    with lent(first, failing) as port:
        assert copy(first, port) == contents(first) and starts == [500_000]


def test_the_files_are_refused_to_whoever_lacks_the_secret(hub, first):
    own, other = proofs(first).authorization, proofs(first, "another resource's").authorization
    (first / "link").symlink_to(first.parent / "secret")
    with lent(first) as port, httpx.Client(base_url=f"http://{HOST}:{port}", trust_env=False, timeout=120) as client:

        def status(path, authorization):
            return client.get(path, headers={"Authorization": authorization}).status_code

        for path in f"/files/{SHARD}", "/receipt":
            wrong = "", "Bearer the link secret", other(HOST), own("127.0.0.2")
            assert [status(path, each) for each in (own(HOST), *wrong)] == [200, 401, 401, 401, 401]
        assert {status(f"/files/{name}", own(HOST)) for name in ("link", "..%2Fsecret", "absent")} == {404}
    assert own(f"::ffff:{HOST}") == own(HOST) != own("::1")


def test_a_lender_without_the_secret_or_with_another_revision_is_not_believed(hub, first):
    @web.middleware
    async def unsigned(request, handler):
        return web.Response(body=(first / receipt.NAME).read_bytes())

    with lent(first, unsigned) as port, pytest.raises(CheckpointError, match="does not have this resource's link"):
        borrowing.Borrowed(HOST, port, proofs(first), mock_hub.COMMIT, origin)
    with lent(first) as port, pytest.raises(CheckpointError, match="has the revision c"):
        borrowing.Borrowed(HOST, port, proofs(first), "d" * 40, origin)
    with lent(first, secret="an older one") as port:
        assert copy(first, port) == contents(first) and SHARD in from_outside(hub)


def test_an_empty_secret_is_no_secret(tmp_path):
    with pytest.raises(SettingsError, match="is empty"):
        proofs(tmp_path / "volume", "\n")
