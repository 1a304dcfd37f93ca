"""The highest rates that the probes measured on a run's hardware."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter
from statistics import median

from shardbench.analysis.tables import Row, Tables
from shardbench.records.staleness import PLATFORM
from shardbench.specs.timing import HOST_STATE_BYTES, HOST_UPDATE_BYTES

_SMALL_MESSAGE = 4096
# No probe uses transformers.
_platform = itemgetter(*(name for name in PLATFORM if name != "transformers_version"))


def matmul(tables: Tables, run: Row) -> float | None:
    """FLOP/s of one device, from probes of the same hardware and precision."""
    same = ["device", "device_name", "precision"]
    if run["device"] == "cpu":
        same += ["cpu_name", "threads_per_rank"]
    probes = _matching_probes(tables, run, same)
    return max(_rates_by_size(tables, probes, "matmul"), default=None)


def copy(tables: Tables, run: Row, link: str) -> float | None:
    """Bytes/s of the largest copy between the host and a GPU of the same kind."""
    probes = _matching_probes(tables, run, ["device_name"])
    return _rate_at_largest_size(tables, probes, link)


def collective(tables: Tables, run: Row, link: str = "all_gather") -> float | None:
    """Bytes/s of the largest message, from probes with the same ranks, label and `env`."""
    return _rate_at_largest_size(tables, _placed_probes(tables, run), link)


def hop(tables: Tables, run: Row) -> float | None:
    """Seconds for one hop of a ring, from those probes' gathers that are too small for bandwidth
    to matter."""
    rows = _rows(tables, _placed_probes(tables, run), "all_gather")
    seconds = [row["seconds"] for row in rows if row["size_bytes"] <= _SMALL_MESSAGE]
    return median(seconds) / (run["nodes"] * run["ranks_per_node"] - 1) if seconds else None


def _placed_probes(tables: Tables, run: Row) -> list[Row]:
    same = ["label", "nodes", "ranks_per_node", "device", "device_name"]
    return [probe for probe in _matching_probes(tables, run, same) if probe["env"] == run["env"]]


def disk(tables: Tables, run: Row, link: str) -> float | None:
    """Bytes/s from probes of the same folder, with as many nodes: the best over rank counts."""
    same = ["checkpoint_dir", "filesystem", "nodes", "cpu_name"]
    rates = []
    for probe in _equal_probes(tables, run, same):  # no GPU or library bears on a disk
        rates += _rates_by_size(tables, [probe], link)
    return max(rates, default=None)


def host_update(tables: Tables, run: Row) -> float | None:
    """Parameters a second, from probes whose ranks shared the same CPU in the same way."""
    probes = _matching_probes(tables, run, ["cpu_name", "threads_per_rank", "ranks_per_node"])
    rows = _rows(tables, probes, "host_optimizer")
    rates = [row["bytes_per_second"] for row in rows if row["size_bytes"] >= HOST_STATE_BYTES]
    return median(rates) / HOST_UPDATE_BYTES if rates else None


def launch(tables: Tables, run: Row) -> float | None:
    """Seconds for Python to launch a kernel, from probes of the same CPU and device."""
    probes = _matching_probes(tables, run, ["cpu_name", "device", "device_name"])
    seconds = [row["seconds"] for row in _rows(tables, probes, "kernel_launch")]
    return median(seconds) if seconds else None


def _rows(tables: Tables, probes: Iterable[Row], link: str) -> list[Row]:
    return [row for probe in probes for row in tables.of(probe, "probes") if row["link"] == link]


def _equal_probes(tables: Tables, run: Row, columns: Sequence[str]) -> list[Row]:
    values = itemgetter(*columns, "source")
    return [probe for probe in tables.probe_runs if values(probe) == values(run)]


def _matching_probes(tables: Tables, run: Row, columns: Sequence[str]) -> list[Row]:
    """The equal probes of one platform: the run's own, or else that of the newest probe."""
    matching = _equal_probes(tables, run, columns)
    if not matching:
        return []

    def preference(probe: Row) -> tuple[bool, str]:
        return _platform(probe) == _platform(run), probe["started_at"] or ""

    chosen = _platform(max(matching, key=preference))
    return [probe for probe in matching if _platform(probe) == chosen]


def _rates_by_size(tables: Tables, probes: Iterable[Row], link: str) -> list[float]:
    """The median rate at each size, from the smallest size up."""
    rates: dict[int, list[float]] = defaultdict(list)
    for row in _rows(tables, probes, link):
        rates[row["size_bytes"]].append(row["bytes_per_second"] or row["flops_per_second"])
    return [median(rates[size]) for size in sorted(rates)]


def _rate_at_largest_size(tables: Tables, probes: Iterable[Row], link: str) -> float | None:
    rates = _rates_by_size(tables, probes, link)
    return rates[-1] if rates else None
