"""Settings files, key files, and flags that do not exist."""

import json
import re

import pytest
import typer
from typer.testing import CliRunner

from flashover import SettingsError
from flashover.cli import app, flags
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
    "--tensor-parallel-size": "2,1",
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
        ("tool_call_parser: qwen3_xml", "always parsed"),
        ("max-model-len: 1\nmax_model_len: 2", "set twice"),
        ("enable-prefix-caching: maybe", "true or false"),
        ("api_key: [hidden, other]", "api-key is a list"),
        ("- port", "must give each setting a value"),
        ("port: 1\napi-key: hidden: x", "at line 2, column 16"),
    ],
)
def test_a_bad_settings_file_is_explained_without_quoting_it(parse, file, text, complaint):
    with pytest.raises(SettingsError, match=complaint) as refusal:
        parse("--config", file(text))
    assert "hidden" not in str(refusal.value)


def test_a_key_file(parse, file):
    assert parse("--api-key-file", file("hidden\r\n", "utf-8-sig"))[1].api_key == "hidden"
    for more, complaint in [([], "one line"), (["--api-key", "other"], "Leave one out")]:
        with pytest.raises(SettingsError, match=complaint):
            parse("--api-key-file", file("\n"), *more)
    with pytest.raises(SettingsError, match="key file /missing cannot be read"):
        parse("--api-key-file", "/missing")


def test_every_unknown_flag_gets_a_line_of_advice(parse):
    with pytest.raises(SettingsError) as refusal:
        parse("--api-key", "--odd", "--speculative-config", "{}", "--tensor-paralel-size=2", "--enforce_eager", "--zzz")
    signs = ["Use --speculative-tokens", "Did you mean --tensor-parallel-size?", "Leave it out", "--help"]
    assert all(sign in line for sign, line in zip(signs, str(refusal.value).splitlines(), strict=True))


def test_advice_names_only_flags_that_exist():
    known = flags.long_flags(typer.main.get_command(app).commands["serve"]).keys()
    named = {name for advice in flags._ADVICE.values() for name in re.findall(r"(?<!download) --([a-z-]+)", advice)}
    assert (named - known, flags._ADVICE.keys() & known) == (set(), set())
