"""The submitting host's rules: python -m shardbench.workflow.tasks <rule> <path> <log> [...]."""

import contextlib
import os
import sys
import traceback
from pathlib import Path

from shardbench.records.layout import TOKENISED, RunFolder
from shardbench.system import secrets
from shardbench.system.errors import InputError, in_words
from shardbench.system.variables import LIVE_VIEW


def _perform(rule: str, path: Path, *further: str) -> str:
    """Returns the rule's message. Each imports only what it needs, to start quickly."""
    if rule == "tokenize":  # `path` is a run's settings
        from shardbench.data import cache

        tokens, run = Path(further[0]), RunFolder(path.parent).read_run()
        corpus = next(corpus for corpus in run.corpora if corpus.key == tokens.stem)
        return f"{TOKENISED} {corpus.name}: {cache.build(corpus, tokens)}"

    report = path.parent  # for the other rules, `path` is a stamp in it
    if rule == "report":
        from shardbench.report import build

        build.from_runs(report)
        path.touch()
        return f"Built {report}"
    if rule == "track":
        from shardbench.report import trackers

        tracker = path.name.rpartition("-")[2]
        return f"Sent {trackers.export(report, tracker)} run(s) to {tracker}"

    from shardbench.workflow import verdict

    answered, text = verdict.summary(report)
    if not answered:
        raise InputError(text)
    return text


def main(rule: str, path: str, log: str, *further: str) -> int:
    """Runs a rule, and writes its message or its error both to its log and to stderr."""
    try:
        code, message = 0, _perform(rule, Path(path), *further)
    except (InputError, OSError) as error:
        code, message = 1, in_words(error)
    except Exception:
        code, message = 1, traceback.format_exc()
    logged = message
    if rule in ("report", "track"):  # their logs lie in the report, and an error may name a key
        logged = secrets.hide(message, secrets.inherited())
    with contextlib.suppress(OSError):  # on a full disk, the message must still be seen
        Path(log).write_text(f"{logged}\n", encoding="utf-8")
    if LIVE_VIEW not in os.environ:  # the live view prints the log itself
        print(message, file=sys.stderr)
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
