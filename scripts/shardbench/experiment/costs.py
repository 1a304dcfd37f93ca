"""Counts of parameters, FLOPs and bytes. docs/method.md states the formulas."""

from shardbench.experiment.settings import Settings
from shardbench.experiment.shapes import Shape


def block_parameters(shape: Shape) -> int:
    return 12 * shape.hidden**2 + 13 * shape.hidden


def parameters(shape: Shape) -> int:
    tables = shape.vocab * (1 if shape.tied else 2) + shape.positions
    return shape.layers * block_parameters(shape) + (tables + 2) * shape.hidden


def largest_parameter(shape: Shape) -> int:
    return shape.hidden * max(shape.vocab, shape.positions, 4 * shape.hidden)


def _block_forward_flops(shape: Shape, seq_len: int) -> int:
    return shape.layers * (24 * shape.hidden**2 + 4 * shape.hidden * seq_len)


def flops_per_token(shape: Shape, seq_len: int) -> int:
    """Model FLOPs of one forward and backward pass."""
    return 3 * _block_forward_flops(shape, seq_len) + 6 * shape.hidden * shape.vocab


def hardware_flops_per_token(shape: Shape, seq_len: int, recompute: bool) -> int:
    """Model FLOPs, plus the blocks' second forward pass if they are recomputed."""
    return flops_per_token(shape, seq_len) + recompute * _block_forward_flops(shape, seq_len)


def _bytes_per_parameter(settings: Settings) -> tuple[int, int]:
    """For a weight (and so a gradient), and for the optimizer's master weight and moments."""
    moments = 8 if settings.optimizer == "adamw" else 0
    return (4, moments) if settings.precision == "fp32" else (2, 4 + moments)


def state_bytes_per_device(count: int, settings: Settings) -> int:
    """Weights, gradients and optimizer state of `count` parameters, as the ZeRO paper counts."""
    weight, optimizer = _bytes_per_parameter(settings)
    stage = settings.zero_stage
    optimizer_stays = settings.offload_optimizer == "none"
    parts = (  # bytes per parameter, sharded, on the device
        (weight, stage >= 3, settings.offload_param == "none"),
        (weight, stage >= 2, optimizer_stays or stage < 2),
        (optimizer, stage >= 1, optimizer_stays),
    )
    return sum(
        size * count // (settings.ranks if sharded else 1)
        for size, sharded, stays in parts
        if stays
    )


def checkpoint_bytes(count: int, settings: Settings) -> int:
    """ZeRO-3 saves fp32 weights and moments. Lower stages save the module's weights as well."""
    weight, _ = _bytes_per_parameter(settings)
    moments = 8 if settings.optimizer == "adamw" else 0
    master = 0 if settings.zero_stage == 0 and settings.precision == "fp32" else 4
    module = 0 if settings.zero_stage == 3 else weight
    return count * (module + master + moments)


def utilisation(flops: float, tokens_per_second: float, devices: int, peak: float) -> float:
    """The share of the devices' peak FLOP/s that `flops` per token amounts to."""
    return flops * tokens_per_second / (devices * peak)


def predictions(settings: Settings) -> dict[str, int]:
    count = parameters(settings.model)
    return {
        "parameters": count,
        "flops_per_token": flops_per_token(settings.model, settings.seq_len),
        "state_bytes_per_device": state_bytes_per_device(count, settings),
        "checkpoint_bytes": checkpoint_bytes(count, settings),
    }
