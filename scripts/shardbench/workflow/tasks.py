"""The submitting host's rules: python -m shardbench.workflow.tasks <rule> <path> <log> [...]."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from shardbench.records.layout import TOKENISED, RunFolder
from shardbench.system import secrets
from shardbench.system.errors import InputError, in_words
from shardbench.system.variables import LIVE_VIEW


def tokenize(settings: Path, tokens: Path) -> str:
    from shardbench.data import cache

    run = RunFolder(settings.parent).read_run()
    corpus = next(corpus for corpus in run.corpora if corpus.key == tokens.stem)
    return f"{TOKENISED} {corpus.name}: {cache.build(corpus, tokens)}"


def report(stamp: Path) -> str:
    from shardbench.report import build

    build.from_runs(stamp.parent)
    stamp.touch()
    return f"Built {stamp.parent}"


def track(stamp: Path) -> str:
    from shardbench.report import trackers

    tracker = stamp.name.rpartition("-")[2]
    return f"Sent {trackers.export(stamp.parent, tracker)} run(s) to {tracker}"


def verdict(stamp: Path) -> str:
    from shardbench.workflow.verdict import summary

    answered, text = summary(stamp.parent)
    if not answered:
        raise InputError(text)
    return text


def main(task: str, path: str, log: str, *further: str) -> int:
    """Runs a task, and writes its message or its error both to the rule's log and to stderr."""
    tasks: dict[str, Callable[..., str]] = {
        "tokenize": tokenize,
        "report": report,
        "track": track,
        "verdict": verdict,
    }
    paths = [Path(name) for name in (path, *further)]
    try:
        code, message = 0, tasks[task](*paths)
    except InputError as error:
        code, message = 1, str(error)
    except OSError as error:
        code, message = 1, in_words(error)
    except Exception:
        code, message = 1, traceback.format_exc()
    logged = message
    if task in ("report", "track"):  # their logs lie in the report, and an error may name a key
        logged = secrets.hide(message, secrets.inherited())
    with contextlib.suppress(OSError):  # on a full disk, the message must still be seen
        Path(log).write_text(f"{logged}\n", encoding="utf-8")
    if LIVE_VIEW not in os.environ:  # the live view prints the log itself
        print(message, file=sys.stderr)
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
