"""The libraries need neither the workflow's packages nor DeepSpeed."""

import re
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.experiments import ROOT
from support.workflow import call

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here")]

WITH_TORCH_ALONE = """
import importlib.util
import torch
import torch.distributed as dist
from torch import nn
from shardbench import tuned
from shardbench.direct import Saver
from shardbench.mobius import Mobius

assert not any(map(importlib.util.find_spec, ("deepspeed", "transformers", "pandas", "snakemake")))
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
inputs, targets = torch.randn(4, 8), torch.randn(4, 8)

class Loss(nn.Module):
    def forward(self, hidden, targets):
        return (hidden - targets).square().mean()

def blocks():
    return [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)]

def sharded():
    model = nn.Sequential(*blocks())
    model, optimizer = tuned.fully_shard(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    assert tuned.not_tuned(model) == {}

    def step():
        loss = Loss()(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return Saver(model, optimizer), step

def streamed():
    engine = Mobius([*blocks(), Loss()], [(inputs, targets)])
    return engine, lambda: engine.step([(inputs, targets)], lr=0.01).item()

for start in (sharded, streamed):
    (saver, step), (loader, resumed_step) = start(), start()
    first = step()
    saver.save(start.__name__, 1)
    expected = [step(), step()]
    saver.close()
    loader.load(start.__name__)
    assert [resumed_step(), resumed_step()] == expected and expected[-1] < first
    loader.close()
"""

WITH_TRANSFORMERS = """
import sys
import torch, transformers
import shardbench.direct, shardbench.mobius, shardbench.tuned
from shardbench.trainer import Trainer

assert "deepspeed" not in sys.modules
sys.modules["deepspeed"] = None  # as if it were not installed
config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}]
for steps in (1, 2):
    arguments = transformers.TrainingArguments("out", max_steps=steps, use_cpu=True)
    trainer = Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=steps > 1)
"""


def link(name, folder):
    """Makes an installed distribution, and all that it requires, importable from the folder."""
    distribution = metadata.distribution(name)
    tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    for top in tops:
        if not (folder / top).exists():
            (folder / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            link(requirement.name, folder)


def test_the_readmes_few_packages_train_save_and_load(tmp_path):
    listed = re.search(r"--no-deps \. && pip install (.*)", (ROOT / "README.md").read_text())
    site = tmp_path / "site"
    site.mkdir()
    (site / "shardbench").symlink_to(ROOT / "scripts/shardbench")
    for name in listed[1].split():
        link(name, site)
    call(sys.executable, "-S", "-c", WITH_TORCH_ALONE, PYTHONPATH=str(site))


def test_deepspeed_is_not_imported_and_the_trainer_runs_without_it():
    call(sys.executable, "-c", WITH_TRANSFORMERS)
    assert len(list(Path("out").glob("checkpoint-[12]/*.direct"))) == 2
