import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from flashover.launch.hangs import Stalls, Vitals
from flashover.runner.effort import Jobs
from flashover.wire import health
from flashover.wire.health import SILENCE, Clock, Effort
from tests.launch.running import eventually


def busy(rank, finished=5, patience=10, advanced=False, waiting=False):
    return Effort(rank, finished, patience, advanced, waiting)


@pytest.mark.parametrize(
    "efforts, culprit",
    [
        pytest.param([(0, busy(0, patience=0))], None, id="idle"),
        pytest.param([(0, busy(0, patience=0)), (15, busy(0))], None, id="idle time does not count"),
        pytest.param([(0, busy(0)), (19, busy(0))], (0, 10), id="stuck"),
        pytest.param([(0, busy(0)), (15, busy(1, advanced=True))], None, id="another stage works"),
        pytest.param([(0, busy(0, patience=26)), (0, busy(1))], None, id="a large step on a GPU"),
        pytest.param([(0, busy(0, waiting=True)), (0, busy(1))], (1, 10), id="not the rank that waits"),
        pytest.param([(0, busy(0, finished=6)), (0, busy(1, waiting=True))], (1, 10), id="the rank furthest behind"),
    ],
)
def test_who_holds_up_the_engine_after_20_seconds(efforts, culprit):
    stalls = Stalls()
    for now, effort in efforts:
        stalls.record(effort, now)
    assert stalls.culprit(20) == culprit


def test_a_read_from_disk_excuses_a_stall():
    stalls = Stalls()
    stalls.record(busy(0), 0)
    stalls.advance(15)
    assert (stalls.culprit(20), stalls.culprit(26)) == (None, (0, 10))


def test_the_watcher_s_own_pause_is_not_counted(monkeypatch):
    clock, later = Clock(), time.monotonic() + 3600
    monkeypatch.setattr(health.time, "monotonic", lambda: later)
    assert clock.tick() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("call, hung", [("sum(range(10**14))", False), ("ctypes.PyDLL(None).sleep(600)", True)])
def test_a_process_without_a_pulse_lives_while_it_computes(call, hung):
    command = [sys.executable, "-c", f"import ctypes; print(flush=True); {call}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            if hung:
                eventually(lambda: not Vitals(process.pid, 0).works_in_silence(3, loading=False))
            vitals = Vitals(process.pid, 0)
            for now in range(int(SILENCE) + 2):
                vitals.works_in_silence(now, loading=False)
            assert vitals.hung(now) == hung
        finally:
            process.kill()


@pytest.mark.parametrize("gpu, patience", [(False, 10), (True, pytest.approx(8000 / 700))])
def test_cpu_time_is_progress_only_on_a_cpu(gpu, patience):
    jobs = Jobs(0, gpu, linked=False)
    jobs.finish()
    jobs.begin(8000)
    assert jobs.effort().advanced
    sum(range(10**6))
    assert jobs.effort() == Effort(0, 1, patience, advanced=not gpu, waiting=False)


def test_compiling_a_kernel_is_progress():
    inside, done = threading.Event(), threading.Event()
    module = {"__name__": "triton.compiler.compiler", "inside": inside, "done": done}
    exec("def compile(): inside.set(); done.wait()", module)
    with ThreadPoolExecutor(1) as pool:
        jobs = pool.submit(Jobs, 0, gpu=True, linked=False).result()
        jobs.finish()
        jobs.effort()
        pool.submit(module["compile"])
        inside.wait()
        effort = jobs.effort()
        done.set()
    assert effort.advanced
