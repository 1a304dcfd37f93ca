"""What can go wrong around a Trainer's saves. Each function runs on a rank, and asserts there."""

import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from shardbench import trainer, tuned
from shardbench.direct import CheckpointError
from shardbench.training.checkpointing.direct import store
from shardbench.training.trainers import output_dir
from support import families, hooks, own_trainer

SHORT = {"max_steps": 2, "gradient_accumulation_steps": 1, "logging_strategy": "no"}


def model(family="llama", seed=0, **changes):
    unset_hf_deepspeed_config()
    transformers.set_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(families.config(family, **changes))


def lora(*targets, **options):
    return own_trainer.with_lora(model(), target_modules=list(targets), **options)


def build(built, folder="out", stage=None, kind=trainer.Trainer, **changes):
    accelerate.state.AcceleratorState._reset_state()
    return own_trainer.build(stage, kind=kind, built=built, output_dir=folder, **SHORT | changes)


def weights(built):
    return {name: value.clone() for name, value in built.state_dict().items()}


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def resume_into_other_models(kind, stage):
    pairs = {
        model: [
            lambda: model("gpt2"),
            lambda: model("mistral"),
            lambda: model(num_hidden_layers=3),
            lambda: model(num_hidden_layers=1),
            lambda: model(attention_bias=True),
            lambda: lora("q_proj"),
        ],
        lambda: lora("q_proj", "v_proj"): [
            lambda: lora("q_proj"),
            lambda: lora("q_proj", "v_proj", "k_proj"),
            lambda: lora("q_proj", "v_proj", r=2),
            lambda: lora("q_proj", "v_proj", lora_alpha=64),
            model,
        ],
    }
    for number, (first, others) in enumerate(pairs.items()):
        folder = f"{kind.__module__}-{number}"
        build(first(), folder, stage, kind).train()
        saved = contents(folder)
        for other in others:
            built = other()
            before = weights(built)
            with pytest.raises(CheckpointError, match="another model"):
                build(built, folder, stage, max_steps=4).train(resume_from_checkpoint=True)
            torch.testing.assert_close(weights(built), before, rtol=0, atol=0)
            assert contents(folder) == saved
        assert build(first(), folder, stage, max_steps=3).train(True).global_step == 3


def resume_onto_another_base():
    for optim in ("adamw_torch", "adafactor"):
        build(lora("q_proj"), optim, optim=optim).train()
        other = own_trainer.with_lora(model(seed=1), target_modules=["q_proj"])
        before = weights(other)
        with pytest.raises(CheckpointError, match="another base"):
            build(other, optim, optim=optim, max_steps=4).train(resume_from_checkpoint=True)
        torch.testing.assert_close(weights(other), before, rtol=0, atol=0)
        assert build(lora("q_proj"), optim, optim=optim, max_steps=3).train(True).global_step == 3


def resume_experts_without_the_direct_writer():
    """Their weights have other names in the model's files, which the stock Trainer passes over."""
    options = {"optim": "adafactor", "max_steps": 3, "save_total_limit": None}
    whole = build(model("mixtral"), **options)
    with pytest.warns(UserWarning, match="written by Trainer itself"):
        whole.train()
    resumed = build(model("mixtral", seed=1), "resumed", **options)
    resumed.train("out/checkpoint-2")
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


def save_a_step_again():
    """Before each change to the disk, looks at what a kill would leave."""
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    folder = Path("out/checkpoint-2")
    build(model(), **best).train()
    (folder / "notes.txt").write_text("mine")
    old, seen = contents(folder), []

    def looking_first(change):
        def call(*arguments, **keywords):
            seen.append((output_dir.is_whole(folder), contents(folder)))
            return change(*arguments, **keywords)

        return call

    again = build(model(seed=1), **best)
    changes = ("mkdir", "fsync", "rename", "unlink", "rmdir")
    with mock.patch.multiple(os, **{name: looking_first(getattr(os, name)) for name in changes}):
        again.train()
    new = contents(folder)
    assert new["model.safetensors"] != old["model.safetensors"]
    assert (new["notes.txt"], len(store.entries(folder))) == (b"mine", 1)
    assert (seen[0], seen[-1]) == ((True, old), (True, new))
    assert all(state in [(True, old), (True, new)] for state in seen)
    state = transformers.TrainerState.load_from_json(folder / "trainer_state.json")
    assert (state.best_model_checkpoint, os.listdir("out")) == (str(folder), [folder.name])


