"""DeepSpeed's own context parallelism, Ulysses, around the sdpa attention of transformers."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

from shardbench.data.sampling import IGNORED
from shardbench.engines.protocol import Setup
from shardbench.models.network import Network
from shardbench.specs.engines.deepspeed import DeepSpeedSettings
from shardbench.system.errors import RunError
from shardbench.training.parallel import collectives, context_trial
from shardbench.training.step import Arguments
from shardbench.training.tuning import patches
from shardbench.training.tuning.survey import Survey


def split_tokens(network: Network, setup: Setup[DeepSpeedSettings]) -> Any:
    """Returns the `mpu` for `deepspeed.initialize`."""
    settings, size = setup.settings, setup.settings.context_parallel
    config = network.body.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    by_length = Survey(network.body, patches.of(network)).rotates_by_length
    causes = {
        "drops the mask of a window": any(own and own < settings.seq_len for own in windows),
        "needs keys and values of one width": hasattr(config, "v_head_dim"),
        "would choose rotary frequencies by a rank's own tokens": by_length,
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
    network.register_forward_pre_hook(partial(_own_tokens, group), with_kwargs=True)
    # DeepSpeed sums the gradients of a group's ranks.
    network.register_forward_hook(lambda _network, _args, own: collectives.add_up(own, group))
    return mpu


def _own_tokens(
    group: Any, _network: Network, args: Any, batch: Arguments
) -> tuple[Any, Arguments]:
    """Without masks: a sample has one record, and a causal model never looks ahead to padding."""
    index, size = dist.get_rank(group), dist.get_world_size(group)
    missing = 0, -batch["input_ids"].shape[1] % size
    tokens = F.pad(batch["input_ids"], missing)
    whole = {
        "input_ids": tokens,
        "labels": F.pad(batch["labels"], missing, value=IGNORED),
        "position_ids": torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens),
    }
    return args, {name: own.chunk(size, 1)[index].contiguous() for name, own in whole.items()}
