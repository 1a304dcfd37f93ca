"""Counts of parameters, FLOPs and bytes. docs/method.md states the formulas."""

from shardbench.data.sampling import Task, predictions_per_sample
from shardbench.settings.common import Settings
from shardbench.settings.shapes import Shape
from shardbench.specs import long_context, passes
from shardbench.specs.architectures import ARCHITECTURES, mlp_width


def parameters(shape: Shape, task: Task = "lm") -> int:
    return ARCHITECTURES[shape.arch].parameters(shape, task)


def parameters_of(settings: Settings) -> int:
    """All that the run's model has, with its adapters."""
    return parameters(settings.model, settings.task) + adapter_parameters(settings)


def adapted_widths(settings: Settings) -> dict[str, int]:
    """`linear_widths` of the architecture, for the layers that get an adapter."""
    if not settings.lora_rank:
        return {}
    widths = ARCHITECTURES[settings.model.arch].linear_widths(settings.model)
    targets = widths | expert_widths(settings.model)
    return {name: targets[name] for name in settings.lora_layers or widths}


def expert_widths(shape: Shape) -> dict[str, int]:
    """The same for stacks of experts, which get adapters only where they are named."""
    return {name: width for name, width, _ in shape.hf.expert_matrices} if shape.hf else {}


def adapter_parameters(settings: Settings) -> int:
    return settings.lora_rank * sum(adapted_widths(settings).values())


def _adapter_parameters_met(settings: Settings) -> int:
    """By one token, which goes through only some of the experts."""
    shape, widths = settings.model, adapted_widths(settings)
    share = shape.hf.trace.routed_share if shape.hf and shape.hf.trace else 1
    in_experts = sum(widths.get(name, 0) for name in expert_widths(shape))
    return adapter_parameters(settings) - round(settings.lora_rank * in_experts * (1 - share))


def trained_parameters(settings: Settings) -> int:
    """Only these have a gradient, a master and moments."""
    return adapter_parameters(settings) or parameters_of(settings)


def block_parameters(shape: Shape) -> int:
    return ARCHITECTURES[shape.arch].block_parameters(shape)


def largest_parameter(shape: Shape) -> int:
    return ARCHITECTURES[shape.arch].largest_parameter(shape)


def block_flops(shape: Shape, seq_len: int) -> int | None:
    """For one token's forward pass through all blocks. None if they could not be counted."""
    return ARCHITECTURES[shape.arch].block_flops(shape, seq_len)


def flops_per_token(shape: Shape, seq_len: int, task: Task = "lm") -> int | None:
    """Model FLOPs of one forward and backward pass. The head runs only where there is a target."""
    architecture = ARCHITECTURES[shape.arch]
    blocks, others = architecture.block_flops(shape, seq_len), architecture.other_flops(shape)
    if blocks is None or others is None:
        return None
    targets = predictions_per_sample(task, seq_len)
    head = 6 * architecture.head_weights(shape, task) * targets // seq_len
    return 3 * (blocks + others) + head  # the backward pass costs twice the forward pass


def forward_flops(settings: Settings) -> float | None:
    """Of one token's forward pass through the run's model."""
    without_adapters = flops_per_token(settings.model, settings.seq_len, settings.task)
    if without_adapters is None:
        return None
    lengths = settings.lengths
    spared = _spared_attention(settings, lengths.context) + _spared_head(settings, lengths.labelled)
    return without_adapters / 3 - spared + 2 * _adapter_parameters_met(settings)


def flops_of(settings: Settings) -> int | None:
    """The model FLOPs of the run, for one token: attention within its record, and the head if it
    is no prompt's."""
    return _training_flops(settings, settings.lengths.context, settings.lengths.labelled)


def _training_flops(settings: Settings, context: float, with_logits: float) -> int | None:
    shape, seq_len = settings.model, settings.seq_len
    in_full = flops_per_token(shape, seq_len, settings.task)
    if in_full is None:
        return None
    # The backward pass of a frozen matrix has one matmul, not two: it needs no gradient itself.
    frozen, matmuls = 0, 3
    if settings.lora_rank:
        frozen = in_full // 3 - ARCHITECTURES[shape.arch].attention_flops(shape, seq_len)
        matmuls = 2
    spared = 3 * _spared_attention(settings, context) + matmuls * _spared_head(
        settings, with_logits
    )
    return in_full - frozen - round(spared) + 6 * _adapter_parameters_met(settings)


def attention_flops(settings: Settings, context: float) -> float:
    """Of a token's forward pass, where records have that share of `seq_len`."""
    shape = settings.model
    attention = ARCHITECTURES[shape.arch].attention_flops(shape, settings.seq_len)
    trace = shape.hf and shape.hf.trace
    if not trace or context == 1:
        return attention * context
    # A window may be shorter still.
    windowed, dense = shape.layers * trace.windowed_flops, shape.layers * trace.masked_flops
    return (attention - windowed) * context + min(windowed, dense * context)


