"""The time of a rank's forward and backward passes: the device's work, and Python's.

docs/answers.md has the method.
"""

from shardbench.settings.common import Settings
from shardbench.specs import costs, long_context, memory, passes
from shardbench.specs.architectures import ARCHITECTURES
from shardbench.specs.architectures.interface import OWN_BLOCK_CALLS
from shardbench.specs.constants import FITTED
from shardbench.specs.split import Split, attention_share, matmul_share, parameter_share
from shardbench.specs.work import Rates, Work

_COLLECTIVE_OPERATORS = 3  # a step of autograd, a copy, and the call itself
_ADAPTER_OPERATORS = 6
_ADAPTER_MODULES = 0.4  # three more, but the frozen layer beside them has no gradient to hook
_REFERENCE_LAUNCH_SECONDS = 1e-5  # Python's times on a GPU are for a host that probes at this


def seconds(settings: Settings, rates: Rates, work: Work, blocked: float) -> float:
    """For a model whose FLOPs are known, on a device that is `blocked` for so many seconds."""
    # Ranks in the middle of a pipeline differ only in what they hold.
    kinds = {split._replace(in_flight=1) for split in work.splits}
    slowest = max(_seconds_of(split, settings, rates, work, blocked) for split in kinds)
    return slowest * (1 + work.bubble)


def _seconds_of(
    split: Split, settings: Settings, rates: Rates, work: Work, blocked: float
) -> float:
    recomputed = max(bool(settings.recompute), work.recomputed_share)
    blocks = work.passes * settings.model.layers * split.blocks
    in_matmuls = max(costs.recomputed_share(settings), work.recomputed_share)
    in_a_pass = _matmul_flops(settings, rates, split, in_matmuls) / rates.matmul
    in_a_pass += _memory_traffic(settings, rates, split, recomputed) / rates.memory
    busy = blocked + work.passes * in_a_pass
    on_gpu = rates.machine.device == "cuda"
    # A forward pass is about a third of both.
    in_python = blocks * (1 + recomputed / 3) * _python_seconds(settings, on_gpu, work)
    if on_gpu:
        calls = sum(own.calls for own in work.traffic.within if own.sent)
        in_python += calls * _COLLECTIVE_OPERATORS * FITTED.operator_seconds * FITTED.launching
        busy += blocks * FITTED.block_gap_seconds
        slower_host = (rates.launch or FITTED.launch_seconds) / _REFERENCE_LAUNCH_SECONDS
        in_python *= slower_host**FITTED.launch_power
        norm = FITTED.p_norm
        both: float = (busy**norm + in_python**norm) ** (1 / norm)
    else:
        both = busy + in_python
    return both


def _matmul_flops(settings: Settings, rates: Rates, split: Split, recomputed: float) -> float:
    """Those that a large matmul would run in the time of a micro-batch's matmuls and attention."""
    flops = costs.hardware_flops(settings, recomputed)
    block_flops = costs.block_flops(settings.model, settings.seq_len)
    assert flops is not None
    assert block_flops is not None
    context = passes.computed(settings).context
    attentions = 3 + recomputed * (not long_context.keeps_attention(settings))
    matmuls = flops - attentions * costs.attention_flops(settings, context)
    in_fp8 = (3 + recomputed) * (block_flops - costs.attention_flops(settings, 1))
    matmuls -= in_fp8 * memory.fp8_share(settings, rates.machine) * (1 - 1 / FITTED.fp8_matmuls)
    in_head = min(matmuls, costs.head_flops(settings))
    # A flat row always gets the flash kernel, which is slower than cuDNN's.
    is_flash = settings.unpadded or settings.attention in ("flash", "efficient")
    attention = attentions * _executed_attention(settings)
    attention /= FITTED.attention * (FITTED.flash_attention if is_flash else 1)
    in_blocks = (matmuls - in_head) * matmul_share(settings, split)
    in_blocks += attention * attention_share(settings, split)
    for_a_token = in_blocks * split.blocks + in_head * split.head / split.tensor
    positions = settings.micro_batch * settings.seq_len * passes.computed(settings).positions
    return for_a_token * positions / settings.context_parallel


def _executed_attention(settings: Settings) -> float:
    """The FLOPs that attention's kernels run for a token's forward pass."""
    shape, architecture = settings.model, ARCHITECTURES[settings.model.arch]
    computed = passes.computed(settings)
    if settings.unpadded:  # its kernel skips the future, and all outside a record and a window
        return costs.attention_flops(settings, computed.context) / 2
    unmasked: float = architecture.attention_flops(shape, settings.seq_len)
    masked = 0
    if trace := shape.hf and shape.hf.trace:
        unmasked -= shape.layers * trace.windowed_flops
        masked = shape.layers * trace.masked_flops
    # Model FLOPs count every pair of tokens, and a fused kernel skips those in the future.
    if architecture.is_causal and not memory.score_bytes(settings) and not computed.is_masked:
        unmasked /= 2
    return (unmasked + masked) * computed.context


def _memory_traffic(settings: Settings, rates: Rates, split: Split, recomputed: float) -> float:
    """The bytes that all kernels but the matmuls read and write for a micro-batch."""
    compiled = settings.compiles(rates.machine.device == "cuda")
    scores = memory.score_bytes(settings) * attention_share(settings, split)
    others = memory.block_bytes(settings, rates.machine, split) - scores
    others += memory.spared_bytes(settings, rates.machine)
    traffic = FITTED.compiled_traffic if compiled else FITTED.eager_traffic
    usual = memory.usual_share(settings)  # scores grow with its square
    in_block = (1 + recomputed / 3) * (traffic * others + FITTED.score_traffic * scores * usual)
    is_fused = settings.tuned and compiled
    for_a_logit = FITTED.fused_loss_bytes if is_fused else FITTED.plain_loss_bytes
    in_blocks = settings.model.layers * split.blocks * in_block
    in_activations = usual * (in_blocks + for_a_logit * memory.logits(settings, split))

    trained = costs.trained_parameters(settings)
    frozen = costs.parameters_of(settings) - trained
    in_weights = trained * FITTED.trained_weight_bytes + frozen * FITTED.frozen_weight_bytes
    return in_activations + parameter_share(settings, split) * in_weights


def _python_seconds(settings: Settings, on_gpu: bool, work: Work) -> float:
    """For one block and micro-batch. Hooks on its modules keep a block from being one graph."""
    if settings.compiles(on_gpu) and not work.module_seconds:
        return work.compiled_block_seconds if on_gpu else 0
    calls = ARCHITECTURES[settings.model.arch].block_calls(settings.model)
    adapters = len(costs.adapted_widths(settings))
    operators = max(0, calls.operators - OWN_BLOCK_CALLS.operators) + adapters * _ADAPTER_OPERATORS
    in_hooks = (calls.modules + adapters * _ADAPTER_MODULES) * work.module_seconds
    in_hooks += work.hook_seconds
    alone = FITTED.eager_block_seconds + operators * FITTED.operator_seconds + in_hooks
    return FITTED.launching * alone if on_gpu else alone
