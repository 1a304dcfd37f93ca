"""What a prediction needs, from the rows of measured runs."""

from shardbench.analysis import ceilings
from shardbench.analysis.cells import hardware
from shardbench.analysis.tables import Row, Tables
from shardbench.runs.catalog import from_columns
from shardbench.settings.common import Settings
from shardbench.specs.architectures import OWN_ARCHITECTURES
from shardbench.specs.cluster import LINK_LATENCY, NETWORK_LATENCY, Cluster
from shardbench.specs.communication import Interconnect, Link
from shardbench.specs.memory import Machine
from shardbench.specs.work import Rates

# Bytes/s, in round figures, where no datasheet tells.
_OTHER_GPU_BANDWIDTH, _CPU_RANK_BANDWIDTH = 9e11, 2e10
_PROBED_KINDS = ("all_gather", "reduce_scatter", "all_reduce")


def settings_of(run: Row) -> Settings | None:
    """None for a probe, and for an `hf:` model, whose row does not hold all its sizes."""
    if run["model.arch"] not in OWN_ARCHITECTURES:
        return None
    return from_columns(run)


def machine_of(run: Row) -> Machine:
    return Machine(run["device"], run["device_bytes"], run["host_bytes"])


def _probed_link(probes: Tables, run: Row, nodes: int) -> Link | None:
    placed = run | {"nodes": nodes}
    rates = {kind: ceilings.collective(probes, placed, kind) for kind in _PROBED_KINDS}
    if not rates["all_gather"]:
        return None
    # NCCL has a quicker protocol for the small messages that a probe's latency is from.
    least = NETWORK_LATENCY if nodes > 1 else LINK_LATENCY
    latency = max(least, ceilings.hop(probes, placed) or 0)
    return Link({kind: rate for kind, rate in rates.items() if rate}, latency)


def interconnect_of(probes: Tables, run: Row, cluster: Cluster) -> Interconnect:
    """The links of a row's hardware and placement: as probed, or else as described.

    A probe on another number of nodes stands in only for a network that is not described.
    """
    nodes, ranks_per_node = run["nodes"], run["ranks_per_node"]
    described = cluster.interconnect(nodes * ranks_per_node, ranks_per_node, run["device_name"])
    inside = _probed_link(probes, run, 1)
    own = _probed_link(probes, run, nodes)
    between = (own if nodes > 1 else None) or described.between
    for other in sorted({probe["nodes"] for probe in probes.probe_runs} - {1}, reverse=True):
        between = between or _probed_link(probes, run, other)
    if run["device"] == "cpu":
        # gloo works on the cores that compute, so nothing overlaps. A ring over several nodes is
        # the least that the links inside them carry.
        return described._replace(inside=inside or between, between=between, contention=1, spread=0)
    spread = 0 if own else described.spread  # a probe times its slowest rank
    return described._replace(inside=inside or described.inside, between=between, spread=spread)


def rates_of(probes: Tables, run: Row, cluster: Cluster | None = None) -> Rates | None:
    """The probed rates of a row's hardware and placement.

    None without a probe of its device and precision.
    """
    # No probe runs in fp8. The formulas scale the rate of bf16.
    matmul = ceilings.matmul(
        probes, run | {"precision": "bf16"} if run["precision"] == "fp8" else run
    )
    if matmul is None:
        return None
    cluster = cluster or Cluster()
    memory = _CPU_RANK_BANDWIDTH
    if run["device_name"]:
        sheet = cluster.datasheet(run["device_name"])
        memory = sheet.memory_bandwidth if sheet else _OTHER_GPU_BANDWIDTH
    return Rates(
        name=hardware([run]),
        machine=machine_of(run),
        cores=run["threads_per_rank"],
        matmul=matmul,
        memory=memory,
        to_device=ceilings.copy(probes, run, "host_to_device"),
        to_host=ceilings.copy(probes, run, "device_to_host"),
        interconnect=interconnect_of(probes, run, cluster),
        disk_write=ceilings.disk(probes, run, "disk_write"),
        disk_read=ceilings.disk(probes, run, "disk_read"),
        host_update=ceilings.host_update(probes, run),
        launch=ceilings.launch(probes, run),
    )
