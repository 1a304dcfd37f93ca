"""Counts of tensors, from which each engine's spec adds up its memory.

docs/answers.md has the method.
"""

from typing import NamedTuple

from shardbench.data.sampling import predictions_per_sample
from shardbench.settings.common import Settings
from shardbench.specs import costs, experts, long_context, passes
from shardbench.specs.architectures import ARCHITECTURES, mlp_width
from shardbench.specs.architectures.interface import CLASSES
from shardbench.specs.constants import FITTED
from shardbench.specs.split import (
    UNSPLIT,
    Split,
    attention_share,
    block_parameters,
    own_activations,
    parameter_share,
    token_share,
)
from shardbench.training.unit_sizes import MLP_TILES, MOST_REPLAYED_FLOPS

GIB = 2**30
CPU_PROCESS_BYTES = 0.6 * GIB  # Python and the libraries
_GPU_PROCESS_BYTES = 2 * GIB
_ALWAYS_SAVED_SHARE = 0.75  # of the blocks' predicted activations, even by a compiler


class Machine(NamedTuple):
    """What a run's hardware has, as far as that is known."""

    device: str
    device_bytes: int | None
    host_bytes: int | None

    def usable_device_bytes(self, settings: Settings) -> int | None:
        if self.device != "cuda":
            return None
        limits = [size for size in (self.device_bytes, settings.device_memory_limit) if size]
        return min(limits, default=None)


class LeastBytes(NamedTuple):
    device: int
    node: int


def _width(settings: Settings) -> int:
    """The positions that the largest micro-batch computes for a sample. All sizes here are its."""
    return round(settings.seq_len * passes.computed(settings).most_positions)


def usual_share(settings: Settings) -> float:
    """The size of the average micro-batch, over that of the largest."""
    computed = passes.computed(settings)
    return computed.positions / computed.most_positions


def hidden_bytes(settings: Settings) -> int:
    """What one block hands to the next on a rank: (micro_batch, own position, hidden)."""
    values = settings.micro_batch * _width(settings) * settings.model.hidden
    return values * costs.weight_bytes(settings) // settings.context_parallel


def usual_hidden_bytes(settings: Settings) -> float:
    return hidden_bytes(settings) * usual_share(settings)


def fp8_share(settings: Settings, machine: Machine) -> float:
    """Of the FLOPs of a block's matmuls, those that gain by fp8. Experts stay in bf16, and without
    a compiler the casts cost more than is gained, and the inputs are saved in 16 bits."""
    model = settings.model.hf
    if settings.precision != "fp8" or not settings.compiles(machine.device == "cuda"):
        return 0
    if not model or not model.stacks or not model.block_flops:
        return 1
    return min(1, 2 * model.linear_parameters / (model.block_flops - model.attention_flops))


def block_bytes(settings: Settings, machine: Machine, split: Split = UNSPLIT) -> float:
    """One block's saved activations for a micro-batch, unless it is recomputed."""
    shape, compiled = settings.model, settings.compiles(machine.device == "cuda")
    architecture = ARCHITECTURES[shape.arch]
    # Two norms' outputs are whole on every rank. Their inputs may be split by tokens.
    inner = architecture.inner_activations(shape, compiled)
    values = 2 * shape.hidden * (1 + token_share(split)) + own_activations(inner, settings, split)
    if not compiled and costs.weight_bytes(settings) == 2:
        values += architecture.wide_activations(shape) * token_share(split)  # of twice the bytes
    if shape.hf and shape.hf.trace and not score_bytes(settings) and not settings.unpadded:
        values += shape.hf.trace.mask_values * settings.context_parallel  # of all tokens
    values *= 1 - (1 - FITTED.fp8_activations) * fp8_share(settings, machine)
    values += experts.routed_values(settings)  # the rows that have come from other ranks
    scores = score_bytes(settings) * attention_share(settings, split)
    saved = hidden_bytes(settings) * values / shape.hidden + scores
    return saved - spared_bytes(settings, machine) + _adapted_experts_bytes(settings)


def spared_bytes(settings: Settings, machine: Machine) -> float:
    """What a block's fused experts write and read, but unlike transformers' own do not save."""
    shape, compiled = settings.model, settings.compiles(machine.device == "cuda")
    trace = shape.hf and shape.hf.trace
    if not trace or not settings.tuned:
        return 0
    values = trace.compiled_spared_values if compiled else trace.eager_spared_values
    return hidden_bytes(settings) * values / shape.hidden


