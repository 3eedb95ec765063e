"""Compiles programs with NVRTC, which needs no GPU, and launches them through the driver."""

from typing import Any

import torch

from flashover.kernels.compile_cache import CompileCache, Entry
from flashover.kernels.cuda.program import Argument, Program, headers, parameters
from flashover.spec.errors import EngineError, SettingsError
from flashover.wire.activity import COMPILING

try:
    from cuda.bindings import driver, nvrtc  # type: ignore[import-untyped, import-not-found]
except ImportError as error:
    raise SettingsError(
        f"This card's kernels need NVRTC, which a CUDA build of torch brings ({error}). Install one, or run "
        "`pip install 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12`."
    ) from None


class Compiler:
    def __init__(self, sm: int, cache: CompileCache | None) -> None:
        self._sm, self._cache = sm, cache
        self._binaries: dict[Program, bytes] = {}
        self._toolchain = "NVRTC {}.{}".format(*_checked(nvrtc.nvrtcVersion()))
        if sm not in _checked(nvrtc.nvrtcGetSupportedArchs())[0]:
            raise SettingsError(
                f"{self._toolchain} cannot compile for sm_{sm}. The V100 needs CUDA 12: install torch==2.10.0."
            )
        target = "sm_90a" if sm == 90 else f"sm_{sm}"  # with the instructions that only Hopper has
        self._options = [
            f"--gpu-architecture={target}".encode(),
            b"--std=c++17",
            b"--device-as-default-execution-space",
        ]

    def binary(self, program: Program) -> bytes:
        if program not in self._binaries:
            source = program.source()
            key = repr((self._toolchain, self._options, headers(program.sources), source))
            entry = self._cache.get(key) if self._cache else None
            if entry is None:
                with COMPILING:
                    files = {"kernel.cubin": self._compile(program, source)}
                entry = Entry(program.name, f"sm{self._sm}", self._toolchain, files)
                if self._cache:
                    self._cache.put(key, entry)
            self._binaries[program] = entry.files["kernel.cubin"]
        return self._binaries[program]

    def _compile(self, program: Program, source: str) -> bytes:
        included = headers(program.sources)
        names, texts = ([text.encode() for text in column] for column in (included, included.values()))
        (unit,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), program.name.encode(), len(names), texts, names))
        try:
            if nvrtc.nvrtcCompileProgram(unit, len(self._options), self._options)[0]:
                log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(unit)))
                _checked(nvrtc.nvrtcGetProgramLog(unit, log))
                raise EngineError(f"{self._toolchain} could not compile {program}:\n{log[:-1].decode()}")
            binary = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(unit)))
            _checked(nvrtc.nvrtcGetCUBIN(unit, binary))
            return bytes(binary)
        finally:
            nvrtc.nvrtcDestroyProgram(unit)


class Launcher:
    """For the current device. A program's first launch loads it, and so must come before any graph's capture of it.

    Kernels that start `early` must call `begin`, as those in Triton do.
    """

    def __init__(self, compiler: Compiler, early: bool) -> None:
        self._compiler, self._early = compiler, early
        self._loaded: dict[Program, tuple[Any, Any]] = {}

    def __call__(self, program: Program, grid: tuple[int, ...], *arguments: Argument) -> None:
        if (loaded := self._loaded.get(program)) is None:
            loaded = self._loaded[program] = self._load(program)
        function, config = loaded
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.hStream = torch.cuda.current_stream().cuda_stream
        _checked(driver.cuLaunchKernelEx(config, function, parameters(arguments), 0))

    def _load(self, program: Program) -> tuple[Any, Any]:
        torch.cuda.current_stream().synchronize()  # makes torch's context current in this thread
        (module,) = _checked(driver.cuModuleLoadData(self._compiler.binary(program)))
        (function,) = _checked(driver.cuModuleGetFunction(module, program.name.encode()))
        config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = program.threads, 1, 1
        if shared := dict(program.constants).get("SHARED"):
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, shared))
            config.sharedMemBytes = shared
        if self._early:
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        return function, config


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise EngineError(f"CUDA answered {result[0].name}. Run `flashover selftest`, and report what it prints.")
    return result[1:]
