"""The program of a script job, and the digest that stands for it in a run's id."""

import re
import shlex
from itertools import pairwise
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from shardbench.specs.architectures import py
from shardbench.system.files import digest_files, digest_value

CONFIGURATIONS = (".gin", ".json", ".py", ".toml", ".yaml", ".yml")
# A file that the program writes would give it a new id after every run.
_NAMES_AN_OUTPUT = re.compile(r"^-o$|(?<![a-z])(out|output|log|save|results?|report|metrics)\b")


def is_output(option: str) -> bool:
    return option.startswith("-") and bool(_NAMES_AN_OUTPUT.search(option.replace("_", "-")))


class Program(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    path: Path
    digest: str
    """Of the file, of what it imports from its folder, and of the configurations it is given."""

    @classmethod
    def read(cls, path: Path, arguments: str) -> "Program":
        words = [part for word in shlex.split(arguments) for part in word.split("=", 1)]
        configurations = []
        for option, name in pairwise(["", *words]):
            if name.endswith(CONFIGURATIONS) and not is_output(option) and Path(name).is_file():
                configurations.append(digest_files([Path(name)]))
        return cls(path=path, digest=digest_value([py.digest(path, "__main__"), configurations]))