def _adapted_experts_bytes(settings: Settings) -> float:
    """Untuned, PEFT adds the adapters to a copy of a block's experts, and that is saved."""
    shape, adapted = settings.model, costs.adapted_widths(settings)
    if settings.tuned or not shape.hf:
        return 0
    parameters = sum(size for name, _, size in shape.hf.expert_matrices if name in adapted)
    return parameters * costs.weight_bytes(settings) / shape.layers


def score_bytes(settings: Settings) -> int:
    """What a block's attention saves for a micro-batch, beyond what a fused kernel does."""
    if settings.unpadded:  # it has our kernels, whatever its family has
        return 0
    shape, size = settings.model, costs.weight_bytes(settings)
    trace = shape.hf and shape.hf.trace
    is_eager = settings.attention == "eager" or (shape.hf and shape.hf.is_eager)
    if trace and is_eager:
        wide = trace.eager_attention_wide_values
        narrow = trace.eager_attention_values - wide
        # In fp32 there is no cast, so a value that is saved in both types is saved once.
        each = 4 * max(wide, narrow) if size == 4 else 4 * wide + size * narrow
    elif is_eager or settings.attention == "math":
        each = 4 * (trace.scores if trace else shape.heads * settings.seq_len)
    else:
        return 0
    of_all_heads = each * settings.micro_batch * _width(settings) ** 2 // settings.seq_len
    return of_all_heads // settings.context_parallel


def logits(settings: Settings, split: Split = UNSPLIT) -> int:
    """Their number in a micro-batch: (micro_batch, targets, vocab)."""
    targets = settings.micro_batch * predictions_per_sample(settings.task, _width(settings))
    width = CLASSES if settings.task == "qqp" else settings.model.vocab
    own = width // (split.tensor if split.splits_vocabulary else 1)
    targets //= settings.context_parallel
    return round(targets * passes.computed(settings).with_logits * split.head) * own


def saved_by_blocks(settings: Settings, machine: Machine, split: Split = UNSPLIT) -> float:
    """The bytes of activations that a rank's blocks save for one micro-batch."""
    each: float = hidden_bytes(settings)
    if settings.recompute == "selective":
        shape = settings.model
        # A block's input, and what its attention and its MLP add to that, are unsharded.
        inner = ARCHITECTURES[shape.arch].dear_activations(shape) - 3 * shape.hidden
        each *= 2 + token_share(split) + own_activations(inner, settings, split) / shape.hidden
    elif settings.recompute:
        each = _kept_bytes(settings, split)
        if settings.recompute == "offload" and machine.device == "cuda":
            return each  # the next block's, which are on their way back
    else:
        each = block_bytes(settings, machine, split)
    return each * settings.model.layers * split.blocks


def _kept_bytes(settings: Settings, split: Split) -> float:
    """What a recomputed block keeps. Attention's output is taken to be as wide as its input."""
    attention = long_context.keeps_attention(settings) * attention_share(settings, split)
    return hidden_bytes(settings) * (token_share(split) + attention)


def offloaded_activation_bytes(settings: Settings, machine: Machine, split: Split) -> float:
    """What a rank's blocks have in pinned host memory at the end of a forward pass."""
    is_offloaded = settings.recompute == "offload" and machine.device == "cuda"
    return is_offloaded * _kept_bytes(settings, split) * settings.model.layers


def activation_bytes(settings: Settings, machine: Machine, split: Split = UNSPLIT) -> int:
    """What autograd saves for the backward pass."""
    logit_bytes = costs.weight_bytes(settings) if settings.tuned else 4
    held = passes.logits_held(settings, logits(settings, split), split.tensor)
    norm = 2 * hidden_bytes(settings)
    if ARCHITECTURES[settings.model.arch].wide_activations(settings.model):
        norm += 4 * hidden_bytes(settings) // costs.weight_bytes(settings)  # a copy in fp32
    head = split.in_head * (split.head * norm + logit_bytes * held)
    return int(split.in_flight * saved_by_blocks(settings, machine, split) + head)


