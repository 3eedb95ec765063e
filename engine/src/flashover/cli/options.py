"""The arguments of every command that starts an engine."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any

import typer

from flashover.cli.config import ConfigFile
from flashover.spec.errors import SettingsError
from flashover.spec.settings import Settings, parse_size

_PANEL = "Engine"


def _option(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=_PANEL, **more)


def _count(text: str) -> int:
    """As in vLLM, a small letter is a power of 1,000 and a capital is a power of 1,024."""
    if not (match := re.fullmatch(r"([0-9]{1,19})|([0-9]{1,19}(?:\.[0-9]+)?)([kmgKMG])", str(text).strip())):
        raise typer.BadParameter(f"{text!r} is not a count. Write it like 32768, 32K (times 1,024) or 32k (1,000).")
    whole, number, unit = match.groups()
    return int(whole or Decimal(number) * (1024 if unit.isupper() else 1000) ** ("kmg".index(unit.lower()) + 1))


def read_size(text: str) -> int:
    try:
        return parse_size(str(text))
    except SettingsError as error:
        raise typer.BadParameter(str(error)) from None


def _numbers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *[0-9]{1,9} *(, *[0-9]{1,9} *)*", text):
        raise typer.BadParameter(f"{text!r} is not a list of whole numbers. Give one for each stage, as in 2,1.")
    return tuple(map(int, text.split(",")))


def _widths(text: str) -> int | tuple[int, ...]:
    widths = _numbers(text)
    return widths if len(widths) > 1 else widths[0]


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder, a Hugging Face name, demo, or synthetic:FORMAT.")
]
Device = Annotated[str, _option("auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, _option("Of the activations: auto, bfloat16, float16 or float32.")]
DenseDtype = Annotated[str, _option("auto, or int8 to round the dense weights as they load.")]
KvCacheDtype = Annotated[str, _option("auto, or int8 to round attention's keys and values.")]
MaxModelLen = Annotated[int | None, _option("The longest prompt plus answer.", parser=_count, metavar="TOKENS")]
MaxNumSeqs = Annotated[int | None, _option("The most sequences that run at once.")]
MaxNumBatchedTokens = Annotated[int | None, _option("The most tokens in one step.", parser=_count, metavar="TOKENS")]
GpuMemoryUtilization = Annotated[float | None, _option("The share of the card's memory to use.")]
KvCacheMemoryBytes = Annotated[int | None, _option("Memory for attention keys.", parser=read_size, metavar="SIZE")]
TensorParallelSize = Annotated[
    Any,  # here and below, typer would take a tuple for several words
    _option("Ranks in every stage, or in each: 2,1.", "--tensor-parallel-size", "-tp", parser=_widths, metavar="N"),
]
PipelineParallelSize = Annotated[int | None, _option("The number of stages.", "--pipeline-parallel-size", "-pp")]
StageLayers = Annotated[Any, _option("Layers in each stage: 20,28.", parser=_numbers, metavar="N,N")]
PleHostMemory = Annotated[int | None, _option("Pinned memory for the PLE table.", parser=read_size, metavar="SIZE")]
PleDeviceMemory = Annotated[int | None, _option("GPU memory for the PLE table.", parser=read_size, metavar="SIZE")]
SpeculativeTokens = Annotated[int | None, _option("The most drafts in a round. 0 turns speculation off.", metavar="K")]
DraftVocabulary = Annotated[
    int | None, _option("Draft among this many common tokens, and those in use.", parser=_count, metavar="TOKENS")
]
EnablePrefixCaching = Annotated[bool, _option("Reuse the work on a prompt's beginning.")]
SnapshotHostMemory = Annotated[int | None, _option("Host memory for prefix reuse.", parser=read_size, metavar="SIZE")]
KernelSet = Annotated[str, _option("auto, or v100 to run the V100's kernels on a newer card.")]
CacheDir = Annotated[str | None, _option("Where compiled kernels are kept.", metavar="DIR")]
HfOverrides = Annotated[str | None, _option("Changes to config.json, as a JSON object.", metavar="JSON")]
LanguageModelOnly = Annotated[bool, typer.Option("--language-model-only", help="Always on.", rich_help_panel=_PANEL)]

_FLAGS = {
    "model": Model,
    "device": Device,
    "dtype": Dtype,
    "dense_dtype": DenseDtype,
    "kv_cache_dtype": KvCacheDtype,
    "max_model_len": MaxModelLen,
    "max_num_seqs": MaxNumSeqs,
    "max_num_batched_tokens": MaxNumBatchedTokens,
    "gpu_memory_utilization": GpuMemoryUtilization,
    "kv_cache_memory_bytes": KvCacheMemoryBytes,
    "tensor_parallel_size": TensorParallelSize,
    "pipeline_parallel_size": PipelineParallelSize,
    "stage_layers": StageLayers,
    "ple_host_memory": PleHostMemory,
    "ple_device_memory": PleDeviceMemory,
    "speculative_tokens": SpeculativeTokens,
    "draft_vocabulary": DraftVocabulary,
    "enable_prefix_caching": EnablePrefixCaching,
    "snapshot_host_memory": SnapshotHostMemory,
    "kernels": KernelSet,
    "cache_dir": CacheDir,
}


def takes_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a `Settings`, with a flag for each of its fields, and `--config`."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    flags = [
        inspect.Parameter(name, keyword, default=getattr(Settings, name), annotation=_FLAGS[name]) for name in _FLAGS
    ]
    flags += [own.replace(kind=keyword) for own in list(inspect.signature(command).parameters.values())[1:]]
    flags.append(inspect.Parameter("config", keyword, default=None, annotation=ConfigFile))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        del values["config"]
        settings = Settings(**{name: values.pop(name) for name in _FLAGS})
        command(settings, **values)

    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def read_overrides(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    example = """as in --hf-overrides '{"num_hidden_layers": 8}'"""
    try:
        overrides = json.loads(text)
    except ValueError as error:
        raise SettingsError(f"--hf-overrides is not valid JSON ({error}). Give an object, {example}.") from None
    if not isinstance(overrides, dict):
        raise SettingsError(f"--hf-overrides must be a JSON object, {example}.")
    return overrides
