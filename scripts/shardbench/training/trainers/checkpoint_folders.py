"""The ranks' common steps through `output_dir`. Every rank makes every call."""

import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from shardbench.system.errors import CheckpointError
from shardbench.system.files import local_path
from shardbench.training.checkpointing.direct.background_save import Save
from shardbench.training.checkpointing.direct.store import say
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.trainers import output_dir


class CheckpointFolders:
    def __init__(self) -> None:
        self.peers = Peers()
        self._background = Peers()  # a group serves one thread
        self._finishing: Future[None] | None = None
        self._is_keeper = False
        """Whether this rank marks, replaces and deletes the folders that it sees."""

    def to_resume_from(self, asked: Any, arguments: Any) -> Path | None:
        """`asked` is `resume_from_checkpoint`. Nodes may see different folders, as after a kill."""
        root = Path(arguments.output_dir)

        def choose() -> tuple[str | None, list[str]]:
            if not asked:
                return None, []
            named = None if asked is True else local_path(asked)
            folder, reasons = output_dir.to_resume_from(named, root)
            return str(folder) if folder else None, reasons

        self.peers.run_on_all(lambda: output_dir.recover(root) if arguments.should_save else None)
        try:
            choices = self.peers.run_on_all(choose)
        except CheckpointError as error:
            if isinstance(error.__cause__, ValueError):  # as Trainer raises when there is none
                raise error.__cause__ from None
            raise
        reasons = list(dict.fromkeys(reason for _, of_rank in choices for reason in of_rank))
        found = [Path(name) if name else None for name, _ in choices]
        folder = found[self.peers.rank]
        if len({path and path.name for path in found}) > 1:
            folder = self._oldest(found)
            reasons.append("not every rank sees a newer one")
        if reasons and self.peers.rank == 0:
            outcome = f"Resuming from {folder}" if folder else "Training starts again"
            say(f"{'; '.join(reasons)}. {outcome}")
        return folder

    def _oldest(self, found: list[Path | None]) -> Path:
        """Of the ranks' choices, if all have it."""
        own = found[self.peers.rank]
        steps = [output_dir.step_of(path) if path else None for path in found]
        known = [step for step in steps if step is not None]
        if own and len(known) == len(steps):
            oldest = own.with_name(f"checkpoint-{min(known)}")
            if all(self.peers.gather(output_dir.is_whole(oldest))):
                return oldest
        names = sorted({path.name if path else "none" for path in found})
        raise CheckpointError(f"the ranks would resume from different checkpoints: {names}")

    def begin(self, folder: Path, arguments: Any) -> Path:
        """Where to write: `folder`, or its replacement if an earlier save is there."""
        self._is_keeper = self._is_first_to_see(folder.parent, arguments)
        if any(self.peers.run_on_all(lambda: self._is_keeper and output_dir.is_taken(folder))):
            self._keep(self.peers, lambda: folder.mkdir(exist_ok=True))  # not every node had it
            self._keep(self.peers, partial(output_dir.begin_replacement, folder))
            return output_dir.replacement_of(folder)
        self._keep(self.peers, partial(output_dir.mark, folder))
        return folder

    def _is_first_to_see(self, root: Path, arguments: Any) -> bool:
        """With `save_on_each_node` the nodes may have a disk each, or still share one."""
        if not arguments.save_on_each_node:
            return bool(arguments.should_save)
        token = root / f".node-{uuid.uuid4().hex}"

        def show() -> str | None:
            if not arguments.should_save:
                return None
            root.mkdir(parents=True, exist_ok=True)
            token.touch()
            return token.name

        earlier = self.peers.run_on_all(show)[: self.peers.rank]
        is_first = token.exists() and not any((root / name).exists() for name in earlier if name)
        self.peers.gather(None)
        token.unlink(missing_ok=True)
        return is_first

    def _keep(self, peers: Peers, work: Callable[[], None]) -> None:
        peers.run_on_all(lambda: work() if self._is_keeper else None)

    def finish(
        self, folder: Path, written: Path, save: Save | None, arguments: Any, best: str | None
    ) -> None:
        """Call it once this rank has written its files. The rest runs beside training."""
        if written == folder:
            self._keep(self.peers, partial(output_dir.stamp_the_mark, folder))
        else:
            self.peers.gather(None)
        # An fsync reaches only its own node's cache, but there that of every process.
        own = "**/*" if arguments.local_process_index == 0 else f"rng_state_{self.peers.rank}.pth"
        limit, peers = arguments.save_total_limit, self._background
        done = self._finishing = Future()

        def run() -> None:
            try:
                if save:
                    save.ended.wait()
                has_failed = save is not None and save.path is None  # the writer raises why
                if not any(peers.gather(has_failed)):
                    peers.run_on_all(partial(output_dir.flush, written, own))
                    if written != folder:
                        self._keep(peers, partial(output_dir.replace, folder))
                    self._keep(peers, partial(output_dir.unmark, folder))
                    self._keep(peers, partial(output_dir.rotate, folder, limit, best))
            except Exception as error:
                done.set_exception(CheckpointError(f"cannot finish {folder}: {error}"))
            else:
                done.set_result(None)

        threading.Thread(target=run, name="checkpoint-rotation", daemon=True).start()

    def wait(self) -> None:
        """Returns once the last folder is whole and the old ones are gone, or raises why not."""
        finishing, self._finishing = self._finishing, None
        if finishing:
            finishing.result()
