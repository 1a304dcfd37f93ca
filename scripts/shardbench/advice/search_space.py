"""The configurations that a search goes through.

No engine or axis is named here. They come from the engines' specs, from `AXES`, and from the values
that each setting declares as `searched`.
"""

import itertools
from collections.abc import Iterator

from shardbench.experiment.overlays import Overlay
from shardbench.runs.catalog import DEFAULTS, SETTINGS, applies
from shardbench.settings.layout import AXES, Layout, divisors
from shardbench.specs.engines import ENGINES

_OFFLOADS = [name for name, entry in SETTINGS.items() if entry.setting.searched_to_offload]
CHOSEN = (
    "engine",
    *AXES.values(),
    *(name for name, entry in SETTINGS.items() if entry.setting.searched),
    *_OFFLOADS,
    "micro_batch",
    "accumulation",
)
"""The settings that a search decides, unless they are given."""


def layouts(given: Overlay) -> Iterator[tuple[str, Layout]]:
    """Each engine with each way to share out the ranks. Given sizes may not divide them."""
    ranks = given.get("nodes", DEFAULTS.nodes) * given.get(
        "ranks_per_node", DEFAULTS.ranks_per_node
    )
    needed = {name for name in AXES.values() if given.get(name, 1) > 1}
    able = [name for name, spec in ENGINES.items() if needed <= set(spec.offers)]
    for engine in [given["engine"]] if "engine" in given else able:
        found = [Layout(ranks, {axis: given.get(name, 1) for axis, name in AXES.items()})]
        for axis, name in AXES.items():
            if name in given or name not in ENGINES[engine].offers or not found[0].divides_ranks:
                continue
            found = [wider for layout in found for wider in layout.with_each_size(axis)]
        for layout in found:
            yield engine, layout


def variants(given: Overlay, engine: str, layout: Layout, offloaded: bool) -> Iterator[Overlay]:
    """The choices of all else but the batch: those that use the host's memory, or the others."""
    chosen = {"engine": engine} | {AXES[axis]: size for axis, size in layout.degrees.items()}
    values = dict(DEFAULTS) | given | chosen
    # An engine that fits itself offloads what it likes, whatever these settings say.
    offloads_itself = ENGINES[engine].fits_itself and "engine" not in given
    if offloads_itself and (not offloaded or given.keys() & _OFFLOADS):
        return

    options = {}
    for name in CHOSEN:
        entry = SETTINGS[name]
        tried = entry.setting.searched
        if offloaded and name in _OFFLOADS and not offloads_itself:
            tried = (entry.default, *entry.setting.searched_to_offload)
        is_open = name not in given and applies(name, "train", engine)
        if tried and is_open and entry.setting.used_if(values):
            options[name] = tried
    for combination in itertools.product(*options.values()):
        variant = dict(zip(options, combination, strict=True))
        uses_host = any(variant[name] != values[name] for name in variant.keys() & _OFFLOADS)
        if offloads_itself or uses_host == offloaded:
            yield chosen | variant


def batch_unit(given: Overlay, layout: Layout) -> int:
    """What the global batch must be a multiple of."""
    return int(layout.data * given.get("micro_batch", 1) * given.get("accumulation", 1))


def micro_batches(given: Overlay, layout: Layout) -> list[Overlay]:
    """The choices of the micro-batch, with the smallest first."""
    if "micro_batch" in given or "accumulation" in given:
        return [{}]
    return [{"micro_batch": size} for size in divisors(given["global_batch"] // layout.data)]
