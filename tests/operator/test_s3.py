"""The jobs against a real S3 server."""

import hashlib
import json

import pytest
from botocore.exceptions import ResponseStreamingError
from botocore.response import StreamingBody
from typer.testing import CliRunner

from flashover.checkpoint.opening import open_checkpoint
from flashover.spec.errors import CheckpointError
from flashover_operator import cli
from flashover_operator.api.records import Inspection
from flashover_operator.jobs import origins, receipt
from flashover_operator.jobs.download import Download
from tests import gguf_files, mock_hub, object_store

pytestmark = pytest.mark.slow

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with object_store.serving(tmp_path_factory.mktemp("store")) as store:
        yield store


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = mock_hub.sharded_demo(tmp_path_factory.mktemp("published") / "model")
    with (folder / "tokenizer.json").open("a") as file:  # large enough for three parts
        file.write(" " * 2 * object_store.PART)
    return folder


@pytest.fixture
def url(store, published, request):
    return object_store.upload(store, published, f"a team+{hash(request.node.name)}/qwen")


def put(store, url, name, data):
    store.client.put_object(Bucket="models", Key=f"{url.removeprefix('s3://models/')}/{name}", Body=data)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != receipt.NAME}


def test_a_bucket_is_inspected_pinned_and_downloaded(store, published, url, tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "PORT", 0)
    (folder := tmp_path / "volume").mkdir()
    flags = [f"--repository={url}/", f"--endpoint={store.url}", f"--result={tmp_path}/result"]
    assert CliRunner().invoke(cli.app, ["inspect", *flags]).exit_code == 0
    found = Inspection.model_validate_json((tmp_path / "result").read_text())
    assert found.census(None) == open_checkpoint("demo").census
    assert found.size == sum(map(len, contents(published).values()))
    put(store, url, "README.md", b"What serving does not need may change.")
    download = ["download", *flags, f"--revision={found.commit}", f"--folder={folder}"]
    assert CliRunner().invoke(cli.app, download).exit_code == 0
    assert contents(folder) == contents(published)
    assert origins.find(url, None, store.url).checksums.keys() == contents(published).keys()

    bucket = origins.find(url, found.commit, store.url)
    put(store, url, "generation_config.json", b"{}")
    with pytest.raises(CheckpointError, match=r"It has changed.*model\.revision"):
        bucket.read("generation_config.json", 0, 2)
    assert CliRunner().invoke(cli.app, download).exit_code == 1
    assert "have changed since they were inspected" in (tmp_path / "result").read_text()


@pytest.mark.parametrize("end", [":Q4_0", "/Q4_0", "/Q4_0/model-Q4_0.gguf", ":Q4_0/model-Q4_0.gguf"])
def test_one_gguf_model_is_taken_from_a_bucket(store, tmp_path, monkeypatch, end):
    monkeypatch.setattr(cli, "PORT", 0)
    model, url = gguf_files.small_model(hidden_size=64, ple_embed_dim=128, moe_intermediate_size=32), "s3://models/gguf"
    data = gguf_files.write(tmp_path / "a.gguf", gguf_files.keys_of(model), gguf_files.converted(model)).read_bytes()
    put(store, url, "Q4_0/model-Q4_0.gguf", data)
    put(store, url, "Q8_0/model-Q8_0.gguf", b"another quant")
    (folder := tmp_path / "volume").mkdir()
    flags = [f"--repository={url}{end}", f"--endpoint={store.url}", f"--result={tmp_path}/result"]
    assert CliRunner().invoke(cli.app, ["inspect", *flags]).exit_code == 0
    found = Inspection.model_validate_json((tmp_path / "result").read_text())
    assert (
        CliRunner().invoke(cli.app, ["download", *flags, f"--revision={found.commit}", f"--folder={folder}"]).exit_code
        == 0
    )
    assert [file.read_bytes() for file in folder.rglob("*.gguf")] == [data]
    assert found.census(None) == open_checkpoint(str(folder)).census


@pytest.mark.parametrize("name", [SHARD, "tokenizer.json", "config.json"])
def test_damage_is_found_by_the_etag_of_one_part_or_of_several(store, published, url, tmp_path, name):
    work = Download(origins.find(url, None, store.url), tmp_path)
    (tmp_path / f"{name}.partial").write_bytes(b"damaged")
    with pytest.raises(CheckpointError, match=f"{name} of .* does not match its checksum.*SHA256SUMS"):
        work.run()
    assert contents(tmp_path).keys() == contents(published).keys() - {name}
    (tmp_path / f"{name}.partial").write_bytes((published / name).read_bytes()[:999])
    work.run()
    assert contents(tmp_path) == contents(published)


def test_the_users_own_sums_come_before_etags(store, published, url, tmp_path):
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in contents(published).items()} | {SHARD: "0" * 64}
    put(store, url, "SHA256SUMS", "".join(f"{value}  ./{name}\n" for name, value in sums.items()).encode())
    bucket = origins.find(url, None, store.url)
    assert bucket.checksums == sums
    with pytest.raises(CheckpointError, match=f"{SHARD} of .* does not match"):
        Download(bucket, tmp_path).run()


def test_a_reply_that_breaks_off_goes_on_from_there(store, published, url, monkeypatch):
    def briefly(body, _):
        yield body.read(300_000)
        raise ResponseStreamingError(error="reset")

    bucket, whole = origins.find(url, None, store.url), (published / SHARD).read_bytes()
    waits = mock_hub.skip_waits(monkeypatch)
    monkeypatch.setattr(StreamingBody, "iter_chunks", briefly)
    assert bucket.read(SHARD, 0, len(whole)) == whole and len(waits) > 1


def test_each_mistake_is_named_with_its_remedy(store, url, monkeypatch):
    with pytest.raises(CheckpointError, match=r"NoSuchBucket.*Correct s3\.url"):
        origins.find("s3://modles/qwen", None, store.url)
    with pytest.raises(CheckpointError, match=r"Invalid endpoint.*Check s3\.endpoint"):
        origins.find(url, None, "http://a_b c")
    for name in reversed(object_store.KEYS):
        monkeypatch.setenv(name, "mistyped")
        with pytest.raises(CheckpointError, match=f"Correct {name} in"):
            origins.find(url, None, store.url)


def test_without_credentials_only_a_public_bucket_opens(store, url, monkeypatch):
    for name in object_store.KEYS:
        monkeypatch.delenv(name)
    with pytest.raises(CheckpointError, match=r"AccessDenied.*s3\.credentialsSecret"):
        origins.find(url, None, store.url)
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:ListBucket", "s3:GetObject"]}
    rule["Resource"] = ["arn:aws:s3:::models", "arn:aws:s3:::models/*"]
    store.client.put_bucket_policy(Bucket="models", Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    assert origins.find(url, None, store.url).read("config.json", 0, 1) == b"{"
    store.client.delete_bucket_policy(Bucket="models")