def pass_bytes(
    settings: Settings, machine: Machine, split: Split = UNSPLIT, keeps_logits: bool = False
) -> float:
    """The activations, and the temporaries of the loss or of a block.

    The tuned loss writes the logits' gradient over them, unless it `keeps_logits`.
    """
    for_a_logit = costs.weight_bytes(settings) * keeps_logits if settings.tuned else 8
    loss: float = for_a_logit * logits(settings, split)
    if settings.fused_head:
        loss = _fused_head_bytes(settings, split)
    block = hidden_bytes(settings) * mlp_width(settings.model) / settings.model.hidden
    if long_context.is_tiled(settings):
        # Without a compiler the activation function's output is saved too.
        matrices = long_context.mlp_matrices(settings)
        wide_values = matrices + (matrices == 3 and not settings.compiles(machine.device == "cuda"))
        block -= block * wide_values * (1 - 1 / MLP_TILES)
    # The rows that are sent, those that come, their outputs, and the outputs that return.
    block += 4 * hidden_bytes(settings) * experts.routed_values(settings) / settings.model.hidden
    if settings.recompute:
        block += block_bytes(settings, machine, split)
    return activation_bytes(settings, machine, split) + max(loss, block)


def _fused_head_bytes(settings: Settings, split: Split) -> int:
    """A chunk becomes its own gradient. That of the weight is added up in fp32 over many chunks."""
    weights = ARCHITECTURES[settings.model.arch].head_weights(settings.model, settings.task)
    own = logits(settings, split)
    is_summed = own > 2 * passes.logits_held(settings, own, split.tensor)
    return 4 * weights // split.tensor if is_summed and not settings.lora_rank else 0


def reducing_bytes(
    settings: Settings, machine: Machine, split: Split, unit_blocks: int, for_a_weight: float
) -> float:
    """The peak while the first gradients are reduced, with that many bytes for each weight.

    Those are the head's, and then those of the last unit. The other blocks' activations remain.
    """
    if settings.lora_rank:
        return 0
    shape, saved = settings.model, split.in_flight * saved_by_blocks(settings, machine, split)
    head = costs.largest_parameter(shape) / split.tensor * max(split.table, split.head)
    unit = unit_blocks * block_parameters(settings, split) * experts.own_share_of_a_block(settings)
    after_unit = saved * max(0, 1 - unit_blocks / (shape.layers * split.blocks))
    after_unit += for_a_weight * unit
    if not shape.tied:
        return max(saved + for_a_weight * head, after_unit)
    # A tied head's gradient waits for the embedding's, and the two are added at the very end.
    waiting = costs.weight_bytes(settings) * head
    return waiting + max(saved, after_unit, waiting + for_a_weight * head)


def replays_blocks(settings: Settings, machine: Machine) -> bool:
    """Whether the tuning runs the blocks as CUDA graphs."""
    tokens = settings.micro_batch * _width(settings)
    is_small = 6 * costs.block_parameters(settings.model) * tokens <= MOST_REPLAYED_FLOPS
    is_tuned = machine.device == "cuda" and settings.tuned and settings.compiles(True)
    is_regular = settings.recompute in (False, "selective") and usual_share(settings) == 1
    is_regular = is_regular and not settings.unpadded and settings.context_parallel == 1
    return is_tuned and is_small and is_regular and settings.offload_param == "none"


def state_bytes(parameters: int, settings: Settings, stage: int, split: Split = UNSPLIT) -> int:
    """The weights, gradients and optimizer state on one device, at this ZeRO stage."""
    trained = costs.adapter_parameters(settings) or parameters
    total = gradient_bytes(trained, settings, stage)
    if settings.offload_param == "none":
        weights = parameters * costs.weight_bytes(settings)
        total += _on_a_rank(weights, settings, is_sharded=stage >= 3)
    if settings.offload_optimizer == "none":
        optimizer = round(trained * costs.optimizer_bytes(settings))
        total += _on_a_rank(optimizer, settings, is_sharded=stage >= 1)
    # So far all parts were taken to be equal.
    return round(total * parameter_share(settings, split) * split.tensor * split.stages)


def _on_a_rank(size: int, settings: Settings, is_sharded: bool) -> int:
    if is_sharded:
        return size * settings.replicas // settings.ranks
    own = experts.own_share(settings, costs.parameters_of(settings))
    return int(size * own) // settings.tensor_parallel


