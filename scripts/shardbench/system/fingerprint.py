"""Fingerprints of this package's code, so that a change to it is noticed."""

import re
from functools import cache
from pathlib import Path

from shardbench.system.files import PACKAGE, digest_files

_IMPORT = re.compile(rb"^\s*(?:from|import) shardbench\.(\w+)", re.MULTILINE)
_CODE_SUFFIXES = (".py", ".html", ".cpp", ".csv")


def _files(folder: str) -> list[Path]:
    return sorted(path for path in (PACKAGE / folder).rglob("*") if path.suffix in _CODE_SUFFIXES)


def reached_from(*folders: str) -> list[str]:
    """These folders of the package, and all that they import, directly or not."""
    reached = set()
    to_visit = list(folders)
    while to_visit:
        folder = to_visit.pop()
        if folder not in reached:
            reached.add(folder)
            for path in _files(folder):
                to_visit += [name.decode() for name in _IMPORT.findall(path.read_bytes())]
    return sorted(reached)


@cache
def of_code(*folders: str) -> str:
    """A digest that changes with any code that these folders can run."""
    return digest_files(path for folder in reached_from(*folders) for path in _files(folder))
