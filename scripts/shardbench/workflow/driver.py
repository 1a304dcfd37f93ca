"""What the Snakefile asks about an experiment. It runs inside Snakemake, without torch."""

import inspect
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from snakemake.io import ancient
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.settings import DeploymentMethod

from shardbench.analysis import recipe
from shardbench.experiment import plan
from shardbench.launch import allocation, placement
from shardbench.records.layout import (
    PLAN_FILE,
    RESULTS,
    STAMP_PREFIX,
    RunFolder,
    report_folder,
    tokens_file,
    verdict_log,
)
from shardbench.records.schemas import TABLES
from shardbench.runs.run import Run
from shardbench.system import fingerprint, secrets
from shardbench.system.errors import InputError
from shardbench.system.files import digest_value, link_package, write_text
from shardbench.system.variables import APPTAINER, CONDA, STUDIES, remember_thread_counts
from shardbench.workflow import profile, skipping, upkeep
from shardbench.workflow.display import Display
from shardbench.workflow.stopping import Stopper
from snakemake_executor_plugin_submitit import ExecutorSettings, slurm

_IMPORT_PATH = Path(".snakemake", "shardbench-path")
T = TypeVar("T")


class Driver:
    """Its public attributes and methods are what the rules in workflow/rules/ ask for."""

    def __init__(self, workflow: Any, config: Mapping[str, object]) -> None:
        try:
            self._file = _experiment(workflow, config)
            self.plan = plan.load(self._file).with_only(json.loads(os.environ.get(STUDIES, "[]")))
            upkeep.check_origin(self.plan, self._file)
        except InputError as error:
            raise WorkflowError(str(error)) from None
        self._lock = upkeep.join_drivers()  # held for as long as Snakemake runs
        self._workflow = workflow
        self._display = Display(workflow, self.plan)
        self._stopper = Stopper()
        remember_thread_counts()

        # The software. A conda environment holds only the dependencies, and imports this copy of
        # the code. The launcher must also know what the ranks run in.
        deployment = workflow.deployment_settings
        methods = deployment.deployment_method
        self._conda = DeploymentMethod.CONDA in methods
        self.python, variables = [sys.executable, "-P"], []
        if self._conda:
            self.python = ["env", f"PYTHONPATH={_IMPORT_PATH.absolute()}", "python", "-P"]
            variables.append(f"{CONDA}=1")
        if image := apptainer_arguments(methods, deployment.apptainer_args, self.plan.container):
            variables.append(f"{APPTAINER}={json.dumps(image)}")
        self.launcher = ["env", *variables, *self.python] if variables else self.python

        # What each run needs.
        self.cores = workflow.resource_settings.cores or 1  # unset on a cluster
        if placement.is_needed():  # the runs then take nodes, and none of this host's cores
            self.cores = 1
            workflow.register_resource("allocated_nodes", allocation.job_nodes())
        # Unless the user sets another limit, runs that time a disk take turns.
        if "timed_storage" not in workflow.global_resources:
            workflow.register_resource("timed_storage", 1)
        self._resources, self._run_by_corpus = {}, {}
        for run_id, run in self.plan.runs.items():
            for corpus in run.corpora:
                self._run_by_corpus[corpus.key] = run_id
            self._resources[run_id] = _resources(run)
            if self.plan.predictions.size_requests:
                self._resources[run_id] |= self._forecast.request(run)
        for note in self.plan.notes:
            print(f"note: {note}", file=sys.stderr)

        # The runs' files.
        self.settings_of_run = _per_run(lambda run_id: str(RunFolder.of(RESULTS, run_id).settings))
        self.tokens = _per_run(self._tokens)

        # The report's. Its stamp's name changes with all that it takes from the experiment, and
        # with its code.
        self._folder = report_folder(RESULTS, self.plan.name)
        reported = {"name", "studies", "figures", "appearance", "cluster"}
        self._reported = self.plan.model_dump(include=reported)
        options = self.plan.predictions.model_dump(exclude={"size_requests"})
        digest = digest_value([json.dumps(self._reported), options, fingerprint.of_code("report")])
        self.stamp = self.report_file(STAMP_PREFIX + digest)
        self.tables = [self.report_file(f"{name}.parquet") for name in TABLES]
        self.verdict_log = str(verdict_log(RESULTS, self.plan.name))

    @cached_property
    def _forecast(self) -> Any:
        from shardbench.advice import forecast  # which imports pandas

        return forecast.from_reports(self.plan.predictions)

    @cached_property
    def _skipped(self) -> dict[str, str]:
        find_site = cache(lambda: self._site or profile.site_on_the_command_line())
        return skipping.skipped(self.plan, find_site)

    def records(self, _wildcards: Any = None) -> list[str]:
        """Of the runs that are not skipped. Rules pass the function, since that needs `_site`."""
        wanted = [run_id for run_id in self.plan.runs if run_id not in self._skipped]
        return [str(RunFolder.of(RESULTS, run_id).record) for run_id in wanted]

    def report_file(self, name: str) -> str:
        return str(self._folder / name)

    @staticmethod
    def missing(*paths: str) -> list[str]:
        return [path for path in paths if not Path(path).exists()]

    def settings_of_corpus(self, wildcards: Any) -> str:
        """The settings file of a run that reads the corpus. Any such run describes it in full."""
        return str(RunFolder.of(RESULTS, self._run_by_corpus[wildcards.corpus]).settings)

    def _tokens(self, run_id: str) -> list[Any]:
        """A finished run needs nothing, so that emptying the cache measures nothing again."""
        if RunFolder.of(RESULTS, run_id).record.exists():
            return []
        keys = dict.fromkeys(corpus.key for corpus in self.plan.runs[run_id].corpora)
        return [ancient(str(tokens_file(RESULTS, key))) for key in keys]

    def resource(self, name: str) -> int | Callable[[Any], int]:
        amounts = {run_id: asked.get(name, 0) for run_id, asked in self._resources.items()}
        return _by_run(amounts)

    @property
    def _site(self) -> ExecutorSettings | None:
        """The profile, if jobs go to Slurm. Snakemake tells only once the Snakefile is read."""
        settings = self._workflow.executor_settings
        return settings if isinstance(settings, ExecutorSettings) else None

    def needed(self, name: str) -> Callable[[Any], int]:
        """The predicted `mem_mb` or `runtime`, for a profile that sizes its requests."""

        def amount(run_id: str) -> int:
            if self._site is None or not self._site.size_requests:
                return 0
            request: dict[str, int] = self._forecast.request(self.plan.runs[run_id])
            return request[f"sized_{name}"]

        return _per_run(amount)

    @property
    def overrides(self) -> str | Callable[[Any], str]:
        """A study's own `resources`, as the executor reads them."""
        if not self.plan.resources:
            return ""
        resources = self.plan.resources
        return _per_run(lambda run_id: json.dumps(resources.get(run_id, {})))

    @property
    def allocated_nodes(self) -> int | Callable[[Any], int]:
        """How much of a shared allocation a run takes."""
        if not placement.is_needed():
            return 0

        def amount(run_id: str) -> int:
            nodes = self._resources[run_id]["nodes"]
            return 0 if self._site or nodes > allocation.job_nodes() else nodes

        return _per_run(amount)

    @property
    def priority(self) -> Callable[[Any], int]:
        """Jobs that a killed driver left go first. Until they are adopted they count against no
        limit, and new ones could share their disk. Runs that take turns go in the file's order."""
        live = slurm.names_that_may_live()
        to_follow = {run_id: count for count, run_id in enumerate(reversed(self.plan.runs))}

        def of_run(run_id: str) -> int:
            if self._site or placement.is_needed():
                return int(f"measure-{run_id}" in live)
            return to_follow[run_id]

        return _per_run(of_run)

    def start(self) -> None:
        """Writes each run's settings: all that its job will know. A dry run does not get here."""
        for run_id, run in self.plan.runs.items():
            RunFolder.of(RESULTS, run_id).write_run(run)
        upkeep.note_origin(self.plan.name, self._file)
        reported = json.dumps(self._reported | {"skipped": self._skipped})
        write_text(self._folder / PLAN_FILE, secrets.hide(reported))
        if self._skipped:
            print(
                f"note: {len(self._skipped):,} run(s) cannot fit, and are skipped. "
                "`predictions: {skip: false}` tries them",
                file=sys.stderr,
            )
        measured_with = profile.in_force(self._workflow) if self.missing(*self.records()) else None
        recipe.note(self._folder, self._file, self.plan, measured_with)
        if self._conda:
            link_package(_IMPORT_PATH)
        if self.plan.trackers:
            command = [sys.executable, "-P", "-m", "shardbench.report.live", str(self._folder)]
            with (self._folder / "live.log").open("w") as log:  # it ends when Snakemake does
                subprocess.Popen([*command, *self.plan.trackers], stdout=log, stderr=log)
        self._stopper.arm(has_runs_left=lambda: bool(self.missing(*self.records())))

    def report_what_there_is(self) -> None:
        """A job that was cancelled, or whose node died, leaves no record, and Snakemake then skips
        the report. Build it anyway, with a `failed` row for each such run."""
        self._stopper.note_that_jobs_are_over()
        self._display.close()
        left = len(self.missing(*self.records()))
        if not left:
            return
        from shardbench.report import build
        from shardbench.workflow import verdict

        build.from_runs(self._folder)
        if self._display.is_interrupted:
            cause = "Stopped at the deadline" if self._stopper.met_deadline else "Interrupted"
            text = (
                f"{cause}, with {left:,} of {len(self.plan.runs):,} run(s) left. To go on, repeat "
                f"the command, without --fresh.\nReport so far: {self._folder / 'index.html'}"
            )
        else:
            _, text = verdict.summary(self._folder)
        print(text, file=sys.stderr)


