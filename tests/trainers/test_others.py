"""The direct writer under TRL, Accelerate and Lightning, beside each of them without it."""

from pathlib import Path

import pytest
import transformers

from shardbench.training import export
from shardbench.training.checkpointing.direct import store
from support import other_trainers, ranks

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here")]


@pytest.mark.parametrize(("method", "stage"), [("SFT", 3), ("DPO", 2)])
def test_trls_trainers_resume_with_ours_as_a_second_base(method, stage):
    (expected,) = ranks.call(other_trainers.with_trl, method, stage, False)
    ranks.call(other_trainers.with_trl, method, stage, True, 4)
    assert len(store.entries(Path("out/checkpoint-4"))) == 1
    (losses,) = ranks.call(other_trainers.with_trl, method, stage, True)
    assert losses == pytest.approx(expected, abs=1e-4)
    assert len(losses) == 8


@pytest.mark.parametrize(
    ("script", "last"),
    [(other_trainers.with_accelerate, "out"), (other_trainers.with_lightning, "out/step=4.ckpt")],
)
def test_an_attached_engine_resumes_after_a_kill(script, last):
    (expected,) = ranks.call(script, False)
    ranks.call(script, True, 4, exits=[-9])
    export.export("safetensors", Path(last), Path("exported"))
    _, info = transformers.AutoModelForCausalLM.from_pretrained(
        "exported", output_loading_info=True
    )
    assert not any(info.values())
    assert ranks.call(script, True) == [{step: expected[step] for step in range(5, 9)}]
