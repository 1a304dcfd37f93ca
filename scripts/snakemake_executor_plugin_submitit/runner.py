"""What runs as the job's batch process."""

import signal
import subprocess


def run(command: str, folder: str, forwards: bool) -> None:
    """With `forwards`, the command gets Slurm's warnings, on which submitit would requeue."""
    with subprocess.Popen(["bash", "-c", command], cwd=folder) as process:
        for warning in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(warning, lambda n, _: process.send_signal(n) if forwards else None)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
