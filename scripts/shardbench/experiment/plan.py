"""Reads an experiment file into its runs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel

from shardbench.data.corpus import Corpus
from shardbench.data.sources import Options, Sources
from shardbench.experiment import appearance, describer, document, naming, sections
from shardbench.experiment.appearance import Appearance
from shardbench.experiment.document import optional_items
from shardbench.experiment.grid import Resources, Study, merge, read_study
from shardbench.experiment.overlays import Overlay, read_overlay, typed
from shardbench.experiment.resolve import completed, resolve
from shardbench.experiment.sections import DeclaredFigure, Predictions
from shardbench.runs import tuned_passes
from shardbench.runs.catalog import SETTINGS
from shardbench.runs.program import Program
from shardbench.runs.run import Run
from shardbench.runs.variants import collator
from shardbench.settings.common import Settings
from shardbench.settings.declaration import TRAINING_JOBS, Job
from shardbench.settings.values import Text, spelled
from shardbench.specs.architectures import model_label
from shardbench.specs.cluster import Cluster
from shardbench.specs.layouts import why_layout_is_impossible
from shardbench.system.errors import InputError, unknown, why_not_installed

SECTIONS = (
    "name",
    "defaults",
    "studies",
    "trackers",
    "figures",
    "appearance",
    "predictions",
    "cluster",
    "container",
)
MAX_RUNS = 100_000
USUAL_IMAGE = "envs/shardbench.sif"


class Plan(BaseModel):
    name: str
    runs: dict[str, Run]
    """By id, in the file's order. A run that two studies share stands once."""
    studies: dict[str, list[str]]
    """Each study's run ids."""
    resources: dict[str, Resources]
    """By run id, for the runs whose study has any."""
    container: str
    """The image for `--sdm apptainer`."""
    trackers: list[str]
    figures: dict[str, DeclaredFigure]
    appearance: Appearance
    predictions: Predictions
    cluster: Cluster
    notes: list[str]
    """Warnings for the user."""

    def with_only(self, names: Sequence[str]) -> "Plan":
        """The plan of these studies, or of all if none is named."""
        for name in names:
            if name not in self.studies:
                raise InputError(f"--study: {unknown('study', name, self.studies)}")
        if not names:
            return self
        studies = {name: self.studies[name] for name in names}
        runs = {run_id: self.runs[run_id] for run_id in studies_by_run(studies)}
        return self.model_copy(update={"studies": studies, "runs": runs})


