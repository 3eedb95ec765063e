"""Every kernel that the runner's warm-up reaches is compiled at the real geometry, with no GPU, and then read."""

import hashlib
import json
import os
import re
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import torch
import triton

from flashover.checkpoint.opening import open_checkpoint
from flashover.kernels import gpu
from flashover.kernels.compile_cache import CompileCache
from flashover.kernels.hopper import sources as hopper
from flashover.kernels.v100 import sources as v100
from flashover.plan.sizes import workspace_bytes
from flashover.precompile.targets import CARDS
from tests import store

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ALL = "nvfp4,awq,fp8,bf16"
FILLS = {  # the type, the experts' formats, and the tensor-parallel widths
    "sm70": ("float16", ALL, 1, 2, 4, 8),
    "sm75": ("float16", ALL, 1, 2, 4, 8),
    "gfx90a": ("float16", ALL, 4),
    "gfx942": ("bfloat16", ALL, 1),
    "sm90": ("bfloat16", "nvfp4", 1),
    "sm86": ("float16", "awq,iq4_xs", 2),
}
ON_TENSOR_CORES = {"dense", "mix", "grouped_experts", "attend", "score", "within_chunks", "across_chunks"}
REPLACED = {"_mix", "_grouped", "_attend", "_score", "_within_chunks", "_across_chunks", "_step", "_try"}
ON_LARGE_CARDS = {"_unite", "_attend_together"}
WITH_WARPGROUPS = {"many_experts", "many_mix", "many_attend", "many_deltanet"}
STACKS = {"_place": 32}  # bytes that are no spill: the library's sine reduces large angles in an array
SUMS = {"_add_parts", "_sum_with_peers"}  # tests/comm compiles these


def cross_compile(job, architecture, *arguments):
    if architecture in ("sm70", "sm75"):
        skip_without_nvrtc(int(architecture[2:]))
    command = [sys.executable, "-m", "tests.precompile.cross_compile", job, architecture, *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout)


def skip_without_nvrtc(sm):
    """Only where torch's own GPU build decides the toolchain. Beside a CPU build, a missing NVRTC is a failure."""
    if torch.version.hip or (sm == 70 and torch.version.cuda and not torch.version.cuda.startswith("12")):
        pytest.skip("needs CUDA 12")


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """Two processes at a time fill one folder, for unlike cards. Return it, and a way to wait for one's entries."""
    folder = tmp_path_factory.mktemp("cache")
    pool = ThreadPoolExecutor(2)
    runs = {name: pool.submit(cross_compile, "fill", name, folder, *rest) for name, rest in FILLS.items()}

    def entries(architecture):
        compiled = runs[architecture].result()["compiled"]
        found = [each.entry for each in CompileCache(folder).entries() if each.entry]
        found = [entry for entry in found if entry.architecture == architecture]
        assert len(found) == compiled
        return found

    yield folder, entries
    pool.shutdown(cancel_futures=True)
    store.prune()


def file_of(entry, ending):
    return next((data for name, data in entry.files.items() if name.endswith(ending)), None)


def triton_shared_memory(entry):
    return json.loads(file_of(entry, ".json") or '{"shared": 0}')["shared"]


def dump(entry, flag, folder):
    binary, tool = file_of(entry, ".cubin"), triton.knobs.nvidia.cuobjdump

    def run():
        (path := folder / "kernel.cubin").write_bytes(binary)
        environment = os.environ | {"PATH": f"{Path(tool.path).parent}:{os.environ['PATH']}"}  # it calls nvdisasm
        printed = subprocess.run([tool.path, flag, path], env=environment, capture_output=True, check=True).stdout
        return zlib.compress(printed, 1)

    return zlib.decompress(store.remembered((tool.version, flag, hashlib.sha256(binary).digest()), run)).decode()


