"""Model shapes and their presets."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict

from shardbench.errors import InputError, unknown
from shardbench.experiment.values import Count, Switch, spelled


class Shape(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    arch: Annotated[Literal["gpt2"], spelled(gpt="gpt2")] = "gpt2"
    layers: Count = 2
    hidden: Count = 128
    heads: Count = 4
    vocab: Count = 256
    positions: Count = 64
    tied: Switch = True

    @property
    def label(self) -> str:
        """The preset with this shape, or a short description."""
        return _PRESET_NAMES.get(self) or f"{self.arch}-{self.layers}x{self.hidden}"


def _gpt(layers: int, hidden: int, heads: int, positions: int) -> Shape:
    return Shape(layers=layers, hidden=hidden, heads=heads, vocab=50257, positions=positions)


# Two rows of the GPT-3 paper's table do not multiply out. The 1.3B and 13B presets keep its head
# size of 128, with 16 heads and a width of 5120.
PRESETS = {
    "gpt2": _gpt(12, 768, 12, 1024),
    "gpt2-medium": _gpt(24, 1024, 16, 1024),
    "gpt2-large": _gpt(36, 1280, 20, 1024),
    "gpt2-xl": _gpt(48, 1600, 25, 1024),
    "gpt3-125m": _gpt(12, 768, 12, 2048),
    "gpt3-350m": _gpt(24, 1024, 16, 2048),
    "gpt3-760m": _gpt(24, 1536, 16, 2048),
    "gpt3-1.3b": _gpt(24, 2048, 16, 2048),
    "gpt3-2.7b": _gpt(32, 2560, 32, 2048),
    "gpt3-6.7b": _gpt(32, 4096, 32, 2048),
    "gpt3-13b": _gpt(40, 5120, 40, 2048),
    "gpt3-175b": _gpt(96, 12288, 96, 2048),
}
_PRESET_NAMES = {shape: name for name, shape in PRESETS.items()}


def preset(name: str) -> Shape:
    key = name.strip().lower()
    key = "gpt2" if key == "gpt2-small" else key
    if key not in PRESETS:
        raise InputError(unknown("model preset", name, PRESETS))
    return PRESETS[key]