def studies_by_run(studies: dict[str, list[str]]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for study, run_ids in studies.items():
        for run_id in run_ids:
            names.setdefault(run_id, []).append(study)
    return names


def load(path: Path) -> Plan:
    root = document.read(path)
    entries = root.mapping(SECTIONS)
    name = naming.of_experiment(entries.get("name"), path)
    defaults = read_overlay(entries.get("defaults"))
    studies = []
    for key, node in naming.entries(entries.get("studies")).items():
        studies.append(read_study(key, node, defaults))
    if not studies:
        raise root.error("an experiment needs `studies`, with at least one study")

    # Refuse a huge grid before any time goes into expanding it.
    total = sum(study.size for study in studies)
    if total > MAX_RUNS:
        raise max(studies, key=lambda study: study.size).node.error(
            f"the grids hold {total:,} runs before exclusions; the limit is {MAX_RUNS:,}"
        )

    sources = Sources(path.parent)
    runs: dict[str, Run] = {}
    ids_by_study, model_notes = {}, []
    try:
        for study in studies:
            own = {}
            for run in _study_runs(study, sources):
                own[run.id] = run
                model_notes += _model_notes(run)
            runs |= own
            ids_by_study[study.name] = list(own)
    finally:
        describer.stop()

    trackers = []
    for item in optional_items(entries.get("trackers")):
        trackers.append(typed(Annotated[Literal["tensorboard", "wandb"], spelled()], item))
        if reason := why_not_installed(trackers[-1], extra=trackers[-1]):
            raise item.error(reason)
    container = USUAL_IMAGE
    if "container" in entries:
        image = typed(Text, entries["container"])
        container = str(sources.locate(image) or image)
    return Plan.model_construct(
        name=name,
        runs=runs,
        studies=ids_by_study,
        resources=_resources_by_run(studies, ids_by_study),
        container=container,
        trackers=list(dict.fromkeys(trackers)),
        figures=sections.figures(entries.get("figures"), list(ids_by_study)),
        appearance=appearance.read(entries.get("appearance"), sources),
        predictions=sections.predictions(entries.get("predictions")),
        cluster=sections.cluster(entries.get("cluster")),
        notes=list(dict.fromkeys(root.notes + model_notes)),
    )


def name_of(path: Path) -> str:
    return naming.of_experiment(document.read(path).mapping(SECTIONS).get("name"), path)


def load_figures(
    path: Path, studies: list[str]
) -> tuple[dict[str, DeclaredFigure] | None, Appearance]:
    """A file's `figures`, if it has that section, and its `appearance`. It needs no others."""
    entries = document.read(path).mapping(SECTIONS)
    figures = sections.figures(entries["figures"], studies) if "figures" in entries else None
    return figures, appearance.read(entries.get("appearance"), Sources(path.parent))


def _resources_by_run(
    studies: list[Study], ids_by_study: dict[str, list[str]]
) -> dict[str, Resources]:
    """The resources of the runs that have any. They are not part of a run's id, so two studies
    that differ in nothing else would share one measurement, on one of the two partitions."""
    first_study: dict[str, Study] = {}
    for study in studies:
        for run_id in ids_by_study[study.name]:
            first = first_study.setdefault(run_id, study)
            if first.resources != study.resources:
                raise study.node.error(
                    f"it shares a run with the study {first.name}, under other `resources`. To "
                    "measure the run under both, give each study its own `label` under `set`"
                )
    return {run_id: study.resources for run_id, study in first_study.items() if study.resources}


def _model_notes(run: Run) -> list[str]:
    shape = run.settings.model
    if not shape.hf:
        return []
    notes = list(shape.hf.notes)
    if shape.hf.why_no_flops:
        notes.append(f"its FLOPs and MFU are unknown, since {shape.hf.why_no_flops}")
    if shape.hf.weights and run.settings.tokenizer == "bytes":
        notes.append("its trained weights are fed bytes, not its own tokens. See `tokenizer:`")
    return [f"{model_label(shape)}: {note}" for note in notes]


def _study_runs(study: Study, sources: Sources) -> list[Run]:
    cells = study.variations(partial(completed, sources=sources))
    if not cells:
        raise study.node.error("`exclude` removes every cell of the grid")
    runs = []
    for cell in cells:
        runs += _cell_runs(study, cell, sources)
    # In a grid an impossible layout is a row. A study that has no other is a mistake.
    reasons = [why_layout_is_impossible(run.settings) for run in runs]
    if all(reasons):
        raise study.node.error(str(reasons[0]))
    # Some settings need another to be set, as `lora_targets` needs `lora_rank`.
    for name in sorted(set(study.base).union(*cells) & set(SETTINGS)):
        setting = SETTINGS[name].setting
        if study.job in setting.jobs and not any(setting.used_if(vars(r.settings)) for r in runs):
            study.node.note(f"{study.name}: {name} is set, and has no effect on any of its runs")
    return runs


def _cell_runs(study: Study, cell: Overlay, sources: Sources) -> list[Run]:
    """One run for each repeat."""
    try:
        run = run_of(merge(study.base, cell), study.job, sources)
    except InputError as error:
        message = str(error)
        if cell:
            values = ", ".join(f"{key}: {value}" for key, value in cell.items())
            message += f"\n  in the cell {{{values}}}; change it or list it under `exclude`"
        raise study.node.error(message) from None
    return [run, *(run.model_copy(update={"repeat": n}) for n in range(1, study.repeats))]


def run_of(cell: Overlay, job: Job, sources: Sources) -> Run:
    """The first repeat of a cell that has all its settings."""
    corpus = eval_corpus = program = None
    settings = resolve(cell, job, sources)
    if settings.script:
        program = _program(settings.script, settings.arguments, sources)
    if job in TRAINING_JOBS:
        corpus = _corpus(settings.data, settings, sources)
        if settings.eval_data:
            eval_corpus = _corpus(settings.eval_data, settings, sources, trained_on=corpus)
        settings = _with_lengths(settings, corpus, sources)
        has_records = corpus.has_records or settings.batching == "padded"
        settings = tuned_passes.as_expected(settings, has_records)
    return Run.model_construct(
        job=job,
        repeat=0,
        settings=settings,
        corpus=corpus,
        eval_corpus=eval_corpus,
        program=program,
    )


def _program(name: str, arguments: str, sources: Sources) -> Program:
    path = sources.locate(name)
    if path is None or not path.is_file():
        raise InputError(f"script: there is no file {name}, here or beside the experiment")
    return Program.read(path, arguments)


def _with_lengths(settings: Settings, corpus: Corpus, sources: Sources) -> Settings:
    padding = collator(settings)
    samples = sources.first_samples(corpus, settings.task, settings.seq_len, bool(padding))
    if samples is None:
        return settings
    lengths = sources.expected_lengths(padding, samples) if padding else samples.lengths
    return settings.model_copy(update={"lengths": lengths})


def _corpus(
    name: str, settings: Settings, sources: Sources, trained_on: Corpus | None = None
) -> Corpus:
    vocab = settings.model.vocab
    if settings.task == "mlm":
        vocab -= 1  # room for the mask token
    pair_length = settings.seq_len if settings.task == "qqp" else None
    if settings.answers_only and settings.task != "lm":
        raise InputError(f"`answers_only` is for the task lm, not {settings.task}")
    has_encoder = settings.model.hf and settings.model.hf.has_encoder
    options = Options(
        column=settings.data_column,
        as_text=settings.data_as_text,
        answers_only=settings.answers_only,
        encoding=settings.encoding,
        has_encoder=bool(has_encoder),
        is_causal=settings.task == "lm" and not has_encoder,
        is_padded=settings.batching == "padded",
    )
    corpus = sources.corpus(name, settings.tokenizer, vocab, pair_length, trained_on, options)
    sources.check_length(corpus, settings.seq_len)
    return corpus