def _spared_attention(settings: Settings, context: float) -> float:
    return attention_flops(settings, 1) - attention_flops(settings, context)


def _spared_head(settings: Settings, with_logits: float) -> float:
    weights = ARCHITECTURES[settings.model.arch].head_weights(settings.model, settings.task)
    return 2 * weights * (1 - with_logits)


def recomputed_share(settings: Settings) -> float:
    """Of the blocks' FLOPs. Only a run can tell that of `auto`, for which this is the most."""
    return float(settings.recompute not in (False, "selective"))


def hardware_flops(
    settings: Settings,
    recomputed: float,
    kept_attention: float | None = None,
    tiled: float | None = None,
) -> float | None:
    """What the device runs for a position that it computes, be it a token or padding.

    That includes a second forward pass for the share of blocks that is recomputed, and for the
    logits that a fused head does not keep. The other two shares are predicted unless given: blocks
    whose attention runs only once, and those whose MLP runs a third time, in tiles.
    """
    if kept_attention is None:
        kept_attention = recomputed * long_context.keeps_attention(settings)
    if tiled is None:
        tiled = long_context.is_tiled(settings)
    computed = passes.computed(settings)
    context, with_logits = computed.context, computed.with_logits
    once = _training_flops(settings, context, with_logits)
    blocks = block_flops(settings.model, settings.seq_len)
    if once is None or blocks is None:
        return None
    again = blocks - _spared_attention(settings, context) + 2 * _adapter_parameters_met(settings)
    rows = settings.micro_batch * settings.seq_len * computed.positions * with_logits
    logits = rows * settings.model.vocab / settings.layout.sharing  # on one rank
    held = passes.logits_held(settings, logits, settings.tensor_parallel)
    made_again = with_logits * (logits - held) / max(1, logits)
    shape = settings.model
    mlps = 2 * shape.layers * long_context.mlp_matrices(settings) * shape.hidden * mlp_width(shape)
    beyond = tiled * mlps - kept_attention * attention_flops(settings, context)
    return once + recomputed * again + beyond + _spared_head(settings, 1 - made_again)


def head_flops(settings: Settings) -> float:
    """Of a position's passes through the head."""
    weights = ARCHITECTURES[settings.model.arch].head_weights(settings.model, settings.task)
    targets = predictions_per_sample(settings.task, settings.seq_len) / settings.seq_len
    matmuls = 2 if settings.lora_rank else 3
    return 2 * matmuls * weights * targets * passes.computed(settings).with_logits


def utilisation(flops: float, tokens_per_second: float, devices: int, peak: float) -> float:
    """The share of the devices' peak FLOP/s that `flops` per token amounts to."""
    return flops * tokens_per_second / (devices * peak)


def weight_bytes(settings: Settings) -> int:
    """The size of one weight, and so of its gradient."""
    return 4 if settings.precision == "fp32" else 2


def orthogonalised_parameters(settings: Settings) -> int:
    """Those of the blocks' trained matrices, under Muon."""
    shape = settings.model
    if not settings.optimizer_spec.matrix_moments:
        return 0
    if shape.hf:  # GPT-2's layers are not torch's linear ones
        in_matrices = shape.hf.linear_parameters + sum(count for _, count in shape.hf.stacks)
        in_matrices = in_matrices or shape.layers * shape.hf.block_parameters
    else:
        widths = ARCHITECTURES[shape.arch].linear_widths(shape).values()
        in_matrices = sum(width - shape.layers * shape.hidden for width in widths) * shape.hidden
    return adapter_parameters(settings) or in_matrices


def orthogonalising_flops(settings: Settings) -> float:
    """Of a step, over all ranks. A matrix's shorter side is taken to be the model's width, or an
    adapter's rank. Each of five iterations has two matmuls with it, and a smaller one."""
    return (
        5 * 5 * (settings.lora_rank or settings.model.hidden) * orthogonalised_parameters(settings)
    )


def moment_bytes(settings: Settings) -> float:
    """For the average trained weight."""
    spec = settings.optimizer_spec
    if not spec.matrix_moments:
        return 4 * len(spec.moments)
    share = orthogonalised_parameters(settings) / trained_parameters(settings)
    return 4 * (share * len(spec.matrix_moments) + (1 - share) * len(spec.moments))


def optimizer_bytes(settings: Settings) -> float:
    """For the average weight: its moments and, in 16 bits, its fp32 master."""
    master = 0 if settings.precision == "fp32" else 4
    return master + moment_bytes(settings)


def saved_state_bytes(settings: Settings) -> int:
    """What the run's ranks save of the fp32 state. A storage job may add to it, or take a share."""
    total = fp32_state_bytes(settings)
    if settings.half_weights:
        total += 2 * parameters_of(settings)
    return total * settings.ranks // (settings.total_ranks or settings.ranks)


def fp32_state_bytes(settings: Settings) -> int:
    """The trained weights in fp32 and their moments: the least from which a run resumes exactly."""
    return round(trained_parameters(settings) * (4 + moment_bytes(settings)))
