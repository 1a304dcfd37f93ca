"""NVIDIA's asynchronous writer, as Megatron uses it: with a worker process that stays."""

import threading
from functools import partial
from pathlib import Path

from nvidia_resiliency_ext.checkpointing.async_ckpt import core, filesystem_async, state_dict_saver
from torch import Tensor

from shardbench.training.checkpointing.state import Source
from shardbench.writers.dcp import THREADS, DcpWriter


class NvrxWriter(DcpWriter):
    def __init__(self, source: Source) -> None:
        super().__init__(source, background=True)
        self._calls = core.AsyncCallsQueue(persistent=True)
        self._finishing = threading.Lock()

    def _write(self, tensors: dict[str, Tensor], folder: Path) -> None:
        # The worker copies what is on a GPU. It would share the rest with training.
        stable = {key: value if value.is_cuda else value.clone() for key, value in tensors.items()}
        storage = filesystem_async.FileSystemWriterAsync(folder, thread_count=THREADS)
        planned = state_dict_saver.save_state_dict_async_plan(stable, storage, self._group)
        write, copy_to_host, arguments = storage.get_save_function_and_args()
        if self._source.device.type != "cuda":
            copy_to_host = None  # it would call CUDA
        finish = partial(state_dict_saver.save_state_dict_async_finalize, *planned)
        request = core.AsyncRequest(write, arguments, [finish], preload_fn=copy_to_host)
        self._calls.schedule_async_request(request)

    def wait(self) -> None:
        # `no_dist` keeps this thread off training's group. The ranks meet on ours, in `finish`.
        with self._finishing:
            self._calls.maybe_finalize_async_calls(blocking=True, no_dist=True)

    def in_force(self) -> dict[str, object]:
        return {"writer": "nvrx", "writer_io": "buffered"}

    def close(self) -> None:
        self.wait()
        self._calls.close()
