import subprocess

import pytest
from typer.testing import CliRunner

from flashover import SettingsError
from flashover.cli import app
from flashover.spec.settings import NodeSettings, ServerSettings, Settings
from tests.launch.running import FLASHOVER


def test_the_default_is_the_demo_on_loopback(parse):
    assert parse() == (Settings("demo"), ServerSettings("127.0.0.1", 8000), None, NodeSettings(1))


def test_every_flag_reaches_the_settings(parse):
    settings, http, overrides, nodes = parse(
        *("m", "--host", "::1", "--port", "9", "--served-model-name", "n", "--api-key", "hidden"),
        *("--chat-template", "t", "--device", "cuda:1", "--dtype", "half", "--max-model-len", "32K"),
        *("--max-num-seqs", "3", "--max-num-batched-tokens", "1.5k", "--gpu-memory-utilization", "0.5"),
        *("--kv-cache-memory-bytes", "2G", "--hf-overrides", '{"a": 1}', "--language-model-only"),
        *("--nnodes", "3", "--node-rank", "2", "--master-addr", "a", "--master-port", "7", "--link-secret-file", "s"),
    )
    assert nodes == NodeSettings(3, 2, "a", 7, "s")
    assert settings == Settings("m", "cuda:1", "float16", 32768, 3, 1500, 0.5, 2**31, language_model_only=True)
    assert (http, overrides) == (ServerSettings("::1", 9, "n", "hidden", "t"), {"a": 1})
    assert "hidden" not in repr(http)


def test_the_parallel_flags_reach_the_settings(parse):
    settings, *_ = parse("-tp", "2,1", "-pp", "2", "--stage-layers", "20, 28", "--ple-device-memory", "0")
    assert settings == Settings(
        tensor_parallel_size=(2, 1), pipeline_parallel_size=2, stage_layers=(20, 28), ple_device_memory=0
    )
    assert parse("--tensor-parallel-size", "4", "--pipeline-parallel-size", "3")[0].tensor_parallel_size == 4


@pytest.mark.parametrize(
    "text, size", [("6Gi", 6 << 30), ("1.5GiB", 3 << 29), ("6 GB", 6 * 10**9), ("2M", 2 << 20), ("17B", 17), ("0", 0)]
)
def test_sizes(parse, text, size):
    assert parse("--ple-host-memory", text)[0].ple_host_memory == size


@pytest.mark.parametrize(
    "flags, complaint",
    [
        (["--dtype", "int8"], "dtype is 'int8', but must be one of"),
        (["--device", "gpu"], "device"),
        (["--max-model-len", "1"], "max_model_len"),
        (["--max-num-seqs", "0"], "max_num_seqs"),
        (["--max-num-seqs", "9", "--max-num-batched-tokens", "8"], "below max_num_seqs"),
        (["--gpu-memory-utilization", "90"], "at most 1"),
        (["--gpu-memory-utilization", "nan"], "at most 1"),
        (["-tp", "2,0"], "tensor_parallel_size"),
        (["-pp", "0"], "pipeline_parallel_size"),
        (["--stage-layers", "4,0"], "stage_layers"),
        (["-pp", "3", "-tp", "2,1"], "3 by pipeline_parallel_size and 2 by tensor_parallel_size"),
        (["-tp", "2,1", "--stage-layers", "4"], "2 by tensor_parallel_size and 1 by stage_layers"),
        (["--nnodes", "2"], "need --link-secret-file"),
        (["--node-rank", "1"], "below nnodes"),
        (["--master-addr", "host:1"], "without a port"),
        (["--master-port", "0"], "master_port"),
        (["--port", "70000"], "port"),
        (["--api-key", ""], "api_key is empty"),
        (["--hf-overrides", "{a}"], "not valid JSON"),
        (["--hf-overrides", "[]"], "JSON object"),
    ],
)
def test_a_bad_setting_is_refused_by_name(parse, flags, complaint):
    with pytest.raises(SettingsError, match=complaint):
        parse(*flags)


def test_a_bad_count_is_refused(parse):
    assert "'lots' is not a count" in parse("--max-model-len", "lots")
    assert "'-1Gi' is not a size" in parse("--ple-host-memory", "-1Gi")
    assert "'2,' is not a list" in parse("-tp", "2,")


@pytest.mark.slow
def test_an_error_is_one_line_and_a_failing_status():
    result = subprocess.run([*FLASHOVER, "serve", "/no/such/folder", "--port", "0"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert result.stderr.startswith("error: There is no folder '/no/such/folder'")


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output.startswith("flashover 0.")


@pytest.mark.parametrize(
    "flags, complaint",
    [
        (["--device", "cuda", "--host", "::", "--port", "1"], None),
        (["--chat-template", "{% if %}{{ messages }}"], "The chat template has an error"),
        (["--api-key-file", "/missing/key"], "key file"),
        (["--nnodes", "2", "--link-secret-file", "/missing/secret"], "link secret"),
        (["--hf-overrides", '{"num_hidden_layers": 99}'], "layer"),
    ],
)
def test_a_dry_run_refuses_what_a_start_would_and_needs_no_card(flags, complaint):
    result = CliRunner().invoke(app, ["serve", "demo", *flags, "--dry-run"])
    assert complaint in str(result.exception) if complaint else result.exit_code == 0
