"""examples/own_loop.py as a script row, beside its own clock and beside itself unwatched.

python benchmarks/script_row.py MODEL TEXT [own_loop's options], from an empty folder. It needs
neither Snakemake nor a network. The runs alternate, so that drift favours neither kind, and a first
one only fills the compiler's cache, so that neither kind compiles alone.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

from shardbench.experiment import plan
from shardbench.launch import node
from shardbench.records import parquet
from shardbench.records.layout import RunFolder

EXAMPLE = Path(__file__).parent.parent / "examples/own_loop.py"
WARM_UP = 3  # the example's
MOST_ERROR, MOST_SLOWING = 0.03, 0.01
SHOWN = "tokens_per_step peak_device_bytes gpu_watts device_name wall_seconds"


def own_clock(log: str) -> float:
    found = re.search(r"median step: ([\d.]+) s", log)
    if not found:
        sys.exit(log[-3000:])
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--order", default="wbbw", help="w is a watched run, and b a bare one")
    parser.add_argument("--steps", type=int, default=43)
    parser.add_argument("--script", type=Path, default=EXAMPLE)
    args, rest = parser.parse_known_args()
    arguments, cores = [*rest, f"--steps={args.steps}"], len(os.sched_getaffinity(0))
    settings = {"script": str(args.script), "arguments": arguments}
    settings |= {"steps": args.steps, "warmup_steps": WARM_UP}
    experiment = Path("script-row.yaml")
    experiment.write_text(json.dumps({"studies": {"own": {"job": "script", "set": settings}}}))
    (run,) = plan.load(experiment).runs.values()
    folder = RunFolder.of(Path("results").absolute(), run.id)
    folder.write_run(run)

    clocks: dict[str, list[float]] = {"w": [], "b": []}
    errors = []
    for number, kind in enumerate("b" + args.order):
        with node.rendezvous(1, 1, cores) as meeting, folder.log.open("w") as log:
            command = [sys.executable, "-m", "shardbench.launch", str(folder.settings), str(cores)]
            variables = dict(os.environ)
            if kind == "b":
                command = [sys.executable, str(args.script), *arguments]
                variables = node.rank_environment(run.settings, 0, meeting, meeting.ports[0])
                variables |= {"RANK": "0", "LOCAL_RANK": "0"}
            subprocess.run(command, env=variables, stdout=log, stderr=log, check=False)
        if not number:
            continue
        clocks[kind].append(own_clock(folder.log.read_text()))
        print(f"{'watched' if kind == 'w' else 'bare'}: {clocks[kind][-1]:.4f} s by its own clock")
        if kind == "w":
            (row,) = parquet.read(folder.record, "runs").to_pylist()
            if row["status"] != "ok":
                sys.exit(f"{row['status']}: {row['reason']}")
            errors.append(row["step_seconds"] / clocks[kind][-1] - 1)
            shown = {name: row[name] for name in SHOWN.split()}
            print(
                f"  its row: {row['step_seconds']:.4f} s ({errors[-1]:+.2%}), {shown}", flush=True
            )

    slowing = statistics.fmean(clocks["w"]) / statistics.fmean(clocks["b"]) - 1
    print(f"watching slows a step by {slowing:+.2%}")
    if max(map(abs, errors)) > MOST_ERROR or slowing > MOST_SLOWING:
        sys.exit(f"the limits are {MOST_ERROR:.0%} from its clock, and {MOST_SLOWING:.0%} slower")


if __name__ == "__main__":
    main()
