"""What becomes of each flag of `vllm serve` that Flashover has no setting for.

It is spelled as one of ours, passed over because it changes neither answers nor safety, or refused. A flag that is in
none of these tables is refused too, since nothing is known of it.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from flashover.spec.errors import SettingsError
from flashover.spec.kinds import Whole
from flashover.spec.settings import MOST_DRAFTS

SHORT = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-dpl": "data-parallel-size-local",
    "-dpr": "data-parallel-start-rank",
    "-dpa": "data-parallel-address",
    "-dpp": "data-parallel-rpc-port",
    "-dcp": "decode-context-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-q": "quantization",
    "-n": "nnodes",
    "-r": "node-rank",
    "-sc": "speculative-config",
    "-cc": "compilation-config",
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-O": "optimization-level",
}

_RENAMED = {
    "shutdown-timeout": "drain-timeout",
    "device-memory-utilization": "gpu-memory-utilization",
    "kv-cache-memory": "kv-cache-memory-bytes",
    "max-num-queued-reqs": "max-num-queued-seqs",
}
_DRAFT_COUNTS = ("spec-tokens", "num-speculative-tokens")

# Flags that take no value, and flags that take one or more. What these ask for is always on, is settled for each card,
# or concerns a part of vLLM that has no counterpart here.
_PASSED_SWITCHES = """
    trust-remote-code enforce-eager headless async-scheduling calculate-kv-scales allow-deprecated-quantization
    enable-auto-tool-choice enable-reasoning exclude-tools-when-tool-choice-none enable-prompt-tokens-details
    enable-chunked-prefill enable-expert-parallel enable-ep-weight-filter enable-eplb enable-elastic-ep enable-dbo
    enable-flashinfer-autotune enable-mamba-* enable-hc-sp enable-batch-sharded-sampling enable-shm-tensor-arena
    enable-cumem-allocator enable-extensible-kv-cache enable-prefill-hold enable-sleep-mode enable-nccl-comm-suspend
    enable-log-* enable-logging-iteration-details enable-mfu-metrics enable-per-request-metrics
    enable-server-load-tracking enable-request-id-headers enable-layerwise-nvtx-tracing enable-offline-docs
    enable-tokenizer-info-endpoint disable-log-* disable-uvicorn-access-log disable-fastapi-docs
    disable-custom-all-reduce disable-cascade-attn disable-sliding-window disable-hybrid-kv-cache-manager
    disable-chunked-mm-input disable-nccl-for-dp-synchronization disable-frontend-multiprocessing skip-mm-profiling
    use-tqdm-on-load use-fp64-gumbel use-replayssm release-weight-page-cache shuffle-safetensors-files numa-bind
    kv-sharing-fast-prefill kv-cache-metrics cudagraph-metrics log-error-stack aggregate-engine-logging
    scheduler-reserve-full-isl long-prefill-token-threshold-adaptive ray-workers-use-nsight trust-request-*
    fail-on-environ-validation swa-bounded-replay dcp-q-replicate jit-monitor-verbose monokernel
    enable-fault-tolerance enable-flash-late-interaction sleep-mode-offload-cudagraph mm-device-do-normalize
"""
_PASSED = """
    tool-call-parser reasoning-parser chat-template-content-format structured-outputs-config guided-decoding-backend
    *-backend attention-config kernel-config compilation-config optimization-level performance-mode
    ir-op-priority cudagraph-capture-sizes cuda-graph-sizes max-cudagraph-capture-size max-seq-len-to-capture
    engram-config additional-config block-size num-gpu-blocks-override swap-space mamba-* prefix-caching-hash-algo
    prefix-cache-retention-interval prefix-match-unit replayssm-buffer-len kv-cache-dtype-skip-layers
    kv-offloading-size kv-transfer-config kv-events-config kv-cache-metrics-sample cpu-offload-* offload-*
    data-parallel-size data-parallel-size-local data-parallel-rpc-port api-server-count renderer-num-workers
    decode-context-parallel-size prefill-context-parallel-size *cp-kv-cache-interleave-size dp-sync-interval dbo-*
    ubatch-size eplb-config expert-placement-strategy *distributed-timeout-seconds all2all-timeout-seconds numa-bind-*
    max-parallel-loading-workers safetensors-* model-loader-extra-config ignore-patterns pt-load-map-location
    code-revision config-format scheduling-policy long-prefill-token-threshold max-num-partial-prefills
    max-long-partial-prefills max-num-scheduled-tokens max-num-active-seqs max-num-inflight-kv-loads
    max-async-kv-loads-per-step pp-microbatch-min-tokens prefill-schedule-interval prefill-hold-* watermark
    cache-aware-admission-* async-scheduling-depth stream-interval sse-keep-alive-interval max-logprobs
    spec-method spec-model speculative-model mm-encoder-tp-mode mm-encoder-attn-dtype
    mm-processor-cache-* mm-processor-device mm-shm-* mm-hasher-algorithm mm-tensor-ipc mm-ipc-gpu-memory-gb
    encoder-cache-size allowed-local-media-path max-lora-rank max-loras max-cpu-loras lora-dtype
    uvicorn-log-level log-level logging-config log-config-file max-log-len disable-access-log-for-endpoints
    show-hidden-metrics-for-version otlp-traces-endpoint collect-detailed-traces custom-histogram-buckets
    per-request-spec-decode-metrics profiler-config watchdog-config jit-monitor-mode fingerprint-*
    fault-tolerance-config elastic-ep-max-dp-size dp-supervisor-* mm-encoder-fp8-* video-pruning-method
