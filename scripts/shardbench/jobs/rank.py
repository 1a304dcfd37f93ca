"""One rank's place in a run: its device, its peers and its folder."""

import contextlib
import os
import platform
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from shardbench.jobs.rehearsal import private_c10d
from shardbench.records import parquet, provenance
from shardbench.records.layout import RunFolder
from shardbench.runs import catalog
from shardbench.runs.columns import RUN
from shardbench.runs.run import Run
from shardbench.settings.common import Settings
from shardbench.settings.layout import Layout
from shardbench.specs import costs
from shardbench.specs.engines import ENGINES
from shardbench.system import datasheets, energy_meter, gpus, host, packages, topology
from shardbench.system.errors import RunError
from shardbench.system.variables import SIGTERM_IS_A_WARNING, THREADS_ARE_OUR_CHOICE

T = TypeVar("T")


@dataclass(frozen=True)
class Rank:
    run: Run
    folder: RunFolder
    device: torch.device
    settings: Settings
    """The run's, with `epochs` turned into steps."""
    continues: bool = False
    """Whether it loads what an earlier phase saved. That phase has reported the run's settings."""

    @property
    def index(self) -> int:
        return dist.get_rank()

    @property
    def is_rehearsed(self) -> bool:
        """Whether it runs alone, with stand-ins for the other ranks."""
        return self.run.job == "rehearsal"

    @property
    def speaks(self) -> bool:
        """Whether it prints and writes for all ranks."""
        return self.index == 0 or self.is_rehearsed

    @property
    def first_on_node(self) -> bool:
        return self.index % self.settings.ranks_per_node == 0

    @property
    def place(self) -> str:
        """Its node, and its GPU's address. torch's index would count only the job's GPUs."""
        if self.device.type != "cuda":
            return host.name()
        address = topology.pci_address(torch.cuda.get_device_properties(self.device))
        return f"{host.name()} GPU {address}"

    @property
    def layout(self) -> Layout:
        return ENGINES[self.settings.engine].layout(self.settings)

    def synchronize(self, own_stream: bool = False) -> None:
        """Waits for the device, or only for the stream that training runs on."""
        if self.device.type != "cuda":
            return
        if own_stream:
            torch.cuda.current_stream().synchronize()
        else:
            torch.cuda.synchronize()

    def barrier(self, own_stream: bool = False) -> None:
        """Returns when every rank is here and this one's device is idle."""
        self.synchronize(own_stream)
        dist.all_reduce(torch.zeros(1, device=self.device))
        self.synchronize(own_stream)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks. A rehearsed rank knows only its own."""
        if self.is_rehearsed:
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def time(self, work: Callable[[], object]) -> float:
        """Seconds from a common start until the slowest rank and its device are done."""
        self.barrier()
        start = time.perf_counter()
        work()
        self.synchronize()
        return max(self.gather(time.perf_counter() - start))

    def say(self, message: str) -> None:
        """Prints on one rank only."""
        if self.speaks:
            print(message, flush=True)

    def report(self, name: str, columns: Mapping[str, object]) -> None:
        """Adds columns to the run's row. Only those of the rank that `speaks` are kept."""
        undeclared = ", ".join(column for column in columns if column not in RUN)
        if undeclared:
            raise RunError("failed", f"{name}: declare {undeclared} in runs/columns.py")
        if self.speaks:
            self.folder.write_note("columns", f"{self.index}-{name}", columns)

    def require_in_force(self, in_force: Mapping[str, object]) -> None:
        """Fails the run if something read back is not what the settings ask for."""
        asked = catalog.as_columns(self.settings, self.run.job)
        asked["parameters"] = costs.parameters_of(self.settings)
        asked["trained_parameters"] = costs.trained_parameters(self.settings)
        for name, actual in in_force.items():
            if name in asked and actual != asked[name]:
                raise RunError(
                    "failed", f"{name} should be {asked[name]}, but {actual} is in force"
                )

    def write_table(self, name: str, rows: Sequence[parquet.Row]) -> None:
        path = self.folder.table(name)
        if self.is_rehearsed and path.exists():  # with the rows of earlier stages
            rows = [*parquet.read(path, name).to_pylist(), *rows]
        if self.speaks:
            table = parquet.from_rows(name, [{"run_id": self.run.id, **row} for row in rows])
            parquet.write(path, table)


def join(run: Run) -> torch.device:
    """Takes this rank's device and connects it to the other ranks."""
    settings = run.as_launched
    device = _device(settings)
    os.environ["DS_ACCELERATOR"] = device.type
    _bind(settings, device)
    if SIGTERM_IS_A_WARNING in os.environ:
        # The node's launcher gets it too, and decides. A forked child must still end on it.
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.siginterrupt(signal.SIGTERM, False)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    # Longer than the watchdog's limit, so that a hang is reported as one, not as a timeout.
    timeout = timedelta(seconds=2 * settings.hang_seconds)
    if device.type == "cuda":
        _take_gpu(device, settings.device_memory_limit)
    if run.job == "rehearsal":
        private_c10d.join_fake_group()
    elif device.type == "cuda":
        dist.init_process_group("nccl", device_id=device, timeout=timeout)
    else:
        dist.init_process_group("gloo", timeout=timeout)
    return device


