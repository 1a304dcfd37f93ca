"""Which of a run's passes `shardbench.tuned` may unpad, and whose head it may fuse."""

from shardbench.settings.common import Settings
from shardbench.specs.engines import ENGINES


def why_padding_stays(settings: Settings) -> str | None:
    """Before any trial of the model's family. It also holds for the mask of packed records."""
    model = settings.model.hf
    if not model or model.function:
        return "a model that is not transformers' computes it"
    if "unpad" not in ENGINES[settings.engine].tuned_parts(settings):
        return "Mobius, a pipeline, AutoTP, Ulysses and the engine tensor compute it"
    if settings.attention != "auto":
        return f"the kernel of attention: {settings.attention} does not take variable lengths"
    if settings.precision == "fp8" and settings.batching == "padded":
        return "fp8 needs a multiple of 16 tokens"
    return None


def calls_with_labels(settings: Settings) -> bool:
    """Whether the model makes its own loss in training, as in a person's loop."""
    model = settings.model.hf
    can = model is not None and model.takes_shifted_labels and settings.task == "lm"
    return can and bool(ENGINES[settings.engine].tuned_parts(settings))


def fallbacks(settings: Settings) -> dict[str, str]:
    """For `not_tuned`, what the library is not even asked to do in a tuned run."""
    reasons, model = {}, settings.model.hf
    if settings.batching == "padded" and (reason := why_padding_stays(settings)):
        reasons["padding"] = reason
    may_fuse = settings.task == "lm" and "fuse_head" in ENGINES[settings.engine].tuned_parts(
        settings
    )
    if (
        may_fuse
        and model
        and not (model.function or model.has_encoder or model.takes_shifted_labels)
    ):
        reasons["head"] = f"{model.family}'s own loss was not seen to heed shift_labels"
    return reasons


def as_expected(settings: Settings, has_records: bool) -> Settings:
    """With `unpadded` and `fused_head` as planning foresees them."""
    model, parts = settings.model.hf, ENGINES[settings.engine].tuned_parts(settings)
    may_unpad = has_records and not why_padding_stays(settings) and not settings.dropout
    expected = {
        "unpadded": bool(may_unpad and model and not model.keeps_padding),
        "fused_head": calls_with_labels(settings) and "fuse_head" in parts,
    }
    return settings.model_copy(update=expected)
