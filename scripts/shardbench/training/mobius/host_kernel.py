"""Builds and loads the host's AdamW, which is in C++."""

import ctypes
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from shardbench.system.files import atomic, digest_files, digest_value, user_cache
from shardbench.system.host import cpu_info

_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")


@cache
def load(name: str, symbol: str = "adamw") -> Callable[..., None] | None:
    """A function of the file with that name, or None if it cannot be built."""
    source = Path(__file__).with_name(f"{name}.cpp")
    # One file for each kind of CPU: it is built with -march=native, and nodes share the cache.
    key = [digest_files([source]), _FLAGS, cpu_info("flags") or cpu_info("Features")]
    library = user_cache("operators") / f"{name}-{digest_value(key)}.so"
    try:
        if not library.exists():
            compiler = os.environ.get("CXX", "c++")
            with atomic(library) as temporary:
                subprocess.run([compiler, *_FLAGS, str(source), "-o", str(temporary)], check=True)
        function = ctypes.CDLL(str(library))[symbol]
    except (OSError, subprocess.CalledProcessError) as error:
        message = f"shardbench: Mobius uses torch's slower AdamW, as its own was not built: {error}"
        print(message, file=sys.stderr, flush=True)
        return None
    function.restype = None
    function.argtypes = [
        ctypes.c_void_p,  # tensors
        ctypes.c_int64,  # size
        ctypes.c_bool,  # bf16
        ctypes.c_void_p,  # constants
        ctypes.c_int,  # threads
    ]
    return function
