"""Draws a program from a seed. It is plain data, the same on every rank."""

import random
from dataclasses import dataclass, field

from support.programs import batches
from support.programs.models import FAMILIES, OWN


@dataclass
class Pass:
    """One micro-batch of a step."""

    kind: str
    skipped: tuple
    has_pixels: bool
    block: int
    """Whose inner value the loss reads, if it reads one."""
    through_engine: bool
    """`engine.backward(loss)` or `loss.backward()`, under ZeRO-3. Under FSDP2, whether to sync."""


@dataclass
class Program:
    engine: str
    seed: int
    model: str
    layers: int
    is_tied: bool
    adapters: str | None
    recomputes: str | None
    precision: str
    optimizer: str
    clip: float
    accumulation: int
    as_on_a_gpu: bool
    """With the fused update, and with units that take turns at fixed addresses."""
    options: dict
    """Of the engine."""
    operations: list = field(default_factory=list)
    """Each the name of a player's method, and its arguments."""
    batches: tuple = ()
    """The kinds that its forward passes take in turn. Without any, all rows are whole."""
    reads_padding: bool = False
    """Whether each of its losses takes in the logits of padded positions."""

    @property
    def unpad(self):
        """By default the padding stays once a program has read logits. Half of them mask it."""
        return "always" if self.batches and self.seed % 2 and not self.reads_padding else True

    def has_pass(self, *kinds):
        steps = [operation[1] for operation in self.operations if operation[0] == "step"]
        return any(micro.kind in kinds for passes in steps for micro in passes)


_PASSES = [
    *["plain"] * 4,
    "reference_pass_between",
    "two_forward_passes",
    "two_backward_passes",
    "interleaved",
    "discarded_forward_pass",
    "loss_on_logits",
    "inner_value_too",
    "inner_value_only",
]
_ZERO3 = [
    {},
    {"stage3_max_live_parameters": 6_000, "stage3_max_reuse_distance": 0},
    {"stage3_max_live_parameters": 9_000, "stage3_max_reuse_distance": 9_000},
    {"stage3_max_live_parameters": 6_000, "stage3_max_reuse_distance": 0, "overlap_comm": False},
    {"stage3_param_persistence_threshold": 0, "sub_group_size": 3_000},
    {"offload_optimizer": {"device": "cpu"}},
    {"offload_param": {"device": "cpu"}, "stage3_max_reuse_distance": 0},
]
_FSDP2 = [{}, {}, {}, {"reshard_after_forward": False}, {"offload": True}, {"replicas": True}]
_UNSHARDED = [{}, {"autocast": True}, {"ddp": True}, {"ddp": True, "autocast": True}]
_OPTIONS = {"zero3": _ZERO3, "fsdp2": _FSDP2, "prepare": _UNSHARDED}
_READING_LOGITS = ["logits_before_the_update", "logits_after_the_update"]
# Their positions or their balancing loss come from the mask. One rank alone must not fail.
_STOCK_FAILS_AT = {"opt": ["4-D mask"], "mixtral": ["4-D mask", "all rows masked"]}
_UNDER_DDP = ["plain", "reference_pass_between", "loss_on_logits", *_READING_LOGITS]
_OPTIMIZERS = {
    "prepare": ["sgd", "adamw", "rmsprop"],
    "zero3": ["sgd", "adamw"],
    "fsdp2": ["sgd", "sgd", "adamw", "adamw", "adam", "adagrad", "rmsprop", "lars"],
}


