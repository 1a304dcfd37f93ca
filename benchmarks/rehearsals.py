"""Rehearsals against the real runs, on the test cluster: rehearsals.py [LAYOUT ...].

Memory of each kind must be within 3%, and the recorded bytes within 5% of those that the real ranks
hand to their groups. Where a node has one rank and gloo sends what a ring would, the network
interfaces' counters are a second witness.
"""

import json
import os
import sys
from pathlib import Path

from shardbench.experiment import plan
from shardbench.records.layout import RESULTS, RunFolder
from support import rehearsals
from support.cluster import Cluster
from support.experiments import ROOT
from support.ranks import Result
from support.workflow import SHARDBENCH

SHARED = {"precision": "bf16", "seq_len": 128, "micro_batch": 2, "clip": 1.0, "lr": 1e-4}
SHARED |= {"steps": 3, "warmup_steps": 1, "nodes": 2, "ranks_per_node": 2, "engine": "fsdp2"}
SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 256}
TENSOR, PIPELINE, REPLICAS = {"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"replicas": 2}
DEEPSPEED, STOCK, TWO = {"engine": "deepspeed"}, {"tuned": False}, {"ranks_per_node": 1}
LAYOUTS = {
    "shards": ("llama", {"recompute": True, "accumulation": 2}),
    "tensor-shards": ("qwen3", TENSOR | STOCK),
    "tensor-pipeline": ("llama", TENSOR | PIPELINE),
    "replicas-shards": ("qwen3_moe", REPLICAS | STOCK),
    "interleaved-shards": ("qwen3_moe", PIPELINE | {"pipeline_schedule": "interleaved"}),
    "tensor-replicas": ("mixtral", TENSOR | REPLICAS),
    "context-shards": ("qwen3", {"context_parallel": 2, "recompute": True}),
    "four-stages": ("qwen3", {"engine": "pipeline"}),
    "tensor": ("llama", {"engine": "tensor"} | TWO),
    "zero3": ("qwen3_moe", DEEPSPEED),
    "zero3-offload": ("llama", DEEPSPEED | STOCK | {"offload_optimizer": "cpu"}),
    "zero2": ("mixtral", DEEPSPEED | TWO | {"zero_stage": 2}),
    "zero1-tensor": ("llama", DEEPSPEED | TENSOR | {"zero_stage": 1}),
}


def compare(cluster, name):
    family, layout = LAYOUTS[name]
    paths = [str(ROOT / "tests/support/counting"), os.environ["PYTHONPATH"]]
    real = {"set": {"env.PYTHONPATH": os.pathsep.join(paths)}}
    settings = SHARED | layout | {"model": rehearsals.model_of(family, **SIZES)}
    studies = {"real": real, "rehearsed": {"job": "rehearsal"}}
    file = Path(f"{name}.yaml")
    file.write_text(json.dumps({"defaults": settings, "studies": studies}))
    # One job at a time, since a node's counters include the traffic of its other jobs.
    cluster.run(SHARDBENCH, "run", file, "--profile=slurm", "--jobs=1")

    real, rehearsed = (Result.of(RunFolder.of(RESULTS, id)) for id in plan.load(file).runs)
    job = cluster.run("scontrol", "show", "job", rehearsed.row["slurm_job_id"]).stdout.split()
    assert {"NumNodes=1", "NumTasks=1"} <= set(job), job
    memory, traffic = rehearsals.errors(real, rehearsed)
    line = f"RESULT {name}, {family}: memory is off by {memory:.2%}, and bytes by {traffic:.2%}"
    if settings["ranks_per_node"] == 1:
        on_the_wire = real.row["network_bytes_per_step"] / settings["nodes"]
        line += f" ({rehearsed.row['sent_bytes_per_step'] / on_the_wire - 1:+.2%} on the wire)"
    print(line, flush=True)
    return memory <= 0.03 and traffic <= 0.05


if __name__ == "__main__":
    with Cluster(accounting=False) as running:
        agreeing = [compare(running, name) for name in sys.argv[1:] or LAYOUTS]
    sys.exit(not all(agreeing))
