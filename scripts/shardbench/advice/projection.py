"""A measured configuration on more GPUs, with the same batch for each rank."""

from shardbench.analysis.rows import interconnect_of, machine_of
from shardbench.analysis.tables import Row, Tables
from shardbench.runs import catalog
from shardbench.specs import costs, timing
from shardbench.specs.cluster import NETWORK_LATENCY, Cluster
from shardbench.specs.communication import Interconnect, Link
from shardbench.specs.engines import ENGINES
from shardbench.specs.work import Traffic

_REFINEMENTS = 20


def interconnect(tables: Tables, placed: Row, network: float | None) -> Interconnect:
    """`network` is the bus bandwidth between nodes in GB/s, in place of a probe's."""
    found = interconnect_of(tables, placed, Cluster())
    if not network:
        return found
    latency = found.between.latency if found.between else NETWORK_LATENCY
    return found._replace(between=Link({"all_gather": network * 1e9}, latency))


def step_seconds(
    tables: Tables, run: Row, measured: float, placed: Row, network: float | None
) -> float | None:
    """The step of the `placed` row, by `plan`'s model of communication. None if a link is unknown.

    The computation is what that model leaves of the measured step.
    """
    own = interconnect_of(tables, run, Cluster())
    if not own.between:  # the measured step may have crossed the network already
        own = interconnect(tables, run, network)
    computing, traffic = measured, _traffic(run)
    for _ in range(_REFINEMENTS):
        computing *= measured / (timing.with_collectives(computing, traffic, own) or measured)
    links = interconnect(tables, placed, network)
    return timing.with_collectives(computing, _traffic(placed), links)


def _traffic(run: Row) -> Traffic:
    # A row does not hold an `hf:` model's counts, so one of ours stands in, scaled to its size.
    stand_in = {"model.arch": catalog.DEFAULTS.model.arch, "lora_targets": None}
    settings = catalog.from_columns(run | stand_in)
    scale = run["parameters"] / costs.parameters_of(settings)
    traffic = ENGINES[settings.engine].traffic(settings, machine_of(run))
    scaled = [own._replace(size=own.size * scale) for own in traffic.beside]
    return traffic._replace(beside=scaled)
