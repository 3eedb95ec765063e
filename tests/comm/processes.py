"""Runs a module of this folder once for each rank."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_processes(module, count, job, folder):
    """Return each rank's results, which are the lines of JSON that it printed after `result`."""
    processes, job = [], json.dumps(job | {"folder": str(folder)})
    try:
        for rank in range(count):
            with open(folder / f"log{rank}", "w") as log:
                command = [sys.executable, "-m", f"tests.comm.{module}", str(rank), job]
                environment = os.environ | {"OMP_NUM_THREADS": "1"}
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log))
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    logs = [(folder / f"log{rank}").read_text() for rank in range(count)]
    assert not any(statuses), "\n".join(log[-2000:] for log in logs)
    return [[json.loads(line[7:]) for line in log.splitlines() if line.startswith("result ")] for log in logs]
