"""All settings: the common ones, and those that the specs declare."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, TypeAdapter, create_model
from pydantic.fields import FieldInfo

from shardbench.data.lengths import Lengths
from shardbench.settings.common import DERIVED, FOUND_BY_A_RUN, Scalar, Settings
from shardbench.settings.declaration import TRAINING_JOBS, Job, Setting
from shardbench.settings.shapes import Shape
from shardbench.settings.values import spelled
from shardbench.specs.architectures import OWN_ARCHITECTURES, model_label
from shardbench.specs.engines import ENGINES
from shardbench.specs.writers import WRITERS

_ARCH_SPELLINGS = {
    spelling: name for name, spec in OWN_ARCHITECTURES.items() for spelling in spec.spellings
}
# The settings whose value names a spec: the valid names, and their other spellings.
_NAMING_A_SPEC: dict[str, tuple[list[str], dict[str, str]]] = {
    "engine": (list(ENGINES), {}),
    "writer": (list(WRITERS), {}),
    "model.arch": (list(OWN_ARCHITECTURES), _ARCH_SPELLINGS),
}


@dataclass(frozen=True, kw_only=True)
class SettingEntry:
    name: str
    setting: Setting
    default: Any
    adapter: TypeAdapter[Any]
    """Turns what a user typed into a value."""
    engines: tuple[str, ...] = ()
    """The engines that it belongs to. Empty if it applies under every engine."""
    writers: tuple[str, ...] = ()
    """The same for writers."""


def _entry(name: str, field: FieldInfo) -> SettingEntry:
    declared = [item for item in field.metadata if isinstance(item, Setting)]
    if len(declared) != 1:
        raise TypeError(f"the setting {name} must be declared with setting()")
    setting, kind = declared[0], field.rebuild_annotation()
    if name in _NAMING_A_SPEC:
        names, spellings = _NAMING_A_SPEC[name]
        kind = Annotated[Literal[*names], spelled(**spellings)]
        listed = f"{', '.join(names[:-1])} or {names[-1]}"
        setting = replace(setting, meaning=setting.meaning.format(names=listed))
    return SettingEntry(
        name=name, setting=setting, default=field.default, adapter=TypeAdapter(kind)
    )


def _common_entries() -> Iterator[SettingEntry]:
    for name, field in Settings.model_fields.items():
        if name not in DERIVED:
            yield _entry(name, field)
        if name == "model":
            for shape_name, shape_field in Shape.model_fields.items():
                if shape_name != "hf":  # which follows from `model: hf:...`
                    yield _entry(f"model.{shape_name}", shape_field)


def _owned_entries() -> list[SettingEntry]:
    """The settings that engines and writers declare, each with its owners."""
    found: dict[str, SettingEntry] = {}
    for engine in ENGINES.values():
        for name, field in _own_fields(engine.settings):
            entry = found.get(name) or _entry(name, field)
            found[name] = replace(entry, engines=(*entry.engines, engine.name))
    for writer in WRITERS.values():
        for name, field in _own_fields(writer.settings):
            entry = found.get(name) or _entry(name, field)
            # A writer's class may extend an engine's. The inherited settings stay the engine's.
            if not entry.engines:
                found[name] = replace(entry, writers=(*entry.writers, writer.name))
    return list(found.values())


def _own_fields(model: type[BaseModel]) -> list[tuple[str, FieldInfo]]:
    common = Settings.model_fields
    return [(name, field) for name, field in model.model_fields.items() if name not in common]


def _in_column_order() -> Iterator[SettingEntry]:
    """An engine's settings follow `tuned` and a writer's `writer`, unless they name a place."""
    placed: dict[str, list[SettingEntry]] = {}
    of_engines, of_writers = [], []
    for entry in _owned_entries():
        if entry.setting.column_before is not None:
            placed.setdefault(entry.setting.column_before, []).append(entry)
        elif entry.engines:
            of_engines.append(entry)
        else:
            of_writers.append(entry)

    for common in _common_entries():
        yield from placed.get(common.name, [])
        yield common
        if common.name == "tuned":
            yield from of_engines
        if common.name == "writer":
            yield from of_writers


def _compose() -> type[Settings]:
    """One class that extends every spec's, so that each spec can take a run's settings."""
    classes: list[type[Settings]] = []  # every spec's class and its bases, each once
    specs: list[Any] = [*ENGINES.values(), *WRITERS.values()]
    for spec in specs:
        for base in spec.settings.__mro__:
            if issubclass(base, Settings) and base not in classes:
                classes.append(base)
    declared_in: dict[str, type] = {}
    for cls in classes:
        for name in vars(cls).get("__annotations__", {}):
            if name in declared_in:
                first = declared_in[name]
                raise TypeError(f"{first.__name__} and {cls.__name__} both declare {name}")
            declared_in[name] = cls
    classes.sort(key=lambda cls: len(cls.__mro__), reverse=True)  # subclasses before their bases
    return create_model("AllSettings", __base__=tuple(classes), __module__=__name__)


if TYPE_CHECKING:  # mypy cannot follow a class that is made at run time
    AllSettings = Settings
else:
    AllSettings = _compose()
DEFAULTS = AllSettings()
SETTINGS = {entry.name: entry for entry in _in_column_order()}


def applies(name: str, job: Job, engine: str | None = None, writer: str | None = None) -> bool:
    """Whether a setting, or a dotted part of one, bears on a job with this engine and writer."""
    entry = SETTINGS[name.partition(".")[0]]
    if engine and entry.engines and engine not in entry.engines:
        return False
    if writer and entry.writers and writer not in entry.writers:
        return False
    return job in entry.setting.jobs


def as_columns(settings: Settings, job: Job) -> dict[str, Scalar | None]:
    """The settings as a row. Those that do not bear on the run are null."""
    values = {name: getattr(settings, name) for name in SETTINGS if "." not in name}
    values |= {f"model.{name}": value for name, value in settings.model if name != "hf"}
    values["model"] = model_label(settings.model)
    if settings.epochs:
        values["steps"] = None

    row: dict[str, Scalar | None] = {}
    for name, value in values.items():
        is_used = SETTINGS[name].setting.used_if(values)
        if not is_used or not applies(name, job, settings.engine, settings.writer):
            row[name] = None
        elif isinstance(value, dict):
            row[name] = json.dumps(value, sort_keys=True)
        else:
            row[name] = value
    row["largest_micro_batch"] = settings.largest_micro_batch if job in TRAINING_JOBS else None
    return row


def from_columns(row: Mapping[str, Any]) -> Settings:
    """A row's settings. An `hf:` model comes back without its counts, which a row does not hold."""
    values, sizes = {}, {}
    for name, entry in SETTINGS.items():
        if row.get(name) is None:
            continue
        if name.startswith("model."):
            sizes[name.removeprefix("model.")] = row[name]
        elif isinstance(entry.default, dict):
            values[name] = json.loads(row[name])
        else:
            values[name] = row[name]
    values["model"] = Shape(**sizes)
    values |= {name: bool(row.get(name)) for name in FOUND_BY_A_RUN}
    if row.get("padding_share") is not None and row.get("batching") == "padded":
        tokens = row["tokens_per_step"] / (row["global_batch"] * row["seq_len"])
        widths = (tokens / (1 - row["padding_share"]),)
        values["lengths"] = Lengths(tokens=tokens, context=tokens, widths=widths)
    return AllSettings.model_construct(**values)
