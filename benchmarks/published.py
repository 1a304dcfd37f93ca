"""`shardbench plan`, from a description alone, beside two published tables of runs on many H100s.

    published.py predict FOLDER     writes published_predictions.json: commit that first
    published.py score FOLDER       scores that file, and then today's formulas
    published.py rehearse FOLDER    on an H100: rehearses one job on 8 to 512 GPUs, and scores that

FOLDER has llm-foundry-h100.csv and playbook-h100.csv, which docs/figures.md describes. Other
software ran those rows, so each model gets one factor, and the trends are scored.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from shardbench.results import Report

PREDICTIONS = Path(__file__).with_name("published_predictions.json")
# Both ran eager PyTorch with FlashAttention 2. Neither page gives its network.
DEFAULTS = {"engine": "fsdp2", "tuned": False, "compile": False, "attention": "flash"}
DEFAULTS |= {"device": "cuda", "precision": "bf16", "ranks_per_node": 8}
CLUSTER = {"gpu": "H100", "network_gbit": 3200}
LLAMAS = {
    "1B": {"layers": 16, "hidden": 2048, "mlp": 8192, "tied": True},
    "8B": {"layers": 32, "hidden": 4096, "mlp": 14336, "tied": False},
}


def llm_foundry(row):
    """FSDP2 always reshards, so rows without `reshard` are given one gather too many."""
    sizes = {name: row[name] for name in ("layers", "hidden", "heads", "vocab")}
    own = {name: row[name] for name in ("seq_len", "micro_batch", "accumulation", "recompute")}
    return own | {"model": {"arch": "gpt2", **sizes}, "nodes": row["gpus"] // 8}


def playbook(row):
    names = ("nodes", "replicas", "tensor_parallel", "micro_batch", "accumulation")
    model = {"arch": "llama", "heads": 32, "vocab": 131072, **LLAMAS[row["model"]]}
    return {name: row[name] for name in names} | {"model": model, "seq_len": 4096}


TABLES = {"llm-foundry-h100": llm_foundry, "playbook-h100": playbook}


def predictions(folder):
    """For each row, the tokens a second of a GPU: the least to expect, the likely and the most."""
    found = {}
    for name, settings in TABLES.items():
        rows = pd.read_csv(folder / f"{name}.csv").to_dict("records")
        studies = {"rows": {"include": [settings(row) for row in rows]}}
        with tempfile.TemporaryDirectory() as empty:  # so that no probe is found
            experiment = {"defaults": DEFAULTS, "cluster": CLUSTER, "studies": studies}
            Path(empty, "rows.yaml").write_text(json.dumps(experiment))
            command = ["shardbench", "plan", "rows.yaml", "--json"]
            runs = json.loads(subprocess.check_output(command, cwd=empty))
        speeds = []
        for run, _ in zip(runs, rows, strict=True):
            tokens = run["tokens_per_step"] / (run["nodes"] * run["ranks_per_node"])
            seconds = [run[f"predicted_step_seconds{end}"] for end in ("_high", "", "_low")]
            speeds.append([round(tokens / own) for own in seconds])
        found[name] = speeds
    return found


def predict(folder):
    lines = [f'"{name}": {json.dumps(speeds)}' for name, speeds in predictions(folder).items()]
    PREDICTIONS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def errors(rows):
    """After one factor for each model."""
    ratio = rows["predicted"] / rows["tokens_per_second_per_gpu"]
    usual, tail = (
        (ratio / ratio.groupby(rows["model"]).transform("median") - 1).abs().quantile([0.5, 0.9])
    )
    return f"{len(rows)} rows, {usual:.1%} at the median, {tail:.1%} at the 90th percentile"


def score(folder):
    committed = json.loads(PREDICTIONS.read_text())
    for when, tables in (("committed", committed), ("today", predictions(folder))):
        for name, speeds in tables.items():
            rows = pd.read_csv(folder / f"{name}.csv")
            rows[["least", "predicted", "most"]] = speeds
            measured, title = rows["tokens_per_second_per_gpu"], f"RESULT {name}, {when}"
            level = (rows["predicted"] / measured).median() - 1
            inside = measured.between(rows["least"], rows["most"]).sum()
            print(f"{title}: {errors(rows)}")
            print(f"{title}, without a factor: {level:+.0%}, and {inside} inside their interval")
            if "tensor_parallel" in rows:  # where a rank has little to do, Python sets the pace
                is_small = rows["micro_batch"] < rows["tensor_parallel"]
                print(f"{title}, under a sample for each tensor rank: {errors(rows[is_small])}")
                print(f"{title}, the others: {errors(rows[~is_small])}")


def rehearse(folder):
    """The one job that llm-foundry ran unchanged on 8, 128, 256 and 512 GPUs."""
    rows = pd.read_csv(folder / "llm-foundry-h100.csv").sort_values("gpus")
    rows = rows.query("model == '7b' and seq_len == 2048 and micro_batch == 6")
    study = {"job": "rehearsal", "set": {"steps": 5, "warmup_steps": 2, "clip": 1.0, "lr": 1e-4}}
    study["include"] = [llm_foundry(row) for row in rows.to_dict("records")]
    experiment = {"defaults": DEFAULTS, "cluster": CLUSTER, "studies": {"rows": study}}
    Path("scaling.yaml").write_text(json.dumps(experiment))
    subprocess.run(["shardbench", "run", "scaling.yaml"], check=True)
    steps = Report("results/reports/scaling").runs.sort_values("nodes")["predicted_step_seconds"]
    speeds = rows["tokens_per_second_per_gpu"]
    for gpus, step, speed in zip(rows["gpus"], steps, speeds, strict=True):
        ours, theirs = steps.iloc[0] / step, speed / speeds.iloc[0]
        print(f"RESULT {gpus} GPUs: {ours:.3f} of 8's speed for each, published {theirs:.3f}")


if __name__ == "__main__":
    {"predict": predict, "score": score, "rehearse": rehearse}[sys.argv[1]](Path(sys.argv[2]))
