"""Rewrites the settings and the presets in docs/experiments.md from the code: `make docs`."""

import re
import textwrap
from pathlib import Path

from shardbench.analysis import labels
from shardbench.runs.catalog import SETTINGS, SettingEntry
from shardbench.settings.declaration import ALL_JOBS, TRAINING_JOBS
from shardbench.specs.architectures import PRESETS

PAGE = Path(__file__).parent.parent / "docs/experiments.md"
_HEADING = "| Setting | Default | For | Meaning |\n"
_PRESETS_START = "The presets are "


def _default(entry: SettingEntry) -> str:
    if entry.setting.default_text is not None:
        return entry.setting.default_text
    if entry.setting.is_size and entry.default:
        return labels.size(entry.default)
    return str(entry.default).lower()


def _applies_to(entry: SettingEntry) -> str:
    if entry.engines:
        return f"engine {', '.join(entry.engines)}"
    if entry.writers:
        return f"writer {', '.join(entry.writers)}"
    jobs = SETTINGS[entry.name.partition(".")[0]].setting.jobs  # a dotted part has its whole's
    if jobs == TRAINING_JOBS:
        return ""
    others = [job for job in ALL_JOBS if job not in jobs]
    if not others:
        return "all jobs"
    if len(others) <= 2:
        return f"all but {' and '.join(others)}"
    return f"job {', '.join(jobs)}"


def _line(entry: SettingEntry) -> str:
    meaning = entry.setting.meaning
    if entry.setting.unmeasured_in == entry.setting.jobs:
        meaning += "; not part of a run's id"
    return f"| `{entry.name}` | {_default(entry)} | {_applies_to(entry)} | {meaning} |\n"


def updated(page: str) -> str:
    """The page, with a new table under `_HEADING` and a new paragraph of presets."""
    before, after = re.split(_PRESETS_START + r"(?:.+\n)+", page)
    *others, last = (f"`{name}`" for name in PRESETS)
    presets = f"{_PRESETS_START}{', '.join(others)} and {last}."
    presets += " They are shapes, without trained weights."
    page = before + textwrap.fill(presets, 110, break_on_hyphens=False) + "\n" + after
    table = _HEADING + "| --- | --- | --- | --- |\n" + "".join(map(_line, SETTINGS.values()))
    before, after = re.split(re.escape(_HEADING) + r"(?:\|.*\n)*", page)
    return before + table + after


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
