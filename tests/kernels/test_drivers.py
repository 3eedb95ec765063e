"""What the kernel sets ask of NVIDIA's and AMD's drivers, with stand-ins for both."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from flashover.kernels.peers import Peers
from flashover.kernels.select import kernels_for
from flashover.offload import pinned
from flashover.offload.mailbox import Mailbox
from flashover.offload.pinned import HostMemory, map_bytes
from flashover.offload.table import HostTable
from flashover.spec.errors import SettingsError
from flashover.spec.formats import TableShape
from flashover.wire.ple import ASKED, FileTable, Hashing
from tests.kernels.cases import GPU, REAL

pytestmark = pytest.mark.skipif(GPU, reason="the real driver is here")

LIBCUDA = r"""
#include <stdio.h>
#include <string.h>
static int load(long* module, const char* image) { *module = 11; printf("load %.3s\n", image + 1); return 0; }
static int find(long* function, long module, const char* name) {
  *function = 12, printf("find %ld %s\n", module, name);
  return 0;
}
struct Config { int x, y, z, i, j, k, shared; long stream; void* attributes; int count; };
static int launch(struct Config* c, long function, void** p, void** extra) {
  printf("launch %ld (%d %d %d) (%d %d %d) ", function, c->x, c->y, c->z, c->i, c->j, c->k);
  printf("%d %ld %d:", c->shared, c->stream, c->count + (extra != 0));
  for (int n = 0; n < 11; ++n) printf(" %ld", n < 6 ? *(long*)p[n] : *(int*)p[n]);
  printf("\n"), fflush(stdout);
  return *(int*)p[6] == 3 ? 701 : 0;
}
int cuGetProcAddress_v2(const char* name, void** found, int version, long flags, void* status) {
  *found = !strcmp(name, "cuModuleLoadData") ? (void*)load : !strcmp(name, "cuModuleGetFunction") ? (void*)find
         : !strcmp(name, "cuLaunchKernelEx") ? (void*)launch : 0;
  return 0;
}
"""
LAUNCHES = """
from types import SimpleNamespace
from unittest import mock
import torch
from flashover.kernels.select import kernels_for
from flashover.checkpoint.opening import open_checkpoint

card = SimpleNamespace(major=7, minor=5, multi_processor_count=72, shared_memory_per_block_optin=65536)
torch.cuda.get_device_properties = lambda _: card
torch.cuda.current_stream = lambda: mock.Mock(cuda_stream=1 << 40)
kernels = kernels_for(torch.device("cuda"), open_checkpoint("demo").census)
x, weight, out = (torch.zeros(shape, dtype=torch.float16) for shape in ((2, 136), (40, 136), (2, 40)))
print(x.data_ptr(), weight.data_ptr(), 0, 0, 0, out.data_ptr(), flush=True)
kernels.linear(x, weight, out)
kernels.linear(x, weight, out)
kernels.linear(torch.cat((x, x[:1])), weight)
"""


@pytest.mark.slow
def test_a_launch_reaches_the_driver_through_cuda_bindings(tmp_path):
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=LIBCUDA.encode(), check=True
    )
    environment = os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    run = subprocess.run([sys.executable, "-c", LAUNCHES], env=environment, capture_output=True, text=True)
    assert "EngineError: CUDA answered CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" in run.stderr
    addresses, *calls, _ = run.stdout.splitlines()
    launch = f"launch 12 (2 1 1) (64 1 1) 0 {1 << 40} 0: {addresses} 2 40 40 136 256"
    assert calls == ["load ELF", "find 11 dense", launch, launch]


@pytest.fixture
def rocm(monkeypatch):
    """torch's ROCm build has fewer properties, and no module of CUDA's can be imported beside it."""
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=104))
    monkeypatch.delitem(sys.modules, "flashover.kernels.cuda.nvrtc", raising=False)
    for name in ("cuda", "cuda.bindings", "nvidia"):
        monkeypatch.setitem(sys.modules, name, None)


def test_rocm_gets_the_triton_kernels_and_imports_nothing_of_cuda(rocm):
    (card,) = kernels_for(torch.device("cuda"), REAL).attend.args
    assert card.tensor_cores and not (card.ptx or card.fp8 or card.chains)
    with pytest.raises(SettingsError, match="need NVRTC"):
        __import__("flashover.kernels.cuda.nvrtc")


@pytest.mark.parametrize("hip, call", [("7.0", "hipHostGetDevicePointer"), (None, "cuMemHostGetDevicePointer_v2")])
def test_the_driver_is_asked_where_the_device_sees_pinned_memory(hip, call, rocm, monkeypatch):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p, ctypes.c_uint)
    def translate(found, host, flags):
        found[0] = host + (1 << 50)
        return flags

    monkeypatch.setattr(torch.cuda, "cudart", lambda: mock.Mock(cudaHostRegister=lambda *_: 0))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(**{call: translate}))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(pinned, "_unpin", lambda *_: None)
    data = map_bytes(4096)
    assert HostMemory(data, torch.device("cuda")).pin() == data.data_ptr() + (1 << 50)


def test_kernels_get_only_the_devices_addresses(monkeypatch):
    monkeypatch.setattr(HostMemory, "pin", lambda memory: memory.data.data_ptr() + (1 << 50))
    table = HostTable(TableShape(4, 16, "float16"), torch.device("cpu"))
    table.load(lambda _: 1.0)
    table.attach(
        mailbox := Mailbox(FileTable(0, 32, 0, 8, Hashing([], [1, 1], [], 0), []), torch.device("cpu"), Future())
    )
    seen = [int(each) - (1 << 50) for each in (table.address, table.tiers[3], *mailbox.addresses[::4])]
    parts = mailbox.exchange.rows, mailbox.exchange.header[ASKED:], mailbox.exchange.ids
    assert seen == [table.rows.data_ptr(), *(part.ctypes.data for part in parts)]
    peers = Peers(0, 2, 128, torch.device("cpu"))
    peers.connect([0, 0])
    assert int(peers.addresses[-1]) - (1 << 50) == peers._alarm.data_ptr()