def copy_in_on_save():
    class Copies(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            shutil.copytree("out", "copy")

    hooks.slow_disk(None)
    made = build(model())
    made.add_callback(Copies())
    made.train()
    assert contents("copy") == contents("out")


def save_models():
    built = model()
    made = build(built)
    sharded, _ = tuned.fully_shard(other := model(seed=1), torch.optim.AdamW(other.parameters()))
    savers = {"trainer": made.save_model, "tuned": lambda to: tuned.save_pretrained(sharded, to)}
    for seed, (folder, save) in enumerate(savers.items()):
        if dist.get_rank() == 0:
            Path("log").write_text("a log")
            model(seed=2).save_pretrained(folder, max_shard_size="20KB")
        dist.barrier()
        for target, cause in {"log": "is a file", "s3://bucket/model": "is a URL"}.items():
            with pytest.raises((OSError, CheckpointError), match=cause):
                save(target)
        if dist.get_rank() == 0 or folder == "tuned":
            old = contents(folder)
            full = mock.patch(
                "transformers.modeling_utils.safe_save_file", side_effect=OSError("full")
            )
            with full, pytest.raises((OSError, CheckpointError), match="full"):
                save(folder)
            assert contents(folder) == old
        dist.barrier()
        save(folder)
        dist.barrier()
        assert [file.name for file in Path(folder).glob("model*")] == ["model.safetensors"]
        saved = load_file(Path(folder, "model.safetensors"))
        torch.testing.assert_close(saved, weights(model(seed=seed)), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="is a URL"):
        build(built, "s3://bucket/run").train()


def on_two_nodes(share_a_disk):
    """Each rank stands for a node, and saves all of a checkpoint, as PEFT does."""
    rank = dist.get_rank()
    folder = Path("shared" if share_a_disk else f"node-{rank}")
    log = Path(f"disk-{share_a_disk}.log")

    def on_a_node(**changes):
        made = build(lora("q_proj"), str(folder), save_on_each_node=True, **changes)
        made.accelerator.state.local_process_index = 0
        made.args.distributed_state.local_process_index = 0
        assert made.args.should_save
        return made

    def logged(name, change):
        def call(path):
            with log.open("a") as file:
                file.write(f"{name} {rank} {path.parent.name}/{path.name}\n")
            return change(path)

        return mock.patch.object(output_dir, name, call)

    with logged("fsync", output_dir.fsync), logged("_retire", output_dir._retire):
        on_a_node(max_steps=4).train()
    lines = log.read_text().splitlines()
    first_deletion = next(n for n, line in enumerate(lines) if line.startswith("_retire"))
    assert f"fsync {rank} checkpoint-4/rng_state_{rank}.pth" in lines[:first_deletion]
    assert os.listdir(folder) == ["checkpoint-4"]
    if share_a_disk:
        return

    on_a_node(max_steps=6, save_total_limit=None).train(resume_from_checkpoint=True)
    if rank == 1:  # it was killed a moment before the other
        output_dir.mark(folder / "checkpoint-6")
    resumed = on_a_node(max_steps=6, save_total_limit=None, logging_strategy="steps")
    resumed.train(resume_from_checkpoint=True)
    assert [entry["step"] for entry in resumed.state.log_history if "loss" in entry] == [5, 6]
    assert sorted(os.listdir(folder)) == ["checkpoint-4", "checkpoint-6"]
    with pytest.raises(CheckpointError, match="different checkpoints"):
        on_a_node().train(resume_from_checkpoint=rank == 0)


def on_both_kinds_of_nodes():
    for share_a_disk in (False, True):
        on_two_nodes(share_a_disk)


def train_again(stage):
    """After a failed first attempt, and under a second Trainer. No writer's thread is left."""

    class RunsOutOfMemory(trainer.Trainer):
        def compute_loss(self, network, inputs, **keywords):
            if len(inputs["input_ids"]) > 1 and self.state.global_step == 2:
                raise RuntimeError("CUDA out of memory. (simulated)")
            return super().compute_loss(network, inputs, **keywords)

    built = model()
    for kind in (RunsOutOfMemory, trainer.Trainer):
        made = build(built, stage=stage, kind=kind, max_steps=3, auto_find_batch_size=True)
        for _ in range(2):
            assert made.train().global_step == 3
            assert (os.listdir("out"), len(store.entries(Path("out/checkpoint-3")))) == (
                ["checkpoint-3"],
                1,
            )
        made.accelerator.free_memory()
        assert not [thread for thread in threading.enumerate() if thread.name == "checkpoint"]
