"""The settings that belong to no one engine or writer. Each spec declares its own in a subclass."""

import codecs
import json
import os
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from shardbench.data.lengths import Lengths
from shardbench.data.sampling import Task
from shardbench.settings.declaration import (
    ALL_JOBS,
    MODEL_JOBS,
    OWN_JOBS,
    SAVING_JOBS,
    SPEED_JOBS,
    STEPPING_JOBS,
    TRAINING_JOBS,
    WRITER_JOBS,
    setting,
)
from shardbench.settings.layout import AXES, Layout
from shardbench.settings.optimizers import OPTIMIZERS, OptimizerSpec
from shardbench.settings.shapes import Shape
from shardbench.settings.values import (
    OFF_IS_ZERO,
    Betas,
    Count,
    Folder,
    Natural,
    Real,
    Size,
    Switch,
    Text,
    spelled,
    switch_or,
    unset,
)

SDPA_BACKENDS = {
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "math": "MATH",
}
"""The values of `attention` that are kernels of torch's, with torch's names for them."""
FOUND_BY_A_RUN = ("unpadded", "fused_head")
DERIVED = ("largest_micro_batch", "lengths", *FOUND_BY_A_RUN)
"""The fields that are no settings, but follow from them."""
Scalar = bool | int | float | str
if TYPE_CHECKING:
    OptimizerName = str
else:
    OptimizerName = Literal[*OPTIMIZERS]


def _normalise_tokenizer(value: str) -> str:
    if value.lower() in ("bytes", "words"):
        return value.lower()
    if value.lower().startswith("hf:") and value[3:].strip():
        return f"hf:{value[3:].strip()}"
    if value.lower().endswith(".txt"):
        return f"hf:{value}"
    raise ValueError("expected 'bytes', 'words', 'hf:<id or folder>' or the path of a vocab.txt")


def _codec_name(value: str) -> str:
    """One name for each encoding, so that Windows-1252 and cp1252 give one run."""
    try:
        "".encode(value)  # unlike the look-up, it refuses codecs such as base64
    except (LookupError, ValueError):
        raise ValueError("expected an encoding, such as cp1252, cp1251 or shift_jis") from None
    return codecs.lookup(value).name


def _sorted_names(value: str) -> str:
    """Spells a list in one way, so that one measurement has one id."""
    return ",".join(sorted(set(value.replace(",", " ").split())))


def _optimizer_takes(name: str) -> Callable[[Mapping[str, Any]], bool]:
    takers = [optimizer for optimizer, spec in OPTIMIZERS.items() if name in spec.settings]
    return lambda values: values["optimizer"] in takers


def _labelled(text: str, unless: object) -> Callable[[Any], str]:
    """The value in place of the text's {}, and no words at all for the usual value."""
    return lambda value: "" if value == unless else text.format(value)


def _env_label(variables: str) -> str:
    return ", ".join(f"{name}={value}" for name, value in json.loads(variables).items())


Data = Annotated[
    Text, AfterValidator(lambda name: "builtin" if name.lower() == "builtin" else name)
]
Place = Annotated[
    Literal["none", "cpu", "nvme"], spelled(null="none", off="none", no="none", false="none")
]
Precision = Annotated[
    Literal["fp32", "bf16", "fp16", "fp8"],
    spelled(float32="fp32", bfloat16="bf16", float16="fp16", float8="fp8"),
]
RecomputePolicy = Literal["selective", "auto", "offload"]
Recompute = Annotated[bool | RecomputePolicy, switch_or(*get_args(RecomputePolicy))]
_RECOMPUTE_LABELS = {
    False: "not recomputed",
    True: "recomputed",
    "selective": "recomputed selectively",
    "auto": "recomputed as needed",
    "offload": "recomputed from the host",
}


