"""Combinations that no machine can run. A grid may hold them: each gets a row, not an error."""

import math

from shardbench.runs.catalog import DEFAULTS, SETTINGS
from shardbench.runs.variants import FP8_MULTIPLE, resumed
from shardbench.settings.common import Settings
from shardbench.settings.declaration import SAVING_JOBS, Job
from shardbench.settings.shapes import Shape
from shardbench.specs import context
from shardbench.specs.architectures import ARCHITECTURES, mlp_width, model_label
from shardbench.specs.engines import ENGINES
from shardbench.specs.layouts import why_layout_is_impossible
from shardbench.specs.writers import WRITERS
from shardbench.specs.writers.interface import SourceWriterSpec

_MUST_BE_OFFERED = [name for name, entry in SETTINGS.items() if entry.setting.engine_must_offer]


def why_unsupported(job: Job, settings: Settings) -> str | None:
    if job == "script":
        return None
    if job == "storage":
        able = [name for name, spec in WRITERS.items() if isinstance(spec, SourceWriterSpec)]
        if settings.writer in able:
            return WRITERS[settings.writer].why_unsupported(job, settings)
        return (
            f"the writer {settings.writer} saves a live engine, and a storage job has none. "
            f"Valid: {', '.join(able)}"
        )
    if job == "probe" and settings.precision == "fp8":
        return "a probe has no matmuls in fp8. Use bf16"
    engine = ENGINES[settings.engine]
    reason = (
        _why_model_unsupported(settings)
        or _why_workload_unsupported(settings)
        or _why_encoder_unsupported(job, settings)
        or _why_not_offered(settings)
        or context.why_unsupported(settings)
        or why_layout_is_impossible(settings)
        or why_layout_is_impossible(resumed(settings))
        or _why_matrices_stay_apart(job, settings)
        or engine.why_unsupported(job, settings)
        or engine.why_unsupported(job, resumed(settings))
    )
    if not reason and job == "rehearsal":
        return _why_not_rehearsed(settings)
    if reason or job not in SAVING_JOBS:
        return reason
    if reason := WRITERS[settings.writer].why_unsupported(job, settings):
        return reason
    if settings.resume_ranks_per_node and not engine.resumes_on_other_ranks:
        return f"the engine {engine.name} resumes only on as many ranks as it saved on"
    return None


def _why_matrices_stay_apart(job: Job, settings: Settings) -> str | None:
    """For an optimizer that needs whole ones."""
    if not settings.optimizer_spec.matrix_moments:
        return None
    if job == "storage":
        return (
            f"a storage job gives every weight the same state, which {settings.optimizer} does not"
        )
    if settings.offload_optimizer == "nvme":
        return f"DeepSpeed swaps only Adam's state to NVMe, and not {settings.optimizer}'s"
    if cause := ENGINES[settings.engine].what_hides_matrices(settings):
        return (
            f"{settings.optimizer} needs whole matrices, and cannot find their parts under "
            f"{cause}. Use engine: fsdp2 with tuned: true"
        )
    return None


def _why_not_rehearsed(settings: Settings) -> str | None:
    model, layout = settings.model.hf, ENGINES[settings.engine].layout(settings)
    if model and model.function and layout.tensor > 1:
        return "a py: model is split only after a trial on all ranks, which a rehearsal lacks"
    return None


def _why_not_offered(settings: Settings) -> str | None:
    engine = ENGINES[settings.engine]
    needed = [
        name for name in _MUST_BE_OFFERED if getattr(settings, name) != getattr(DEFAULTS, name)
    ]
    if settings.precision == "fp8":
        needed.append("fp8")
    for name in needed:
        if name not in engine.offers:
            able = [other for other, spec in ENGINES.items() if name in spec.offers]
            return f"the engine {engine.name} has no {name}. Valid: {', '.join(able)}"
    return None


def _why_workload_unsupported(settings: Settings) -> str | None:
    needs_gpu = settings.precision == "fp8" or settings.attention in ("efficient", "cudnn")
    if needs_gpu and settings.device == "cpu":
        return "fp8, and the attention kernels efficient and cudnn, need a GPU"
    if settings.precision == "fp8" and _linear_multiple(settings.model) % FP8_MULTIPLE:
        return f"fp8 needs the layers' widths in multiples of {FP8_MULTIPLE}"
    if settings.attention == "eager" and not settings.model.hf:
        return "eager attention is transformers' own. For our models use math"
    is_planned = settings.recompute in ("auto", "offload")
    if is_planned and ENGINES[settings.engine].layout(settings).pipeline > 1:
        return (
            f"recompute: {settings.recompute} plans for one micro-batch at a time, and a pipeline "
            "holds several"
        )
    if settings.lora_rank and settings.task == "qqp":
        return "LoRA would freeze the task qqp's new head"
    if settings.lora_rank and settings.precision == "fp8":
        return "LoRA is not measured in fp8"
    if settings.save_model and not ENGINES[settings.engine].can_restart(settings):
        return (
            "save_model cannot read the weights under an offload_method, AutoTP, AutoEP or Ulysses"
        )
    return None


def _linear_multiple(shape: Shape) -> int:
    if shape.hf:
        return shape.hf.linear_multiple
    return math.gcd(shape.hidden, 2 * shape.kv_width, mlp_width(shape))


def _why_encoder_unsupported(job: Job, settings: Settings) -> str | None:
    shape = settings.model
    if not shape.hf or not shape.hf.has_encoder:
        return None
    if job not in SAVING_JOBS:
        return f"{model_label(shape)} has an encoder: it is for checkpoint, resume and storage jobs"
    if settings.task != "lm" or settings.answers_only or settings.seq_len < 2:
        return (
            f"{model_label(shape)} has an encoder: it needs the task lm, a seq_len of 2 or more, "
            "and no answers_only"
        )
    if settings.batching == "padded":
        return f"{model_label(shape)} has an encoder, which reads half of a window. It cannot pad"
    return None


def _why_model_unsupported(settings: Settings) -> str | None:
    shape = settings.model
    is_causal = ARCHITECTURES[shape.arch].is_causal
    if settings.task == "mlm" and is_causal:
        names = " or ".join(name for name, spec in ARCHITECTURES.items() if not spec.is_causal)
        return f"the task mlm needs the arch {names}, whose attention looks both ways"
    if settings.task != "mlm" and not is_causal:
        return f"the task {settings.task} needs a causal model, and {shape.arch} is not one"
    if shape.hf and shape.hf.function:
        if settings.task != "lm" or settings.dropout or settings.attention == "eager":
            return (
                "a py: model is for the task lm, with the dropout and attention that it has itself"
            )
        if settings.recompute and not shape.hf.can_recompute:
            return f"{model_label(shape)} has no ModuleList of blocks to recompute"
    if shape.hf and shape.hf.why_not_its_loss:
        return f"cannot train with {shape.hf.why_not_its_loss} in config.json to train without it"
    if shape.hf and settings.dropout and not shape.hf.has_dropout:
        return f"the configuration of {model_label(shape)} has no rate of dropout to set"
    if shape.hf and settings.recompute and not shape.hf.can_recompute:
        return f"transformers cannot recompute the blocks of {model_label(shape)}"
    return None