"""

# These are passed over with the values that are listed, and refused with any other.
_HARMLESS = {
    "quantization": (
        "modelopt* awq* gptq* *marlin moe_wna16 compressed-tensors fp8 inc auto*round gguf none",
        "Weights are served in the checkpoint's own format. Name a checkpoint that is quantised already.",
    ),
    "load-format": (
        "auto hf *safetensors runai_streamer instanttensor gguf",
        "Files are read as they are. For random weights, give synthetic:nvfp4 as MODEL.",
    ),
    "video-pruning-rate": ("0 0.0 none", "No token of a video is dropped. Leave it out."),
    "tokenizer-mode": ("auto hf slow", "The tokenizer is the one in MODEL."),
    "logprobs-mode": ("raw_logprobs", "Log-probabilities are the model's own, before temperature and filters."),
    "runner": ("auto generate", "Only text generation is served."),
    "task": ("auto generate", "Only text generation is served."),
    "convert": ("auto none", "Only text generation is served."),
    "model-impl": ("auto vllm", "There is one implementation of the model."),
    "response-role": ("assistant", "The role is always assistant."),
    "tool-strict-level": ("auto", "Set strict on each tool in the request."),
    "anthropic-disabled-thinking-effort": ("auto none", "Thinking that a request disables is off."),
}
_REFUSED_SWITCHES = {
    "enable-lora": "Merge the adapter into the checkpoint first.",
    "enable-ssl-refresh": "Certificates are read once. Leave it out, and restart the server when they change.",
    "enable-force-include-usage": "Send stream_options.include_usage in each request.",
    "return-tokens-as-token-ids": "Send return_token_ids in each request.",
    "enable-prompt-embeds enable-mm-embeds": "A prompt cannot be given as embeddings.",
    "skip-tokenizer-init tokens-only": "Leave it out. A prompt may always be token ids.",
    "grpc": "Only HTTP is served.",
}
_REFUSED = {
    "lora-modules": "Merge the adapter into the checkpoint first.",
    "tokenizer tokenizer-revision hf-config-path": "The tokenizer and the configuration are those in MODEL.",
    "rope-scaling rope-theta": "Set rope_parameters with --hf-overrides.",
    "middleware tool-parser-plugin reasoning-parser-plugin io-processor-plugin logits-processors worker-cls "
    "worker-extension-cls scheduler-cls model-class-overrides": "No code from outside is loaded.",
    "data-parallel-rank data-parallel-start-rank data-parallel-address": "Run a server for each replica.",
    "device-ids": "Choose the cards with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES.",
    "uds": "The server listens on TCP, and by default only on loopback.",
    "masked-token-ids": "Send logit_bias or bad_words in each request.",
    "quantization-config": "Weights are served in the checkpoint's own format.",
    "reasoning-effort-map": "Each effort becomes the nearest that Qwen's template knows.",
    "tool-server": "Tools run in the client.",
    "watermark-config": "Answers cannot be watermarked.",
    "h11-max-incomplete-event-size h11-max-header-count max-tokenize-tokens max-num-queued-tokens": (
        "The limits on requests are fixed."
    ),
}
ADVICE = {name: text for names, text in (_REFUSED_SWITCHES | _REFUSED).items() for name in names.split()}
NAMES = {*_RENAMED, *_DRAFT_COUNTS, *_HARMLESS, *ADVICE, *_PASSED.split(), *_PASSED_SWITCHES.split()}
NAMES |= {"speculative-config", "reasoning-config", "mm-processor-kwargs", "media-io-kwargs"}

_OFF = ("false", "no", "off", "0")
_THINKING_TAGS = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
# The fields of the two flags about images and video, each with the values that ask for what is done anyway.
_USUAL_MEDIA: dict[str, tuple[Any, ...]] = {
    "fps": (2,),
    "do_sample_frames": (True,),
    "do_resize": (True,),
    "min_pixels": (65_536,),
    "size.shortest_edge": (65_536,),
    "video.fps": (2, -1),
    "video.num_frames": (-1,),
    "image.rgba_background_color": ([255, 255, 255],),
}
_MEDIA_INSIDES = ("use_fast", "device", "video.backend", "video.video_backend")
_TOKEN_PIXELS, _MOST_IMAGE_TOKENS = 32 * 32, 16_384


def _among(name: str, patterns: list[str] | set[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_switch(name: str) -> bool:
    return _among(name.removeprefix("no-"), " ".join([_PASSED_SWITCHES, *_REFUSED_SWITCHES]).split())


def is_known(name: str) -> bool:
    return is_switch(name) or _among(name, NAMES)


@dataclass
class Translation:
    """What the log is to say of vLLM's flags. It holds no value, since one might be a secret."""

    passed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def respell(self, name: str, value: str | None) -> str | None:
        """Return our spelling of a value of a flag that both have."""
        if name == "kv-cache-dtype" and (value or "").startswith("fp8"):
            self.notes.append("Attention's keys and values are kept in int8, which is the 8-bit type on every card.")
            return "int8"
        if name == "kv-cache-dtype" and value in ("bfloat16", "float16"):
            return "auto"
        return value

    def translate(
        self, name: str, value: str | None, others: Mapping[str, str | None]
    ) -> tuple[str, str | None] | None:
        """Return the setting that a known flag stands for, or None if it is passed over. Raise if it is refused."""
        word = (value or "").strip().lower()
        if name in _RENAMED:
            return _RENAMED[name], value
        if name in _DRAFT_COUNTS:
            return self._drafts(word)
        if name == "speculative-config":
            config = _object(value)
            if "mtp" not in str(config.get("method") or "mtp"):
                self.notes.append("Drafts come from the checkpoint's MTP layer and the prompt, whatever the method.")
            elif (count := config.get("num_speculative_tokens")) is not None:
                return self._drafts(count)
        elif name == "reasoning-config":
            if any(text and text != _THINKING_TAGS.get(key, text) for key, text in _object(value).items()):
                raise SettingsError("Thinking is always between <think> and </think>. Leave it out.")
        elif name in ("mm-processor-kwargs", "media-io-kwargs"):
            if tokens := _image_tokens(dict(_leaves(_object(value)))):
                return "max-image-tokens", str(tokens)
        elif name in _HARMLESS:
            if not _among(word, _HARMLESS[name][0].split()):
                raise SettingsError(_HARMLESS[name][1])
        elif name in ADVICE and not (_names_the_model_s_own(name, value, others) or (is_switch(name) and word in _OFF)):
            raise SettingsError(ADVICE[name])
        self.passed.append(name)
        return None

    def _drafts(self, given: object) -> tuple[str, str]:
        count = Whole(0).parse(str(given).removesuffix(".0"))
        if count > MOST_DRAFTS:
            self.notes.append(f"A round has {MOST_DRAFTS} drafts, which is the most.")
        return "speculative-tokens", str(min(count, MOST_DRAFTS))


