"""Settings files, key files, and flags that do not exist."""

import json

import pytest
from typer.testing import CliRunner

from flashover import SettingsError
from flashover.cli import app
from flashover.spec.settings import NodeSettings, ServerSettings, Settings

YAML = """\
# Søren's two cards
model: /models/qwen
max-model-len: 32K
tensor_parallel_size: [2, 1]
ple-host-memory: 6 GB
kv-cache-memory-bytes: 6GiB
no-enable-prefix-caching: yes
api-key: 0123
served-model-name: 3.10
cache-dir:
drain-timeout:\N{NO-BREAK SPACE}5
hf-overrides: {rms_norm_eps: 1e-6}
"""
JSON = {
    "model": "/models/qwen",
    "max_model_len": 32768.0,
    "--tensor-parallel-size": [2.0, 1.0],
    "ple-host-memory": "6gb",
    "kv-cache-memory-bytes": "6Gi",
    "enable-prefix-caching": False,
    "api-key": "0123",
    "served-model-name": "3.10",
    "cache-dir": None,
    "drain-timeout": 5.0,
    "hf-overrides": {"rms_norm_eps": 1e-6},
}
ENGINE = {"max_model_len": 32768, "tensor_parallel_size": (2, 1), "enable_prefix_caching": False}
EXPECTED = (
    Settings("/models/qwen", ple_host_memory=6 * 10**9, kv_cache_memory_bytes=6 << 30, **ENGINE),
    ServerSettings(served_model_name="3.10", api_key="0123", drain_timeout=5),
    {"rms_norm_eps": 1e-6},
    NodeSettings(),
)


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        return str(tmp_path / "file")

    return write


@pytest.mark.parametrize("text", [YAML, json.dumps(JSON, indent="\t")], ids=["YAML", "JSON"])
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_settings_file_is_read_as_people_save_it(parse, file, text, encoding, newline):
    assert parse("--config", file(text.replace("\n", newline), encoding)) == EXPECTED


def test_what_is_typed_wins_over_the_file(parse, file):
    settings, *_ = parse("other", "--max_model_len=9", "--config", file(YAML), "--enable-prefix-caching")
    assert (settings.model, settings.max_model_len, settings.enable_prefix_caching) == ("other", 9, True)


def test_plan_reads_the_file_that_serve_reads(file):
    result = CliRunner().invoke(
        app, ["plan", "--gpus", "V100-32GB", "--json", "--config", file("port: 1\nmax-model-len: 1K")]
    )
    assert json.loads(result.output)["max_model_len"] == 1024


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("max-model-length: 1", "Did you mean max-model-len"),
        ("enable_lora: true", "Merge the adapter"),
        ("max-model-len: 1\nmax_model_len: 2", "set twice"),
        ("enable-prefix-caching: maybe", "true or false"),
        ("model: [hidden, other]", "model is a list"),
        ("api_key: [hidden, null]", "api_key is empty"),
        ("ssl-certfile:", "ssl-certfile has no value"),
        ("kernel-config:\n  api-key: hidden", "indented under kernel-config"),
        ("- port", "must give each setting a value"),
        ("port: 1\napi-key: hidden: x", "at line 2, column 16"),
        ("api-key: *hidden", "at line 1, column 10"),
        ("api-key: #hidden", "api-key has no value"),
        ("api-key: &hidden", "api-key has no value"),
        ("api-key: !hidden", "api-key has no value"),
        ('{"API_KEY": null}', "api-key has no value"),
        ("api-key-file:", "api-key-file has no value"),
        ("hf-overrides:\n  a: 1\n  api-key: hidden", "indented under hf-overrides"),
    ],
)
def test_a_bad_settings_file_is_explained_without_quoting_it(parse, file, text, complaint):
    with pytest.raises(SettingsError, match=complaint) as refusal:
        parse("--config", file(text))
    assert "hidden" not in str(refusal.value)


def test_a_settings_file_in_a_code_page_is_refused(parse, file):
    with pytest.raises(SettingsError, match=r"near byte 3\. Save it as UTF-8"):
        parse("--config", file(YAML, "cp1252"))


def test_a_value_keeps_its_tabs_and_escapes(parse, file):
    template = "a\tb\N{NO-BREAK SPACE}🦊"
    for text in json.dumps({"chat-template": template}), f"chat-template:\t'{template}'":
        assert parse("--config", file(text))[1].chat_template == template


def test_a_second_settings_file_does_not_replace_the_first_one_s_key(parse, file):
    with pytest.raises(SettingsError, match="given twice"):
        parse("--config", file("api-key: hidden"), "--config=/dev/null")


def test_vllm_s_variable_is_the_key_unless_another_is_given(parse, file, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    given = [], ["--api-key", "typed"], ["--api-key-file", file("saved")]
    assert [parse(*each)[1].api_key for each in given] == [("theirs",), ("typed",), ("saved",)]
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(SettingsError, match="VLLM_API_KEY is empty"):
        parse()


def test_allowed_hosts(parse, file):
    for given in ["--allowed-hosts", "A.example, *.b"], ["--config", file("allowed-hosts: [a.example, '*.b']")]:
        assert parse(*given)[1].allowed_hosts == ("a.example", "*.b")
    with pytest.raises(SettingsError, match="without a scheme or a port"):
        parse("--allowed-hosts", "https://a.example")


def test_a_key_file(parse, file):
    for encoding in "utf-8-sig", "utf-16":
        assert parse("--api-key-file", file("hidden\r\n", encoding))[1].api_key == ("hidden",)
    assert parse("--api-key-file", file("a,b\r\n\r\n c \r\n"))[1].api_key == ("a,b", "c")
    with pytest.raises(SettingsError, match="no comments"):
        parse("--api-key-file", file("#staff\nhidden"))
    for more, complaint in [([], "one line"), (["--api-key", "other"], "Leave one out")]:
        with pytest.raises(SettingsError, match=complaint):
            parse("--api-key-file", file("\n"), *more)
    with pytest.raises(SettingsError, match="key file /missing cannot be read"):
        parse("--api-key-file", "/missing")
