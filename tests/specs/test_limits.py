"""What a new architecture or engine may not do ends in a message that names it."""

import pytest
import torch
from torch import nn

from shardbench.jobs.rank import Rank
from shardbench.models import built_in, factory
from shardbench.records.layout import RunFolder
from shardbench.system.errors import RunError
from shardbench.training.parallel import tensor_plan
from support.experiments import one_run

CPU = torch.device("cpu")


def llama_with(monkeypatch, change):
    """The settings of a Llama whose blocks `change` has added to."""

    def block(shape):
        made = built_in.LlamaBlock(shape)
        change(made)
        return made

    monkeypatch.setattr(built_in, "LLAMA", built_in.LLAMA._replace(block=block))
    model = {"arch": "llama", "layers": 1, "hidden": 16, "heads": 2}
    return one_run(model=model, engine="tensor", ranks_per_node=2).settings


def test_a_plan_that_leaves_out_a_parameter_of_the_heads_is_not_followed(here, monkeypatch):
    settings = llama_with(monkeypatch, lambda block: block.add_module("q_norm", nn.RMSNorm(8)))
    with pytest.raises(tensor_plan.NoPlanError, match=r"how to split blocks\.\*\.q_norm\.weight"):
        tensor_plan.declared(factory.build(settings.model))


def test_a_buffer_in_a_block_is_refused(here, monkeypatch):
    settings = llama_with(monkeypatch, lambda block: block.register_buffer("mask", torch.ones(2)))
    with pytest.raises(RunError, match=r"llama has the buffer blocks\.0\.mask"):
        factory.build_on_meta(settings, CPU, packs_records=False)


def test_an_undeclared_column_is_named(here):
    run = one_run()
    rank = Rank(run, RunFolder(here), CPU, run.settings)
    with pytest.raises(RunError, match=r"findings: declare bubbles in runs/columns\.py"):
        rank.report("findings", {"stalled_seconds": 1.0, "bubbles": 2})
