"""Faults and checks that a test installs inside each rank."""

import dataclasses
import os
import shutil
import time
import weakref
from pathlib import Path
from unittest import mock

import torch


def _wrap(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _engine():
    from shardbench.engines.deepspeed.engine import DeepSpeedEngine

    return DeepSpeedEngine


def check_blocks_are_released(_phase):
    """When the head runs, no copy of a block's gathered weights may be alive."""
    from shardbench.models.network import Head

    gathered = []

    def remember(block, *_):
        largest = max(block.parameters(), key=torch.numel)
        gathered.append(weakref.ref(largest.untyped_storage()))

    def start(original, engine, setup):
        original(engine, setup)
        for block in engine.network.blocks:
            block.register_forward_pre_hook(remember)

    def head(original, *args):
        # The last unit is needed again at once.
        storages = [storage() for storage in gathered[:-1]]
        alive = sum(storage is not None and storage.nbytes() > 0 for storage in storages)
        assert len(gathered) > 2
        assert not alive, f"{alive} gathered blocks are still in memory"
        gathered.clear()
        return original(*args)

    _wrap(_engine(), "__init__", start)
    _wrap(Head, "forward", head)


def misplace_offload_key(_phase):
    """DeepSpeed ignores a key in the wrong section."""
    from shardbench.engines.deepspeed import config

    def misplace(original, setup):
        keys = original(setup)
        return {k.replace("zero_optimization.offload", "offload"): v for k, v in keys.items()}

    _wrap(config, "flat_config", misplace)


def flip_a_bit(phase):
    if phase == "load" and os.environ["RANK"] == "0":
        path = max(Path("results/scratch").rglob("*optim_states.pt"))
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def damage_the_second_save(phase):
    if phase == "read" and os.environ["RANK"] == "0":
        files = [path for path in Path("results/scratch").glob("*/step-2/**/*") if path.is_file()]
        path = max(files, key=lambda path: path.stat().st_size)
        content = bytearray(path.read_bytes())
        # DCP's files have headers between their tensors, and those are mostly padding.
        position = len(content) // 2
        while len(set(content[position - 32 : position + 32])) < 50:
            position += 64
        content[position] ^= 1
        path.write_bytes(content)


def keep_the_storage_saves(phase):
    if phase == "read" and os.environ["RANK"] == "0":
        shutil.copytree(next(Path("results/scratch").glob("shardbench-disk-*")), "kept")


def draw_and_compare_for_an_hour(_phase):
    """Moves the clock on whenever a storage job makes or compares its data."""
    from shardbench.writers.synthetic import SyntheticSource

    hours = []
    _wrap(time, "perf_counter", lambda original: original() + 3600 * len(hours))
    for owner, name in ((SyntheticSource, "draw"), (torch, "equal")):
        _wrap(owner, name, lambda original, *args: (hours.append(1), original(*args)))


def keep_the_checkpoint(phase):
    if phase == "load" and os.environ["RANK"] == "0":
        shutil.copytree(next(Path("results/scratch").glob("*/step-*")), "kept")


def slow_last_rank(_phase):
    """Adds 0.2 s to the last rank's optimizer phase."""
    from shardbench.jobs import profiling

    profiling._STEPS_FOR_WAITING = 3  # as outside the tests

    def step(original, engine, batches, lr, mark):
        def slow_mark(phase):
            last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
            time.sleep(0.2 if phase == "optimizer" and last else 0)
            mark(phase)

        return original(engine, batches, lr, slow_mark)

    _wrap(_engine(), "train_step", step)


def slow_saves(_phase):
    """Adds 3 s to each save."""
    from shardbench.engines.deepspeed.stock_writer import StockWriter

    _wrap(StockWriter, "save", lambda original, *args: (time.sleep(3), original(*args)))


def list_saves(_phase):
    """Notes each save's folder in saves.txt, and what lay beside it at its start."""
    from shardbench.jobs import checkpoint

    def save(original, folder, extra):
        with open("saves.txt", "a") as file:
            print(folder.name, "beside", os.listdir(folder.parent), file=file)
        original(folder, extra)

    def create(original, *args):
        writer = original(*args)
        _wrap(writer, "save", save)
        return writer

    _wrap(checkpoint, "create_writer", create)


def check_staging_is_kept(_phase):
    """Notes in staged.txt whether torch staged rank 0's state in the tensors of the save before."""
    from torch.distributed.checkpoint import FileSystemWriter

    earlier = {}

    def stage(original, writer, state):
        staged = original(writer, state)
        pieces = {key: tensor for key, tensor in staged.items() if not key.startswith("record/")}
        kept = all(earlier.get(key) is tensor for key, tensor in pieces.items())
        earlier.update(pieces)
        if os.environ["RANK"] == "0":
            with open("staged.txt", "a") as file:
                print("kept" if kept else "new", file=file)
        return staged

    _wrap(FileSystemWriter, "stage", stage)


def use_dropout(_phase):
    """So that the losses depend on the random state."""
    from shardbench.models.network import Head

    _wrap(Head, "forward", lambda f, head, x, *y: f(head, torch.dropout(x, 0.1, True), *y))


def record_dropout(_phase):
    """Saves the mask of every call, whatever the values that it acts on."""
    from shardbench.training.parallel.trials import TensorTrial

    masks = []

    def dropout(original, values, p=0.5, training=True, inplace=False):
        if not training:  # as in a trial
            return values
        scale = original(torch.ones_like(values), p, training)
        masks.append((scale > 0).cpu())
        torch.save(masks, f"masks-{os.environ['RANK']}.pt")
        return values * scale

    def unrecorded(original, trial):
        """The trial of sequence parallelism trains the model before it is split."""
        try:
            return original(trial)
        finally:
            masks.clear()

    _wrap(torch.nn.functional, "dropout", dropout)
    _wrap(TensorTrial, "in_training", unrecorded)


def record_dropout_on_one_gpu(phase):
    share_the_gpu(phase)
    record_dropout(phase)


def use_cpu_adam(_phase):
    """As a run on a GPU does."""
    from shardbench.engines.deepspeed import config, operators

    config.uses_deepspeed_adam = operators.uses_deepspeed_adam = lambda _: True


def slow_disk(_phase):
    """Adds 0.3 s to each of the direct writer's writes."""
    _wrap(os, "pwritev", lambda original, *args: (time.sleep(0.3), original(*args))[1])


def exhaust_memory(_phase):
    if os.environ["RANK"] == "1":
        _wrap(_engine(), "train_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))


def overflow_gradients(_phase):
    from shardbench.models.network import Head

    def head(original, *args):
        loss = original(*args)
        loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    allow_fp16(_phase)
    _wrap(Head, "forward", head)


def allow_fp16(_phase):
    """DeepSpeed refuses fp16 on CPUs that only emulate it, which is good enough for a test."""
    from deepspeed.accelerator import get_accelerator

    type(get_accelerator()).is_fp16_supported = lambda _: True


def allow_dummy_step(_phase):
    from shardbench.training.internals import deepspeed_workarounds as workarounds

    workarounds.skip_dummy_step = lambda: None


def leave_the_fast_writer_alone(_phase):
    from shardbench.training.internals import deepspeed_workarounds as workarounds

    workarounds.let_fast_writer_run_on_a_cpu = lambda: None


def refuse_copied_tensors(_phase):
    """The fast writer's `write` takes bytes that torch has copied. Only pickles may go there."""
    from deepspeed.io.fast_file_writer import FastFileWriter

    def write(original, file, buffer):
        assert len(buffer) < 2**18, "a tensor was copied"
        return original(file, buffer)

    _wrap(FastFileWriter, "write", write)


def let_every_rank_write_shared_state(_phase):
    from shardbench.training.internals import deepspeed_workarounds as workarounds

    workarounds.one_writer_for_shared_state = lambda _: None


def allow_shared_memory_operator(_phase):
    import deepspeed
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    from shardbench.training.internals import deepspeed_workarounds as workarounds

    def load(*_):
        raise RuntimeError("DeepSpeed would compile the operator")

    workarounds.skip_shared_memory_operator = lambda: None
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = True  # as on any machine with g++
    ShareMemCommBuilder.load = load


def leave_a_build_lock(_phase):
    from shardbench.engines.deepspeed import operators

    folder = operators._cache(torch.device("cpu")) / "async_io"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lock").touch()


def share_the_gpu(_phase):
    """NCCL refuses two ranks on one GPU, unless it takes them for separate hosts."""
    from shardbench.jobs import rank

    os.environ.update(
        LOCAL_RANK="0",
        NCCL_HOSTID=f"host-{os.environ['RANK']}",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_NET="Socket",
        NCCL_NVLS_ENABLE="0",
        NCCL_MAX_CTAS="2",
    )
    rank._device = lambda _: torch.device("cuda", 0)


def find_programs_here(_phase):
    os.environ["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"


def hide_gpus(_phase):
    torch.cuda.device_count = lambda: 0


def be_warned_in_step_3(_phase):
    from shardbench.jobs import restart
    from shardbench.launch import interruptions

    def look(original, self):
        if len(self._log.rows) == 1:
            interruptions.ask_to_stop(self._rank.folder)
        return original(self)

    restart._POLL_SECONDS = 0
    _wrap(restart.Restarts, "_asked_to_stop", look)


def shrink_host_memory(_phase):
    os.environ["SLURM_MEM_PER_NODE"] = "1"


def freeze_part_of_a_block(_phase):
    from shardbench.models import factory

    def build(original, *args):
        model = original(*args)
        next(model.blocks[1].parameters()).requires_grad_(False)
        return model

    _wrap(factory, "build_on_meta", build)


def let_the_device_update(_phase):
    """Mobius gives a share of each update to a GPU only, and only if the host is the slower."""
    from shardbench.training.mobius import planning

    planning.StageLayout.share = 0.4
    planning.StageLayout.staging = property(lambda _: 1 << 17, lambda *_: None)


def let_superoffload_run_on_a_cpu(_phase):
    """It asks for a GPU only to wait for that one's stream."""
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.superoffload import superoffload_stage3

    from shardbench.engines.deepspeed import engine

    engine.GPU_METHODS = ()
    superoffload_stage3._validate_superoffload_accelerator = lambda: None
    type(get_accelerator()).current_stream = lambda *_: mock.Mock()


def store_moments_late(_phase):
    """Mobius does so on a GPU only. Here they are slow too, so that whatever must wait for them
    has to."""
    from shardbench.training.mobius import background, planning

    def slowly(original, *arguments):
        time.sleep(0.01)
        return original(*arguments)

    planning.StageLayout.late_moments = list(range(100))
    _wrap(background.Background, "_store_moments", slowly)


def hold_three_samples(_phase):
    """A larger micro-batch runs out of memory in the second step, as when Adam's state arrives."""
    steps = []

    def step(original, engine, batches, *rest):
        steps.append(None)
        if len(steps) > 1 and len(batches.micro_batches[0]["labels"]) > 3:
            torch.empty(2**60, dtype=torch.uint8)
        return original(engine, batches, *rest)

    _wrap(_engine(), "train_step", step)


def emulate_fp8(_phase):
    """torchao then rounds to fp8 and multiplies in fp32, on any device."""
    from shardbench.models import fp8

    fp8.require_hardware = lambda _device: None
    _wrap(fp8, "convert", lambda original, *args: original(*args, emulate=True))


def fill_the_second_rank(_phase):
    from shardbench.training.tuning import activation_sizes

    if os.environ["RANK"] == "1":
        activation_sizes.free_memory = lambda _device: 0


def slow_data(_phase):
    from shardbench.jobs.feed import Feed

    _wrap(Feed, "shuffled", lambda original, *args: (time.sleep(0.2), original(*args))[1])


def break_the_first_ranks_profiler(_phase):
    if os.environ["RANK"] == "0":
        torch.profiler.profile.start = mock.Mock(side_effect=RuntimeError("no permission"))


def allow_no_trace(_phase):
    from shardbench.records import traces

    traces.MOST_TRACE_BYTES = 100


def put_each_rank_on_a_node(_phase):
    """Only for the probes of pairs. Rank 2's sends then take 0.1 s longer."""
    from shardbench.jobs import probe

    def as_nodes(original, rank):
        settings = rank.settings.model_copy(update={"nodes": 3, "ranks_per_node": 1})
        return original(dataclasses.replace(rank, settings=settings))

    def late(original, operations):
        time.sleep(0.1 * (os.environ["RANK"] == "2"))
        return original(operations)

    os.environ["SLURMD_NODENAME"] = f"node{os.environ['RANK']}"
    _wrap(probe, "_node_pairs", as_nodes)
    _wrap(torch.distributed, "batch_isend_irecv", late)


def profile_inside_the_model(_phase):
    from shardbench.models.network import Head

    def profiled(forward, *args):
        with torch.profiler.profile():
            return forward(*args)

    _wrap(Head, "forward", profiled)