def _per_run(function: Callable[[str], T]) -> Callable[[Any], T]:
    """From a function of a run's id to one of a job's wildcards."""

    def of_job(wildcards: Any) -> T:
        return function(wildcards.run_id)

    # Snakemake inspects it several times a job, which is otherwise a fifth of a large dry run.
    of_job.__signature__ = inspect.signature(of_job)  # type: ignore[attr-defined]
    return of_job


def _by_run(values: dict[str, int]) -> int | Callable[[Any], int]:
    """A constant if all runs agree, and otherwise a function of a job's wildcards."""
    first, *others = set(values.values())
    return _per_run(values.__getitem__) if others else first


def _experiment(workflow: Any, config: Mapping[str, object]) -> Path:
    """We read the file ourselves: Snakemake's reading drops duplicate keys and line numbers."""
    files = list(dict.fromkeys(workflow.overwrite_configfiles or []))
    if workflow.config_settings.config or (config and not files):
        raise InputError("--config has no effect here. Put the setting in the experiment file")
    if len(files) > 1:
        raise InputError("give one --configfile. Experiments are never merged")
    if files:
        return Path(files[0])
    return Path(workflow.basedir, "workflow/experiments/smoke.yaml")


def apptainer_arguments(methods: Collection[Any], further: str | None, image: str) -> list[str]:
    """Apptainer's further arguments and the image, under `--sdm apptainer`.

    Snakemake's `container:` would put the launcher inside too, where it has no srun.
    """
    if DeploymentMethod.APPTAINER not in methods:
        return []
    if "://" not in image:
        if not Path(image).exists():
            raise WorkflowError(
                f"there is no image {image}. Name yours as `container:` in the experiment, or "
                "build one in a checkout: apptainer build envs/shardbench.sif envs/shardbench.def"
            )
        image = str(Path(image).absolute())
    return [*shlex.split(further or ""), image]


def _resources(run: Run) -> dict[str, int]:
    if run.unsupported:  # only its row is written, on the submitting host
        return {"nodes": 0, "tasks_per_node": 1, "gpu": 0, "gpu_if_any": 0, "timed_storage": 0}
    settings, ranks = run.as_launched, run.as_launched.most_ranks_per_node
    return {
        "nodes": settings.nodes,
        "tasks_per_node": ranks,
        "gpu": ranks if settings.device == "cuda" else 0,
        "gpu_if_any": ranks if settings.device == "auto" else 0,
        "timed_storage": int(run.times_storage),
    }
