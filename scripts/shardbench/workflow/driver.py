"""What the Snakefile asks about an experiment. It runs inside Snakemake, without torch."""

import inspect
import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from snakemake.io import ancient
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.settings import DeploymentMethod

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
from shardbench.records.schemas import SCHEMAS
from shardbench.runs.run import Run
from shardbench.system import fingerprint, secrets
from shardbench.system.errors import InputError
from shardbench.system.files import PACKAGE, digest_value, write_text
from shardbench.system.variables import APPTAINER, CONDA, remember_thread_counts
from shardbench.workflow import display, locks, origin
from snakemake_executor_plugin_submitit import ExecutorSettings, slurm

_IMPORT_PATH = Path(".snakemake", "shardbench-path")
T = TypeVar("T")


class Driver:
    def __init__(self, workflow: Any, config: Mapping[str, object]) -> None:
        try:
            self._file = _experiment(workflow, config)
            self.plan = plan.load(self._file)
            origin.check(self.plan, self._file)
        except InputError as error:
            raise WorkflowError(str(error)) from None
        self._lock = locks.join_drivers()  # held for as long as Snakemake runs
        self._workflow = workflow
        self._display = display.install(workflow, self.plan)
        remember_thread_counts()
        self.cores = workflow.resource_settings.cores or 1  # unset on a cluster
        if placement.is_needed():  # the runs then take nodes, and none of this host's cores
            self.cores = 1
            workflow.register_resource("allocated_nodes", allocation.job_nodes())
        self._folder = report_folder(RESULTS, self.plan.name)
        deployment = workflow.deployment_settings
        self._conda = DeploymentMethod.CONDA in deployment.deployment_method
        self._apptainer = apptainer_arguments(
            deployment.deployment_method, deployment.apptainer_args, self.plan.container
        )
        self._run_by_corpus: dict[str, Run] = {}
        for run in self.plan.runs.values():
            for corpus in run.corpora:
                self._run_by_corpus[corpus.key] = run
        self._resources = {run_id: _resources(run) for run_id, run in self.plan.runs.items()}
        self._skipped: dict[str, str] = {}
        if self.plan.predictions.skip or self.plan.predictions.size_requests:
            self._predict()
        for note in self.plan.notes:
            print(f"note: {note}", file=sys.stderr)
        # Unless the user sets another limit, runs that time a disk take turns.
        if "timed_storage" not in workflow.global_resources:
            workflow.register_resource("timed_storage", 1)

    def _predict(self) -> None:
        options = self.plan.predictions
        for run_id, run in self.plan.runs.items():
            if options.skip:
                reason = self._forecast.cannot_fit(run)
                if reason:
                    self._skipped[run_id] = reason
            if options.size_requests:
                self._resources[run_id] |= self._forecast.request(run)

    @cached_property
    def _forecast(self) -> Any:
        from shardbench.advice import forecast  # which imports pandas

        return forecast.from_reports(self.plan.predictions)

    @property
    def _plan_text(self) -> str:
        """All that the report takes from the experiment."""
        fields = self.plan.model_dump(include={"name", "studies", "figures", "appearance"})
        return secrets.hide(json.dumps(fields | {"skipped": self._skipped}))

    @property
    def python(self) -> list[str]:
        """A conda environment holds only the dependencies, and imports this copy of the code."""
        if self._conda:
            return ["env", f"PYTHONPATH={_IMPORT_PATH.absolute()}", "python", "-P"]
        return [sys.executable, "-P"]

    @property
    def launcher(self) -> list[str]:
        """The same, with what the launcher must know of the ranks' software."""
        variables = []
        if self._conda:
            variables.append(f"{CONDA}=1")
        if self._apptainer:
            variables.append(f"{APPTAINER}={json.dumps(self._apptainer)}")
        return ["env", *variables, *self.python] if variables else self.python

    @property
    def records(self) -> list[str]:
        wanted = (run_id for run_id in self.plan.runs if run_id not in self._skipped)
        return [str(RunFolder.of(RESULTS, run_id).record) for run_id in wanted]

    @property
    def tables(self) -> list[str]:
        return [self.report_file(f"{name}.parquet") for name in SCHEMAS]

    @property
    def stamp(self) -> str:
        """A file whose name changes with the plan and with the report's code."""
        inputs = [self._plan_text, fingerprint.of_code("report")]
        return self.report_file(STAMP_PREFIX + digest_value(inputs))

    def report_file(self, name: str) -> str:
        return str(self._folder / name)

    @property
    def verdict_log(self) -> str:
        return str(verdict_log(RESULTS, self.plan.name))

    @staticmethod
    def missing(*paths: str) -> list[str]:
        return [path for path in paths if not Path(path).exists()]

    @property
    def settings_of_run(self) -> Callable[[Any], str]:
        return _with_signature(
            lambda wildcards: str(RunFolder.of(RESULTS, wildcards.run_id).settings)
        )

    def settings_of_corpus(self, wildcards: Any) -> str:
        """The settings file of a run that reads the corpus. Any such run describes it in full."""
        run = self._run_by_corpus[wildcards.corpus]
        return str(RunFolder.of(RESULTS, run.id).settings)

    @property
    def tokens(self) -> Callable[[Any], list[Any]]:
        return _with_signature(lambda wildcards: self._tokens(wildcards.run_id))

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

        def amount(wildcards: Any) -> int:
            if self._site is None or not self._site.size_requests:
                return 0
            request: dict[str, int] = self._forecast.request(self.plan.runs[wildcards.run_id])
            return request[f"sized_{name}"]

        return _with_signature(amount)

    @property
    def overrides(self) -> str | Callable[[Any], str]:
        """A study's own `resources`, as the executor reads them."""
        if not self.plan.resources:
            return ""
        resources = self.plan.resources
        return _with_signature(lambda wildcards: json.dumps(resources.get(wildcards.run_id, {})))

    @property
    def allocated_nodes(self) -> int | Callable[[Any], int]:
        """How much of a shared allocation a run takes."""
        if not placement.is_needed():
            return 0

        def amount(wildcards: Any) -> int:
            nodes = self._resources[wildcards.run_id]["nodes"]
            return 0 if self._site or nodes > allocation.job_nodes() else nodes

        return _with_signature(amount)

    @property
    def priority(self) -> int | Callable[[Any], int]:
        """Jobs that a killed driver left go first. Until they are adopted they count against no
        limit, and new ones could share their disk."""
        live = slurm.names_that_may_live()
        return _by_run({run_id: int(f"measure-{run_id}" in live) for run_id in self.plan.runs})

    def start(self) -> None:
        """Writes each run's settings: all that its job will know. A dry run does not get here."""
        for run_id, run in self.plan.runs.items():
            RunFolder.of(RESULTS, run_id).write_run(run)
        origin.note(self.plan.name, self._file)
        write_text(self._folder / PLAN_FILE, self._plan_text)
        if self._conda:
            link = _IMPORT_PATH / PACKAGE.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(PACKAGE)
        if self.plan.trackers:
            command = [sys.executable, "-P", "-m", "shardbench.report.live", str(self._folder)]
            with (self._folder / "live.log").open("w") as log:  # it ends when Snakemake does
                subprocess.Popen([*command, *self.plan.trackers], stdout=log, stderr=log)

    def report_what_there_is(self) -> None:
        """A job that was cancelled, or whose node died, leaves no record, and Snakemake then skips
        the report. Build it anyway, with a `failed` row for each such run."""
        self._display.close()
        if all(Path(record).exists() for record in self.records):
            return
        from shardbench.report import build
        from shardbench.workflow import verdict

        build.from_runs(self._folder)
        if self._display.is_interrupted:
            left = sum(not Path(record).exists() for record in self.records)
            text = (
                f"Interrupted, with {left:,} of {len(self.plan.runs):,} run(s) left. Repeat the "
                f"command to go on.\nReport so far: {self._folder / 'index.html'}"
            )
        else:
            _, text = verdict.summary(self._folder)
        print(text, file=sys.stderr)


def _with_signature(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Stores the function's signature on it.

    Snakemake inspects it several times for each job, which is otherwise a fifth of a large dry run.
    """
    function.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return function


def _by_run(values: dict[str, int]) -> int | Callable[[Any], int]:
    """A constant if all runs agree, and otherwise a function of a job's wildcards."""
    first, *others = set(values.values())
    if not others:
        return first
    return _with_signature(lambda wildcards: values[wildcards.run_id])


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
    settings, ranks = run.settings, run.settings.most_ranks_per_node
    return {
        "nodes": settings.nodes,
        "tasks_per_node": ranks,
        "gpu": ranks if settings.device == "cuda" else 0,
        "gpu_if_any": ranks if settings.device == "auto" else 0,
        "timed_storage": int(run.times_storage),
    }