def _take_gpu(device: torch.device, limit: int | None) -> None:
    torch.cuda.set_device(device)
    if limit:
        total = torch.cuda.get_device_properties(device).total_memory
        if limit > total:
            raise RunError(
                "unsupported", f"device_memory_limit exceeds the device's {total / 2**30:.1f} GiB"
            )
        torch.cuda.set_per_process_memory_fraction(limit / total)


def _bind(settings: Settings, device: torch.device) -> None:
    """Binds the rank to the cores next to its GPU, before it allocates any buffer."""
    if not settings.bind_cores or ENGINES[settings.engine].binds_cores_itself(settings):
        return
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    near: list[set[int]] = [set()] * ranks
    if device.type == "cuda" and torch.cuda.device_count() >= ranks:
        properties = map(torch.cuda.get_device_properties, range(ranks))
        near = [topology.cores_near(topology.pci_address(gpu)) for gpu in properties]
    cores = topology.share_cores(os.sched_getaffinity(0), near)[int(os.environ["LOCAL_RANK"])]

    # Each thread has its own mask, and the imports have started some.
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
    if THREADS_ARE_OUR_CHOICE in os.environ and torch.get_num_threads() > len(cores):
        os.environ["OMP_NUM_THREADS"] = str(len(cores))
        torch.set_num_threads(len(cores))


def _device(settings: Settings) -> torch.device:
    count = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if count == 0 and settings.device != "cpu" and gpus.is_given_a_gpu():
        raise RunError(
            "failed",
            f"{host.name()} has a GPU for this run, and torch {torch.__version__} cannot use it. "
            "`shardbench doctor` says why; `device: cpu` trains without it",
        )
    if count == 0 and settings.device != "cuda":
        return torch.device("cpu")
    if count < settings.most_ranks_per_node:
        raise RunError(
            "unsupported",
            f"the run needs {settings.most_ranks_per_node} GPU(s) on each node, and torch "
            f"{torch.__version__} sees {count} on {host.name()}",
        )
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def report_hardware(rank: Rank) -> None:
    hosts = rank.gather(host.name())
    limit = rank.settings.device_memory_limit
    columns: dict[str, object] = {
        "device": rank.device.type,
        # On a CPU nothing enforces it, but an engine may plan for it.
        "device_memory_limit": limit if ENGINES[rank.settings.engine].fits_itself else None,
        "hosts": list(dict.fromkeys(hosts)),
        "rank_places": rank.gather(rank.place),
        "backend": dist.get_backend(),
        # In a container the ranks have other software than their launcher.
        "python_version": platform.python_version(),
        "torch_version": torch.__version__,
        "deepspeed_version": provenance.version("deepspeed"),
        "transformers_version": provenance.version("transformers"),
        "packages": " ".join(packages.installed()),
        "peak_tflops": rank.settings.device_peak_tflops,
    }
    if rank.device.type == "cuda":
        properties = torch.cuda.get_device_properties(rank.device)
        name = " + ".join(sorted(set(rank.gather(properties.name))))
        shared = len(set(rank.gather(str(properties.uuid)))) < len(hosts)
        if shared and rank.run.job == "probe":
            raise RunError("unsupported", "its ranks share a GPU, so it would measure no ceiling")
        columns |= {
            "shared_device": shared,
            "device_name": name,
            "device_bytes": properties.total_memory,
            "device_memory_limit": limit,
            "peak_tflops": columns["peak_tflops"]
            or datasheets.peak_tflops(name, rank.settings.precision),
            "cuda_version": torch.version.cuda,
            "nccl_version": ".".join(map(str, torch.cuda.nccl.version())),
            "driver_version": energy_meter.driver_version(),
        }
    rank.report("hardware", columns)
    report_binding(rank)


def report_binding(rank: Rank) -> None:
    """Call it again after the work, since some engines change the binding."""
    own_cores = os.sched_getaffinity(0)
    own_nodes = topology.memory_nodes(own_cores)
    own = torch.get_num_threads(), topology.as_list(own_cores), topology.as_list(own_nodes)
    threads, cores, memory_nodes = zip(*rank.gather(own), strict=True)
    columns = {
        "threads_per_rank": min(threads),
        "bound_cores": " ".join(cores),
        "bound_memory_nodes": " ".join(memory_nodes) if all(memory_nodes) else None,
    }
    rank.report("binding", columns)