def triton_kernel_names():
    sources = (path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    return {name for text in sources for name in re.findall(r"launch\(\s*(_\w+)", text)} - SUMS


def cuda_kernel_names(kernel_set):
    return {path.stem for path in kernel_set.SOURCES.folder.glob("*.cu")}


@pytest.mark.parametrize("architecture", ["sm70", "sm75"])
def test_the_v100s_kernels_fit_and_use_the_tensor_cores(filled, architecture, tmp_path):
    entries, faults = filled[1](architecture), []
    for entry in entries:
        stack, shared = map(int, re.search(r"STACK:(\d+) SHARED:(\d+)", dump(entry, "-res-usage", tmp_path)).groups())
        if stack != STACKS.get(entry.name, 0):
            faults.append(f"{entry.name} spills {stack} bytes")
        if shared + triton_shared_memory(entry) > CARDS[architecture].shared_memory:
            faults.append(f"{entry.name} needs too much shared memory")
        if entry.name in ON_TENSOR_CORES and "HMMA" not in dump(entry, "-sass", tmp_path):
            faults.append(f"{entry.name} has no HMMA")
    assert faults == []
    in_cuda = cuda_kernel_names(v100)
    assert in_cuda > ON_TENSOR_CORES
    assert {entry.name for entry in entries} == triton_kernel_names() - REPLACED - ON_LARGE_CARDS | in_cuda


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "sm90", "sm86"])
def test_every_triton_kernel_fits_the_shared_memory(filled, architecture):
    entries = filled[1](architecture)
    assert [entry.name for entry in entries if triton_shared_memory(entry) > CARDS[architecture].shared_memory] == []
    own = cuda_kernel_names(hopper) | ON_LARGE_CARDS if architecture == "sm90" else set()
    replaced = {"_across_chunks"} if architecture == "sm90" else set()
    assert {entry.name for entry in entries} == triton_kernel_names() - ON_LARGE_CARDS - replaced | own


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942"])
def test_amds_kernels_have_waves_of_64(filled, architecture):
    for entry in filled[1](architecture):
        assert msgspec.msgpack.encode({".wavefront_size": 64})[1:] in file_of(entry, ".hsaco"), entry.name
        assert json.loads(file_of(entry, ".json"))["num_warps"] * 64 <= 1024, entry.name


ONE_KERNEL = """
import sys, torch
from flashover.checkpoint.opening import open_checkpoint
from flashover.kernels.compile_cache import CompileCache
from flashover.precompile.targets import compiling_kernels

kernels = compiling_kernels(sys.argv[1], open_checkpoint("demo").census, CompileCache(sys.argv[2]))
kernels.linear(*(torch.empty(rows, 256, dtype=torch.bfloat16, device="meta") for rows in (8, 64)))
"""


