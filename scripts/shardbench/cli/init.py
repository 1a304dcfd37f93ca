"""`shardbench init`: writes a first experiment and a profile. It replaces no file."""

import dataclasses
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from shardbench.cli.invocation import workflow_root
from shardbench.starter import experiment
from shardbench.starter.experiment import Question
from shardbench.system.errors import InputError
from shardbench.system.files import write_text

_SCHEMA = "experiment.schema.json"


def init(
    model: Annotated[
        str, typer.Argument(help="A name on the Hugging Face hub, a model's folder, or a preset.")
    ],
    question: Annotated[
        Question, typer.Option(case_sensitive=False, help="What to compare.")
    ] = Question.ENGINE,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: <question>.yaml.")
    ] = None,
    seq_len: Annotated[int, typer.Option(min=2, help="Tokens in a sample.")] = 1024,
    nodes: Annotated[
        int | None, typer.Option(min=1, help="Default: 1, or 2 for the question layout.")
    ] = None,
    ranks_per_node: Annotated[
        int | None, typer.Option(min=1, help="Default: a node's GPUs, or 2 without any.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="To choose layouts for, such as H100. Default: a node's.")
    ] = None,
    network_gbit: Annotated[
        int | None, typer.Option(min=1, help="Of a node, to choose layouts for.")
    ] = None,
    folder: Annotated[
        list[str] | None, typer.Option(help="One on each file system to compare. Repeat it.")
    ] = None,
    partition: Annotated[str | None, typer.Option(help="Default: one with GPUs.")] = None,
    profile_folder: Annotated[
        Path, typer.Option("--profile", help="The folder for the Slurm profile.")
    ] = Path("slurm"),
) -> None:
    """Write a commented experiment for a model and, on a cluster, a Slurm profile."""
    from shardbench.starter import hardware, site

    path = output or Path(f"{question}.yaml")
    if os.path.lexists(path):
        raise InputError(f"{path} exists already. Name another file with -o")
    is_layout = question == Question.LAYOUT
    if (gpu or network_gbit) and not is_layout:
        raise InputError("--gpu and --network-gbit are for --question layout")
    # A GPU that is named need not be at hand, nor so many of it.
    cluster = site.find(partition, nodes or 1, ranks_per_node or 1, must_fit=not gpu)
    if nodes is None:
        nodes = min(2, cluster.nodes.count) if cluster and is_layout else 1
    chosen = hardware.choose(cluster, nodes, ranks_per_node, gpu, network_gbit)
    values = dataclasses.asdict(chosen)
    if is_layout and nodes > 1 and not cluster:  # then this machine says nothing of theirs
        values["has_gpus"] = True
    text, planned = experiment.draft(
        question, model, schema=_SCHEMA, seq_len=seq_len, folders=folder or [], **values
    )
    write_text(path, text)
    schema = path.with_name(_SCHEMA)
    if not os.path.lexists(schema):
        write_text(schema, (workflow_root() / "workflow/schemas" / _SCHEMA).read_text())
    print(f"Wrote {path}, with {len(planned.runs)} runs, and its schema for editors")
    if unsupported := sum(bool(run.unsupported) for run in planned.runs.values()):
        print(f"{unsupported} of them cannot run with this model, and `plan` says why")
    if is_layout and chosen.assumed:
        print(f"Its layouts are for {' '.join(chosen.assumed)}, which is a guess. Give your own")
    if chosen.job == "rehearsal":
        print("Those GPUs are not here, so each layout is rehearsed on one GPU")

    run = ["shardbench", "run", str(path)]
    if cluster:
        if any(profile_folder.glob("config*.yaml")):
            print(f"Kept the profile in {profile_folder} as it is. --profile NAME writes another")
            print(f"Check that it leads to the experiment's nodes: {cluster.nodes}")
        else:
            shipped = (workflow_root() / "profiles/slurm/config.yaml").read_text()
            write_text(profile_folder / "config.yaml", site.profile(shipped, cluster))
            print(f"Wrote {profile_folder / 'config.yaml'}, for {cluster.nodes}")
        run += ["--profile", str(profile_folder)]
    elif nodes > 1 and chosen.job == "train":
        print(f"Slurm was not found, and {nodes} nodes need it. Run this on a cluster")
        run += ["--profile", "slurm"]
    else:
        print("Slurm was not found, so it will run on this machine")
    print("Read it and edit it. Then:")
    print(f"  {shlex.join(['shardbench', 'plan', str(path)])}\n  {shlex.join(run)}")
