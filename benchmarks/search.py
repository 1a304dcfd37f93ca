"""Times `shardbench search` for three large jobs, from an empty cache and again."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_SECONDS = 10
JOBS = [("qwen3-32b", 8, 512), ("qwen3-30b-a3b", 64, 2048), ("llama3-70b", 64, 2048)]


def main() -> None:
    slowest = 0.0
    for model, nodes, batch in JOBS:
        defaults = {"model": model, "precision": "bf16", "seq_len": 8192, "global_batch": batch}
        defaults |= {"nodes": nodes, "ranks_per_node": 8}
        experiment = {"defaults": defaults, "cluster": {"gpu": "H100", "network_gbit": 3200}}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "job.yaml").write_text(json.dumps(experiment))
            command = [str(Path(sys.executable).with_name("shardbench")), "search", "job.yaml"]
            for cache in ("empty", "filled"):
                start = time.perf_counter()
                output = subprocess.check_output(
                    [*command, "--tokens", "100e9", "--json"],
                    cwd=folder,
                    env=os.environ | {"XDG_CACHE_HOME": folder},
                )
                seconds = time.perf_counter() - start
                slowest = max(slowest, seconds)
                fit = len(json.loads(output))
                print(f"{model} on {8 * nodes} GPUs, {cache} cache: {seconds:.1f} s, {fit} fit")
    sys.exit(slowest >= MOST_SECONDS)


if __name__ == "__main__":
    main()
