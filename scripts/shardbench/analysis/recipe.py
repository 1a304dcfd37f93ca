"""What a report keeps so that it can be measured again: its experiment and its profile.

People publish reports. So a recipe has no comment, no code, no data and no secret.
"""

import glob
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import hjson
import yaml
from pydantic import BaseModel, ValidationError

from shardbench.analysis import privacy
from shardbench.data import hub
from shardbench.data.sources import Sources
from shardbench.experiment import document, ds_config
from shardbench.experiment.document import Node
from shardbench.experiment.plan import Plan
from shardbench.runs import program
from shardbench.system import secrets
from shardbench.system.errors import InputError
from shardbench.system.files import expanded, text_or_empty, write_text

FILE = "recipe.json"
_BLOCKS_OF_SETTINGS = ("set", "grid", "include", "exclude")
# They change no run. The tables have the appearance, and a tracker is its user's own.
_LEFT_OUT = ("appearance", "trackers")
_EXPORT = re.compile(r"export \w+=\S*")
_HARMLESS_LINE = re.compile(
    r"(module|ml|ulimit|unset|(conda|mamba|micromamba) activate|spack load)( [\w./+@-]+)*"
    r"|(source|\.) [\w./+$~{}-]+"
)
_HARMLESS_OPTION = re.compile(
    r"-*(account|constraint|container-(image|mounts|workdir)|cores?-[\w-]+|cpu-(bind|freq)"
    r"|cpus-per-\w+|distribution|exclude|exclusive|gpus?(-[\w-]+)?|gres(-flags)?|hint|mem(-[\w-]+)?"
    r"|mpi|network|nodelist|ntasks[\w-]*|partition|qos|reservation|switches|threads-per-core|time"
    r")=\S*|[\w-]+"
)


class Recipe(BaseModel):
    experiment: str
    """As YAML, with the hub's models pinned, and `secrets.HIDDEN` for what is withheld."""
    ds_configs: list[str] = []
    """The contents of the files that it names by `ds_config_name`."""
    own_files: list[str] = []
    """The files and folders that it names, and the report does not hold."""
    profile: str | None = None
    """As YAML: what was in force when runs were last measured."""


class Value(NamedTuple):
    """One text of an experiment."""

    name: str
    """Its setting, such as `env.NCCL_ALGO`, or else its key, such as `resources.setup`."""
    text: str
    line: int
    after: str
    """The item before it, in a list."""


def ds_config_name(index: int) -> str:
    return f"ds_config-{index + 1}.json"


def rewritten(
    node: Node, change: Callable[[Value], str], keys: tuple[str, ...] = (), after: str = ""
) -> Any:
    """The experiment as dictionaries and lists, with each text as `change` returns it."""
    if isinstance(node.value, dict):
        return {key: rewritten(child, change, (*keys, key)) for key, child in node.value.items()}
    if isinstance(node.value, list):
        earlier = ["", *(item.value if isinstance(item.value, str) else "" for item in node.value)]
        return [rewritten(item, change, keys, earlier[n]) for n, item in enumerate(node.value)]
    if node.value is None:
        return None
    if keys[:1] == ("defaults",):
        keys = keys[1:]
    elif keys[:1] == ("studies",) and len(keys) > 2:
        keys = keys[3:] if keys[2] in _BLOCKS_OF_SETTINGS else keys[2:]
    return change(Value(".".join(keys), node.value, node.line, after))


def values(root: Node) -> list[Value]:
    found = []

    def collect(value: Value) -> str:
        found.append(value)
        return value.text

    rewritten(root, collect)
    return found


def file_of(value: Value) -> str | None:
    """The name by which the value would look for a file or a folder."""
    prefix, rest = value.text[:3].lower(), value.text[3:].strip()
    if value.name.startswith("arguments"):
        option, _, word = value.text.rpartition("=")
        option = option or value.after or value.name.partition(".")[2]
        return None if program.is_output(option) else word
    if value.name == "model":
        return {"hf:": rest, "py:": rest.rpartition(":")[0]}.get(prefix)
    if value.name == "tokenizer" and prefix == "hf:":
        return rest
    return value.text if value.name in ("data", "eval_data", "tokenizer", "script") else None


def is_there(name: str, folder: Path) -> bool:
    """Whether a file, a folder or a pattern has that name, seen from `folder`."""
    pattern = os.path.join(glob.escape(str(folder)), expanded(name))
    return os.path.exists(folder / expanded(name)) or any(glob.iglob(pattern, recursive=True))


def note(report: Path, experiment: Path, plan: Plan, profile: Mapping[str, Any] | None) -> None:
    """Writes the recipe. Without a `profile`, as when nothing is measured, the last one stays."""
    recipe = _Publisher(experiment, plan).recipe(profile)
    if profile is None:
        with suppress(ValidationError):
            recipe.profile = Recipe.model_validate_json(text_or_empty(report / FILE)).profile
    write_text(report / FILE, recipe.model_dump_json(indent=2))


