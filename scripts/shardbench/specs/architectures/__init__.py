"""The models' architectures. To add one, write its module here and name it below."""

import re

from shardbench.settings.shapes import Shape
from shardbench.specs.architectures.interface import ArchitectureSpec, OwnArchitectureSpec
from shardbench.specs.registry import Registry

ARCHITECTURES: Registry[ArchitectureSpec] = Registry(
    "architecture",
    __name__,
    [
        "gpt2",
        "gptj",
        "llama",
        "bert",
        "hf",
        "py",
    ],
)
OWN_ARCHITECTURES = {
    name: spec for name, spec in ARCHITECTURES.items() if isinstance(spec, OwnArchitectureSpec)
}
"""Those that `model.arch` can name."""


def _presets() -> dict[str, Shape]:
    presets: dict[str, Shape] = {}
    owners: dict[str, str] = {}
    for spec in OWN_ARCHITECTURES.values():
        for name in (*spec.presets, *spec.preset_spellings):
            if name in owners:
                raise TypeError(f"{owners[name]} and {spec.name} both have a preset {name}")
            owners[name] = spec.name
        presets |= spec.presets
    return presets


PRESETS = _presets()
_PRESET_NAMES = {shape: name for name, shape in PRESETS.items()}


def mlp_width(shape: Shape) -> int:
    return shape.mlp or ARCHITECTURES[shape.arch].usual_mlp(shape)


def model_label(shape: Shape) -> str:
    """The preset with this shape, or a short description."""
    if shape.hf:
        source = re.sub("(@[0-9a-f]{8})[0-9a-f]{32}$", r"\1", shape.hf.source)  # a commit's start
        return source if shape.hf.is_preset else f"{shape.arch}:{source}"
    return _PRESET_NAMES.get(shape) or f"{shape.arch}-{shape.layers}x{shape.hidden}"
