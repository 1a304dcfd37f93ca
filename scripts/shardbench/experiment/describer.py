"""Asks a process that has torch about a model. Its answers are cached."""

import json
import subprocess
import sys
import tempfile
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from subprocess import PIPE
from typing import IO, Any

from shardbench.system import fingerprint
from shardbench.system.errors import InputError
from shardbench.system.files import cached_json, digest_files


def describe(
    file: Path, seq_len: int | None = None, function: str | None = None, digest: str | None = None
) -> dict[str, Any]:
    """The model's sizes or, with `seq_len`, its FLOPs.

    `file` is its config.json, or has the `function` of a person's own model, whose files have that
    `digest`.
    """
    key = [str(file), digest] if function else [digest_files([file])]
    try:
        ask = partial(_ask, file, seq_len, function)
        return dict(cached_json("models", [*key, seq_len, _versions()], ask))
    finally:
        if function and seq_len:  # its last question. Its modules must not serve another file
            stop()


@cache
def _versions() -> list[str]:
    return [metadata.version("transformers"), fingerprint.of_code("models")]


def _ask(config: Path, seq_len: int | None, function: str | None = None) -> Any:
    process, remarks = _process()
    assert process.stdin and process.stdout  # noqa: PT018
    question = {"config": str(config.absolute()), "seq_len": seq_len, "function": function}
    print(json.dumps(question), file=process.stdin, flush=True)
    line = process.stdout.readline()
    if not line:
        _process.cache_clear()  # the next question starts a new process
        code = process.wait()
        remarks.seek(0)
        last_line = remarks.read().strip().rpartition("\n")[2]
        raise InputError(
            f"model: the process that examines {config} ended with {code}. {last_line}"
        )
    reply = json.loads(line)
    if "error" in reply:
        raise InputError(f"model: cannot make a causal LM from {config}: {reply['error']}")
    return reply["result"]


@cache
def _process() -> tuple[subprocess.Popen[str], IO[str]]:
    """One process serves a whole plan, since importing torch takes longer than an answer does."""
    # What its libraries print matters only if it dies.
    remarks = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
    # -P keeps files in the working directory from shadowing modules.
    command = [sys.executable, "-P", "-m", "shardbench.models.describe"]
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=remarks, text=True), remarks


def stop() -> None:
    """Ends the process, if one was started, to free its memory: a driver may run for days."""
    if _process.cache_info().currsize:
        process, remarks = _process()
        process.kill()
        process.communicate()
        remarks.close()
        _process.cache_clear()
