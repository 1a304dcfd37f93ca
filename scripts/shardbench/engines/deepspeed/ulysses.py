"""DeepSpeed's own context parallelism, Ulysses, around the sdpa attention of transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch import Tensor

from shardbench.data.sampling import IGNORED
from shardbench.engines.protocol import Setup
from shardbench.models.network import Network
from shardbench.specs.engines.deepspeed import DeepSpeedSettings
from shardbench.system.errors import RunError
from shardbench.training.parallel import collectives, context_trial
from shardbench.training.tuning import patches
from shardbench.training.tuning.survey import Survey


def split_tokens(network: Network, setup: Setup[DeepSpeedSettings]) -> Any:
    """Returns the `mpu` for `deepspeed.initialize`."""
    settings, size = setup.settings, setup.settings.context_parallel
    config = network.body.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    causes = {
        "drops the mask of a window": any(own and own < settings.seq_len for own in windows),
        "needs keys and values of one width": hasattr(config, "v_head_dim"),
        "would choose rotary frequencies by a rank's own tokens": Survey(
            network.body, patches.of(network)
        ).rotates_by_length,
    }
    if cause := next(filter(causes.get, causes), None):
        raise RunError("unsupported", f"DeepSpeed's Ulysses {cause}. Use engine: fsdp2")
    context_trial.require_only_attention_to_mix(network, size, setup.device)
    try:
        mpu = UlyssesSPAttentionHF.register_with_transformers(
            network.body, "sdpa", size, settings.micro_batch
        )
    except (AttributeError, ValueError) as error:
        reason = f"DeepSpeed's Ulysses does not take this model ({error}). Use engine: fsdp2"
        raise RunError("unsupported", reason) from error
    group = mpu.get_sequence_parallel_group()
    patches.of(network).wrap_forward(network, partial(_on_own_tokens, network, group))
    return mpu


def _on_own_tokens(
    network: Network,
    group: Any,
    forward: Callable[..., Tensor],
    /,
    input_ids: Tensor,
    labels: Tensor,
    **_masks: Tensor,
) -> Tensor:
    """A sample has one record, and a causal model never looks ahead to its padding."""
    index, size = dist.get_rank(group), dist.get_world_size(group)
    missing = 0, -input_ids.shape[1] % size
    input_ids, labels = F.pad(input_ids, missing), F.pad(labels, missing, value=IGNORED)
    positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
    batch = {"input_ids": input_ids, "labels": labels, "position_ids": positions}
    own = forward(
        **{name: whole.chunk(size, 1)[index].contiguous() for name, whole in batch.items()}
    )
    return collectives.add_up(own, group)  # DeepSpeed sums the gradients of a group's ranks
