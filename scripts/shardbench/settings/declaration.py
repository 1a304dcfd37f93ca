"""How a setting is declared: a typed field whose value is a call of `setting`.

Its column, its line in docs/experiments.md and its part in a run's id all follow from that.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import Field

from shardbench.settings.values import spelled

Job = Annotated[
    Literal["train", "rehearsal", "checkpoint", "resume", "probe", "storage", "script"], spelled()
]
OWN_JOBS: tuple[Job, ...] = ("train", "rehearsal", "checkpoint", "resume", "probe", "storage")
"""Those whose ranks run our code."""
ALL_JOBS: tuple[Job, ...] = (*OWN_JOBS, "script")
SPEED_JOBS: tuple[Job, ...] = ("train", "script")
"""Those whose result is the speed of training."""
TRAINING_JOBS: tuple[Job, ...] = ("train", "rehearsal", "checkpoint", "resume")
STEPPING_JOBS: tuple[Job, ...] = (*TRAINING_JOBS, "script")
SAVING_JOBS: tuple[Job, ...] = ("checkpoint", "resume")
"""Those that time the saves of an engine."""
MODEL_JOBS: tuple[Job, ...] = (*TRAINING_JOBS, "storage")
WRITER_JOBS: tuple[Job, ...] = (*SAVING_JOBS, "storage")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Setting:
    """Run ids leave out settings at their default. So a released default must never change, and a
    new setting's default must mean what stored runs did."""

    meaning: str
    """In Markdown, for the reference."""
    _: KW_ONLY
    default_text: str | None = None
    """For the reference, where the field's own default would mislead."""

    jobs: tuple[Job, ...] = TRAINING_JOBS
    """The jobs that it applies to. In any other it is ignored, and its column is null."""
    unmeasured_in: tuple[Job, ...] = ()
    """The jobs in which it changes no measurement, and so is neither in the id nor a grid axis."""
    in_id: bool = True
    """False where something else stands for it, as a file's digest does for its path."""
    used_if: Callable[[Mapping[str, Any]], object] = lambda _: True
    """Of a run's settings by name. Where it is false, the setting is ignored and null."""
    engine_must_offer: bool = False
    """Whether any value but the default is unsupported, unless the engine's spec `offers` it."""
    searched: tuple[Any, ...] = ()
    """The values that `shardbench search` tries. Among equally good ones it prefers the first."""
    searched_to_offload: tuple[Any, ...] = ()
    """Further ones, which move state to the host. It tries them where devices' memory is short."""

    label: Callable[[Any], str] | None = None
    """A value's words in a figure, if not `name=value`. Empty for a value that needs none."""
    always_labelled: bool = False
    """Whether a figure names it even where other settings tell the runs apart."""
    follows_others: bool = False
    """Whether it often varies only because another does. A figure then names that other one."""
    is_size: bool = False
    """Whether it counts bytes."""
    column_before: str | None = None
    """For a spec's setting: the common one that it precedes, if it is not to follow its owner."""


def setting(default: Value, meaning: str, **options: Any) -> Value:
    """`options` are the further fields of `Setting`."""
    field: Any = Field(default)
    field.metadata.append(Setting(meaning, **options))
    return cast(Value, field)