class Settings(BaseModel):
    """The settings of one run, with every default and derived value filled in."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # The model. Its sizes or its files' digest stand for it in the id.
    model: Shape = setting(
        Shape(),
        "a preset, [`hf:<id or folder>`](data.md#hugging-face-models), "
        "[`py:<file>:<function>`](workloads.md#your-own-model), or a mapping of the `model.` "
        "settings",
        default_text="",
        jobs=MODEL_JOBS,
        in_id=False,
        label=str,
        always_labelled=True,
    )
    pretrained: Annotated[Switch | None, unset("auto")] = setting(
        None,
        "an `hf:` model starts from its weights; auto means unless its folder has none",
        default_text="auto",
    )
    precision: Precision = setting(
        "fp32",
        "fp32, bf16, fp16 or [fp8](workloads.md#fp8); the last three keep fp32 master weights",
        jobs=(*TRAINING_JOBS, "probe"),
        label=str,
        always_labelled=True,
    )
    recompute: Recompute = setting(
        False,
        "[gradient checkpointing](workloads.md#recomputation): false, true, selective (keeps what "
        "is dear to compute), offload (block inputs go to the host) or auto (the least that fits)",
        searched=(False, True, "selective", "auto"),  # auto offloads where it must
        label=_RECOMPUTE_LABELS.__getitem__,
    )
    compile: Annotated[Switch | None, unset("auto")] = setting(
        None,
        "`torch.compile` the blocks; auto means when tuned, on a GPU",
        default_text="auto",
        follows_others=True,
    )
    attention: Annotated[
        Literal["auto", "flash", "efficient", "cudnn", "math", "eager"],
        spelled(sdpa="auto", flash_attention="flash", mem_efficient="efficient"),
    ] = setting(
        "auto",
        "[the kernel](workloads.md#attention): auto, flash, efficient, cudnn, math or eager",
        label="{} attention".format,
        always_labelled=True,
    )
    dropout: Annotated[Real, Field(lt=1), OFF_IS_ZERO] = setting(
        0.0,
        "[the dropout probability](workloads.md#dropout)",
        engine_must_offer=True,
        always_labelled=True,
    )
    lora_rank: Annotated[Natural, OFF_IS_ZERO] = setting(
        0,
        "trains only [LoRA adapters](workloads.md#lora) of this rank; 0 is off",
        engine_must_offer=True,
        label=_labelled("LoRA of rank {}", unless=0),
        always_labelled=True,
    )
    lora_targets: Annotated[
        Annotated[Text, AfterValidator(_sorted_names)] | None, unset("all", "all-linear")
    ] = setting(
        None,
        "the names of the blocks' linear layers, or stacks of experts, that get an adapter",
        default_text="all linear layers",
        used_if=itemgetter("lora_rank"),
    )
    lora_alpha: Count = setting(
        8,
        "an adapter's output is scaled by `lora_alpha` / `lora_rank`",
        used_if=itemgetter("lora_rank"),
    )

    # The data. Digests stand for the files in the id, so a moved file keeps its runs.
    task: Annotated[Task, spelled()] = setting(
        "lm", "[lm, mlm or qqp](data.md#tasks)", default_text="lm, or mlm for bert"
    )
    data: Data = setting(
        "builtin",
        "[`builtin`, `wikitext-2`, `qqp`, `hf:<name>:<configuration>:<split>`, a file, a "
        "folder, a pattern or a list](data.md#data)",
        default_text="builtin, or qqp for that task",
        in_id=False,
    )
    eval_data: Annotated[Data | None, unset()] = setting(
        None, "like `data`, for one evaluation after the last step", jobs=("train",), in_id=False
    )
    data_column: Annotated[Text | None, unset("auto")] = setting(
        None,
        "[the table's column](data.md#columns), or a list: a prompt's and its answer's, or "
        "qqp's three",
        default_text="by the usual headings",
        in_id=False,
    )
    data_as_text: Switch = setting(
        False, "read the files as plain text, even if they look like tables or markup", in_id=False
    )
    encoding: Annotated[Annotated[Text, AfterValidator(_codec_name)] | None, unset()] = setting(
        None,
        "[of the data files](data.md#encodings), such as `cp1252`",
        default_text="UTF-8, or as a BOM says",
        in_id=False,
    )
    answers_only: Switch = setting(
        False, "take the loss of [chats](data.md#chats) on the assistant's tokens alone"
    )
    tokenizer: Annotated[Text, AfterValidator(_normalise_tokenizer)] = setting(
        "bytes",
        "[`bytes`, `words`, `hf:<id or folder>` or a `vocab.txt`](data.md#tokenizers)",
        default_text="bytes, or an `hf:` model's",
        in_id=False,
    )
    seq_len: Count = setting(64, "tokens in a sample, at most")
    batching: Annotated[Literal["packed", "padded"], spelled()] = setting(
        "packed",
        "[packed](data.md#packing): whole records fill a sample, or windows of a text do. "
        "[padded](data.md#padding): a record is a sample, padded to the longest in its micro-batch",
        label=str,
        always_labelled=True,
    )
    lengths: Lengths = Lengths()
    """Follow from the data. Planning estimates them, and a run's row has those that it met."""
    unpadded: bool = False
    """Whether a micro-batch runs as one flat row. Planning foresees it, and a run finds out."""
    fused_head: bool = False
    """Likewise, whether it makes logits only at labels, and a chunk at a time."""

    # The batch and the optimizer.
    micro_batch: Count = setting(
        4, "samples in one pass on one rank, or [`max`](#the-largest-micro-batch)"
    )
    largest_micro_batch: Switch = False
    """Follows from `micro_batch: max`. If set, `micro_batch` is only where the search starts."""
    accumulation: Count = setting(
        1,
        "gradient accumulation: micro-batches in a step",
        default_text="the product of `tensor_parallel`, `context_parallel` and `pipeline_parallel`",
        follows_others=True,
    )
    global_batch: Count = setting(
        4,
        "`micro_batch` \N{MULTIPLICATION SIGN} `accumulation` \N{MULTIPLICATION SIGN} the "
        "ranks that split the batch; give any two, and `null` unsets one",
        default_text="derived",
        in_id=False,
        follows_others=True,
    )
    steps: Natural = setting(
        12, "optimizer updates, warm-up included; 0 only evaluates", jobs=STEPPING_JOBS
    )
    epochs: Annotated[Annotated[Real, Field(gt=0)] | None, unset()] = setting(
        None,
        "passes over the data, rounded up to whole steps; the later of `steps` and `epochs` "
        "replaces the other",
    )
    """If set, `steps` means nothing until `variants.with_steps` has seen the data."""
    warmup_steps: Natural = setting(
        2,
        "first steps, left out of the speeds; fewer if `steps` is below 3, and 4 for zenflow",
        jobs=STEPPING_JOBS,
        follows_others=True,
    )
    overhead_steps: Natural = setting(
        0,
        "if set, also [measures the cost of measuring](method.md#steps)",
        jobs=("train",),
        follows_others=True,
    )
    profile_steps: Annotated[Natural, Field(le=20)] = setting(
        0,
        "further, untimed steps that show [where a step goes](diagnosis.md#where-a-step-goes); "
        "at most 20",
        jobs=(*SPEED_JOBS, "rehearsal"),
        follows_others=True,
    )
    optimizer: Annotated[OptimizerName, spelled()] = setting(
        "adamw", ", or ".join(spec.description for spec in OPTIMIZERS.values()), jobs=MODEL_JOBS
    )
    weight_decay: Annotated[Real, OFF_IS_ZERO] = setting(
        0.01,
        "AdamW's and Muon's weight decay, applied to all weights",
        used_if=_optimizer_takes("weight_decay"),
    )
    betas: Betas = setting("[0.9, 0.999]", "AdamW's betas", used_if=_optimizer_takes("betas"))
    eps: Annotated[Real, Field(gt=0)] = setting(
        1e-8, "AdamW's epsilon", used_if=_optimizer_takes("eps")
    )
    lr: Real = setting(1e-3, "learning rate, or its peak")
    schedule: Annotated[
        Literal["constant", "cosine", "one_cycle"], spelled(onecycle="one_cycle")
    ] = setting(
        "constant",
        "constant; cosine (a linear rise over 10% of the steps, then down to 0); or one_cycle "
        "(torch's `OneCycleLR`, with constant momentum)",
    )
    clip: Annotated[Real, OFF_IS_ZERO] = setting(
        0.0, "gradient clipping: the largest global norm; 0 is off"
    )
    seed: Natural = setting(
        0,
        "decides the starting weights and the order of samples, or a storage job's bytes",
        jobs=MODEL_JOBS,
    )

    # The engine.
    engine: str = setting(
        "deepspeed", "{names}; see [Engines](#engines)", label=str, always_labelled=True
    )
    tuned: Switch = setting(
        True,
        "[our tuning](method.md#tuned-and-stock); false is the engine as its authors ship it",
        label=lambda on: "tuned" if on else "stock",
    )
    tensor_parallel: Count = setting(
        1,
        "ranks that share each block's matrices; see [Layouts](layouts.md)",
        engine_must_offer=True,
        label=_labelled("tensor \N{MULTIPLICATION SIGN}{}", unless=1),
        always_labelled=True,
    )
    context_parallel: Count = setting(
        1,
        "ranks that share each sample's tokens; see [Context parallelism](context-parallelism.md)",
        engine_must_offer=True,
        label=_labelled("context \N{MULTIPLICATION SIGN}{}", unless=1),
        always_labelled=True,
    )
    expert_parallel: Count = setting(
        1,
        "ranks that share each block's experts; see [Expert parallelism](expert-parallelism.md)",
        engine_must_offer=True,
        label=_labelled("experts \N{MULTIPLICATION SIGN}{}", unless=1),
        always_labelled=True,
    )
    pipeline_parallel: Count = setting(
        1,
        "pipeline stages: ranks that each hold some of the blocks",
        engine_must_offer=True,
        label=_labelled("pipeline \N{MULTIPLICATION SIGN}{}", unless=1),
        always_labelled=True,
    )
    replicas: Count = setting(
        1,
        "whole copies of the state among the ranks that split the batch (hybrid sharding)",
        engine_must_offer=True,
        label=_labelled("{} replicas", unless=1),
        always_labelled=True,
    )
    offload_param: Place = setting(
        "none",
        "none, cpu or nvme; needs stage 3",
        searched_to_offload=("cpu",),
        label=_labelled("weights on {}", unless="none"),
        always_labelled=True,
    )
    offload_optimizer: Place = setting(
        "none",
        "none, cpu (stage 1 or more) or nvme (stage 3)",
        searched_to_offload=("cpu",),
        label=_labelled("optimizer on {}", unless="none"),
        always_labelled=True,
    )
    device_memory_limit: Annotated[Size | None, unset()] = setting(
        None,
        "what torch's allocator may take on each GPU; on a CPU only mobius heeds it",
        is_size=True,
    )

    # Checkpoints and disks.
    writer: str = setting(
        "torch",
        "{names}; see [Writers](checkpoints.md#writers)",
        default_text="torch, or direct in a storage job",
        jobs=WRITER_JOBS,
        label=str,
        always_labelled=True,
    )
    save_model: Switch = setting(
        False, "[keeps the trained model](workloads.md#keeping-the-model)", jobs=("train",)
    )
    resume_ranks_per_node: Annotated[Count | None, unset()] = setting(
        None,
        "the ranks that resume; null in a table if equal",
        default_text="`ranks_per_node`",
        jobs=("resume",),
    )
    checkpoint_every: Natural = setting(
        0,
        "steps between a checkpoint job's saves; 0 saves once, at the end, or halfway in a "
        "resume job. A train job saves only for [restarts](cluster.md#interruptions)",
        jobs=("train", *SAVING_JOBS),
        unmeasured_in=("train",),
    )
    checkpoint_dir: Folder = setting(
        "results/scratch",
        "where checkpoints and the disk probe go; all nodes must see it",
        jobs=OWN_JOBS,
        unmeasured_in=("train", "rehearsal"),
    )
    nvme_dir: Folder = setting(
        "results/scratch",
        "where NVMe offload swaps; point it at each node's own disk",
        follows_others=True,
    )
    probe_bytes: Size = setting(
        2**30,
        "bytes that the disk probe writes; also caps other probes' messages (at most 1 GiB)",
        jobs=("probe",),
        is_size=True,
    )
    saves: Count = setting(3, "timed saves, each of which is then loaded", jobs=("storage",))
    total_ranks: Annotated[Count | None, unset()] = setting(
        None,
        "ranks of the [larger job](checkpoints.md#the-storage-job) of which this run "
        "simulates the first; null in a table if equal to its own",
        default_text="the run's own",
        jobs=("storage",),
    )
    half_weights: Switch = setting(
        False, "also save the weights in 16 bits, beside their fp32 masters", jobs=("storage",)
    )

    # A person's own program. A list of words is held as a shell would quote it.
    script: Annotated[Text | None, unset()] = setting(
        None,
        "[your own training program](scripts.md), a Python file",
        jobs=("script",),
        in_id=False,
        label=os.path.basename,
        always_labelled=True,
    )
    arguments: str = setting(
        "",
        "[the script's arguments](scripts.md#arguments), as a list",
        default_text="none",
        jobs=("script",),
        label=str,
    )
    python: Annotated[Text | None, unset()] = setting(
        None,
        "[the script's interpreter](scripts.md#another-environment): a path, or a list of words",
        default_text="shardbench's",
        jobs=("script",),
    )

    # Where it runs.
    nodes: Count = setting(
        1, "the number of nodes; more than one needs Slurm", jobs=ALL_JOBS, always_labelled=True
    )
    ranks_per_node: Count = setting(
        1, "processes on each node, one for each GPU", jobs=ALL_JOBS, always_labelled=True
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], spelled(gpu="cuda")] = setting(
        "auto",
        "cuda, cpu, or auto: cuda if the run [has a GPU](cluster.md#gpus-and-cores). A "
        "storage job always takes cpu",
        jobs=ALL_JOBS,
    )
    bind_cores: Switch = setting(
        True,
        "each rank keeps to [the cores next to its GPU](cluster.md#gpus-and-cores)",
        jobs=OWN_JOBS,
    )
    device_peak_tflops: Annotated[Annotated[Real, Field(gt=0)] | None, unset("auto")] = setting(
        None,
        "a device's dense peak at this `precision`, for MFU",
        default_text="[the datasheet's](method.md#flops-and-bytes)",
        jobs=STEPPING_JOBS,
        follows_others=True,
    )
    env: dict[str, str] = setting(
        {},
        "[variables for the ranks](#environment-variables), such as `env.NCCL_ALGO`",
        default_text="",
        jobs=ALL_JOBS,
        label=_env_label,
        always_labelled=True,
    )
    label: Annotated[Text | None, unset()] = setting(
        None,
        "any text; it tells apart runs that differ in something outside the settings, such as "
        "the network",
        jobs=ALL_JOBS,
        label=str,
    )
    hang_seconds: Count = setting(
        1800,
        "a run that neither logs nor uses a disk for so long ends as `hang`",
        jobs=ALL_JOBS,
        unmeasured_in=ALL_JOBS,
    )
    max_restarts: Natural = setting(
        5,
        "how often its Slurm job may be [requeued](cluster.md#interruptions)",
        jobs=ALL_JOBS,
        unmeasured_in=ALL_JOBS,
    )

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def layout(self) -> Layout:
        return Layout(self.ranks, {axis: getattr(self, name) for axis, name in AXES.items()})

    @property
    def has_split_dropout(self) -> bool:
        """Whether dropout may act on heads that ranks divide. Our own models' never does."""
        return bool(self.dropout and self.model.hf) and self.tensor_parallel > 1

    @property
    def micro_batches(self) -> int:
        """The micro-batches of one step, on all ranks together."""
        return self.accumulation * self.layout.data

    @property
    def tokens_per_step(self) -> int:
        """Without padding, on average."""
        return max(1, round(self.global_batch * self.seq_len * self.lengths.tokens))

    @property
    def padding_share(self) -> float:
        return self.lengths.padding_share(self.micro_batch)

    @property
    def optimizer_spec(self) -> OptimizerSpec:
        return OPTIMIZERS[self.optimizer]

    @property
    def optimizer_arguments(self) -> dict[str, Any]:
        """For its constructor, without the parameters."""
        spec = self.optimizer_spec
        return {"lr": self.lr, **{name: self.adamw[name] for name in spec.settings}, **spec.options}

    @property
    def adamw(self) -> dict[str, Any]:
        """The arguments of torch's AdamW, without the learning rate."""
        betas = tuple(json.loads(self.betas))
        return {"betas": betas, "eps": self.eps, "weight_decay": self.weight_decay}

    @property
    def lora_layers(self) -> list[str]:
        """The names in `lora_targets`. Empty means all."""
        return self.lora_targets.split(",") if self.lora_targets else []

    @property
    def offloads(self) -> set[str]:
        """The places of the weights and of the optimizer's state."""
        return {self.offload_param, self.offload_optimizer}

    @property
    def uses_nvme(self) -> bool:
        return "nvme" in self.offloads

    def compiles(self, on_gpu: bool) -> bool:
        if self.compile is None:
            return self.tuned and on_gpu
        return self.compile

    @property
    def save_steps(self) -> list[int]:
        """The steps, counted from 1, after which a checkpoint job saves."""
        every = self.checkpoint_every or self.steps
        return list(range(every, self.steps + 1, every))

    @property
    def resume_step(self) -> int:
        """The step after which a resume job saves."""
        return self.checkpoint_every or self.steps // 2

    @property
    def most_ranks_per_node(self) -> int:
        return max(self.ranks_per_node, self.resume_ranks_per_node or 0)