def _names_the_model_s_own(name: str, value: str | None, others: Mapping[str, str | None]) -> bool:
    """vLLM's lines for GGUF point to Qwen's release for the tokenizer and the configuration, which the file has too."""
    if name == "tokenizer-revision":
        return value == others.get("revision", "")
    if name not in ("tokenizer", "hf-config-path") or not value:
        return False
    model = others.get("model") or ""
    return value == model or ("gguf" in model.lower() and value.startswith("Qwen/Qwen3.8-Flash-Next"))


def _image_tokens(fields: dict[str, Any]) -> int | None:
    """Return the bound on an image that the fields set, if any. Raise if they change anything else that is seen."""
    pixels = fields.pop("max_pixels", fields.pop("size.longest_edge", None))
    for key, value in fields.items():
        if key not in _MEDIA_INSIDES and value not in _USUAL_MEDIA.get(key, ()):
            raise SettingsError(
                f"Leave {key} out. Video is taken at two frames a second, --max-image-tokens bounds an image, and "
                "the other sizes are those in the checkpoint's preprocessor_config.json and its file for video."
            )
    if pixels is not None and (type(pixels) is not int or not 1 <= pixels // _TOKEN_PIXELS <= _MOST_IMAGE_TOKENS):
        raise SettingsError(f"An image has from {_TOKEN_PIXELS} to {_TOKEN_PIXELS * _MOST_IMAGE_TOKENS} pixels.")
    return pixels and pixels // _TOKEN_PIXELS


def _leaves(fields: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{path}{key}.")
        elif value is not None:
            yield path + key, value


def _object(text: str | None) -> dict[str, Any]:
    try:
        if isinstance(found := json.loads(text or ""), dict):
            return found
    except (ValueError, RecursionError):
        pass
    raise SettingsError("It must be a JSON object, in single quotes on a command line.")
