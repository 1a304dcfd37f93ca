"""The time of a rank's forward and backward passes: the device's work, and Python's.

docs/answers.md has the method. The constants were fitted to the stored GPU runs,
starting from counts of what the kernels read and write.
"""

from shardbench.settings.common import Settings
from shardbench.specs import costs, memory, passes
from shardbench.specs.architectures import ARCHITECTURES
from shardbench.specs.architectures.interface import OWN_BLOCK_CALLS
from shardbench.specs.memory import Split
from shardbench.specs.work import Rates, Work

# Shares of the probed matmul's rate.
_ATTENTION = 0.5
_FLASH_ATTENTION = 0.4
_FP8_MATMULS = 1.6

# Memory traffic outside the matmuls, in bytes for each byte of a block's saved activations.
_COMPILED_TRAFFIC = 5.0
_EAGER_TRAFFIC = 7.0
_SCORE_TRAFFIC = 6  # unfused scores, their softmax and its gradient are written and read
# The same for one logit, and for one weight in one pass.
_FUSED_LOSS_BYTES, _PLAIN_LOSS_BYTES = 8, 44
_TRAINED_WEIGHT_BYTES = 16.0  # to gather it, and to add up its gradient
_FROZEN_WEIGHT_BYTES = 6.0
_BLOCK_GAP_SECONDS = 2e-4  # a GPU is partly idle as each of a block's kernels starts and ends

# Python's time for one block and micro-batch, from a model too small to compute anything.
_OWN_BLOCK_SECONDS = 1.6e-3
_OPERATOR_SECONDS = 2.4e-5  # for each further operator and its backward pass
_COLLECTIVE_OPERATORS = 3  # a step of autograd, a copy, and the call itself
_ADAPTER_OPERATORS = 6
_ADAPTER_MODULES = 0.4  # three more, but the frozen layer beside them has no gradient to hook
_LAUNCHING = 2.05  # times that, with a GPU's kernels to launch
_USUAL_LAUNCH_SECONDS = 1e-5  # as probed on an H200's host, in results/reference/writers
_P_NORM = 8
"""A GPU computes while Python launches the next kernels, but each has stretches in which it is the
slower one. So their times are joined by this norm, which is 9% above their maximum at most."""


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
    in_a_pass = _matmul_flops(settings, split, in_matmuls) / rates.matmul
    in_a_pass += _memory_traffic(settings, rates, split, recomputed) / rates.memory
    busy = blocked + work.passes * in_a_pass
    on_gpu = rates.machine.device == "cuda"
    # A forward pass is about a third of both.
    in_python = blocks * (1 + recomputed / 3) * _python_seconds(settings, on_gpu, work)
    if on_gpu:
        calls = sum(own.calls for own in work.traffic.within if own.sent)
        in_python += calls * _COLLECTIVE_OPERATORS * _OPERATOR_SECONDS * _LAUNCHING
        busy += blocks * _BLOCK_GAP_SECONDS
        in_python *= (rates.launch or _USUAL_LAUNCH_SECONDS) / _USUAL_LAUNCH_SECONDS
        both: float = (busy**_P_NORM + in_python**_P_NORM) ** (1 / _P_NORM)
    else:
        both = busy + in_python
    return both


def _matmul_flops(settings: Settings, split: Split, recomputed: float) -> float:
    """Those that a large matmul would run in the time of a micro-batch's matmuls and attention."""
    flops = costs.hardware_flops(settings, recomputed)
    block_flops = costs.block_flops(settings.model, settings.seq_len)
    assert flops is not None
    assert block_flops is not None
    context = passes.computed(settings).context
    matmuls = flops - (3 + recomputed) * costs.attention_flops(settings, context)
    if settings.precision == "fp8":  # which only the blocks use
        in_fp8 = (3 + recomputed) * (block_flops - costs.attention_flops(settings, 1))
        matmuls -= in_fp8 * (1 - 1 / _FP8_MATMULS)
    in_head = min(matmuls, costs.head_flops(settings))
    # A flat row always gets the flash kernel, which is slower than cuDNN's.
    is_flash = settings.unpadded or settings.attention in ("flash", "efficient")
    attention = (3 + recomputed) * _executed_attention(settings)
    attention /= _FLASH_ATTENTION if is_flash else _ATTENTION
    in_blocks = (matmuls - in_head) * memory.matmul_share(settings, split)
    in_blocks += attention * _attention_share(settings, split)
    for_a_token = in_blocks * split.blocks + in_head * split.head / split.tensor
    positions = settings.micro_batch * settings.seq_len * passes.computed(settings).positions
    return for_a_token * positions


def _attention_share(settings: Settings, split: Split) -> float:
    """Without a plan the ranks gather each layer's outputs, and all compute every head."""
    return 1 if settings.model.hf and settings.model.hf.gathered_width else 1 / split.tensor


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
    scores = memory.score_bytes(settings) * _attention_share(settings, split)
    others = memory.block_bytes(settings, rates.machine, split) - scores
    traffic = _COMPILED_TRAFFIC if compiled else _EAGER_TRAFFIC
    usual = memory.usual_share(settings)  # scores grow with its square
    in_block = (1 + recomputed / 3) * (traffic * others + _SCORE_TRAFFIC * scores * usual)
    for_a_logit = _FUSED_LOSS_BYTES if settings.tuned and compiled else _PLAIN_LOSS_BYTES
    in_blocks = settings.model.layers * split.blocks * in_block
    in_activations = usual * (in_blocks + for_a_logit * memory.logits(settings, split))

    trained = costs.trained_parameters(settings)
    frozen = costs.parameters_of(settings) - trained
    in_weights = trained * _TRAINED_WEIGHT_BYTES + frozen * _FROZEN_WEIGHT_BYTES
    return in_activations + memory.parameter_share(settings, split) * in_weights


def _python_seconds(settings: Settings, on_gpu: bool, work: Work) -> float:
    """For one block and micro-batch. Hooks on its modules keep a block from being one graph."""
    if settings.compiles(on_gpu) and not work.module_seconds:
        return work.compiled_block_seconds if on_gpu else 0
    calls = ARCHITECTURES[settings.model.arch].block_calls(settings.model)
    adapters = len(costs.adapted_widths(settings))
    operators = max(0, calls.operators - OWN_BLOCK_CALLS.operators) + adapters * _ADAPTER_OPERATORS
    in_hooks = (calls.modules + adapters * _ADAPTER_MODULES) * work.module_seconds
    alone = _OWN_BLOCK_SECONDS + operators * _OPERATOR_SECONDS + in_hooks
    return _LAUNCHING * alone if on_gpu else alone
