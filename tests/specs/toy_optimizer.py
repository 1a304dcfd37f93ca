"""test_extending.py runs this on its copy of the package, which has the optimizer `adamax`."""

import pytest

from support import needs, ranks

if __name__ == "__main__":
    needs.ranks_are_allowed = True
    shared = {"optimizer": "adamax", "writer": "direct", "ranks_per_node": 2, "clip": 1}
    losses = []
    for engine in ("deepspeed", "fsdp2"):
        result = ranks.measure("resume", engine=engine, **shared)
        losses.append(result.losses)
        assert (result.row["optimizer_class"], result.row["resume_loss_error"]) == ("Adamax", 0)
        (saved,) = result.table("checkpoints")["bytes"]
        assert saved == pytest.approx(12 * result.row["parameters"], rel=0.15)
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    row = ranks.measure("resume", engine="mobius", **shared).row
    assert row["status"] == "unsupported"
    assert "none for adamax" in row["reason"]
