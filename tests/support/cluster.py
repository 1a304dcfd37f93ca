"""A real Slurm on this machine: a controller and two nodes with two stand-in GPUs each.

Each of the three hosts has its own network, mount and host-name namespace, joined by a bridge in
the controller's, so nothing listens on the machine's own network. It needs root.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

ADDRESSES = {"head": "10.77.0.100", "node1": "10.77.0.1", "node2": "10.77.0.2"}
NODES = ("node1", "node2")

SLURM_CONF = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={state}/munge.socket
StateSaveLocation={state}/controller
SlurmdSpoolDir={state}/%n
SlurmctldPidFile={state}/slurmctld.pid
SlurmdPidFile={state}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
KillWait=5
MessageTimeout=5
MaxArraySize={largest_array}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node[1-2] CPUs=8 RealMemory=16000 Gres=gpu:standin:2 Features=fast
PartitionName=main Nodes=node[1-2] Default=YES
PartitionName=other Nodes=node[1-2]
PartitionName=urgent Nodes=node[1-2] PriorityTier=2
"""
ACCOUNTING = """
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=head
AccountingStorageEnforce=limits
AccountingStoragePass={state}/munge.socket
"""
SLURMDBD_CONF = """
AuthInfo=socket={state}/munge.socket
DbdHost=head
SlurmUser=root
PidFile={state}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


def wait_until(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        start = time.monotonic()
        if result := condition():
            return result
        assert start < deadline, f"gave up waiting for {what}"
        # A question that starts a program is asked less often, and leaves the cores to the jobs.
        time.sleep(min(0.1 + 10 * (time.monotonic() - start), 0.5))


class Cluster:
    def __init__(self, accounting, largest_array=1001, further_conf="", submit_filter=None):
        """`submit_filter` is the text of a job_submit.lua."""
        self.further_conf, self.submit_filter = further_conf, submit_filter
        self.largest_array = largest_array
        self.accounting = accounting
        self.state = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, since it holds sockets
        self.environment = os.environ | {
            "SLURM_CONF": str(self.state / "slurm.conf"),
            "PATH": f"{os.environ['PATH']}:/usr/sbin",
        }
        self._hosts = {}
        self._processes = []
        self._drivers = []

    def __enter__(self):
        try:
            self._write_configuration()
            self._make_hosts()
            self._start_daemons()
        except BaseException:
            for log in self.state.glob("*.log"):
                print(log.name, log.read_text()[-2000:], sep="\n")
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        own = [psutil.Process(process.pid) for process in self._processes]
        doomed = own + [child for parent in own for child in parent.children(recursive=True)]
        try:
            if len(self._processes) > len(ADDRESSES) + 1:
                self.end_drivers_and_jobs()
        finally:
            for process in doomed:
                if process.is_running():
                    process.kill()
            for process in self._processes:
                process.wait()
            shutil.rmtree(self.state, ignore_errors=True)

    def on(self, host, *command):
        """The command line that runs `command` on a host, in the working directory."""
        namespaces = ["nsenter", f"--target={self._hosts[host]}", "--net", "--mount", "--uts"]
        return [*namespaces, f"--wd={os.getcwd()}", *map(str, command)]

    def run(self, *command, host="head", check=True):
        return subprocess.run(
            self.on(host, *command),
            env=self.environment,
            capture_output=True,
            text=True,
            check=check,
            timeout=600,
        )

    def queue(self, *options):
        return self.run(
            "squeue", "--noheader", "--array", "--format=%i", *options, check=False
        ).stdout.split()

    def start(self, *command, **environment):
        """On the head node, with its output in a pipe."""
        driver = subprocess.Popen(
            self.on("head", *command),
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._drivers.append(driver)
        return driver

    def end_drivers_and_jobs(self):
        """What a test that failed has left would hold up the next."""
        while self._drivers:
            with self._drivers.pop() as driver:
                driver.kill()
        if self.queue():
            self.run("scancel", "--user=root")
            wait_until(lambda: not self.queue(), "the jobs to end")

    def limit_link(self, rate):
        """Between the nodes, in tc's units, such as 100mbit."""
        shaping = ("root", "tbf", "rate", rate, "burst", "256k", "latency", "50ms")
        for node in NODES:
            self.run("tc", "qdisc", "replace", "dev", "eth0", *shaping, host=node)

    def start_now(self, job):
        """Slurm holds a requeued job for two minutes, counted anew once its nodes are free."""

        def started():
            self.run("scontrol", "update", f"job={job}", "StartTime=now", check=False)
            time.sleep(1)
            return job in self.queue("--states=R")

        time.sleep(1.1)  # a node refuses a job in the second in which it ended there
        try:
            wait_until(started, "the job to start again", 30)
        except AssertionError:
            print(self.run("scontrol", "show", "job").stdout)
            print((self.state / "slurmctld.log").read_text()[-2000:])
            raise

    def boot(self, node):
        self._spawn(f"slurmd-{node}", self.on(node, "slurmd", "-D", "-N", node))

    def crash(self, node):
        """Ends all that runs on the node, without a word to Slurm."""
        doomed = [p for p in self.processes(None, [node]) if p.pid != self._hosts[node]]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in doomed:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def processes(self, word, nodes=NODES):
        """Those on this cluster's nodes that have the word in their command, or all."""
        nodes = {os.readlink(f"/proc/{self._hosts[node]}/ns/net") for node in nodes}
        everything = psutil.process_iter(["cmdline"])
        named = (p for p in everything if word in (None, *(p.info["cmdline"] or [])))
        found = []
        for process in named:
            with contextlib.suppress(OSError):
                found += [process] * (os.readlink(f"/proc/{process.pid}/ns/net") in nodes)
        return found

    def _spawn(self, name, command):
        with (self.state / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        self._processes.append(process)
        return process

    def _write_configuration(self):
        state = self.state
        state.chmod(0o755)
        hosts = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        gpus = "".join(
            f"NodeName={n} Name=gpu Type=standin File={state}/{n}/gpu[0-1]\n" for n in NODES
        )
        files = {
            "hosts": f"127.0.0.1 localhost\n{hosts}",
            "slurm.conf": (SLURM_CONF + ACCOUNTING * self.accounting).format(
                state=state, largest_array=self.largest_array
            ),
            "slurmdbd.conf": SLURMDBD_CONF.format(state=state),
            "gres.conf": gpus,
            "munge.key": secrets.token_hex(64),
        }
        files["slurm.conf"] += self.further_conf
        if self.submit_filter:
            files["slurm.conf"] += "\nJobSubmitPlugins=lua\n"
            files["job_submit.lua"] = self.submit_filter
        for name, text in files.items():
            (state / name).write_text(text)
            (state / name).chmod(0o600)
        for folder in ("controller", *NODES):
            (state / folder).mkdir()
        for device in (state / node / f"gpu{index}" for node in NODES for index in (0, 1)):
            device.symlink_to(os.devnull)

    def _make_hosts(self):
        for host in ADDRESSES:
            holder = self._spawn(
                host, ["unshare", "--net", "--mount", "--uts", "sleep", "infinity"]
            )
            ready = psutil.Process(holder.pid)
            wait_until(lambda p=ready: p.name() == "sleep", f"the namespaces of {host}")
            self._hosts[host] = holder.pid
            self.run("mount", "--bind", self.state / "hosts", "/etc/hosts", host=host)
            self.run("hostname", host, host=host)
            self._ip(host, "link set lo up")
        self._ip("head", "link add eth0 type bridge")
        for node in NODES:
            self._ip("head", f"link add {node} type veth peer name eth0 netns {self._hosts[node]}")
            self._ip("head", f"link set {node} master eth0 up")
        for host, address in ADDRESSES.items():
            self._ip(host, f"address add {address}/24 dev eth0")
            self._ip(host, "link set eth0 up")

    def _ip(self, host, arguments):
        self.run("ip", *arguments.split(), host=host)

    def _start_daemons(self):
        state = self.state
        files = [f"--{kind}-file={state}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = state / "munge.socket"
        self._spawn("munged", self.on("head", "munged", "-F", "-f", f"--socket={socket}", *files))
        wait_until(socket.exists, "munged")
        if self.accounting:
            self._start_accounting()
        self.controller = self._spawn("slurmctld", self.on("head", "slurmctld", "-D"))
        for node in NODES:
            self.boot(node)
        idle = ("sinfo", "--noheader", "--partition=main", "--format=%t %D")
        wait_until(lambda: self.run(*idle, check=False).stdout == "idle 2\n", "two idle nodes")

    def _start_accounting(self):
        socket = f"--socket={self.state}/database.socket"
        store = ["--no-defaults", f"--datadir={self.state}/database", "--innodb-log-file-size=8M"]
        self.run("mariadb-install-db", *store, "--skip-test-db")
        server = ["mariadbd", *store, socket, "--user=root", "--skip-grant-tables"]
        self._spawn("mariadbd", self.on("head", *server, "--bind-address=127.0.0.1"))
        self._wait_for("mariadb-admin", "--no-defaults", socket, "ping")
        self.accountant = self._spawn("slurmdbd", self.on("head", "slurmdbd", "-D"))
        self._wait_for("timeout", "3", "sacctmgr", "list", "cluster")

    def _wait_for(self, *command):
        wait_until(lambda: self.run(*command, check=False).returncode == 0, " ".join(command))
