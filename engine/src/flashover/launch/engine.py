"""The engine, for Python programs."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self, overload

from flashover.checkpoint.config.overrides import Overrides
from flashover.frontend.conversation import Conversation, Objects
from flashover.frontend.frontend import Prompt, is_batch
from flashover.frontend.generation import Generation
from flashover.frontend.output import Output, join
from flashover.frontend.params import SamplingParams
from flashover.launch.boot import boot
from flashover.launch.leader import Leader
from flashover.spec.errors import InvalidRequest
from flashover.spec.settings import Settings, declarations
from flashover.wire.reports import Report, ReportRequest, Trace
from flashover.wire.startup import NOTHING_IMPOSED
from flashover.wire.steps import Limits

Params = SamplingParams | Sequence[SamplingParams] | None


def _stream(generation: Generation) -> Generator[Output]:
    generation.compile()
    return generation.stream()


class Engine:
    """A model, loaded in child processes that end with `close` or with the program.

    Any number of threads may call it at once, and their requests share batches. The arguments mean what the flags of
    `flashover serve` mean.
    """

    _imposed = NOTHING_IMPOSED  # the benchmark has its own

    def __init__(
        self,
        model: str | os.PathLike[str] = "demo",
        *,
        device: str = "auto",
        dtype: str = "auto",
        dense_dtype: str = "auto",
        kv_cache_dtype: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        kv_cache_memory_bytes: int | str | None = None,
        tensor_parallel_size: int | tuple[int, ...] | None = None,
        pipeline_parallel_size: int | None = None,
        stage_layers: tuple[int, ...] | None = None,
        ple_host_memory: int | str | None = None,
        ple_device_memory: int | str | None = None,
        expert_device_memory: int | str | None = None,
        expert_host_memory: int | str | None = None,
        speculative_tokens: int | None = None,
        draft_vocabulary: int | None = None,
        enable_prefix_caching: bool = True,
        snapshot_host_memory: int | str | None = None,
        prefix_cache_dir: str | os.PathLike[str] | None = None,
        prefix_cache_size: int | str | None = None,
        kernels: str = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        hf_overrides: Overrides = None,
        chat_template: str | None = None,
        language_model_only: bool = False,
        max_image_tokens: int | None = None,
        limit_mm_per_prompt: dict[str, Any] | None = None,
        allowed_media_domains: Sequence[str] = (),
    ) -> None:
        given = locals()
        settings = Settings(**{name: given[name] for name in declarations(Settings)})
        self._leader = Leader(imposed=self._imposed)
        try:
            self._frontend = boot(self._leader, settings, hf_overrides, chat_template)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the processes and free the device. Open requests raise `EngineError`."""
        self._leader.close()

    @property
    def limits(self) -> Limits:
        return self._frontend.limits

    @overload
    def generate(self, prompts: Prompt, sampling_params: Params = None) -> Output: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Sequence[Prompt], sampling_params: Params = None) -> list[Output]: ...
    def generate(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> Output | list[Output]:
        """Continue a prompt, given as text or as token ids. A list of prompts gives a list of outputs."""
        generation = self._complete(prompts, sampling_params)
        outputs = join(generation.stream(), len(generation.choices))
        return outputs if is_batch(prompts) else outputs[0]

    def stream(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> Generator[Output]:
        """Yield what is new in each answer as each step ends. Closing or dropping the stream aborts the rest."""
        return _stream(self._complete(prompts, sampling_params))

    def chat(
        self,
        messages: Objects,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Objects | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Output:
        """Answer a conversation. Messages, tools and the choice of tool have OpenAI's form."""
        pieces = self.stream_chat(
            messages, sampling_params, tools=tools, tool_choice=tool_choice, chat_template_kwargs=chat_template_kwargs
        )
        return join(pieces, 1)[0]

    def stream_chat(
        self,
        messages: Objects,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Objects | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Output]:
        """`chat`, as a stream."""
        if not isinstance(sampling_params, SamplingParams | None):
            raise InvalidRequest(f"sampling_params is a {type(sampling_params).__name__}. Give one SamplingParams.")
        conversation = Conversation(messages, tools, tool_choice, variables=chat_template_kwargs or {})
        return _stream(self._frontend.chat(conversation, sampling_params or SamplingParams()))

    def _complete(self, prompts: Any, params: Params) -> Generation:
        batch = prompts if is_batch(prompts) else [prompts]
        if not isinstance(params, Sequence):
            params = [params or SamplingParams()] * len(batch)
        if len(params) != len(batch) or not all(isinstance(own, SamplingParams) for own in params):
            raise InvalidRequest(f"Give one SamplingParams, or a list with one for each prompt ({len(batch)} here).")
        return self._frontend.complete(batch, params)

    def _report(self, ceilings: bool = False, trace: Trace | None = None, steady: bool = False) -> Report:
        return self._leader.client.report(ReportRequest(ceilings, trace, steady))
