"""What an engine cannot do. Such a cell is a fair question, so it is a row, not an error."""

from shardbench.experiment.settings import Job, Settings

REFLOW_NEEDS_A_GPU = "reflow needs a GPU"


def why_unsupported(job: Job, settings: Settings) -> str | None:
    if settings.engine == "deepspeed":
        return _by_model(settings) or _by_offload_method(job, settings)
    return _by_model(settings) or _by_torch_engine(job, settings)


def _by_model(settings: Settings) -> str | None:
    shape = settings.model
    if settings.task == "mlm" and shape.arch != "bert":
        return "the task mlm needs the arch bert, whose attention looks both ways"
    if settings.task != "mlm" and shape.arch == "bert":
        return f"the task {settings.task} needs a causal model, and bert is not one"
    if shape.hf and settings.recompute and not shape.hf.can_recompute:
        return f"transformers cannot recompute the blocks of {shape.label}"
    return None


def _by_offload_method(job: Job, settings: Settings) -> str | None:
    method = settings.offload_method
    if method == "plain":
        return None
    if job != "train":
        return f"{method} is measured by the train job only"
    if settings.offload_optimizer != "cpu" or settings.optimizer != "adamw":
        return f"{method} needs the optimizer adamw, with offload_optimizer: cpu"
    if settings.zero_stage != 3:
        return f"{method} is measured at zero_stage 3 only"
    if method == "reflow" and settings.precision == "fp32":
        return "reflow needs bf16 or fp16"
    if method == "reflow" and settings.device == "cpu":
        return REFLOW_NEEDS_A_GPU
    if method == "zenflow" and settings.accumulation > 1:
        return "zenflow updates after every micro-batch, so it cannot accumulate"
    return None


def _by_torch_engine(job: Job, settings: Settings) -> str | None:
    engine, shape, ranks = settings.engine, settings.model, settings.ranks
    if job == "checkpoint":
        return f"the checkpoint job needs the engine deepspeed, not {engine}"
    offloads = {settings.offload_param, settings.offload_optimizer}
    if engine == "fsdp2" and offloads not in ({"none"}, {"cpu"}):
        return "fsdp2 offloads parameters and optimizer together, and only to cpu"
    if engine != "fsdp2" and offloads != {"none"}:
        return f"the engine {engine} does not offload"
    if engine != "fsdp2" and shape.hf:
        return f"the engine {engine} splits our own models only: use model.arch for the same shape"
    if engine == "pipeline" and ranks > shape.layers:
        return f"{shape.layers} layers are too few for {ranks} pipeline stages"
    heads = shape.kv_heads or shape.heads
    if engine == "tensor" and (heads % ranks or shape.mlp_width % ranks):
        return f"{heads} heads and an MLP of {shape.mlp_width} do not both divide by {ranks} ranks"
    return None