@pytest.mark.parametrize("architecture", ["sm121", "gfx1201"])
def test_the_newest_targets_are_known_to_triton(architecture, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", ONE_KERNEL, architecture, tmp_path], env=environment, check=True)
    (entry,) = (each.entry for each in CompileCache(tmp_path).entries())
    assert (entry.architecture, json.loads(file_of(entry, ".json"))["warp_size"]) == (architecture, 32)


def test_a_second_process_compiles_only_what_is_damaged(filled):
    folder, entries = filled
    entries("sm70")
    for listed in CompileCache(folder).entries():
        if listed.entry and listed.entry.architecture == "sm70" and listed.entry.name in ("_wait", "score"):
            listed.path.write_bytes(listed.path.read_bytes()[:-100])
    counts = cross_compile("refill", "sm70", folder, "float16", ALL, 4)
    assert counts["compiled"] == 2
    assert counts["reused"] > 50
    assert {"_wait", "score"} < {entry.name for entry in entries("sm70")}


@pytest.mark.parametrize(
    "architecture, kind, formats, drafts, savings",
    [
        ("sm70", "float16", ALL, 4, ""),
        ("sm90", "bfloat16", "nvfp4", 0, ""),
        ("sm90", "bfloat16", "nvfp4", 4, "int8"),
        ("gfx942", "bfloat16", "demo", 2, ""),
    ],
)
def test_no_step_needs_a_kernel_that_the_warm_up_missed(architecture, kind, formats, drafts, savings, tmp_path):
    found = cross_compile("surprise", architecture, tmp_path, kind, formats, drafts, savings)
    assert found["missed"] == found["on_host"] == []
    assert found["known"] > 50


@pytest.mark.parametrize("architecture, kind", [("sm70", "float16"), ("sm90", "bfloat16")])
def test_a_step_and_a_haul_stay_within_the_planned_workspace(architecture, kind, tmp_path):
    """The allocator's own waste is not counted."""
    found = cross_compile("peaks", architecture, tmp_path, kind, "nvfp4", 8192)
    planned = workspace_bytes(open_checkpoint("synthetic:nvfp4").config, 8192, kind)
    assert planned / 2 < found["haul"] <= found["step"] <= planned
    assert found["left"] == 0


def loops_with_products(entry, folder):
    """Yield the instructions of each innermost loop that has one of Hopper's products."""
    found = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(?:@\S+ )?(.*?) ?;", dump(entry, "-sass", folder))
    code = {int(address, 16): text for address, text in found}
    for end, text in code.items():
        if (jump := re.match(r"BRA.* 0x([0-9a-f]+)", text)) and (start := int(jump[1], 16)) < end:
            body = [code[address] for address in range(start, end, 16)]
            if any(text.startswith("HGMMA") for text in body):
                yield body


def overwrites_an_operand(loop):
    """Whether an instruction writes a register that a product may still be reading, in this turn or the next."""
    groups = [set()]  # the registers of each group of products in flight. The last group is still open
    for text in 2 * loop:
        if text.startswith("HGMMA"):
            if operand := re.match(r"\S+ R\d+, R(\d+),", text):
                groups[-1].update(range(int(operand[1]), int(operand[1]) + 4))
            groups += [set()] * ("gsb0" in text)
        elif text.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(text.split()[-1], 16) :]
        elif (written := re.match(r"\S+ R(\d+),", text)) and any(int(written[1]) in group for group in groups):
            return True
    return False


def test_a_product_s_registers_are_seen_to_be_overwritten():
    product, write = "HGMMA.64x8x16 R24, R8, gdesc[UR8], R24, gsb0", "HMUL2 R9, R2, R3"
    assert overwrites_an_operand([write, product, "WARPGROUP.DEPBAR.LE gsb0, 0x1"])
    assert not overwrites_an_operand([write, product, "WARPGROUP.DEPBAR.LE gsb0, 0x0"])


def test_no_product_on_hopper_has_its_operand_overwritten(filled, tmp_path):
    """A card shows this only now and then, as a few wrong rows."""
    names = REPLACED | ON_LARGE_CARDS | WITH_WARPGROUPS | {"_product", "_coarse_product"}
    products = (entry for entry in filled[1]("sm90") if entry.name in names)
    loops = [(entry.name, loop) for entry in products for loop in loops_with_products(entry, tmp_path)]
    assert {name for name, _ in loops} >= {"_grouped", "_product", "_attend_together"} | WITH_WARPGROUPS
    assert [name for name, loop in loops if overwrites_an_operand(loop)] == []


def test_the_assembler_lets_hoppers_products_overlap(filled, tmp_path):
    """Where they are short of registers, it waits after each product, or spills, and does not fail."""
    entries = [entry for entry in filled[1]("sm90") if entry.name in WITH_WARPGROUPS]
    assert {entry.name for entry in entries} == WITH_WARPGROUPS
    for entry in entries:
        code = dump(entry, "-sass", tmp_path)
        assert 0 < 4 * code.count("WARPGROUP.DEPBAR") <= code.count("HGMMA"), entry.name
        assert "STACK:0 " in dump(entry, "-res-usage", tmp_path), entry.name