def gradient_bytes(parameters: int, settings: Settings, stage: int) -> int:
    if stage >= 2 and settings.offload_optimizer != "none":
        return 0
    return _on_a_rank(parameters * costs.weight_bytes(settings), settings, is_sharded=stage >= 2)


def offloaded_bytes(settings: Settings, place: str) -> int:
    """All ranks' weights and optimizer state that are offloaded to `place`."""
    total = 0
    if settings.offload_param == place:
        total += costs.weight_bytes(settings) * costs.parameters_of(settings)
    if settings.offload_optimizer == place:
        total += round(costs.optimizer_bytes(settings) * costs.trained_parameters(settings))
    return total * settings.replicas


def swap_bytes(settings: Settings) -> int:
    """All ranks' files under NVMe offload."""
    total = offloaded_bytes(settings, "nvme")
    if settings.offload_optimizer == "nvme":
        total += 4 * costs.trained_parameters(settings)  # the gradients, in fp32
    return total


def process_bytes(machine: Machine, device_bytes: int, on_gpu: float = _GPU_PROCESS_BYTES) -> float:
    """A rank's host memory without offload. On a CPU that holds the device's tensors too."""
    return CPU_PROCESS_BYTES + device_bytes if machine.device == "cpu" else on_gpu


def pinned_bytes(settings: Settings, for_a_gradient: int) -> float:
    """What offload takes of a rank's host, with so many bytes for each parameter's gradient."""
    total = offloaded_bytes(settings, "cpu")
    if settings.offload_optimizer == "cpu":
        total += for_a_gradient * costs.trained_parameters(settings) * settings.replicas
    return FITTED.pinning * total / settings.ranks


def least_bytes(
    settings: Settings, machine: Machine, stage: int, split: Split = UNSPLIT, on_host: bool = True
) -> LeastBytes:
    """A lower bound, which counts no buffer: the update, or the end of a forward pass.

    It is that of the average rank, which some rank has at least. `split` is the first stage's.
    With `on_host` false, the offloaded state is not counted.
    """
    trained = costs.trained_parameters(settings)
    each = 1 / split.stages
    average = split._replace(blocks=each, table=each, head=each)
    state = state_bytes(costs.parameters_of(settings), settings, stage, average)
    # Matrices that tensor parallelism leaves whole make a rank's part more than an equal one.
    uneven = parameter_share(settings, average) * split.tensor * split.stages
    gradients = uneven * gradient_bytes(trained, settings, stage)
    in_a_pass = state - gradients + _least_activations(settings, machine, split)
    if settings.offloads == {"none"} and settings.precision != "fp32":
        # FSDP2 keeps no 16-bit weights beside their masters, and has gradients in fp32 for that.
        in_a_pass -= uneven * gradient_bytes(trained, settings, stage=3)
    device = state - gradients
    if settings.steps > 1:  # in the first step, the optimizer's state comes after the passes
        # Under offload a gradient may leave as soon as it is made, and a vision tower gets none.
        shape = settings.model
        used = shape.layers * costs.block_parameters(shape) + 2 * costs.largest_parameter(shape)
        has_all = settings.offloads == {"none"} and trained <= 1.01 * used
        device = max(in_a_pass, state if has_all else device)
    node = offloaded_bytes(settings, "cpu") / settings.nodes if on_host else 0
    if machine.device == "cpu":
        return LeastBytes(0, int(node + settings.ranks_per_node * device))
    return LeastBytes(int(device), int(node))


def _least_activations(settings: Settings, machine: Machine, split: Split) -> float:
    model = settings.model.hf
    # A run of padded batches need not meet the longest record, and a py: model may have any blocks.
    if settings.batching != "packed" or (model and (model.function or model.has_encoder)):
        return 0
    if machine.device == "cuda" and long_context.may_offload(settings):
        return 0
    # A frozen layer does not keep its input. And on a GPU, a family with layers of its own may
    # have kernels that keep far less than the traced code. Any block keeps its own input.
    is_unknown = model and (not model.trace or model.keeps_padding or model.gets_kernels)
    if settings.lora_rank or is_unknown or settings.recompute in ("auto", "offload"):
        settings = settings.model_copy(update={"recompute": True})
    in_flight = (split.in_flight + 1) / 2  # the last stage has one
    saved = saved_by_blocks(settings, machine) / (split.tensor * split.stages)
    return _ALWAYS_SAVED_SHARE * in_flight * saved
