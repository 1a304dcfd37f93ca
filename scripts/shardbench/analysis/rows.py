"""What a prediction needs, from the rows of measured runs."""

from shardbench.analysis import ceilings
from shardbench.analysis.cells import hardware
from shardbench.analysis.tables import Row, Tables
from shardbench.runs.catalog import from_columns
from shardbench.settings.common import Settings
from shardbench.specs.architectures import OWN_ARCHITECTURES
from shardbench.specs.memory import Machine
from shardbench.specs.work import Rates
from shardbench.system.gpus import memory_bandwidth


def settings_of(run: Row) -> Settings | None:
    """None for a probe, and for an `hf:` model, whose row does not hold all its sizes."""
    if run["model.arch"] not in OWN_ARCHITECTURES:
        return None
    return from_columns(run)


def machine_of(run: Row) -> Machine:
    return Machine(run["device"], run["device_bytes"], run["host_bytes"])


def rates_of(probes: Tables, run: Row) -> Rates | None:
    """The probed rates of a row's hardware and placement.

    None without a probe of its device and precision.
    """
    # No probe runs in fp8. The formulas scale the rate of bf16.
    matmul = ceilings.matmul(
        probes, run | {"precision": "bf16"} if run["precision"] == "fp8" else run
    )
    if matmul is None:
        return None
    return Rates(
        name=hardware([run]),
        machine=machine_of(run),
        cores=run["threads_per_rank"],
        matmul=matmul,
        memory=memory_bandwidth(run["device_name"]),
        to_device=ceilings.copy(probes, run, "host_to_device"),
        to_host=ceilings.copy(probes, run, "device_to_host"),
        gather=ceilings.collective(probes, run, "all_gather"),
        reduce=ceilings.collective(probes, run, "reduce_scatter"),
        disk_write=ceilings.disk(probes, run, "disk_write"),
        disk_read=ceilings.disk(probes, run, "disk_read"),
        host_update=ceilings.host_update(probes, run),
        launch=ceilings.launch(probes, run),
    )
