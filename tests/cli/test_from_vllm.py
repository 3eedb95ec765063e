"""Command lines that were written for vLLM."""

import json
import logging
import re
import shlex
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from flashover import SamplingParams, SettingsError
from flashover.cli import app, flags, vllm
from flashover.launch.defaults import serving_defaults
from flashover.spec.settings import ServerSettings, Settings
from tests.server.scripted import Script

FP8 = "Qwen/Qwen3.8-Flash-Next-FP8"
PARSERS = "--enable-auto-tool-choice --tool-call-parser qwen3_xml --reasoning-parser qwen3"
BASE = f"--max-num-seqs 256 --enable-prefix-caching --no-enable-flashinfer-autotune {PARSERS}"
MTP = """--speculative-config '{"method":"mtp","num_speculative_tokens":3}'"""
YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}}
FOUR = {"tensor_parallel_size": 4}
# The first is from Qwen's README for this model, and the others are from vLLM's recipe for it.
PUBLISHED = {
    "Qwen/Qwen3.8-Flash-Next --port 8000 --tensor-parallel-size 4 --max-model-len 262144 --reasoning-parser qwen3 "
    "--enable-auto-tool-choice --tool-call-parser qwen3_coder": Settings(
        "Qwen/Qwen3.8-Flash-Next", max_model_len=262144, **FOUR
    ),
    f"{FP8} --tensor-parallel-size 4 --gpu-memory-utilization 0.90 {BASE} --language-model-only {MTP}": Settings(
        FP8, max_num_seqs=256, gpu_memory_utilization=0.9, speculative_tokens=3, language_model_only=True, **FOUR
    ),
    f"{FP8} --tensor-parallel-size 8 --enable-expert-parallel --moe-backend triton --gpu-memory-utilization 0.85 "
    f"{BASE}": Settings(FP8, tensor_parallel_size=8, max_num_seqs=256, gpu_memory_utilization=0.85),
    f"{FP8} --tensor-parallel-size 4 --max-model-len auto --gpu-memory-utilization 0.9": Settings(
        FP8, gpu_memory_utilization=0.9, **FOUR
    ),
    "--model RadixArk/Qwen3.8-Flash-Next-NVFP4 --quantization modelopt --tensor-parallel-size 4 "
    "--enable-expert-parallel --disable-custom-all-reduce --max-model-len 262144 --enable-prefix-caching "
    """--compilation-config '{"cudagraph_mode":"FULL_DECODE_ONLY","cudagraph_capture_sizes":[4,8,12,16,24,32]}' """
    f"{MTP} {PARSERS}": Settings(
        "RadixArk/Qwen3.8-Flash-Next-NVFP4", max_model_len=262144, speculative_tokens=3, **FOUR
    ),
    f"{FP8} {BASE} --max-num-seqs 32 --gpu-memory-utilization 0.95 --max-num-batched-tokens 8192 "
    "--distributed-executor-backend mp -cc.mode none -cc.cudagraph_mode full_decode_only": Settings(
        FP8, max_num_seqs=32, gpu_memory_utilization=0.95, max_num_batched_tokens=8192
    ),
    f"{FP8} --tensor-parallel-size 4 --hf-overrides '{json.dumps(YARN)}' --max-model-len 1000000 "
    f"--no-enable-flashinfer-autotune {PARSERS}": Settings(FP8, max_model_len=1_000_000, **FOUR),
}


@pytest.mark.parametrize("line", PUBLISHED)
def test_a_published_line_is_obeyed(parse, line):
    assert parse(*shlex.split(line))[:2] == (PUBLISHED[line], ServerSettings())


