import pytest
import torch

from shardbench.training.checkpointing import state
from shardbench.writers import synthetic

SHAPES = {"table": (1001, 130), "norm": (3,), "matrix": (257, 129)}
DTYPES = {"weight": torch.float32, "exp_avg": torch.float32, "half": torch.bfloat16}


@pytest.fixture
def source(monkeypatch):
    """Its state is twenty times its pool."""
    monkeypatch.setattr(synthetic, "POOL_BYTES", 2**16)
    monkeypatch.setattr(synthetic, "CHECK_BYTES", 2**16)
    monkeypatch.setattr(synthetic, "PIECE_LENGTH", 2**11)
    source = synthetic.SyntheticSource(list(synthetic.own_spans(SHAPES, 0, 1)), DTYPES)
    source.draw([0])
    return source


def pieces(units):
    found = (piece for unit in units for piece in state.pieces_to_save(unit))
    return {piece[:3]: piece.values.view(torch.uint8) for piece in found}


def test_the_ranks_shares_hold_every_element_once(monkeypatch):
    monkeypatch.setattr(synthetic, "PIECE_LENGTH", 1000)
    counts = {name: torch.zeros(shape).view(-1) for name, shape in SHAPES.items()}
    for rank in range(7):
        for span in synthetic.own_spans(SHAPES, rank, 7):
            assert 0 < span.length <= 1000
            counts[span.name][span.start : span.start + span.length] += 1
    assert all((count == 1).all() for count in counts.values())


def test_no_disk_block_repeats_although_the_pool_does(source):
    saved = torch.cat(list(pieces(source.units()).values()))
    assert len(saved) > 20 * len(source._pool)
    blocks = [block.numpy().tobytes() for block in saved.split(4096)]
    assert len(set(blocks)) == len(blocks)


def test_the_bytes_follow_from_the_seed(source):
    def drawn(seed):
        source.draw(seed)
        return source._pool.tobytes()

    assert drawn([0, 1]) == drawn([0, 1]) != drawn([0, 2])


def test_a_comparison_finds_a_wrong_bit_and_a_piece_that_was_not_loaded(source):
    saved = {key: values.clone() for key, values in pieces(source.units()).items()}

    def load():
        for batch in source.units_to_fill():
            for key, values in pieces(batch).items():
                if key in saved:
                    values.copy_(saved[key])

    assert source.differences(load) == []
    saved["half", "table", 2**12][-1] ^= 1
    del saved["exp_avg", "norm", 0]
    assert source.differences(load) == ["the exp_avg of norm", "the half of table"]
    assert len(source.differences(lambda: None)) == len(saved) + 1
