"""The lines of Python that train as a run of the mesh did."""

from shardbench.settings.layout import AXES, Layout
from shardbench.specs import snippets
from shardbench.specs.engines.interface import Row

_DTYPES = {"fp32": "torch.float32", "bf16": "torch.bfloat16", "fp16": "torch.float16"}
_DTYPES["fp8"] = _DTYPES["bf16"]


def of(row: Row, layout: Layout) -> list[str]:
    is_stock = not row["tuned"] and layout.data == layout.ranks and layout.expert == 1
    return _stock_lines(row) if is_stock else _tuned_lines(row, layout)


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


def _tuned_lines(row: Row, layout: Layout) -> list[str]:
    """Also for an untuned run that splits the model, whose layers are the library's."""
    arguments = [
        f"{name}={size}" for axis, name in AXES.items() if (size := layout.degree(axis)) > 1
    ]
    arguments += [f"dtype={_DTYPES[row['precision']]}", f"clip={row['clip']!r}"]
    if row["offload_param"] == "cpu":
        arguments.append("offload=True")
    lines = ["import torch", "from shardbench import tuned", *_join_lines(row)]
    lines += [*snippets.changes_to_the_model(row), snippets.optimizer(row)]
    if layout.pipeline == 1:
        arguments += snippets.switches(row)
        lines.append(
            f"model, optimizer = tuned.fully_shard(model, optimizer, {', '.join(arguments)})"
        )
    else:
        arguments.insert(1, f"pipeline_schedule={row['pipeline_schedule']!r}")
        arguments.append(f"compile={bool(row['compile'])}")
        passes = row["global_batch"] // (row["micro_batch"] * layout.data)
        lines += [
            "# `example` is a micro-batch: a dictionary of the model's arguments, with its labels",
            f"model, optimizer = tuned.pipeline(model, optimizer, example, {', '.join(arguments)})",
            f"# before each optimizer.step(): model.forward_backward(a list of {passes} such)",
        ]
    if layout.data < layout.ranks:
        lines.append("share = tuned.data_share(model)  # for DistributedSampler(dataset, *share)")
    return lines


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