@pytest.mark.parametrize(
    "line, changes",
    [
        ("m --max-model-len -1", {}),
        ("m -sc.method qwen3_next_mtp -sc.num_speculative_tokens=2", {"speculative_tokens": 2}),
        (
            """m --speculative_config '{"method": "mtp"}' --speculative-config.num_speculative_tokens 9""",
            {"speculative_tokens": 7},
        ),
        ("""m --speculative-config '{"method": "ngram", "num_speculative_tokens": 1}'""", {}),
        ("m --kv-cache-dtype fp8_e4m3 -O3 -q awq_marlin -ep -dp 2", {"kv_cache_dtype": "int8"}),
        ("--trust-remote-code m --cudagraph-capture-sizes 1 2 4 --no-enable-lora --tokenizer m", {}),
        ("--tool-call-parser hermes --model=m --revision v1 --tokenizer-revision v1", {"revision": "v1"}),
        ("m --limit-mm-per-prompt image=5,video=0", {"limit_mm_per_prompt": {"image": 5, "video": 0}}),
        (
            """m --limit-mm-per-prompt '{"video": {"count": 0, "width": 9}}' --limit-mm-per-prompt.image 0""",
            {"limit_mm_per_prompt": {"image": 0, "video": 0}, "language_model_only": True},
        ),
        ("""m --mm-processor-kwargs '{"max_pixels": 1048576, "fps": 2}'""", {"max_image_tokens": 1024}),
        ("m --mm-processor-kwargs.size.longest_edge 262144", {"max_image_tokens": 256}),
        ("""m --media-io-kwargs '{"video": {"num_frames": -1}}' --mm-processor-cache-gb 0""", {}),
    ],
)
def test_other_spellings(parse, line, changes):
    assert parse(*shlex.split(line))[0] == Settings("m", **changes)


def test_a_gguf_model_may_name_qwen_s_tokenizer(parse):
    assert parse("org/m-GGUF:Q4_0", "--tokenizer", FP8, "--hf-config-path", FP8)[0] == Settings("org/m-GGUF:Q4_0")
    for model, tokenizer in ("org/m", FP8), ("m.gguf", "org/other"):
        with pytest.raises(SettingsError, match="those in MODEL"):
            parse(model, "--tokenizer", tokenizer)


def test_one_line_of_the_log_names_what_is_passed_over_in_the_flags_and_the_file(parse, tmp_path, caplog):
    (file := tmp_path / "vllm.yaml").write_text(
        "enforce-eager: true\napi-key: [a, 'b,c']\nmax-model-len: 8\nspeculative-config:\n  num_speculative_tokens: 2"
    )
    with caplog.at_level(logging.INFO, "flashover"):
        settings, http, *_ = parse("m", "--config", str(file), "--moe-backend", "hidden", "--max-model-len", "auto")
    assert (settings, http.api_key) == (Settings("m", speculative_tokens=2), ("a", "b,c"))
    (line,) = caplog.messages
    assert re.findall(r"--[a-z-]+|hidden", line) == ["--moe-backend", "--enforce-eager"]


@pytest.mark.parametrize(
    "line, model, names, keys",
    [
        ("m --served-model-name a org/b --api-key k1 k/2 --port 1", "m", ("a", "org/b"), ("k1", "k/2")),
        ("--api-key k1 k2", "demo", None, ("k1", "k2")),
        ("--api-key k1 org/m", "org/m", None, ("k1",)),
        ("--served-model-name a demo --api-key=-k", "demo", ("a",), ("-k",)),
    ],
)
def test_several_names_and_keys_never_take_in_the_model(parse, line, model, names, keys):
    settings, http, *_ = parse(*line.split())
    assert (settings.model, http.served_model_name, http.api_key) == (model, names, keys)


