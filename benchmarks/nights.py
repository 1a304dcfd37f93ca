"""Measures a baseline and 20 healthy nights, which `compare` must pass, and five planted faults,
which it must fail. A sleep sets the step's time, so this tests the gate and not the machine.

With a number of seconds as its argument, it starts no night after those, and goes on next time.
"""

import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

from support.nightly import MODEL
from support.workflow import SHARDBENCH, call

HEALTHY = [f"healthy-{night}" for night in range(1, 21)]
# The check that each fault must fail, and its verdict.
FAULTS = {
    "stall": ("mean step, s", "REGRESSION"),
    "slow": ("step, s", "REGRESSION"),
    "wrong": ("loss", "WRONG"),
    "missing": ("status", "MISSING"),
    "stale": ("started", "STALE"),
}
EXPERIMENT = """
defaults: {model: "py:model.py:build", engine: fsdp2, device: cpu, seq_len: 16, steps: 22}
studies:
  train: {}
"""
FURTHER_STUDY = "  longer: {set: {seq_len: 32}}\n"


def measure(night):
    Path("nightly.yaml").write_text(EXPERIMENT + FURTHER_STUDY * (night == "two-cells"))
    fresh = [] if night == "stale" else ["--fresh"]
    call(SHARDBENCH, "run", "nightly.yaml", *fresh, "--deadline=10m", FAULT=night)
    shutil.copytree("results/reports/nightly", f"nights/{night}")


def failures(night):
    before = {"missing": "two-cells", "stale": "missing"}.get(night, "baseline")
    command = [SHARDBENCH, "compare", f"nights/{before}", f"nights/{night}", "--json=gate.json"]
    code = subprocess.run(command, check=False).returncode
    checks = json.loads(Path("gate.json").read_text())["checks"]
    failed = [(check["measure"], check["verdict"]) for check in checks if not check["passed"]]
    assert code == bool(failed)
    return failed


if __name__ == "__main__":
    end = time.monotonic() + float(sys.argv[1] if sys.argv[1:] else math.inf)
    Path("model.py").write_text(MODEL)
    nights = ["baseline", *HEALTHY, "stall", "slow", "wrong", "two-cells", "missing", "stale"]
    for night in nights:
        if not Path("nights", night).exists():
            if time.monotonic() > end:
                sys.exit("Nights are left. Repeat the command")
            measure(night)
    call(SHARDBENCH, "history", "history", *(f"nights/{night}" for night in nights))

    passed = sum(not failures(night) for night in HEALTHY)
    found = {fault: failures(fault) for fault in FAULTS}
    print(f"RESULT {passed} of {len(HEALTHY)} healthy nights pass")
    for fault, failed in found.items():
        print(f"RESULT {fault} fails {failed}")
    assert passed == len(HEALTHY)
    assert all(FAULTS[fault] in failed for fault, failed in found.items())