def read(report: Path) -> Recipe | None:
    try:
        return Recipe.model_validate_json((report / FILE).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise InputError(f"{report / FILE} is damaged. `shardbench run` writes it again") from None


class _Publisher:
    def __init__(self, experiment: Path, plan: Plan) -> None:
        self._root, self._name = document.read(experiment), plan.name
        self._folder = experiment.parent
        self._commits = _commits(plan)
        self._ds_configs: list[str] = []
        self._own_files: dict[str, None] = {}
        self._secrets = secrets.inherited()
        for value in values(self._root):
            if value.name.startswith("env."):
                self._secrets += secrets.named_as_such({value.name: value.text})

    def recipe(self, profile: Mapping[str, Any] | None) -> Recipe:
        sections = rewritten(self._root, self._public)
        kept = {key: own for key, own in sections.items() if key not in ("name", *_LEFT_OUT)}
        return Recipe(
            experiment=secrets.hide(as_yaml({"name": self._name} | kept)),  # its keys too
            ds_configs=self._ds_configs,
            own_files=list(self._own_files),
            profile=None if profile is None else as_yaml(self._public_profile(profile)),
        )

    def _public(self, value: Value) -> str:
        head, _, key = value.name.partition(".")
        text = secrets.hide(value.text, self._secrets)
        if head == "env" and secrets.private_variables({key: value.text}):
            return secrets.HIDDEN
        if head == "resources":
            return _for_slurm(key, text)
        if head in ("arguments", "python"):
            option = value.after or key
            takes_a_secret = "=" not in option and secrets.SECRET_NAME.search(option)
            is_an_option = option.startswith("-") or "." in option
            if is_an_option and takes_a_secret and not text.startswith("--"):
                return secrets.HIDDEN
            text = secrets.hide_members(text)
        if head == "python" and "=" in text:
            return shlex.split(privacy.without_variables(shlex.quote(text)))[0]
        if head == "ds_config":
            return self._ds_config(value.text) or text
        name = file_of(value)
        if name and (is_there(name, Path()) or is_there(name, self._folder)):
            self._own_files[secrets.hide(name, self._secrets)] = None
        elif value.name in ("model", "tokenizer") and name in self._commits:
            return f"hf:{hub.split_revision(name)[0]}@{self._commits[name]}"
        return text

    def _ds_config(self, name: str) -> str | None:
        """Keeps a copy without the texts that no run reads, such as a tracker's key."""
        path = Sources(self._folder).locate(name)
        if path is None:  # as for `none`
            return None
        read_keys = {entry.key for entry in ds_config.read(path, []).values()}

        def is_kept(key: str, value: Any) -> bool:
            is_plain = value is None or isinstance(value, dict | int | float)
            return is_plain or value == "auto" or key in read_keys

        def kept(section: dict[str, Any], prefix: str) -> dict[str, Any]:
            return {
                key: kept(value, f"{prefix}{key}.") if isinstance(value, dict) else value
                for key, value in section.items()
                if is_kept(prefix + key, value)
            }

        config = kept(hjson.loads(document.read_text(path, "ds_config")), "")
        text = secrets.hide(json.dumps(config, indent=2), self._secrets) + "\n"
        if text not in self._ds_configs:
            self._ds_configs.append(text)
        return ds_config_name(self._ds_configs.index(text))

    def _public_profile(self, profile: Mapping[str, Any]) -> dict[str, Any]:
        public = {}
        for key, value in profile.items():
            if isinstance(value, list):
                lines = [secrets.hide(line, self._secrets) for line in value]
                public[key] = [_for_slurm(key.removeprefix("submitit-"), line) for line in lines]
            else:
                public[key] = json.loads(secrets.hide(json.dumps(value), self._secrets))
        return public


def _commits(plan: Plan) -> dict[str, str]:
    """For each model and tokenizer that came from the hub."""
    commits: dict[str, str] = {}
    for run in plan.runs.values():
        file = run.corpus.tokenizer.file if run.corpus else None
        if file and (commit := hub.commit_of(file)):
            commits.setdefault(run.settings.tokenizer.removeprefix("hf:"), commit)
        if (model := run.settings.model.hf) and model.revision:
            commits[model.source] = model.revision
    return commits


def _for_slurm(key: str, text: str) -> str:
    """A line of shell, or an option, can hold a secret anywhere. So only known forms are shown."""
    if key in ("sbatch", "srun") and not _HARMLESS_OPTION.fullmatch(text):
        option = re.match(r"[\w-]+=", text)
        return (option[0] if option else "") + secrets.HIDDEN
    if key != "setup" or _HARMLESS_LINE.fullmatch(text):
        return text
    return privacy.without_variables(text) if _EXPORT.fullmatch(text) else secrets.HIDDEN


class _Dumper(yaml.SafeDumper):
    """An experiment's values are all text, and need no quotes to say so."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if tag.endswith((":int", ":float", ":bool")) else tag


def as_yaml(value: Mapping[str, Any]) -> str:
    as_text = json.loads(json.dumps(value), parse_int=str, parse_float=str)
    options: Any = {"sort_keys": False, "allow_unicode": True, "width": sys.maxsize}
    return str(yaml.dump(as_text, Dumper=_Dumper, **options))
