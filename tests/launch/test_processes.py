import signal
import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, time
from shardbench.launch import processes

def interrupt():
    signal.raise_signal(signal.SIGINT)

class Finalized:
    def __del__(self):
        interrupt()

processes.exit_on_signals()
{moment}
time.sleep(20)
"""
MOMENTS = {
    "a finalizer": "Finalized()",
    "a hook of fork": (
        "os.register_at_fork(after_in_parent=interrupt)\n"
        "with processes.child(['sleep', '20'], os.environ) as child: child.wait()"
    ),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_request_to_stop_is_not_lost_where_python_discards_exceptions(moment):
    program = PROGRAM.format(moment=MOMENTS[moment])
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (ended.returncode, ended.stderr) == (128 + signal.SIGINT, b"")
