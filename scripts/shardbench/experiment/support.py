"""What an engine cannot do. Such a cell is a fair question, so it is a row, not an error."""

from shardbench.experiment.settings import Job, Settings


def why_unsupported(job: Job, settings: Settings) -> str | None:
    engine, shape, ranks = settings.engine, settings.model, settings.ranks
    if engine == "deepspeed":
        return None
    if job == "checkpoint":
        return f"the checkpoint job needs the engine deepspeed, not {engine}"
    offloads = {settings.offload_param, settings.offload_optimizer}
    if engine == "fsdp2" and offloads not in ({"none"}, {"cpu"}):
        return "fsdp2 offloads parameters and optimizer together, and only to cpu"
    if engine != "fsdp2" and offloads != {"none"}:
        return f"the engine {engine} does not offload"
    if engine == "pipeline" and ranks > shape.layers:
        return f"{shape.layers} layers are too few for {ranks} pipeline stages"
    heads = shape.kv_heads or shape.heads
    if engine == "tensor" and (heads % ranks or shape.mlp_width % ranks):
        return f"{heads} heads and an MLP of {shape.mlp_width} do not both divide by {ranks} ranks"
    return None
