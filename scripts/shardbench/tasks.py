"""The rules that run on the submitting host: python -m shardbench.tasks <rule> <path> <log>."""

import sys
import traceback
from pathlib import Path

from shardbench.errors import InputError
from shardbench.records.layout import RunFolder, tokens_file


def tokenize(settings: Path) -> str:
    from shardbench.data import cache

    folder = RunFolder(settings.parent)
    corpus = folder.read_run().corpus
    assert corpus is not None
    path = tokens_file(folder.results, corpus.key)
    cache.build(corpus, path)
    return f"Tokenised {corpus.file}"


def report(stamp: Path) -> str:
    from shardbench.report import build

    build.from_runs(stamp.parent)
    stamp.touch()
    return f"Built {stamp.parent}"


def verdict(stamp: Path) -> str:
    from shardbench.report.verdict import summary

    answered, text = summary(stamp.parent)
    if not answered:
        raise InputError(text)
    return text


def main(task: str, path: str, log: str) -> int:
    tasks = {"tokenize": tokenize, "report": report, "verdict": verdict}
    try:
        code, message = 0, tasks[task](Path(path))
    except InputError as error:
        code, message = 1, str(error)
    except Exception:
        code, message = 1, traceback.format_exc()
    Path(log).write_text(f"{message}\n", encoding="utf-8")
    print(message, file=sys.stderr)
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
