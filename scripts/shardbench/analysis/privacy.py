"""What a report may say of a run. People publish reports, so those hold no data and no secret.

A run's own folder is private, and keeps everything. Every table that is written to a report, or
read from one, passes through here.
"""

import json
import re
from typing import Any

import pyarrow as pa

from shardbench.records.summary import LAST_LINES, NOT_TOKENISED
from shardbench.system import secrets

_SAMPLES = ("first_sample", "eval_first_sample")
# Columns that hold what a user typed, such as a path or a URL.
_TELL_RUNS_APART = (
    "label",
    "checkpoint_dir",
    "nvme_dir",
    "container",
    "script",
    "arguments",
    "python",
)
_TYPED = (*_TELL_RUNS_APART, "model", "data", "eval_data", "tokenizer", "deepspeed_config")
_MESSAGES = ("reason", "not_tuned", "why_no_flops")
COLUMNS = ("env", *_SAMPLES, *_TYPED, *_MESSAGES)

# The place in a person's own model, that line of code, the error's class, and its message.
_OWN_ERROR = re.compile(r"(, line \d+) \(`.*?`\): (\w+).*", re.DOTALL)
_QUOTED = re.compile(r"""(?<!\w)b?('(?:[^'\\]|\\.)*(?:'|$)|"(?:[^"\\]|\\.)*(?:"|$))""")
_ASSIGNMENT = re.compile(r"(?<=')\w+=(?!<hidden)[^']*|(?<!\S)\w+=(?!<hidden)\S*")  # quoted or not
_TENSOR = re.compile(r"\b(tensor|array)\(\[[^)]*\)?")


def public(runs: pa.Table) -> pa.Table:
    """The table of runs without training text and secrets. A second pass changes nothing."""
    inherited = secrets.inherited()
    rows = runs.select([*COLUMNS, "status", "read_format"]).to_pylist()
    rows = [_public_row(row, inherited) for row in rows]
    for name in COLUMNS:
        index = runs.schema.get_field_index(name)
        runs = runs.set_column(index, name, pa.array([row[name] for row in rows], pa.string()))
    return runs


def _public_row(row: dict[str, Any], inherited: list[str]) -> dict[str, Any]:
    row = row | dict.fromkeys(_SAMPLES)
    variables = json.loads(row["env"] or "{}")
    private = secrets.private_variables(variables)
    if private:
        row["env"] = json.dumps(secrets.hide_variables(variables), sort_keys=True)

    known = secrets.named_as_such(private) + inherited
    for name in _TYPED:
        if row[name]:
            shown = (
                secrets.hide_options(row[name]) if name in ("arguments", "python") else row[name]
            )
            if name == "python":  # as in `env NAME=value python`
                shown = without_variables(shown)
            shown = secrets.hide(shown, known)
            if name in _TELL_RUNS_APART:
                shown = shown.replace(secrets.HIDDEN, secrets.stand_in(row[name]))
            row[name] = shown

    for name in _MESSAGES:
        if not row[name]:
            continue
        # A person's own code can put anything in its message, and its line may hold a key.
        message = _OWN_ERROR.sub(r"\1: \2", row[name])
        message = message.partition(LAST_LINES)[0]
        if name == "why_no_flops" and message != row[name]:
            message += ")"  # which closed the message
        if name == "reason" and row["status"] == "failed":
            message = _without_data(message, has_read_data=bool(row["read_format"]))
        row[name] = secrets.hide_in_message(message, [*private.values(), *known])
    return row


def without_variables(command: str) -> str:
    """With each `NAME=value` treated as a variable of `env` is."""

    def public_form(found: re.Match[str]) -> str:
        name, value = found[0].split("=", 1)
        return f"{name}={secrets.HIDDEN}" if secrets.private_variables({name: value}) else found[0]

    return _ASSIGNMENT.sub(public_form, command)


def _without_data(reason: str, has_read_data: bool) -> str:
    """A reader's messages quote cells. Later errors quote names, which are kept, or show tokens."""
    if reason.startswith(NOT_TOKENISED):
        return f"{NOT_TOKENISED}: its log in results/cache says why"

    def unless_a_name(quoted: re.Match[str]) -> str:
        is_name = has_read_data and re.fullmatch(r"'[\w.]+'", quoted[0])
        return quoted[0] if is_name else "'...'"

    return _TENSOR.sub(r"\1(...)", _QUOTED.sub(unless_a_name, reason))