def test_the_server_s_flags(parse):
    line = """--allowed-origins '["https://A.example", "http://[::1]:3000"]' --allowed-methods '["GET"]' """
    line += """--shutdown-timeout 9 --default-chat-template-kwargs.enable_thinking false --root-path /llm"""
    assert parse(*shlex.split(line))[1] == ServerSettings(
        allowed_origins=("https://a.example", "http://[::1]:3000"),
        allowed_methods=("get",),
        drain_timeout=9,
        default_chat_template_kwargs={"enable_thinking": False},
        root_path="/llm",
    )


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("--enable-lora --lora-modules a=b c=d", "Merge the adapter"),
        ("--middleware guard.Check", "No code from outside"),
        ("--quantization bitsandbytes", "own format"),
        ("--load-format dummy", "synthetic:nvfp4"),
        ("--tokenizer other/model", "those in MODEL"),
        ("--logprobs-mode processed_logprobs", "before temperature"),
        ("--reasoning-config.reasoning_end_str 'Enough.</think>'", "always between"),
        ("--media-io-kwargs.video.num_frames 8", "Leave video.num_frames out"),
        ("--mm-processor-kwargs.fps 4", "Leave fps out"),
        ("--mm-processor-kwargs.max_pixels 9", "from 1024 to"),
        ("--mm-processor-kwargs.max_pixels 4096 --max-image-tokens 9", "mean the same"),
        ("--limit-mm-per-prompt.images 1", "object of counts"),
        ("--video-pruning-rate 0.5", "No token of a video"),
        ("--speculative-config mtp", "JSON object"),
        (f"{MTP} --speculative-tokens 1", "mean the same"),
        ("--ssl-keyfile key.pem", "needs --ssl-certfile"),
        ("--ssl-certfile c --ssl-cert-reqs 2", "without --ssl-ca-certs"),
        ("--allowed-origins chat.example.com", "with a scheme"),
        ("--api-key", "has no value"),
        ("--tensor-paralel-size=2", r"Did you mean --tensor-parallel-size\?"),
        ("--enforce-eagre", r"Did you mean --enforce-eager\?"),
        *[(f"--{name} 2", "--help") for name in ("expert-parallel-size", "ple-disk-memory", "max-tokens", "ssl-key")],
    ],
)
def test_what_would_change_answers_or_safety_stops_the_start(parse, line, complaint):
    with pytest.raises(SettingsError, match=complaint):
        parse("m", *shlex.split(line))


def test_every_bad_flag_gets_a_line(parse):
    with pytest.raises(SettingsError) as refusal:
        parse("--api-key", "--odd", "--uds", "/run/s", "--enforce_eager", "--zzz")
    assert [line.split()[0] for line in str(refusal.value).splitlines()] == ["--uds", "--zzz"]


def test_advice_names_only_flags_that_exist():
    known = flags.long_flags(typer.main.get_command(app).commands["serve"]).keys()
    named = {name for advice in vllm.ADVICE.values() for name in re.findall(r" --([a-z-]+)", advice)}
    assert (named - known, vllm.NAMES & known) == (set(), set())


def test_plan_takes_the_same_line():
    line = f"plan synthetic:fp8 --gpus 4xh200 --json -tp 4 {BASE} {MTP}"
    found = json.loads(CliRunner().invoke(app, shlex.split(line), catch_exceptions=False).output)
    assert (found["max_num_seqs"], found["speculative_tokens"], len(found["stages"][0]["ranks"])) == (256, 3, 4)


def test_defaults_for_sampling_are_laid_over_the_checkpoint_s(tmp_path):
    def request(params=SamplingParams(), **settings):  # noqa: B008
        frontend = replace(Script().frontend(), defaults=SamplingParams(temperature=0.7, top_k=20))
        return serving_defaults(ServerSettings(**settings))(frontend).complete(["a"], [params]).choices[0].request

    changes = {"override_generation_config": {"temperature": 0.2, "max_new_tokens": 9}}
    plain, own = request(**changes), request(SamplingParams(temperature=1, max_tokens=50), **changes)
    assert (plain.sampling.temperature, plain.sampling.top_k, plain.max_tokens) == (0.2, 20, 9)
    assert (own.sampling.temperature, own.max_tokens) == (1, 9)
    (tmp_path / "generation_config.json").write_text('{"top_k": 5}')
    assert [request(generation_config=each).sampling.top_k for each in ("vllm", tmp_path)] == [0, 5]
    assert request(seed=1).sampling.seed == request(seed=1).sampling.seed != request().sampling.seed


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("""--override-generation-config '{"top_p": 7}'""", "In --override-generation-config, top_p is 7"),
        ("""--default-chat-template-kwargs '{"enable_thinking": "no"}'""", "true or false"),
        ("--generation-config /missing", "no generation_config.json"),
        ("--ssl-certfile /missing.pem", "/missing.pem cannot be read"),
        (f"--ssl-certfile {__file__}", "must be a certificate in PEM"),
    ],
)
def test_bad_defaults_and_certificates_are_refused_before_the_model_is_read(line, complaint):
    assert complaint in str(CliRunner().invoke(app, ["serve", "/no/model", *shlex.split(line), "--dry-run"]).exception)


def test_the_help_gives_every_flag_s_whole_name():
    shown = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "80"}).output
    known = flags.long_flags(typer.main.get_command(app).commands["serve"])
    assert known.keys() <= set(re.findall(r"--([a-z-]+)", shown))
