"""Finds out whether a run's model keeps the records in one sample apart."""

import inspect

import torch

from shardbench.models import factory
from shardbench.models.weights import Weights
from shardbench.settings.common import Settings
from shardbench.specs.engines import ENGINES
from shardbench.training.contract import records


def why_not_packed(settings: Settings, device: torch.device) -> str | None:
    """If there is a reason, each sample must hold one record, which suits any causal model."""
    shape, model = settings.model, settings.model.hf
    # A model that looks both ways needs the mask for its padding too.
    if settings.attention == "flash" and device.type == "cuda" and settings.task == "lm":
        return "flash attention takes no mask"
    if reason := ENGINES[settings.engine].why_not_packed(settings):
        return reason
    if model is None or settings.seq_len < 2:
        return None
    with torch.device("meta"):
        network = factory.build(shape).eval()
    takes = inspect.signature(network.body.forward).parameters
    if model.function and "position_ids" not in takes:
        return "the model's forward pass takes no position_ids"
    if not model.function:
        chunk = getattr(network.body.config.get_text_config(), "attention_chunk_size", None)
        if chunk and chunk < settings.seq_len:  # the trial may be too short to reach a chunk's end
            return "the model's attention goes by chunks of the sample"

    Weights(settings, network, device).fill_buffers()
    factory.keep_records_apart(network)
    try:
        interact = records.interact(network, network.blocks, shape.vocab, settings.seq_len, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the model's own code may raise anything
        return f"the model fails on packed records ({type(error).__name__}: {error})"[:200]
    return "the model lets packed records see each other" if interact else None
