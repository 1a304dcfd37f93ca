"""`shardbench plan`, from a description alone, beside two published tables of runs on many H100s.

    published.py predict FOLDER     writes published_predictions.json: commit that first
    published.py score FOLDER

FOLDER has llm-foundry-h100.csv and playbook-h100.csv, which docs/figures.md describes. Other
software ran those rows, so each model gets one factor, and the trends are scored.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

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


def predict(folder):
    """For each row, the tokens a second of a GPU: the least to expect, the likely and the most."""
    lines = []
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
        lines.append(f'"{name}": {json.dumps(speeds)}')
    PREDICTIONS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def score(folder):
    for name, speeds in json.loads(PREDICTIONS.read_text()).items():
        rows = pd.read_csv(folder / f"{name}.csv")
        rows[["least", "predicted", "most"]] = speeds
        measured = rows["tokens_per_second_per_gpu"]
        ratio = rows["predicted"] / measured
        rows["error"] = ratio / ratio.groupby(rows["model"]).transform("median") - 1
        print(
            rows.drop(columns=["least", "most"]).to_string(formatters={"error": "{:+.1%}".format})
        )
        inside = measured.between(rows["least"], rows["most"]).sum()
        print(f"RESULT {name}: {ratio.median() - 1:+.0%} at the median without a factor")
        print(f"RESULT {name}: {inside} of {len(rows)} rows lie inside their interval")
        parts = {"all rows": rows}
        if "seq_len" in rows:
            parts["up to 8,192 tokens"] = rows[rows["seq_len"] <= 8192]
        for part, own in parts.items():
            usual, tail = own["error"].abs().quantile([0.5, 0.9])
            print(f"RESULT {name}, {part}: {usual:.1%} at the median, {tail:.1%} at the 90th")


if __name__ == "__main__":
    {"predict": predict, "score": score}[sys.argv[1]](Path(sys.argv[2]))
