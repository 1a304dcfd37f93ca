"""The `measure` rule: python -m shardbench.launch <settings.json> <cores>."""

import sys
from pathlib import Path

from shardbench.launch import processes, supervisor
from shardbench.records.layout import RunFolder

if __name__ == "__main__":
    processes.exit_on_signals()
    row = supervisor.measure(RunFolder(Path(sys.argv[1]).parent), int(sys.argv[2]))
    print(f"{row['status']}: {row['reason']}" if row["reason"] else row["status"])
