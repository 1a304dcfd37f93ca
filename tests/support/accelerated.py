"""Somebody's Accelerate script with an attached engine, killed at each point of a save."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import accelerate
import torch
from accelerate.utils import ProjectConfiguration

from shardbench.direct import attach
from support import own_trainer


class Script:
    def __init__(self, is_numbered):
        own_trainer.on_cpus(with_deepspeed=True)
        config = own_trainer.deepspeed_config(2) | {"train_micro_batch_size_per_gpu": 1}
        self.project = ProjectConfiguration(
            "out", automatic_checkpoint_naming=is_numbered, total_limit=1
        )
        self.accelerator = accelerate.Accelerator(
            deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config),
            project_config=self.project,
        )
        self.folder = None if is_numbered else "out"
        model = torch.nn.Linear(4, 4)
        self.engine, _ = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        self.position = 0
        self.accelerator.register_for_checkpointing(self)  # Accelerate writes this itself
        attach(self.engine, memory="1MiB")

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def step_and_save(self):
        self.engine.backward(self.engine(torch.ones(1, 4)).sum())
        self.engine.step()
        self.position += 1
        self.accelerator.save_state(self.folder)


@contextlib.contextmanager
def copying_the_disk():
    """Before each call that changes a name, `out` is copied as a kill would leave it."""
    numbers, copies = itertools.count(), []

    def copying(original):
        def call(*arguments, **keywords):
            if len(copies) == next(numbers):
                copies.append(Path(f"killed-{len(copies)}"))
                assert os.spawnlp(os.P_WAIT, "cp", "cp", "-a", "out", copies[-1]) == 0
            return original(*arguments, **keywords)

        return call

    names = ("mkdir", "rename", "replace", "unlink", "rmdir")
    with mock.patch.multiple(os, **{name: copying(getattr(os, name)) for name in names}):
        yield copies


def resumed_steps(is_numbered):
    """The engine's step and the script's after a kill at each point of the second save."""
    script = Script(is_numbered)
    script.step_and_save()
    with copying_the_disk() as copies:
        script.step_and_save()
    left = sorted(str(path) for path in Path("out").rglob("*.direct"))
    steps = []
    for copy in copies:
        shutil.rmtree("out")
        copy.rename("out")
        script.engine.global_steps = script.position = -1
        script.accelerator.load_state(script.folder)
        steps.append((script.engine.global_steps, script.position))
        script.project.iteration = 2
        script.step_and_save()  # on top of whatever was left
        script.accelerator.load_state(script.folder)
        assert script.engine.global_steps == script.position == steps[-1][0] + 1
    return steps, left


def three_saves(is_numbered):
    script = Script(is_numbered)
    for _ in range(3):
        script.step_and_save()
    script.engine.global_steps = script.position = -1
    script.accelerator.load_state(script.folder)
    return script.engine.global_steps, script.position
