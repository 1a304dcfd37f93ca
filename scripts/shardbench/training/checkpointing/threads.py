"""Background threads of a rank."""

import threading
from collections.abc import Callable

import torch


def start(target: Callable[[], None], name: str, device: torch.device) -> threading.Thread:
    """Starts a daemon thread. It can finish a save at exit, and ends with the process if stuck.

    Whoever tells it to end must join it if it holds tensors: a thread that frees one while Python
    shuts down aborts the process.
    """

    def run() -> None:
        # A new thread starts on GPU 0, where its first call would open a context of 0.5 GiB.
        if device.type == "cuda":
            torch.cuda.set_device(device)
        target()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
