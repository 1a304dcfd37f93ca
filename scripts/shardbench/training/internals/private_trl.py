"""The private names of TRL that we rely on. We never import it ourselves."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

from shardbench.system.patching import replaced

STATISTICS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_PARAMETERS = (
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs"),
)
_SINCE_1_20 = ("support_ids", "score_ids")  # with one more result


def with_head(head: Callable[..., dict[str, Any]]) -> AbstractContextManager[None]:
    """Inside it, TRL's fused forward pass has `head` score the hidden states, given its arguments.

    TRL's own function stays for arguments, or a signature, that we do not know.
    """
    module: Any = sys.modules.get("trl.trainer.utils")
    theirs = getattr(module, "_ChunkedLogProbFunction", None)
    if not hasattr(theirs, "forward"):
        return nullcontext()
    assert theirs is not None
    names = tuple(inspect.signature(theirs.forward).parameters)[1:]
    if names not in (_PARAMETERS, _PARAMETERS + _SINCE_1_20):
        return nullcontext()

    def apply(*arguments: Any) -> Any:
        known, others = arguments[: len(_PARAMETERS)], arguments[len(_PARAMETERS) :]
        if len(known) < len(_PARAMETERS) or any(other is not None for other in others):
            return theirs.apply(*arguments)
        found = head(**dict(zip(_PARAMETERS, known, strict=True)))
        return (*map(found.get, STATISTICS), *[None] * (names != _PARAMETERS))

    return replaced(module, "_ChunkedLogProbFunction", SimpleNamespace(apply=apply))
