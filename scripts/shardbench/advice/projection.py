"""A measured configuration on more nodes, with the same batch for each rank."""

from typing import NamedTuple

from shardbench.analysis import ceilings
from shardbench.analysis.rows import machine_of
from shardbench.analysis.tables import Row, Tables
from shardbench.runs import catalog
from shardbench.specs import costs
from shardbench.specs.engines import ENGINES


class BusBandwidth(NamedTuple):
    """The bus bandwidths of all-gather and reduce-scatter in bytes/s, and their source."""

    gather: float
    reduce: float
    source: str


def network_of(tables: Tables, run: Row, given: float | None) -> BusBandwidth | None:
    """Bus bandwidth between nodes: as given in GB/s, or from the probe on the most nodes."""
    if given:
        return BusBandwidth(given * 1e9, given * 1e9, "as given")
    most_nodes = max((probe["nodes"] for probe in tables.probe_runs), default=1)
    for nodes in range(most_nodes, 1, -1):
        gather, reduce = _probed_rates(tables, run | {"nodes": nodes})
        if gather and reduce:
            return BusBandwidth(gather, reduce, f"as probed on {nodes} nodes")
    return None


def _probed_rates(tables: Tables, run: Row) -> tuple[float | None, float | None]:
    gather = ceilings.collective(tables, run, "all_gather")
    reduce = ceilings.collective(tables, run, "reduce_scatter")
    return gather, reduce


def step_seconds(
    tables: Tables, run: Row, measured: float, nodes: int, network: BusBandwidth
) -> float:
    """The measured step, plus the time by which its collectives grow.

    None of the added time is assumed to overlap with computation.
    """
    gather, reduce = _probed_rates(tables, run)
    if run["nodes"] > 1:  # the measured step already crossed the network
        gather = gather or network.gather
        reduce = reduce or network.reduce
    before = _collective_seconds(run, run["nodes"], gather, reduce)
    after = _collective_seconds(run, nodes, network.gather, network.reduce)
    return measured + max(0, after - before)


def _collective_seconds(run: Row, nodes: int, gather: float | None, reduce: float | None) -> float:
    """The time of a step's collectives on so many nodes, or 0 if a rate is unknown."""
    if not gather or not reduce:
        return 0
    # A row does not hold an `hf:` model's counts, so one of ours stands in, scaled to its size.
    settings = catalog.from_columns(
        run | {"model.arch": catalog.DEFAULTS.model.arch, "lora_targets": None}
    )
    scale: float = run["parameters"] / costs.parameters_of(settings)
    placed = settings.model_copy(update={"nodes": nodes})
    traffic = ENGINES[settings.engine].traffic(placed, machine_of(run))
    return scale * (traffic.gathered / gather + traffic.reduced / reduce)
