"""What a user sees while Snakemake runs: a line for each run, and on a terminal a live view.

It filters the log records on their way to the terminal. Snakemake's log file still gets them all.
"""

import atexit
import contextlib
import logging
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text
from snakemake.logging import logger
from snakemake_interface_logger_plugins.common import LogEvent

from shardbench.experiment.plan import Plan
from shardbench.records.layout import RESULTS, verdict_log
from shardbench.records.progress import MOST_LOOKS_A_SECOND
from shardbench.system.files import text_or_empty
from shardbench.system.variables import LIVE_VIEW
from shardbench.workflow.sweep import Sweep

# Snakemake's plain messages that are worth a line, by how they begin.
_NOTHING_TO_DO = "Nothing to be done"
_HOW_TO_REPEAT = "These results are not new; `shardbench run --fresh` measures again."
_SHOWN = ("Adopted", "Creating conda environment", "Waiting at most")
_INTERRUPTED = "Terminating processes"
# Its errors that only repeat that a job has failed.
_REPEATED = (
    "Exiting because a job execution failed",
    "WorkflowError:\nAt least one job did not complete",
    "RuleException:\nCalledProcessError",
    "Errors occurred",
)


class Display(logging.Filter):
    def __init__(self, workflow: Any, plan: Plan) -> None:
        super().__init__()
        self._workflow, self._plan = workflow, plan
        self.is_interrupted = False
        self._is_quiet = bool(workflow.output_settings.quiet)
        self._is_executing = False
        self._sweep: Sweep | None = None
        self._jobs: dict[int, dict[str, Any]] = {}
        self._live: Live | None = None
        self._view, self._next_look = Text(), 0.0

        # It does nothing in a dry run, or under an option that asks for more of Snakemake's output.
        options = workflow.output_settings
        wants_more = options.verbose or options.printshellcmds or options.show_failed_logs
        if not (options.dryrun or options.debug_dag or wants_more):
            for handler in logger.handlers:
                is_file = isinstance(handler, logging.FileHandler)
                if isinstance(handler, logging.StreamHandler) and not is_file:
                    handler.filters.insert(0, self)

    def filter(self, record: logging.LogRecord) -> bool:
        """Whether Snakemake shall print the record itself."""
        try:
            return self._handle(record)
        except Exception:  # it would reach Snakemake's scheduler, and end the sweep
            traceback.print_exc()
            return True

    def _handle(self, record: logging.LogRecord) -> bool:
        event = getattr(record, "event", None)
        if event == LogEvent.WORKFLOW_STARTED:
            self._is_executing = True
        if not self._is_executing:  # as under --report, --lint and --unlock
            return not str(record.msg).startswith("Assuming unrestricted shared filesystem")
        fields = vars(record)
        if event == LogEvent.JOB_INFO:
            self._job_starts(fields)
        elif event == LogEvent.JOB_FINISHED:
            self._job_ends(fields["job_id"])
        elif event == LogEvent.JOB_ERROR:
            self._job_ends(fields["jobid"], error=fields)
        else:
            self._pass_on(record)
        return False

    def close(self) -> None:
        """Takes the live view off the screen, so that others can print."""
        if self._live:
            self._live.stop()
            self._live = None
            del os.environ[LIVE_VIEW]

    def _pass_on(self, record: logging.LogRecord) -> None:
        message, is_warning = record.getMessage(), record.levelno >= logging.WARNING
        if message.startswith(_NOTHING_TO_DO):
            verdict = text_or_empty(verdict_log(RESULTS, self._plan.name))
            self._say(f"{_NOTHING_TO_DO}. {_HOW_TO_REPEAT}\n{verdict}".rstrip())
        elif message.startswith(_INTERRUPTED):
            self.is_interrupted = True
            self._say("Ending the jobs, which may take some time")
        elif message.startswith(_SHOWN) or (is_warning and not message.startswith(_REPEATED)):
            self._say(message)

    def _job_starts(self, job: dict[str, Any]) -> None:
        self._jobs[job["jobid"]] = {name: job[name] for name in ("rule_name", "wildcards", "log")}
        sweep = self._sweep or self._begin()
        if job["rule_name"] == "measure":
            sweep.start(job["wildcards"]["run_id"], is_queued=not self._workflow.local_exec)
        elif job["rule_name"] != "tokenize":  # every run has ended
            self.close()

    def _job_ends(self, job_id: int, error: dict[str, Any] | None = None) -> None:
        job = self._jobs.pop(job_id, None)
        if job is None or self._sweep is None:
            return
        if job["rule_name"] == "measure":
            if error and self.is_interrupted:  # the run did not fail
                return
            why_no_record = ""
            if error:
                cause = (error["rule_msg"] or "").partition("For further error details")[0]
                logs = " and ".join(error["log"])
                why_no_record = f"{cause or 'Its launcher ended early. '}See {logs}"
            line = self._sweep.end(job["wildcards"]["run_id"], why_no_record)
            if not self._is_quiet:
                self._say(line)
            return
        # The other rules write their message both to their log and, without a live view, to us.
        message = "".join(text_or_empty(Path(log)).rstrip() for log in job["log"])
        if message and self._live:
            self._say(message)
        if error and not message and not self.is_interrupted:
            self._say(f"The rule {job['rule_name']} failed. --verbose shows Snakemake's account")

    def _begin(self) -> Sweep:
        jobs = self._workflow.dag.needrun_jobs()
        run_ids = [job.wildcards.run_id for job in jobs if job.rule.name == "measure"]
        self._sweep = Sweep(self._plan, run_ids)
        if self._is_quiet:
            return self._sweep
        counts = f"{len(run_ids):,} of {len(self._plan.runs):,}"
        self._say(f"{self._plan.name}: {counts} run(s) to measure")
        console = Console(stderr=True, highlight=False)
        # FORCE_COLOR makes rich take a log file for a terminal.
        if run_ids and sys.stderr.isatty() and console.is_interactive:
            self._live = Live(
                get_renderable=self._render,
                console=console,
                refresh_per_second=2,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start()
            console.show_cursor()  # else a killed Snakemake would leave it hidden
            os.environ[LIVE_VIEW] = "1"
            atexit.register(self.close)
        return self._sweep

    def _render(self) -> Text:
        """A large sweep's logs are read less often than rich draws."""
        if self._sweep and time.monotonic() >= self._next_look:
            self._view = Text("\n".join(self._sweep.view()), no_wrap=True, overflow="ellipsis")
            self._next_look = time.monotonic() + self._sweep.jobs / MOST_LOOKS_A_SECOND
        return self._view

    def _say(self, line: str) -> None:
        # A terminal that has hung up must not end the sweep.
        with contextlib.suppress(OSError):
            if self._live:
                self._live.console.print(Text(line), soft_wrap=True)
            else:
                print(line, file=sys.stderr, flush=True)
