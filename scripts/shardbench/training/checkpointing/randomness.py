"""The state of a rank's random number generators."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch


def capture(device: torch.device) -> dict[str, Any]:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore(states: Sequence[Mapping[str, Any]], rank: int, device: torch.device) -> None:
    """A rank that did not exist at the save keeps its state, so no two draw the same numbers."""
    if rank >= len(states):
        return
    state = states[rank]
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
