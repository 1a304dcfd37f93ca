"""Counts of parameters, FLOPs and bytes. docs/method.md states the formulas."""

from shardbench.experiment.settings import Settings
from shardbench.experiment.shapes import Shape


def _block_matrices(shape: Shape) -> list[int]:
    """The sizes of the attention's two matrices and the MLP's two."""
    h, gated = shape.hidden, shape.arch == "llama"
    mlp = h * shape.mlp_width
    return [h * (h + 2 * shape.kv_width), h * h, mlp * (2 if gated else 1), mlp]


def block_parameters(shape: Shape) -> int:
    h, mlp = shape.hidden, shape.mlp_width
    norms_and_biases = {"gpt2": 9 * h + mlp, "gptj": 3 * h + mlp, "llama": 2 * h}[shape.arch]
    return sum(_block_matrices(shape)) + norms_and_biases


def parameters(shape: Shape) -> int:
    h = shape.hidden
    tables = shape.vocab * h * (1 if shape.tied else 2)
    # The last norm, with GPT-2's position table or the bias of GPT-J's head.
    rest = {"gpt2": (2 + shape.positions) * h, "gptj": 2 * h + shape.vocab, "llama": h}[shape.arch]
    return shape.layers * block_parameters(shape) + tables + rest


def largest_parameter(shape: Shape) -> int:
    return max(shape.hidden * max(shape.vocab, shape.positions), *_block_matrices(shape))


def _block_forward_flops(shape: Shape, seq_len: int) -> int:
    return shape.layers * (2 * sum(_block_matrices(shape)) + 4 * shape.hidden * seq_len)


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
    stage = settings.zero_stage  # 3 for the other engines, taken to share all state evenly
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
