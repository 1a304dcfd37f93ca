"""What sinfo and sacctmgr report of the cluster, and a Slurm profile that fits it."""

import getpass
import json
import re
from dataclasses import dataclass

import yaml

from shardbench.system.errors import InputError, unknown
from snakemake_executor_plugin_submitit import slurm
from snakemake_executor_plugin_submitit.request import USABLE_NODE_SHARE

_SINFO_FIELDS = ("%P", "%a", "%l", "%D", "%c", "%m", "%G")
# As in gpu:4, gpu:h100:4 and gpu:h100:4(S:0-1). Other resources, such as shard:32, do not match.
_GPUS = re.compile(r"(?:^|,)gpu:(?:([^:,()]+):)?(?:no_consume:)?(\d+)(?=$|[,(])")


@dataclass(frozen=True, kw_only=True)
class Nodes:
    """A partition's nodes of one kind."""

    partition: str
    is_default: bool
    count: int
    cores: int
    mem_mb: int
    gpus: int
    """On each node."""
    gpu_type: str | None
    most_minutes: int | None

    @property
    def has_whole_gpus(self) -> bool:
        """MIG slices, with types such as 1g.10gb, cannot train together through NCCL."""
        return self.gpus > 0 and not re.search(r"\dg\.\d+gb", self.gpu_type or "")

    def __str__(self) -> str:
        gpus = "no GPU"
        if self.gpus:
            gpus = f"{self.gpus} {self.gpu_type + ' ' if self.gpu_type else ''}GPU(s)"
        return (
            f"partition {self.partition}: {self.count:,} node(s) with {gpus}, {self.cores} cores "
            f"and {self.mem_mb:,} MiB"
        )


@dataclass(frozen=True, kw_only=True)
class Association:
    """An account that the user may charge, in one partition or, if that is empty, in all."""

    account: str
    partition: str
    qos: list[str]


@dataclass(frozen=True, kw_only=True)
class Site:
    nodes: Nodes
    others: list[Nodes]
    """The kinds of node that were not chosen."""
    accounts: list[Association]
    """Those that may use the partition, with the user's default first."""


def find(
    partition: str | None, node_count: int, ranks_per_node: int, must_fit: bool = True
) -> Site | None:
    """None where there is no Slurm. Without a partition it takes one that has GPUs."""
    answer = slurm.ask("sinfo", "--noheader", "--exact", "--format=" + "|".join(_SINFO_FIELDS))
    if answer is None:
        if partition:
            raise InputError("--partition: sinfo is not on the PATH, or Slurm does not answer")
        return None
    kinds, associations = read_nodes(answer), _associations()

    def accounts_for(nodes: Nodes) -> list[Association]:
        return [one for one in associations if one.partition in ("", nodes.partition)]

    def fits(nodes: Nodes) -> bool:
        return nodes.count >= node_count and (nodes.gpus or nodes.cores) >= ranks_per_node

    def merit(nodes: Nodes) -> tuple[bool, bool, bool, bool, int]:
        size = nodes.count * max(nodes.gpus, 1)
        return nodes.has_whole_gpus, nodes.gpus > 0, fits(nodes), nodes.is_default, size

    candidates = [nodes for nodes in kinds if partition in (None, nodes.partition)]
    if partition and not candidates:
        names = dict.fromkeys(nodes.partition for nodes in kinds)
        raise InputError(f"--partition: {unknown('or down partition', partition, names)}")
    if associations:
        candidates = [nodes for nodes in candidates if accounts_for(nodes)]
    if not candidates:
        where = partition or "any partition that is up"
        raise InputError(f"sinfo and sacctmgr show no account of yours for {where}")
    best = max(candidates, key=merit)
    if must_fit and not fits(best):
        raise InputError(
            f"{node_count} node(s) of {ranks_per_node} rank(s) are too many for the {best}. Ask "
            "for fewer, or name a --partition"
        )
    others = [nodes for nodes in kinds if nodes is not best]
    return Site(nodes=best, others=others, accounts=accounts_for(best))


