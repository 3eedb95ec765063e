import json
import subprocess
from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch

from flashover.kernels.gpu.card import Card
from flashover.kernels.gpu.kernel_set import triton_kernels
from flashover.kernels.kernel_set import Kernels
from flashover.selftest import generation, host, run
from flashover.selftest.kernels import check_kernels
from flashover.spec.settings import Settings
from tests.kernels.cases import CONFIG, DEVICE, GPU
from tests.launch.running import FLASHOVER

STEPS = {"decode": (1, 1, True), "rounds": (2, 3, True), "prefill": (1, 9, False)}


def failures(kernels, dtype=torch.float16):
    return {each.name: each.detail for each in check_kernels(kernels, CONFIG, DEVICE, dtype, STEPS) if not each.ok}


@pytest.mark.slow
def test_the_real_kernels_pass():
    card = Card.of(DEVICE) if GPU else Card(processors=4, shared_memory=1 << 17, tensor_cores=True)
    assert failures(triton_kernels(card)) == {}


IN_THE_GENERATION = {"request_rows", "admit_experts", "await_records", "move_records"}


# The experts' own case is what checks their arrangement.
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({each.name for each in fields(Kernels)} - IN_THE_GENERATION - {"arrange_experts"})
)
def test_a_fault_in_any_kernel_is_found_and_named(name):
    def faulty(*arguments):
        result = getattr(Kernels(), name)(*arguments)
        changed = arguments[-1 if name == "run_experts" else 0] if result is None else result
        changed = changed.weights if name == "route" else changed[0] if isinstance(changed, tuple) else changed
        changed = changed.memories if name == "keep_deltanet" else changed
        changed[-1] += 1 + changed[-1]
        return result

    assert any(name in each for each in failures(replace(Kernels(), **{name: faulty})))


def test_nan_and_exceptions_fail_their_kernel_alone():
    def refuse(*_):
        raise RuntimeError("no kernel image is available")

    found = failures(replace(Kernels(), linear=lambda x, weight: x @ weight.T * torch.nan, attend=refuse))
    names = "attend", "attend, int8", "linear", *(f"linear, {x}" for x in ("int8", "Q8_0", "MXFP4", "Q5_1", "fp8"))
    assert set(found) == {f"{name}: {step}" for name in names for step in STEPS}
    assert found["attend: rounds"] == "RuntimeError: no kernel image is available"


@pytest.mark.parametrize(
    "driver, cuda, ok, remedy",
    [
        (None, None, True, "If this machine has a GPU"),
        (None, "12.8", False, "--gpus all"),
        ("580.95.05", None, False, "Install a build of torch"),
        ("535.104.05", "13.0", False, "Install driver 580 or later"),
        ("595.10", "12.8", False, "A V100 needs driver 580 or earlier"),
    ],
)
def test_a_driver_that_gives_no_card_has_a_remedy(tmp_path, monkeypatch, driver, cuda, ok, remedy):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", None)
    if driver:
        (folder := tmp_path / "proc/driver/nvidia").mkdir(parents=True)
        (folder / "version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue Sep 23 2025\n")
    finding = host.check_driver(tmp_path)
    assert (finding.ok, remedy in finding.remedy, (driver or "no GPU driver") in finding.detail) == (ok, True, True)


@pytest.mark.parametrize(
    "card, built, ok",
    [((7, 0), "sm_75 sm_90 compute_90", False), ((7, 0), "sm_70", True), ((8, 9), "sm_86", True),
     ((12, 0), "sm_90", False), ((12, 0), "compute_90", True)],
)  # fmt: skip
def test_torch_must_have_the_cards_architecture(monkeypatch, card, built, ok):
    properties = SimpleNamespace(name="A card", major=card[0], minor=card[1], total_memory=1 << 35)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.version, "hip", None)
    finding = host.check_architecture(0)
    assert (finding.ok, "torch==2.10.0" in finding.remedy) == (ok, card == (7, 0) and not ok)


def test_only_several_cards_need_shared_memory(tmp_path):
    assert host.check_shared_memory(1, tmp_path).ok
    assert "--shm-size" in host.check_shared_memory(2, tmp_path).remedy


@pytest.mark.slow
def test_a_card_that_cannot_be_opened_is_reported_from_its_process():
    (finding,) = run.in_a_process(Settings(device="cuda:99"))
    assert (finding.subject, finding.ok, "Check the driver" in finding.detail) == ("cuda:99", False, True)


@pytest.mark.slow
def test_another_answer_than_the_references_fails():
    finding = generation.check_generation(Settings(device="cpu"), ["something else"])
    assert not finding.ok
    assert "The sum is 85." in finding.detail and finding.detail.count("Your password is 4821.") == 2


@pytest.mark.slow
def test_the_command_passes_on_this_machine(tmp_path):
    done = subprocess.run([*FLASHOVER, "selftest", "--json", "--cache-dir", tmp_path], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert [check for check in report["checks"] if not check["ok"]] == []
    assert (done.returncode, report["ok"], report["checks"][-1]["name"]) == (0, True, "generation")
