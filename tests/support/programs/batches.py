"""Every kind of batch that a collator may make, from the same rows of tokens."""

import torch

IGNORED, IMAGE = -100, 2
ROWS, WIDTH = 3, 7
PADDED = ("right", "left", "left with positions", "flattened")
"""The tuning may drop their padding."""
ODD = (
    *("whole", "left with the first token labelled", "holes", "4-D mask", "a masked row"),
    *("all rows masked", "no labels", "labels on padding"),
)


def make(kind, tokens, draw):
    """The model's arguments, and which of its positions are real. The first row is whole."""
    lengths = torch.randint(2, WIDTH, (ROWS,), generator=draw)
    lengths[0] = WIDTH
    is_real = torch.arange(WIDTH) < lengths[:, None]
    if kind == "whole":
        is_real[:] = True
    elif kind.startswith("left"):
        is_real = is_real.flip(1)
    elif kind == "holes":
        is_real[0, 3] = False
    elif kind == "a masked row":
        is_real[1] = False
    elif kind == "all rows masked":
        is_real[:] = False
    positions = (is_real.cumsum(1) - 1).clamp(min=0)

    labels = tokens.masked_fill(~is_real, IGNORED)
    if kind == "no labels":
        labels[:] = IGNORED
    elif kind == "labels on padding":
        labels = tokens
    elif kind != "left with the first token labelled":
        labels[positions == 0] = IGNORED
    batch = {"input_ids": tokens, "labels": labels, "attention_mask": is_real.long()}
    if kind == "left with positions":
        batch["position_ids"] = positions
    elif kind == "4-D mask":  # the first two tokens see each other, as a prefix does
        sees = torch.ones(WIDTH, WIDTH, dtype=torch.bool).tril()
        sees[0, 1] = True
        batch["attention_mask"] = sees & is_real[:, None, None, :]
    elif kind == "flattened":
        batch = {"input_ids": tokens, "labels": labels, "position_ids": positions}
        batch = {name: values[is_real][None] for name, values in batch.items()}
        batch["use_cache"] = False  # beside a cache, transformers does not look for records
        is_real = is_real[is_real][None]
    if not labels[:, 1:].ne(IGNORED).any():  # as in a step whose other micro-batches have some
        batch["num_items_in_batch"] = 9
    return batch, is_real
