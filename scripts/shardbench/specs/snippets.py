"""Lines of Python that several engines' `own_training` share."""

from collections.abc import Mapping
from typing import Any

from shardbench.settings.common import SDPA_BACKENDS, Settings
from shardbench.settings.optimizers import OPTIMIZERS

COMPILE_BLOCKS = [
    "for block in blocks:  # the model's repeated layers",
    "    block.compile()",
]


def changes_to_the_model(row: Mapping[str, Any]) -> list[str]:
    module = OPTIMIZERS[row["optimizer"]].constructor.partition(":")[0]
    lines = [] if module.startswith("torch") else [f"import {module}"]
    if row["recompute"] == "selective":
        lines += [
            "from shardbench.tuned import recompute_selectively",
            "recompute_selectively(blocks)  # the model's repeated layers",
        ]
    elif row["recompute"]:
        lines.append(
            'model.gradient_checkpointing_enable({"use_reentrant": False})  # in transformers'
        )
        if row["recompute"] == "auto" and not row["tuned"]:
            lines.append(
                "# That recomputes every block. Only shardbench.tuned keeps those that fit."
            )
        if row["recompute"] == "offload" and not row["tuned"]:
            lines.append("# That keeps the blocks' inputs. Only shardbench.tuned offloads them.")
    if row["lora_rank"]:
        names = row["adapted_layers"].split(",")
        targets = [name for name in names if "." not in name]
        arguments = f"r={row['lora_rank']}, lora_alpha={row['lora_alpha']}"
        if stacks := [name for name in names if "." in name]:
            arguments += f", target_parameters={stacks!r}"
        lines += [
            "import peft",
            f"adapters = peft.LoraConfig({arguments}, target_modules={targets!r})",
            "model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)",
        ]
    if row["precision"] == "fp8":
        lines += [
            "from torchao.float8 import convert_to_float8_training",
            "for block in blocks:  # the model's repeated layers",
            "    convert_to_float8_training(block)",
        ]
    if row["attention"] == "eager":
        lines.append('model.set_attn_implementation("eager")')
    elif row["attention"] != "auto":
        backend = f"torch.nn.attention.SDPBackend.{SDPA_BACKENDS[row['attention']]}"
        lines.append(f"# train inside: with torch.nn.attention.sdpa_kernel({backend}):")
    return lines


def switches(row: Mapping[str, Any]) -> list[str]:
    """The keywords of `tuned.initialize` and `tuned.fully_shard`."""
    arguments = [f"compile={bool(row['compile'])}"]
    if row["recompute"] is True:
        arguments.append("auto_recompute=False")
    if row["recompute"] == "offload":
        arguments.append('auto_recompute="offload"')
    if row["attention"] != "auto" or (row["precision"], row["batching"]) == ("fp8", "padded"):
        arguments.append("unpad=False")
    return arguments


def left_to_the_program(row: Mapping[str, Any]) -> dict[str, Any]:
    """The run's values of the keys that are "auto" in the ds_config.json that `recommend` writes.

    transformers' Trainer refuses a file whose numbers differ from its own arguments.
    """
    values: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": row["micro_batch"],
        "gradient_accumulation_steps": row["accumulation"],
        "gradient_clipping": row["clip"],
    }
    if not has_torchs_optimizer(row):
        spec, arguments = OPTIMIZERS[row["optimizer"]], _optimizer_arguments(row)
        params = {name: arguments[name] for name in ("lr", *spec.settings)}
        values["optimizer"] = {"type": spec.class_name, "params": params}
    return values


def has_torchs_optimizer(row: Mapping[str, Any]) -> bool:
    """Whether DeepSpeed was handed the optimizer, and did not build one of its own."""
    return bool(row["optimizer_class"] == OPTIMIZERS[row["optimizer"]].class_name)


def optimizer(row: Mapping[str, Any], for_auto_ep: bool = False) -> str:
    spec = OPTIMIZERS[row["optimizer"]]
    arguments = [f"{name}={value!r}" for name, value in _optimizer_arguments(row).items()]
    constructor = spec.constructor.replace(":", ".")
    given = "model" if spec.matrix_moments else "model.parameters()"
    if for_auto_ep:  # it makes the experts anew, and wants them in groups of their own
        constructor = f"lambda parameters: {constructor}"
        given = "deepspeed.moe.utils.configure_moe_param_groups(list(parameters))"
    return f"optimizer = {constructor}({given}, {', '.join(arguments)})"


def _optimizer_arguments(row: Mapping[str, Any]) -> dict[str, Any]:
    names = ("optimizer", "lr", *OPTIMIZERS[row["optimizer"]].settings)
    return Settings(**{name: row[name] for name in names}).optimizer_arguments
