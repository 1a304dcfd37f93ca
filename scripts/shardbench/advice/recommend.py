"""`shardbench recommend`: the fastest measured configuration within limits."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardbench.advice import exported_config, goodput, projection
from shardbench.analysis import diagnosis, ranking, stalls
from shardbench.analysis.cells import Cell, cells, hardware, matching
from shardbench.analysis.labels import number, size
from shardbench.analysis.ranking import RankedCell
from shardbench.analysis.tables import Row, Tables
from shardbench.runs.catalog import SETTINGS, from_columns
from shardbench.specs.engines import ENGINES
from shardbench.system.errors import InputError

_SHOWN_SETTINGS = (
    "engine tuned zero_stage offload_param offload_optimizer offload_method precision recompute "
    "compile micro_batch accumulation nodes ranks_per_node device_memory_limit"
)
_SHOWN_IF_SET = (
    "tensor_parallel context_parallel expert_parallel pipeline_parallel replicas pipeline_schedule "
    "lora_rank attention batching env"
)

MeasuredSaves = list[tuple[Cell, goodput.Costs]]


@dataclass(frozen=True, kw_only=True)
class RecommendOptions:
    """The options of the command, which docs/answers.md explains."""

    studies: Sequence[str] = ()
    where: dict[str, list[Any]] = field(default_factory=dict)
    device_memory: int | None = None
    host_memory: int | None = None
    devices: int | None = None
    inexact: bool = False
    node_mtbf: float | None = None
    """In hours."""
    restart: float = 300
    """In seconds."""
    project: Sequence[tuple[int, int | None]] = ()
    """Nodes, each with its ranks unless it has as many as the measured ones."""
    network: float | None = None
    """In GB/s."""
    output: Path | None = None


def answer(tables: Tables, asked: RecommendOptions) -> str:
    """The text that the command prints. With `asked.output`, it also writes that file."""
    runs = matching(tables.runs, asked.studies, asked.where)
    eligible = []
    exclusions: Counter[str] = Counter()
    for cell in cells([run for run in runs if run["job"] == "train"]):
        reason = _why_excluded(cell, asked)
        if reason:
            exclusions[reason] += 1
        else:
            eligible.append(cell)
    left_out = "; ".join(f"{count:,} {reason}" for reason, count in exclusions.items())

    workloads = ranking.by_workload(eligible, tables)
    if not workloads:
        message = "no measured train run matches"
        if left_out:
            message += f". Left out: {left_out}"
        raise InputError(message)
    if asked.output and len(workloads) > 1:
        raise InputError(
            f"--output needs one workload, and there are {len(workloads)}: "
            f"{'; '.join(workloads)}. Choose with --study or --where"
        )

    lines = [f"Beware: {sentence}" for sentence in diagnosis.of_clusters(tables)]
    for name, entries in workloads.items():
        lines.append(f"{name} ({hardware(entries[0].cell.ok)})")
        lines.extend(_advice(entries, tables, asked))
        lines.append("")
    if left_out:
        lines.append(f"Left out: {left_out}")
    return "\n".join(lines).rstrip()


def _why_excluded(cell: Cell, asked: RecommendOptions) -> str | None:
    """The reason, worded to follow a count of configurations. None if the cell is eligible."""
    if not cell.values("tokens_per_second"):
        return "without a speed"
    if any(run["status"] in ("out_of_memory", "diverged") for run in cell.runs):
        return "with a repeat that ran out of memory or diverged"
    if cell.example["exact"] is False and not asked.inexact:
        return "that change the mathematics (see --inexact)"
    if asked.devices and cell.ranks > asked.devices:
        return "on too many devices"
    # Peaks are those of one rank, but the limit on host memory is for a node.
    for place, limit, ranks in (
        ("device", asked.device_memory, 1),
        ("host", asked.host_memory, cell.key["ranks_per_node"]),
    ):
        peaks = cell.values(f"peak_{place}_bytes")
        if limit and not peaks:
            return f"whose {place} memory is unknown"
        if limit and ranks * max(peaks) > limit:
            return f"over the limit on {place} memory"
    return None


def _advice(entries: list[RankedCell], tables: Tables, asked: RecommendOptions) -> Iterator[str]:
    """The lines for one workload, whose entries come with the fastest first."""
    best, *others = entries
    cell, run = best.cell, best.cell.example
    step_seconds = run["tokens_per_step"] / best.rate
    speed = f"{number(best.rate)} tokens/s ({number(step_seconds)} s a step)"
    yield f"  Fastest: {cell.label}, at {speed}{stalls.caveat(cell, tables)}"
    if others:
        yield f"  That is {ranking.lead(best, others[0])}"
    if cell.faults:
        yield f"  Beware: {cell.faults}"
    yield f"  Settings: {_settings_text(run)} (run {run['run_id']})"
    peaks = []
    for column, ranks, where in (
        ("peak_device_bytes", 1, "on a GPU"),
        ("peak_device_reserved_bytes", 1, "with the allocator's cache"),
        ("peak_host_bytes", cell.key["ranks_per_node"], "on a node"),
    ):
        if cell.values(column):
            peaks.append(f"{size(ranks * max(cell.values(column)))} {where}")
    yield f"  Memory: {', '.join(peaks)}"
    findings = diagnosis.of_cell(cell, tables)
    yield from (f"  {finding}" for finding in findings)
    if not findings and diagnosis.wants_a_profile(cell):
        yield f"  It uses little of the GPU. {diagnosis.HINT}"
    yield from _how_to_reproduce(entries, asked.output)

    saving_cells = cells([other for other in tables.runs if other["writer"]])
    saves = goodput.measured_costs(cell, saving_cells, tables)
    yield f"  Checkpoints: {_checkpoint_advice(cell, saves, step_seconds, run['nodes'], asked)}"
    if asked.project:
        yield from _projections(cell, saves, step_seconds, tables, asked)


def _settings_text(run: Row) -> str:
    """The main settings as a YAML mapping, such as `{engine: fsdp2, tuned: true}`."""
    shown = {name: run[name] for name in _SHOWN_SETTINGS.split() if run[name] is not None}
    for name in _SHOWN_IF_SET.split():
        default = SETTINGS[name].default
        if run[name] not in (None, default, json.dumps(default)):
            shown[name] = run[name]
    variables = shown.pop("env", None)  # JSON, whose quotes must stay
    text = json.dumps(shown).replace('"', "")
    return f"{text.removesuffix('}')}, env: {variables}}}" if variables else text


def _how_to_reproduce(entries: list[RankedCell], output: Path | None) -> Iterator[str]:
    """Code for the winner. Writes the fastest DeepSpeed run's configuration, with its own code."""
    best = entries[0]
    exported = next((entry for entry in entries if entry.cell.example["deepspeed_config"]), None)
    if exported and exported is not best:
        yield f"  The fastest with DeepSpeed is {exported.cell.label} ({number(exported.rate)})"
    if exported and output:
        text = json.dumps(exported_config.of(exported.cell.example), indent=2) + "\n"
        try:
            if output.exists() and output.read_bytes() != text.encode():
                raise InputError(f"{output} exists, with other contents. Name another file")
            output.write_text(text, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {output}: {error.strerror}") from None
        arguments = exported_config.training_arguments(exported.cell.example, str(output))
        trainer = "shardbench.trainer" if exported.cell.example["tuned"] else "transformers"
        yield f"  Wrote {output}. For {trainer}.Trainer, with a learning rate of your own:"
        yield f"    TrainingArguments({arguments})"
    elif exported:
        yield "  --output ds_config.json writes its configuration"
    elif output:
        yield "  No DeepSpeed run is among these, so there is no ds_config.json"

    run = best.cell.example
    if code := _code_lines(run, output or Path("ds_config.json")):
        yield "  In your own training:"
        yield from code
    else:
        yield f"  The engine {run['engine']} runs only in the workflow"
    if output and exported and exported is not best:
        yield f"  With {output}:"
        yield from _code_lines(exported.cell.example, output)


def _splits_the_model(run: Row) -> bool:
    layout = from_columns(run).layout
    return layout.sharing * layout.pipeline * layout.expert > 1


def _code_lines(run: Row, ds_config: Path) -> list[str]:
    return [f"      {line}" for line in ENGINES[run["engine"]].own_training(run, ds_config)]


def _checkpoint_advice(
    trained: Cell, saves: MeasuredSaves, step_seconds: float, nodes: int, asked: RecommendOptions
) -> str:
    """Names the writer and the interval that give the best goodput."""
    if not saves:
        return "no checkpoint job has measured this model"
    if asked.node_mtbf is None:
        return "give --node-mtbf for an interval"
    job_mtbf = 3600 * asked.node_mtbf / nodes  # the job fails when any of its nodes does
    schedules = [goodput.schedule(own, step_seconds, job_mtbf, asked.restart) for _, own in saves]
    schedule = max(schedules, key=lambda own: own.goodput)
    cell, costs = saves[schedules.index(schedule)]
    basis = f"a save costs {number(costs.save)} s, a load {number(costs.load)} s"
    differences = goodput.differences(trained, cell)
    if differences:
        basis += f", but measured with {', '.join(differences)}"
    return (
        f"save with {cell.key['writer']} every {schedule.steps:,} steps "
        f"({number(schedule.seconds / 60)} min), for a goodput of {schedule.goodput:.2%} ({basis})"
    )


def _projections(
    cell: Cell, saves: MeasuredSaves, measured_step: float, tables: Tables, asked: RecommendOptions
) -> Iterator[str]:
    run = cell.example
    if not ENGINES[run["engine"]].splits_batch:
        yield f"  No projection: {run['engine']} does not split the batch between ranks"
        return
    if _splits_the_model(run):
        yield "  No projection: `shardbench search` predicts layouts that split the model"
        return
    yield "  PROJECTION, not measured. Each rank keeps its batch, and a save keeps its cost:"
    for nodes, given in asked.project:
        ranks_per_node = given or run["ranks_per_node"]
        ranks, unit = nodes * ranks_per_node, "GPU" if run["device"] == "cuda" else "rank"
        name = f"    {ranks:,} {unit}(s), as {nodes:,} node(s) of {ranks_per_node}"
        if ranks <= cell.ranks:
            yield f"{name}: no more than the {cell.ranks} measured"
            continue
        placed = run | {"nodes": nodes, "ranks_per_node": ranks_per_node}
        placed["global_batch"] = run["global_batch"] // cell.ranks * ranks
        if (run["replicas"] or 1) > 1:  # which keep their size
            placed["replicas"] = run["replicas"] * ranks // cell.ranks
            if run["replicas"] * ranks % cell.ranks:
                yield f"{name}: that is no whole number of its replicas"
                continue
        projected_step = projection.step_seconds(tables, run, measured_step, placed, asked.network)
        links = projection.interconnect(tables, placed, asked.network)
        if projected_step is None:
            lacks_network = nodes > 1 and not links.between
            needed = "on several such nodes, or --network" if lacks_network else "of one such node"
            yield f"{name}: no projection. It needs a probe {needed}"
            continue
        if nodes > 1 and links.between:
            name += f" at {number(links.between.bandwidth('all_gather') / 1e9)} GB/s"
        share = measured_step / projected_step
        rate = run["tokens_per_step"] * ranks / cell.ranks / projected_step
        line = f"{name}, projected: {number(rate)} tokens/s, {share:.0%} of the ideal"
        if saves and asked.node_mtbf:
            line += f"; {_checkpoint_advice(cell, saves, projected_step, nodes, asked)}"
        yield line
