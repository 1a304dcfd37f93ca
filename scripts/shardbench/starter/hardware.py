"""The hardware that `init` writes an experiment for: as it is told, as it finds it, or as usual."""

from dataclasses import dataclass

from shardbench.starter.site import Site
from shardbench.system import datasheets, gpus

_USUAL_GPU = "H100"
_USUAL_GPUS_IN_A_NODE = 8
_USUAL_GBIT_PER_GPU = 200


@dataclass(frozen=True, kw_only=True)
class Hardware:
    nodes: int
    ranks_per_node: int
    has_gpus: bool
    gpu: str
    network_gbit: int
    job: str
    """A rehearsal, if there are GPUs here, but not those that were named, or not so many."""
    assumed: list[str]
    """The options that nothing showed, with the values that they were given."""


def choose(
    site: Site | None,
    nodes: int,
    ranks_per_node: int | None,
    gpu: str | None,
    network_gbit: int | None,
) -> Hardware:
    if site:
        count, names = site.nodes.gpus, [site.nodes.gpu_type or ""]
    else:
        count = gpus.count()
        names = [name for name, _ in gpus.installed()] if count else []
    # A type such as a100 may stand for several GPUs. What fits the smallest fits all.
    here = [sheet for name in names for sheet in datasheets.called(name)]
    smallest = min(here, key=lambda sheet: sheet.device_bytes, default=None)
    is_elsewhere = gpu and (not count or (here and datasheets.find(gpu) not in here))
    ranks_per_node = ranks_per_node or (_USUAL_GPUS_IN_A_NODE if is_elsewhere else count or 2)
    is_too_large = ranks_per_node > count or nodes > (site.nodes.count if site else 1)

    assumed = []
    if not gpu and not smallest:
        assumed.append(f"--gpu {_USUAL_GPU}")
    if not network_gbit:
        network_gbit = _USUAL_GBIT_PER_GPU * ranks_per_node
        assumed += [f"--network-gbit {network_gbit}"] * (nodes > 1)
    return Hardware(
        nodes=nodes,
        ranks_per_node=ranks_per_node,
        has_gpus=bool(count or gpu),
        gpu=gpu or (smallest.name if smallest else _USUAL_GPU),
        network_gbit=network_gbit,
        job="rehearsal" if gpu and count and (is_elsewhere or is_too_large) else "train",
        assumed=assumed,
    )