def read_nodes(sinfo_output: str) -> list[Nodes]:
    """The nodes of the partitions that are up."""
    found = []
    for line in sinfo_output.splitlines():
        fields = line.strip().split("|")
        if len(fields) != len(_SINFO_FIELDS):  # such as the line that names a cluster
            continue
        name, state, limit, count, cores, memory, resources = fields
        if state != "up" or not _number(count):
            continue
        gpus = _GPUS.findall(resources)
        gpu_type, gpu_count = max(gpus, key=lambda entry: int(entry[1]), default=("", "0"))
        nodes = Nodes(
            partition=name.removesuffix("*"),
            is_default=name.endswith("*"),
            count=_number(count),
            cores=_number(cores),
            mem_mb=_number(memory),
            gpus=int(gpu_count),
            gpu_type=gpu_type or None,
            most_minutes=slurm.minutes_of(limit),
        )
        found.append(nodes)
    return found


def _number(text: str) -> int:
    """sinfo writes 64+ for "64 or more"."""
    digits = text.removesuffix("+")
    return int(digits) if digits.isdigit() else 0


def _associations() -> list[Association]:
    """Empty on a cluster without accounting."""
    user = getpass.getuser()
    sacctmgr = ("sacctmgr", "--noheader", "--parsable2", "show")
    listed = slurm.ask(*sacctmgr, "associations", f"user={user}", "format=account,partition,qos")
    default = (slurm.ask(*sacctmgr, "user", user, "format=defaultaccount") or "").split()
    found = []
    for line in (listed or "").splitlines():
        if line.count("|") == 2:
            account, partition, qos = line.split("|")
            found.append(Association(account=account, partition=partition, qos=qos.split(",")))
    return sorted(found, key=lambda association: association.account not in default)


def profile(shipped: str, site: Site) -> str:
    """The shipped one, with the site's values in place of its examples."""
    nodes = site.nodes
    values: dict[str, object] = {"submitit-partition": nodes.partition}
    if site.accounts:
        values["submitit-account"] = site.accounts[0].account
        qos = site.accounts[0].qos
        if len(qos) == 1 and qos[0]:
            values["submitit-qos"] = qos[0]
    # Without the type, the runs of one experiment could land on different GPUs.
    types = {other.gpu_type for other in site.others if other.partition == nodes.partition}
    if nodes.gpu_type and types - {nodes.gpu_type, None}:
        values["submitit-gpu-type"] = nodes.gpu_type

    usual = yaml.safe_load(shipped)
    if nodes.gpus:
        values["submitit-cpus-per-task"] = max(1, nodes.cores // nodes.gpus)
    else:  # an experiment then has two ranks on a node
        cores = min(usual["submitit-cpus-per-task"], nodes.cores // 2)
        values["submitit-cpus-per-task"] = max(1, cores)
    if nodes.most_minutes:
        values["runtime"] = min(usual["default-resources"]["runtime"], nodes.most_minutes)
    if nodes.mem_mb > 1:
        usable_mb = int(USABLE_NODE_SHARE * nodes.mem_mb)
        values["mem_mb"] = min(usual["default-resources"]["mem_mb"], usable_mb)
    else:  # Slurm's default of 1 MiB means that the site does not schedule memory
        values["submitit-omit"] = ["mem"]

    lines = ["# A Snakemake profile from `shardbench init`. sinfo listed these nodes:"]
    lines += [f"#   {nodes} (chosen)", *(f"#   {other}" for other in site.others)]
    if site.accounts:
        lines.append("# sacctmgr listed these accounts of yours for that partition:")
    for association in site.accounts:
        listed = ", ".join(association.qos)
        lines.append(f"#   {association.account}" + (f", with the QOS {listed}" if listed else ""))
    for line in shipped.partition("\n")[2].splitlines():  # its first line is about editing it
        setting = re.match(r"( *)(?:# )?([\w-]+): ", line)
        if setting and setting[2] in values:
            lines.append(f"{setting[1]}{setting[2]}: {json.dumps(values[setting[2]])}")
        else:
            lines.append(line)
    return "\n".join(lines) + "\n"
