"""Readies a folder in which a report's experiment is measured again.

The report may be a stranger's. Nothing here runs any of it, and no name in it becomes a path that
is written. What would run is judged from the folder's files, as they are now.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from shardbench.analysis import recipe
from shardbench.analysis.recipe import Recipe, Value
from shardbench.analysis.tables import Row, Tables
from shardbench.experiment import document, plan
from shardbench.records.layout import RESULTS, report_folder
from shardbench.runs import program
from shardbench.runs.catalog import SETTINGS
from shardbench.system import packages, secrets
from shardbench.system.errors import InputError
from shardbench.system.files import digest_value, expanded, text_or_empty, write_text

EXPERIMENT, PROFILE, PACKAGES = (
    "reproduction.yaml",
    "original-profile.yaml",
    "original-packages.txt",
)
# Keys, and settings of free text, whose values can start nothing. Any other counts as a risk.
_HARMLESS = """
    name job repeats figures predictions label betas lora_targets encoding data_column deepspeed
"""
_NAMES_INPUT = ("model", "data", "eval_data", "tokenizer")
# A preset, a name on the hub, or a path that stays within the folder.
_STAYS_INSIDE = re.compile(r"(?!py:|hf:\W|.*\.\.)\w[\w.:@/*-]*", re.IGNORECASE)
_MOST_PACKAGES_NAMED = 8


@dataclass(frozen=True)
class Reproduction:
    folder: Path
    recipe: Recipe

    @property
    def experiment(self) -> Path:
        return self.folder / EXPERIMENT

    @property
    def report(self) -> Path:
        return report_folder(self.folder / RESULTS, plan.name_of(self.experiment))

    @cached_property
    def _values(self) -> list[Value]:
        return recipe.values(document.read(self.experiment))

    def needs(self) -> Iterator[str]:
        """What the report withheld, and the user has not supplied yet."""
        for value in self._values:
            name = recipe.file_of(value)
            if secrets.HIDDEN in value.text:
                yield f"{_quoted(value)}: write your own in place of {secrets.HIDDEN}, or delete it"
            elif name and name in self.recipe.own_files and not recipe.is_there(name, self.folder):
                more = ", with what it imports" if name.endswith(".py") else ""
                place = self.folder / expanded(name)
                yield f"{_quoted(value)}: supply {place}{more}, or name where you have it"

    def risks(self, uses_its_profile: bool) -> Iterator[str]:
        """The values that could run code or reach beyond the folder, and the files they run."""
        files = [self.folder / PROFILE] if uses_its_profile else []
        for value in self._values:
            if not _is_harmless(value):
                yield _quoted(value)
                files += filter(None, [self._code_of(value)])
        for file in dict.fromkeys(files):
            if file.is_file():
                yield f"{file}" + (", and what it imports:" if file.suffix == ".py" else ":")
                yield from (f"  | {line}" for line in text_or_empty(file).splitlines())

    def _code_of(self, value: Value) -> Path | None:
        name = recipe.file_of(value) or value.text
        is_shown = value.name in ("script", "ds_config")
        if value.name.partition(".")[0] in ("model", "arguments", "python"):
            is_shown = name.endswith(program.CONFIGURATIONS)
        return self.folder / expanded(name) if is_shown else None


def unpack(report: Path, tables: Tables, folder: Path) -> Reproduction:
    """Writes the folder's files the first time. Later the user's edits stay."""
    if any(run["source"] for run in tables.runs):
        raise InputError(f"{report} joins several reports. Name one of those")
    found = tables.recipes.get("")
    if found is None:
        raise InputError(
            f"{report} does not hold its experiment. Its author can add that by repeating "
            "`shardbench run`, which keeps the finished runs"
        )
    reproduction = Reproduction(folder, found)
    heading = f"# Reproduces the experiment {digest_value(found.experiment)}. Keep this line.\n"
    if not text_or_empty(reproduction.experiment).startswith(heading):
        files = {recipe.ds_config_name(n): text for n, text in enumerate(found.ds_configs)}
        if found.profile:
            files[PROFILE] = found.profile
        if pins := package_list(tables.runs):
            files[PACKAGES] = "\n".join(pins) + "\n"
        files[EXPERIMENT] = heading + found.experiment  # last, as it marks the folder as ready
        # Finished runs would be reused, and a report replaced.
        for name in (*files, f"{RESULTS}/runs", f"{RESULTS}/reports"):
            if os.path.lexists(folder / name):
                raise InputError(f"{folder / name} is in the way. Name another folder with -o")
        for name, text in files.items():
            write_text(folder / name, text)
    if reproduction.report.resolve() == report.resolve():
        raise InputError(f"{report} is this reproduction's own. Name another folder with -o")
    return reproduction


def package_list(runs: list[Row]) -> list[str]:
    """That of the most runs."""
    lists = Counter(run["packages"] for run in runs if run["packages"])
    words = lists.most_common(1)[0][0].split() if lists else []
    return [word for word in words if packages.PIN.fullmatch(word)]


def other_packages(runs: list[Row]) -> str | None:
    """Says which of the report's packages are missing here, or have another version."""
    differing = sorted(set(package_list(runs)) - set(packages.installed()))
    if not differing:
        return None
    more = len(differing) - _MOST_PACKAGES_NAMED
    named = ", ".join(differing[:_MOST_PACKAGES_NAMED]) + (
        f" and {more:,} more" if more > 0 else ""
    )
    return f"the report's runs had packages that this environment has not: {named}"


def _quoted(value: Value) -> str:
    return f"line {value.line}, {value.name}: {value.text}"


def _is_harmless(value: Value) -> bool:
    head = value.name.partition(".")[0]
    if value.name in _NAMES_INPUT:
        return bool(_STAYS_INSIDE.fullmatch(value.text))
    if value.name in SETTINGS and head not in _HARMLESS.split():
        schema = SETTINGS[value.name].adapter.json_schema(mode="serialization")
        kinds = schema.get("anyOf", [schema])
        return all("enum" in kind or kind["type"] not in ("string", "object") for kind in kinds)
    return head in _HARMLESS.split()
