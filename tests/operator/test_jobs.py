import errno
import json
import os
import random
import shutil
import ssl
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import httpx
import huggingface_hub
import pytest
from typer.testing import CliRunner

from flashover.checkpoint import hub as hub_client
from flashover.checkpoint.files import Folder
from flashover.checkpoint.opening import open_checkpoint
from flashover.checkpoint.synthetic import dense_formats
from flashover.spec.blocks import GGUF_TYPES
from flashover.spec.dense import form_of, settle_forms
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import DENSE, ExpertFormats, Format
from flashover_operator import cli
from flashover_operator.api.records import Inspection
from flashover_operator.jobs import origins, receipt
from flashover_operator.jobs.download import DiskFull, Download
from flashover_operator.jobs.inspection import inspect
from tests import gguf_files, mock_hub

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub.serving(mock_hub.sharded_demo(tmp_path / "published")) as server:
        mock_hub.use(server, tmp_path / "cache", monkeypatch)
        yield server


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "volume").mkdir()
    return tmp_path / "volume"


def download(folder):
    return Download(hub_client.at_revision(mock_hub.NAME, mock_hub.COMMIT), folder)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != receipt.NAME}


def test_an_inspection_pins_the_revision_and_gives_the_engines_census(hub):
    found = inspect(hub_client.at_revision(mock_hub.NAME, "v1"))
    assert (found.commit, found.size) == (mock_hub.COMMIT, sum(map(len, contents(hub.folder).values())))
    assert sum(hub.sent) < found.size / 10 and inspect(Folder(hub.folder)).packed == found.packed
    for overrides in None, {"num_hidden_layers": 1}, {"max_position_embeddings": 99}:
        assert found.census(overrides) == open_checkpoint("demo", overrides).census
    with pytest.raises(CheckpointError, match="no such revision"):
        hub_client.at_revision(mock_hub.NAME, "v2")
    (hub.folder / SHARD).unlink()
    with pytest.raises(CheckpointError, match=SHARD):
        inspect(Folder(hub.folder))


@pytest.mark.slow
def test_the_jobs_take_one_quant_of_a_gguf_repository(hub, folder, tmp_path):
    model = gguf_files.small_model(hidden_size=64, ple_embed_dim=128, moe_intermediate_size=32)
    for type in "Q4_0", "Q8_0":
        tensors, _ = gguf_files.quantised(model, gguf_files.mixed([type]))
        gguf_files.write(hub.folder / type / f"model-{type}.gguf", gguf_files.keys_of(model), tensors)
    result = tmp_path / "result"
    common = [f"--result={result}", f"--repository={mock_hub.NAME}:q4_0", f"--revision={mock_hub.COMMIT}"]
    assert CliRunner().invoke(cli.app, ["inspect", *common]).exit_code == 0
    found = Inspection.model_validate_json(result.read_text())
    Download(origins.find(f"{mock_hub.NAME}:q4_0", mock_hub.COMMIT), folder, "q4_0").run()
    [file] = folder.rglob("*.gguf")
    assert (file.name, file.stat().st_size) == ("model-Q4_0.gguf", found.size)
    assert found.census(None) == open_checkpoint(str(folder)).census
    assert CliRunner().invoke(cli.app, ["inspect", f"--result={result}", f"--folder={file}"]).exit_code == 0


def test_a_result_fits_a_termination_message_whatever_the_mix_of_types():
    checkpoint, draw = open_checkpoint("synthetic:iq4_xs"), random.Random(0)
    types = [Format.of_blocks(name) for name in GGUF_TYPES]
    forms = {
        name: form_of(draw.choice([*types, DENSE])) for name in dense_formats("synthetic:iq4_xs", checkpoint.config)
    }
    experts = tuple(ExpertFormats(*draw.sample(types, 2)) for _ in range(48))
    census = replace(checkpoint.census, experts=experts, dense=settle_forms(forms))
    assert len(json.dumps(Inspection.of(census, checkpoint.raw_config, 10**11, "c" * 40).dump())) < 4096


