"""The blind test of `shardbench plan`, on workflow/experiments/blind.yaml.

Run `blind.py predict` and commit its file. Then run the experiment, and `blind.py score <report>`.
After any change to the formulas that follows a look at the results, the test needs new shapes.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from shardbench.results import Report

ROOT = Path(__file__).parent.parent
PREDICTIONS = ROOT / "benchmarks/blind_predictions.json"
PROBES = ROOT / "results/reference/writers"
MEASURED = {"predicted_step_seconds": "step_seconds", "predicted_device_bytes": "peak_device_bytes"}


def predict():
    plan = ["shardbench", "plan", ROOT / "workflow/experiments/blind.yaml", "--probes", PROBES]
    runs = json.loads(subprocess.check_output([*plan, "--json"]))
    keys = ("model", "engine", *MEASURED)
    kept = {run["run_id"]: {key: run[key] for key in keys} for run in runs if run["job"] == "train"}
    PREDICTIONS.write_text(json.dumps(kept, indent=2) + "\n")


def score(report):
    predictions = json.loads(PREDICTIONS.read_text())
    runs = Report(report).runs.set_index("run_id")
    for key, column in MEASURED.items():
        errors = []
        for run_id, predicted in predictions.items():
            run = runs.loc[run_id]
            if run["status"] != "ok":
                sys.exit(f"{run_id} is {run['status']}, and every run counts")
            errors.append(predicted[key] / run[column] - 1)
            name = f"{run_id} {run['model']}, {run['engine']}"
            print(f"{name}: measured {run[column]:.4g}, error {errors[-1]:+.1%}")
        sizes = list(map(abs, errors))
        print(f"RESULT {column}: {median(sizes):.1%} at the median, {max(sizes):.1%} at worst")


if __name__ == "__main__":
    {"predict": predict, "score": score}[sys.argv[1]](*sys.argv[2:])
