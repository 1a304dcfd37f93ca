"""The lines of Python that train as a run of the mesh did."""

from shardbench.specs import snippets
from shardbench.specs.engines.interface import Row

_DTYPES = {"fp32": "torch.float32", "bf16": "torch.bfloat16", "fp16": "torch.float16"}
_DTYPES["fp8"] = _DTYPES["bf16"]


def of(row: Row) -> list[str]:
    if row["tensor_parallel"] not in (None, 1) or row["pipeline_parallel"] not in (None, 1):
        return []  # the library does not split a model
    return _tuned_lines(row) if row["tuned"] else _stock_lines(row)


def _join_lines(row: Row) -> list[str]:
    lines = ["if not torch.distributed.is_initialized():"]
    if row["device"] != "cuda":
        return [*lines, '    torch.distributed.init_process_group("gloo")']
    return [
        "import os",
        *lines,
        '    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
        '    torch.distributed.init_process_group("nccl")',
    ]


def _mesh_lines(row: Row) -> list[str]:
    if row["replicas"] in (None, 1):
        return []
    sizes = (row["replicas"], row["nodes"] * row["ranks_per_node"] // row["replicas"])
    return [
        "from torch.distributed.device_mesh import init_device_mesh",
        f'mesh = init_device_mesh({row["device"]!r}, {sizes}, mesh_dim_names=("replica", "shard"))',
    ]


def _tuned_lines(row: Row) -> list[str]:
    arguments = [f"dtype={_DTYPES[row['precision']]}", f"clip={row['clip']!r}"]
    if row["offload_param"] == "cpu":
        arguments.append("offload=True")
    if _mesh_lines(row):
        arguments.append("mesh=mesh")
    arguments += snippets.switches(row)
    return [
        "import torch",
        "from shardbench import tuned",
        *_join_lines(row),
        *_mesh_lines(row),
        *snippets.changes_to_the_model(row),
        snippets.optimizer(row),
        f"model, optimizer = tuned.fully_shard(model, optimizer, {', '.join(arguments)})",
    ]


def _stock_lines(row: Row) -> list[str]:
    policies = f"mp_policy=fsdp.MixedPrecisionPolicy({_DTYPES[row['precision']]})"
    if row["offload_param"] == "cpu":
        policies += ", offload_policy=fsdp.CPUOffloadPolicy()"
    if _mesh_lines(row):
        policies += ", mesh=mesh"
    lines = ["import torch", "from torch.distributed import fsdp"]
    lines += [*_join_lines(row), *_mesh_lines(row)]
    lines += snippets.changes_to_the_model(row)
    if row["compile"]:
        lines += snippets.COMPILE_BLOCKS
    lines += [
        "for part in (*blocks, model.float()):  # each repeated layer, and then the rest",
        f"    fsdp.fully_shard(part, {policies})",
        snippets.optimizer(row),
    ]
    if row["clip"]:
        clipping = f"torch.nn.utils.clip_grad_norm_(model.parameters(), {row['clip']!r})"
        lines.append(f"# before each optimizer.step(): {clipping}")
    return lines
