"""Hugging Face names, against a hub of our own on the loopback interface."""

import pytest
from huggingface_hub import constants, hf_hub_download

from flashover.checkpoint.opening import open_checkpoint
from flashover.spec.errors import CheckpointError
from flashover.spec.settings import HubOptions
from tests import mock_hub
from tests.mock_hub import NAME
from tests.oracle import random_model
from tests.quantise import write_checkpoint

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    write_checkpoint(random_model(), folder := tmp_path / "published", files=2)
    for name in ("tokenizer.json", "model.gguf", "README.md"):
        (folder / name).write_text("{}")
    with mock_hub.serving(folder) as server:
        mock_hub.use(server, tmp_path / "cache", monkeypatch)
        yield server


def test_only_what_serving_needs_is_downloaded_and_only_once(hub):
    checkpoint = open_checkpoint(NAME, {"num_hidden_layers": 3})
    assert (checkpoint.name, checkpoint.location, checkpoint.config.layers) == (NAME, str(checkpoint.folder), 3)
    fetched = {file.name for file in checkpoint.folder.iterdir()}
    assert fetched == {*SHARDS, "config.json", "model.safetensors.index.json", "tokenizer.json"}
    assert all((checkpoint.folder / name).read_bytes() == (hub.folder / name).read_bytes() for name in fetched)
    hub.sent.clear()
    assert open_checkpoint(NAME).folder == checkpoint.folder
    assert sum(hub.sent) == 0


def test_headers_are_read_without_the_weights(hub, tmp_path):
    checkpoint = open_checkpoint(NAME, download=False)
    assert checkpoint.folder is None and checkpoint.census == open_checkpoint(str(hub.folder)).census
    stored = sum(file.stat().st_size for file in hub.folder.iterdir())
    assert sum(hub.sent) <= stored - sum(checkpoint.inventory.files.values())
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def test_a_mirror_that_ignores_ranges(hub):
    hub.ranges = False
    assert open_checkpoint(NAME, download=False).census == open_checkpoint(str(hub.folder)).census


def test_a_broken_checkpoint_is_refused_before_its_download(hub, tmp_path):
    file = hub.folder / SHARDS[1]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=f"{SHARDS[1]} is truncated"):
        open_checkpoint(NAME)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


@pytest.mark.parametrize("offline", [True, False])
@pytest.mark.slow
def test_the_cache_serves_when_the_hub_cannot(offline, hub, monkeypatch, caplog):
    folder = open_checkpoint(NAME).folder
    hub.failing = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert open_checkpoint(NAME).folder == folder
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE" if offline else "Check the network"):
        open_checkpoint("maker/other")
    assert "Trying again" not in caplog.text


@pytest.mark.parametrize("revision", ["v1", mock_hub.COMMIT])
def test_a_revision_is_fetched_and_found_again_but_never_taken_for_the_newest(revision, hub, tmp_path, monkeypatch):
    write_checkpoint(random_model(num_experts=4), later := tmp_path / "later", files=2)
    hub.folder, hub.commit, hub.earlier = later, "d" * 40, {mock_hub.COMMIT: hub.folder}
    hub.tags = {"v1": mock_hub.COMMIT}
    folder = open_checkpoint(NAME, hub=HubOptions(revision)).folder
    assert folder.name == mock_hub.COMMIT
    with pytest.raises(CheckpointError, match="no such revision"):
        open_checkpoint(NAME, hub=HubOptions("v2"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(NAME, hub=HubOptions(revision)).folder == folder
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        open_checkpoint(NAME)


def test_a_download_folder_takes_the_place_of_the_cache(hub, tmp_path, monkeypatch):
    options = HubOptions(download_dir=str(tmp_path / "models"))
    folder = open_checkpoint(NAME, hub=options).folder
    assert folder.is_relative_to(tmp_path / "models") and not list(tmp_path.glob("cache/**/*.safetensors"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(NAME, hub=options).folder == folder


def test_an_unknown_name(hub):
    with pytest.raises(CheckpointError, match="maker/other is neither a folder here nor a model"):
        open_checkpoint("maker/other")


@pytest.mark.parametrize("fault", [(429, {}), (500, {}), (503, {}), (520, {}), "drop"])
def test_every_request_may_fail_once(fault, hub, monkeypatch):
    waits = mock_hub.skip_waits(monkeypatch)
    hub.fault = mock_hub.failing_every_other_time(fault)
    folder = open_checkpoint(NAME).folder
    assert waits and all((folder / name).read_bytes() == (hub.folder / name).read_bytes() for name in SHARDS)


@pytest.mark.parametrize("headers", [{"Retry-After": "90"}, {"RateLimit": '"resolvers";r=0;t=90'}])
def test_a_wait_is_as_long_as_the_server_asks(headers, hub, monkeypatch):
    waits, faults = mock_hub.skip_waits(monkeypatch), [(429, headers)]
    hub.fault = lambda _, path: faults.pop() if faults and path.endswith(SHARDS[1]) else None
    open_checkpoint(NAME, download=False)
    assert len(waits) == 1 and 90 <= waits[0] < 95


@pytest.mark.parametrize(
    "fault, where, count",
    [((503, {}), SHARDS[0], 10), ("drop", SHARDS[0], 10), ((403, {}), SHARDS[0], 0), ("drop", "", 2)],
)
def test_a_failure_that_lasts_stops_the_start(fault, where, count, hub, monkeypatch):
    waits = mock_hub.skip_waits(monkeypatch)
    hub.fault = lambda _, path: fault if path.endswith(where) else None
    with pytest.raises(CheckpointError, match=f"{where}.* failed"):
        open_checkpoint(NAME)
    assert len(waits) == count


def test_a_commit_that_comes_during_the_start_is_not_mixed_in(hub, tmp_path, monkeypatch):
    first, later = hub.folder, tmp_path / "later"
    write_checkpoint(random_model(num_experts=4), later, files=2)

    def publish(_, path):
        if path.endswith(SHARDS[0]):
            hub.folder, hub.commit, hub.earlier = later, "d" * 40, {mock_hub.COMMIT: first}

    hub.fault = publish
    folder = open_checkpoint(NAME).folder
    assert folder.name == mock_hub.COMMIT
    assert all(file.read_bytes() == (first / file.name).read_bytes() for file in folder.iterdir())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(NAME).folder == folder


@pytest.mark.parametrize("where", ["/api/", "/tree/"])
def test_half_a_download_in_the_cache_does_not_stand_in_for_a_busy_hub(where, hub, monkeypatch):
    mock_hub.skip_waits(monkeypatch)
    for name in "config.json", SHARDS[0]:
        hf_hub_download(NAME, name)
    faults = [(429, {})] * 8
    hub.fault = lambda _, path: faults.pop() if faults and where in path else None
    assert (open_checkpoint(NAME).folder / SHARDS[1]).exists() and not faults
