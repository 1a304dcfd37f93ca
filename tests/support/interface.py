"""What a program can call or name. `python -m support.interface <file> <library>...` saves it."""

import importlib
import inspect
import json
import sys
from pathlib import Path

from typer.main import get_command

from shardbench.cli import app
from shardbench.records.schemas import TABLES
from shardbench.training.checkpointing.deepspeed.attachment import Attachment
from snakemake_executor_plugin_submitit import ExecutorSettings


def _parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def _methods(kind):
    return {
        f"{kind.__name__}.{name}": _parameters(function)
        for name, function in inspect.getmembers(kind, inspect.isfunction)
        if name == "__init__" or not name.startswith("_")
    }


def functions(libraries):
    found = _methods(Attachment)  # what `attach` returns
    for library in libraries:
        module = importlib.import_module(f"shardbench.{library}")
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                found |= {f"{library}.{name}": [], **_methods(value)}
            else:
                found[f"{library}.{name}"] = _parameters(value)
    return found


def describe(libraries):
    commands = get_command(app).commands
    return {
        "libraries": libraries,
        "functions": functions(libraries),
        "options": {
            f"{name} {spelling}": repr(option.default)
            for name, command in commands.items()
            for option in command.params
            for spelling in option.opts
        },
        "profile keys": {name: repr(value) for name, value in vars(ExecutorSettings()).items()},
        "columns": {
            f"{table}.{field.name}": str(field.type)
            for table, schema in TABLES.items()
            for field in schema
        },
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(describe(sys.argv[2:]), indent=1) + "\n")
