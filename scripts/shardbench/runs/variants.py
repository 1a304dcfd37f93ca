"""The settings that a run takes on as it goes: on other ranks, at another micro-batch, in steps."""

import math
from decimal import Decimal

from shardbench.data.padding import Collator
from shardbench.runs.catalog import DEFAULTS
from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.settings.layout import divisors
from shardbench.specs.engines import ENGINES
from shardbench.system.errors import InputError

FP8_MULTIPLE = 16
"""Of every side of a matmul."""


def collator(settings: Settings) -> Collator | None:
    """What pads the run's micro-batches. None if they are packed."""
    if settings.batching == "packed":
        return None
    multiple = FP8_MULTIPLE if settings.precision == "fp8" else 1
    if ENGINES[settings.engine].needs_one_shape(settings):
        multiple = settings.seq_len
    return Collator(settings.seq_len, multiple)


def resumed(settings: Settings) -> Settings:
    """The settings of a resume job's second half: the same global batch on other ranks."""
    if settings.resume_ranks_per_node is None:
        return settings
    placement = {"ranks_per_node": settings.resume_ranks_per_node, "resume_ranks_per_node": None}
    moved = settings.model_copy(update=placement)
    ranks = moved.layout.data
    share, remainder = divmod(settings.global_batch, ranks)
    if remainder:
        raise InputError(
            f"global_batch {settings.global_batch} does not divide by the {ranks} ranks that resume"
        )
    # This size divides a rank's share, and is no larger than the one that has already fitted.
    return with_micro_batch(moved, math.gcd(share, settings.micro_batch))


def with_micro_batch(settings: Settings, size: int) -> Settings:
    accumulation = settings.global_batch // settings.layout.data // size
    return settings.model_copy(update={"micro_batch": size, "accumulation": accumulation})


def micro_batch_choices(settings: Settings) -> list[Settings]:
    """The settings that `micro_batch: max` may try, with the largest micro-batch first."""
    if not settings.largest_micro_batch or not ENGINES[settings.engine].can_accumulate(settings):
        return [settings]
    share = settings.global_batch // settings.layout.data
    choices = [with_micro_batch(settings, size) for size in reversed(divisors(share))]
    # A pipeline's schedule may need a certain number of micro-batches.
    engine = ENGINES[settings.engine]
    return [choice for choice in choices if not engine.why_unsupported("train", choice)] or choices


def with_steps(settings: Settings, job: Job, samples_per_epoch: int) -> Settings:
    """Turns `epochs` into steps. Samples of the next epoch fill up the last step."""
    if not settings.epochs:
        return settings
    # In floating point 1.1 * 100 exceeds 110, which would round up to a further step.
    samples = Decimal(str(settings.epochs)) * samples_per_epoch
    steps = math.ceil(samples / settings.global_batch)
    warmup = settings.warmup_steps
    if warmup == DEFAULTS.warmup_steps:
        warmup = min(warmup, steps - 1)
    settings = settings.model_copy(update={"steps": steps, "warmup_steps": warmup})
    check_steps(settings, job)
    return settings


def check_steps(settings: Settings, job: Job) -> None:
    """Refuses a run that would measure or save nothing."""
    steps, warmup = settings.steps, settings.warmup_steps
    if job == "resume" and not 0 < settings.resume_step < steps:
        raise InputError("a resume job needs steps on both sides of its save at checkpoint_every")
    if warmup >= steps:
        raise InputError(
            f"warmup_steps {warmup} leaves none of the {steps} steps to measure. "
            f"Valid: 0 to {steps - 1}"
        )
    cycle = ENGINES[settings.engine].cycle(settings)
    if steps - warmup < cycle:
        raise InputError(
            f"this run's work repeats every {cycle} steps, so it needs that many after warmup_steps"
        )
    if job != "train" and settings.checkpoint_every > steps:
        raise InputError(
            f"checkpoint_every {settings.checkpoint_every} never saves in {steps} steps. "
            f"Valid: 1 to {steps}"
        )