def test_the_real_models_result_fits_a_termination_message():
    checkpoint = open_checkpoint("synthetic:nvfp4")
    quantiser = {"quantization_config": {"ignore": [os.urandom(20).hex() for _ in range(1000)]}}
    assert len(json.dumps(Inspection.of(checkpoint.census, checkpoint.raw_config | quantiser).dump())) < 2048


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on_from_where_it_stopped(hub, folder, ranges, monkeypatch):
    mock_hub.skip_waits(monkeypatch)
    work, starts, hub.ranges = download(folder), [], ranges
    hub.mishap = lambda name, first, data: data[: 500_000 - first] if name == SHARD else None
    with pytest.raises(CheckpointError, match=SHARD):
        work.run()
    assert not (folder / SHARD).exists() and (folder / f"{SHARD}.partial").stat().st_size == 500_000
    with work.report("127.0.0.1", 0) as server:
        health = httpx.get(f"http://127.0.0.1:{server.server_port}/health", trust_env=False, timeout=60).json()
        server.shutdown()
    assert (health["done"], health["total"]) == (sum(map(len, contents(folder).values())), work.total)
    hub.mishap = lambda name, first, data: starts.append(first) if name == SHARD else None
    work.run()
    assert starts == [500_000 * ranges] and contents(folder) == contents(hub.folder)
    hub.sent.clear()
    work.run()
    assert not hub.sent


@pytest.mark.slow
@pytest.mark.parametrize("fault", [(429, {}), (502, {}), "drop"])
def test_the_jobs_outlast_failed_requests_and_connections_that_keep_breaking(hub, folder, fault, monkeypatch):
    mock_hub.skip_waits(monkeypatch)
    hub.fault = mock_hub.failing_every_other_time(fault)
    hub.mishap = lambda name, first, data: data[:30_000]
    assert inspect(hub_client.at_revision(mock_hub.NAME)).commit == mock_hub.COMMIT
    download(folder).run()
    assert contents(folder) == contents(hub.folder)


def test_damaged_bytes_never_get_the_files_name(hub, folder):
    work = download(folder)
    hub.mishap = lambda name, first, data: data[:-1] + bytes([data[-1] ^ 1]) if name == SHARD else None
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        work.run()
    assert not list(folder.glob(f"{SHARD}*"))


def test_a_disk_that_fills_leaves_no_file_that_counts_as_whole(hub, folder, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DiskFull):
        patch.setattr(os, "fsync", refuse)
        download(folder).run()
    assert all(name.endswith(".partial") for name in contents(folder))
    download(folder).run()
    assert contents(folder) == contents(hub.folder)


def test_a_disk_that_is_too_small_is_told_by_the_exit_status_and_in_bytes(hub, folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1024))
    monkeypatch.setattr(cli, "PORT", 0)
    arguments = [f"--repository={mock_hub.NAME}", "--revision=main", f"--folder={folder}", f"--result={folder}/result"]
    done = CliRunner().invoke(cli.app, ["download", *arguments])
    assert done.exit_code == errno.ENOSPC and f"{download(folder).total:,} more bytes" in done.output
    assert list(contents(folder)) == ["result"] and (folder / "result").read_text().startswith("The disk is full")


@pytest.mark.parametrize("variable", [None, "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_mirror_with_a_private_ca_is_trusted_once_it_is_named(hub, folder, tmp_path, monkeypatch, variable):
    key, certificate, tls = tmp_path / "key", tmp_path / "ca.crt", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=mirror", "-keyout", key]
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "keyUsage=digitalSignature,keyCertSign"]
    subprocess.run([*request, *extensions, "-out", certificate], check=True, capture_output=True)
    tls.load_cert_chain(certificate, key)
    hub.socket, hub.url = tls.wrap_socket(hub.socket, server_side=True), hub.url.replace("http:", "https:")
    mock_hub.use(hub, tmp_path / "cache", monkeypatch)
    mock_hub.skip_waits(monkeypatch)
    monkeypatch.setattr(cli, "PORT", 0)
    kept = {name: value for name, value in os.environ.items() if not name.endswith(("_CERT_FILE", "_CA_BUNDLE"))}
    monkeypatch.setattr(os, "environ", kept | ({variable: str(certificate)} if variable else {}))
    arguments = [
        f"--repository={mock_hub.NAME}",
        "--revision=main",
        f"--folder={folder}",
        f"--result={tmp_path}/result",
    ]
    huggingface_hub.close_session()
    try:
        CliRunner().invoke(cli.app, ["download", *arguments])
    finally:
        huggingface_hub.close_session()
    assert contents(folder) == (contents(hub.folder) if variable else {})
    assert variable or "CERTIFICATE_VERIFY_FAILED" in (tmp_path / "result").read_text()
