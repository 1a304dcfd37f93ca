import numpy as np
import pytest

from shardbench.data.sampling import MaskedSamples


def test_masking_follows_berts_recipe_and_changes_with_the_epoch():
    tokens = np.arange(200 * 100 + 1, dtype=np.uint32)
    samples = MaskedSamples(tokens, 100, seed=0, vocab=10**6, mask=10**6)
    inputs, labels, positions = samples.take(0, 400).values()
    original = (labels[:, :1] - positions[:, :1]) + np.arange(100)
    shown = np.take_along_axis(inputs, positions, 1)
    assert labels.shape == (400, 15)
    assert (np.take_along_axis(original, positions, 1) == labels).all()
    assert (inputs != original).sum() == (shown != labels).sum()
    assert (shown == 10**6).mean() == pytest.approx(0.8, abs=0.02)
    assert (shown == labels).mean() == pytest.approx(0.1, abs=0.02)
    assert len({row.tobytes() for row in labels}) == 400
    assert (samples.take(7, 1)["input_ids"] == inputs[7]).all()