def draw(engine, seed, uneven=False):
    """An `uneven` program gives a model of transformers padded batches, and odd ones."""
    dice = random.Random(f"{engine} {seed}" + " uneven" * uneven)
    program = Program(
        engine=engine,
        seed=seed,
        model=dice.choice(
            [*FAMILIES] if uneven else [*OWN * 7, "llama", "opt", "mixtral", "llama"]
        ),
        layers=dice.choice([2, 2, 3, 3, 3, 16] if uneven else [*[16, 17] * 6, 25]),
        is_tied=dice.random() < 0.4,
        adapters=dice.choice([*[None] * 5, "alone", "with saved modules"]),
        recomputes=dice.choice([None, None, None, "as usual", "reentrant"]),
        precision=dice.choice(["fp32", "bf16"]),
        optimizer=dice.choice(_OPTIMIZERS[engine]),
        clip=dice.choice([0.0, 0.3]),
        accumulation=dice.choice([1, 1, 1, 2, 2]),
        as_on_a_gpu=dice.random() < 0.6,
        options=dice.choice(_OPTIONS[engine]),
    )
    if program.model in ("dataclasses", "mixtral") and program.recomputes == "reentrant":
        program.recomputes = "as usual"  # a reentrant checkpoint drops these, or the router's loss
    if program.options.get("ddp"):
        program.recomputes = program.recomputes and "as usual"  # DDP refuses the others
    if uneven:
        _draw_batches(dice, program)
    for _ in range(4 if uneven else 2):  # the first padded pass runs whole
        program.operations += [_between_steps(dice, program) for _ in range(dice.randint(0, 2))]
        passes = [_pass(dice, program) for _ in range(program.accumulation)]
        program.operations.append(("step", passes, dice.choice(["optimizer", "model", "zeros"])))
    if engine == "fsdp2" and program.precision == "bf16" and program.has_pass("two_forward_passes"):
        # Stock FSDP2 needs the usual checkpoints for these, which sum gradients in another order.
        program.recomputes = program.recomputes and "as usual"
    program.operations.append(("evaluate", "no_grad"))
    if program.adapters and dice.random() < 0.5:
        program.operations.append(("merge_and_unload",))
    if program.model in FAMILIES and dice.random() < 0.3:
        program.operations.append(("save_pretrained",))
    if uneven and not program.adapters:
        program.operations.append(("empty_batch",))
    return program


def _draw_batches(dice, program):
    odd = [kind for kind in batches.ODD if kind not in _STOCK_FAILS_AT.get(program.model, ())]
    if program.model == "mixtral" or program.layers > 3:
        program.precision = "fp32"  # a flat row rounds otherwise, which routing and depth amplify
    kinds = [dice.choice(batches.PADDED)] * 3 + [dice.choice(batches.PADDED)]
    kinds += dice.sample(odd, dice.choice([1, 3]))
    program.batches = tuple(dice.sample(kinds, len(kinds)))
    program.reads_padding = dice.random() < 0.1


def _pass(dice, program):
    kinds = _PASSES + _READING_LOGITS * 2 if program.batches else _PASSES
    if program.batches and program.seed % 2:  # see `unpad`
        kinds = [kind for kind in kinds if not kind.startswith("inner")]
    kind = dice.choice(_UNDER_DDP if program.options.get("ddp") else kinds)
    block = dice.randrange(program.layers)
    if kind.startswith("inner") and program.model in FAMILIES and program.recomputes == "reentrant":
        kind = "plain"  # such a value has no gradient
    if program.engine == "zero3" and kind in ("inner_value_only", "two_backward_passes"):
        kind = "plain"  # stock ZeRO-3 fails at these
    if kind == "inner_value_only":  # stock FSDP2 loses its gradients unless it passes a block's end
        block = max(block, 1)
    others = [index for index in range(program.layers) if index != block]
    skipped = tuple(dice.sample(others, min(dice.choice([0, 0, 1, 6]), len(others))))
    return Pass(kind, skipped, dice.random() < 0.3, block, dice.random() < 0.5)


def _between_steps(dice, program):
    operations = [
        ("evaluate", dice.choice(["no_grad", "inference_mode", "enable_grad"])),
        ("freeze", dice.random(), dice.choice(["parameter", "module", "block"])),
        ("unfreeze",),
        ("edit", dice.random(), dice.choice(["attribute", "data", "named_parameters"])),
        ("edit", 0.0, dice.choice(["attribute", "data", "named_parameters"])),
        ("save_and_go_on", dice.choice(["state_dict", "checkpoint"])),
        ("second_engine", dice.random() < 0.5),
    ]
    if program.model in FAMILIES:
        operations += [("generate", dice.random() < 0.5)] * 2
    if program.adapters:
        operations += [("merge_and_unmerge",), ("evaluate_without_adapters",)]
    if program.engine == "zero3" and not any(key.startswith("offload") for key in program.options):
        operations.append(("offload_states",))
    return dice.choice(operations)
