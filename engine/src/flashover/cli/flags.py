"""Reads flags as people type them, and says what to use in place of one that does not exist."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from typer.core import TyperCommand

from flashover.spec.errors import SettingsError

_AUTOMATIC = "Leave it out:"
_VLLM_FLAGS = {
    "enable-auto-tool-choice tool-call-parser tool-parser-plugin": f"{_AUTOMATIC} tool calls are always parsed.",
    "reasoning-parser enable-reasoning": f"{_AUTOMATIC} thinking is always separated from the answer.",
    "trust-remote-code": f"{_AUTOMATIC} no code from a checkpoint is ever run.",
    "quantization load-format config-format": f"{_AUTOMATIC} the format is read from the checkpoint.",
    "enable-chunked-prefill no-enable-chunked-prefill long-prefill-token-threshold": (
        "Prompts are always read in chunks. --max-num-batched-tokens bounds a chunk."
    ),
    "speculative-config num-speculative-tokens speculative-model": (
        "The checkpoint's own MTP layer drafts by default. Use --speculative-tokens K, or 0 for none."
    ),
    "enable-expert-parallel": f"{_AUTOMATIC} the ranks of --tensor-parallel-size always hold whole experts.",
    "data-parallel-size data-parallel-size-local api-server-count": "Run a server for each replica.",
    "distributed-executor-backend headless": "For several hosts, use --nnodes, --node-rank and --master-addr.",
    "enforce-eager compilation-config cudagraph-capture-sizes max-cudagraph-capture-size": (
        f"{_AUTOMATIC} nothing is traced, and --cache-dir keeps the compiled kernels."
    ),
    "attention-backend moe-backend disable-custom-all-reduce async-scheduling no-async-scheduling block-size": (
        f"{_AUTOMATIC} it is settled for each card."
    ),
    "mamba-cache-dtype mamba-ssm-cache-dtype": f"{_AUTOMATIC} DeltaNet's state is always float32.",
    "calculate-kv-scales": f"{_AUTOMATIC} with --kv-cache-dtype int8, every key has its own scale.",
    "mamba-cache-mode prefix-caching-hash-algo": "Prefix reuse is on by default. --no-enable-prefix-caching ends it.",
    "num-gpu-blocks-override": "Use --kv-cache-memory-bytes.",
    "cpu-offload-gb": "Of the layers, only PLE leaves the cards. Use --ple-host-memory and --ple-device-memory.",
    "swap-space kv-offloading-size": "Use --snapshot-host-memory. An evicted sequence is recomputed.",
    "guided-decoding-backend structured-outputs-config": f"{_AUTOMATIC} response_format always works.",
    "limit-mm-per-prompt mm-processor-kwargs mm-encoder-tp-mode mm-processor-cache-gb skip-mm-profiling": (
        f"{_AUTOMATIC} only the language model is served."
    ),
    "rope-scaling rope-theta": "Set rope_parameters with --hf-overrides.",
    "generation-config override-generation-config": "Edit generation_config.json, or set the fields in each request.",
    "default-chat-template-kwargs": "Send chat_template_kwargs in each request, or use --chat-template.",
    "tokenizer tokenizer-mode": "The tokenizer is the tokenizer.json in MODEL.",
    "hf-token": "Set HF_TOKEN.",
    "seed": "Send a seed in each request.",
    "enable-lora lora-modules max-lora-rank": "Merge the adapter into the checkpoint first.",
    "ssl-keyfile ssl-certfile ssl-ca-certs allowed-origins root-path": "Put a reverse proxy in front of the server.",
    "disable-log-requests enable-log-requests disable-log-stats disable-uvicorn-access-log uvicorn-log-level": (
        f"{_AUTOMATIC} requests are never logged, and the figures are at /metrics."
    ),
    "enable-prompt-tokens-details": f"{_AUTOMATIC} cached tokens are always in usage.",
    "shutdown-timeout": "Use --drain-timeout.",
    "model": "Give the model first, without a flag: flashover serve MODEL.",
}
_ADVICE = {name: advice for names, advice in _VLLM_FLAGS.items() for name in names.split()}


def explain_unknown(name: str, known: Collection[str], dashes: str = "--") -> str:
    """The names come without their dashes."""
    if advice := _ADVICE.get(name.partition(".")[0]):
        return f"{dashes}{name} is vLLM's. {advice}"
    nearest = get_close_matches(name.lower(), known, 1, cutoff=0.5)
    remedy = f"Did you mean {dashes}{nearest[0]}?" if nearest else "--help lists them."
    return f"{dashes}{name} is not a setting. {remedy}"


def long_flags(command: Any) -> dict[str, Any]:
    """Return a command's options by each of their long names, without the dashes."""
    return {name[2:]: own for own in command.params for name in (*own.opts, *own.secondary_opts) if name[:2] == "--"}


class Command(TyperCommand):
    """Takes underscores for hyphens, as vLLM does, and names every unknown flag at once."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known, words, unknown = long_flags(self), [], []
        rest = iter(args)
        for word in rest:
            flag, equals, value = word.partition("=")
            name = flag[2:].replace("_", "-")
            if word == "--":
                words += [word, *rest]
            elif not word.startswith("--") or word == "--help":
                words.append(word)
            elif name in known:
                words.append(f"--{name}{equals}{value}")
                if not equals and not known[name].is_flag and (following := next(rest, None)) is not None:
                    words.append(following)
            else:
                unknown.append(explain_unknown(name, known))
        if sum(word.partition("=")[0] == "--config" for word in words) > 1:  # the first file's key would be lost
            unknown.append("--config is given twice. Put all the settings in one file.")
        if unknown:
            raise SettingsError("\n".join(unknown))
        return super().parse_args(ctx, words)
