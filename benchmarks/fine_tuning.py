"""Fine-tuning as people run it, on one GPU: TRL alone, with Liger, with Unsloth and with ours.

    python benchmarks/fine_tuning.py TEXT OUTPUT [--cases sft dpo] [--arms liger-keep-flat ours]

Samples have unequal lengths and a masked prompt, and rates count real tokens only. An arm is a
library with flags, joined by hyphens. `ours` is TRL's defaults with our Trainer as the last base.
OUTPUT gets runs.parquet, steps.parquet, log.txt and profiles.txt. A later call adds to them, and
replaces the arms that it repeats. Models and the compiler's caches stay in OUTPUT/scratch.

The rivals are no dependencies of shardbench. Install them for this script only:
`pip install trl==1.15.0 peft liger-kernel==0.8.7 unsloth==2026.10.9 unsloth_zoo==2026.10.9`.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import fine_tuning_report as report
import huggingface_hub
import pandas as pd
import xxhash
from fine_tuning_arm import Job
from fine_tuning_cases import CASES, FLAGS, SHAPES, library_and_flags
from tokenizers import Tokenizer

HERE = Path(__file__).resolve().parent
THIN_LAYERS, THIN_STEPS, THIN_AT_ONCE = 2, 3, 5
STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


def cache_name(case: str, arm: str) -> str:
    """Arms with one name compile the same graphs."""
    library, flags = library_and_flags(arm)
    return "-".join([case, library, *sorted(flags & {"fp32", "zero3", "fsdp2"})])


class ArmProcess:
    """It starts at once, and keeps off the GPU until `run`."""

    def __init__(self, job: Job, scratch: Path, **variables: str) -> None:
        self.job, self.folder = job, Path(job.folder)
        self.library, self.flags = library_and_flags(job.arm)
        has_own_cache = self.library == "ours" or "cold" in self.flags
        name = cache_name(job.case, job.arm) if has_own_cache else "rivals"
        self.cache = scratch / "caches" / name
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        variables |= {
            "TORCHINDUCTOR_CACHE_DIR": str(self.cache / "inductor"),
            "TRITON_CACHE_DIR": str(self.cache / "triton"),
            "TRITON_CACHE_AUTOTUNING": "1",
            "UNSLOTH_COMPILE_LOCATION": str(self.folder / "unsloth_compiled_cache"),
            "UNSLOTH_DISABLE_STATISTICS": "1",
        }
        with (self.folder / "log.txt").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", HERE / "fine_tuning_arm.py", json.dumps(asdict(job))],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that the compiler's workers end with it
            )

    def wait_for_imports(self, limit: float) -> None:
        deadline = time.monotonic() + limit
        while self.process.poll() is None and not (self.folder / "ready").exists():
            if time.monotonic() > deadline:
                self.end()
            time.sleep(0.1)

    def run(self, limit: float, memory_gib: float | None = None) -> dict[str, Any]:
        if "cold" in self.flags and self.cache.exists():
            for part in self.cache.iterdir():
                shutil.rmtree(part)
                part.mkdir()
        start = time.monotonic()
        try:
            self.process.communicate(f"{json.dumps(memory_gib)}\n".encode(), timeout=limit)
            error = self.read("error.txt") or f"it ended with status {self.process.returncode}"
        except subprocess.TimeoutExpired:
            error = f"it took more than {limit:.0f} s"
        self.end()
        result = self.read("result.json")
        outcome = json.loads(result) | {"error": None} if result else {"error": error}
        return {**outcome, "wall_s": time.monotonic() - start}

    def read(self, name: str) -> str:
        file = self.folder / name
        return file.read_text(errors="replace") if file.exists() else ""

    def end(self) -> None:
        if self.process.stdin:
            self.process.stdin = None  # once only, since its id may come to name another process
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Benchmark:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self.options, self.stack = options, stack
        self.output: Path = options.output.resolve()
        self.scratch = self.output / "scratch"
        self.scratch.mkdir(parents=True, exist_ok=True)
        self.builders: dict[Path, subprocess.Popen[bytes]] = {}
        self.tokenised: set[Path] = set()

    def model_and_tokens(self, model: str, layers: int | None) -> tuple[Path, Path]:
        """Starts building the model, unless it is there."""
        if model in SHAPES:
            tokenizer = self.options.tokenizer or huggingface_hub.hf_hub_download(
                "openai-community/gpt2", "tokenizer.json"
            )
        else:
            tokenizer = str(Path(model, "tokenizer.json").resolve())
        name = f"{Path(model).name}-{xxhash.xxh32_hexdigest(tokenizer.encode())}"
        tokens = self.scratch / f"{name}.json"
        if tokens not in self.tokenised:
            text = self.options.text.read_text(encoding="utf-8")
            tokens.write_text(json.dumps(Tokenizer.from_file(tokenizer).encode(text).ids))
            self.tokenised.add(tokens)
        if model not in SHAPES and not layers:
            return Path(model), tokens
        folder = self.scratch / f"{name}-{layers or 'all'}-layers"
        if not folder.exists() and folder not in self.builders:
            order = json.dumps([model, layers, tokenizer, str(folder)])
            command = [sys.executable, str(HERE / "fine_tuning_cases.py"), order]
            quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            self.builders[folder] = subprocess.Popen(command, env=quiet)
            self.stack.callback(self.builders[folder].kill)
        return folder, tokens

    def start(self, case: str, arm: str, is_thin: bool = False) -> ArmProcess:
        options = self.options
        layers = THIN_LAYERS if is_thin else options.layers
        model, tokens = self.model_and_tokens(options.model or CASES[case].model, layers)
        is_profiled = options.profile is not None and arm in (options.profile or [arm])
        job = Job(
            case,
            arm,
            folder=str(self.scratch / ("thin" if is_thin else "arms") / f"{case}-{arm}"),
            model=str(model),
            tokens=str(tokens),
            steps=THIN_STEPS if is_thin else options.steps,
            longest=options.longest or CASES[case].longest,
            tuning=options.tuning,
            profile=is_profiled and not is_thin,
        )
        variables = {"TORCHINDUCTOR_COMPILE_THREADS": "4"} if is_thin else {}
        process = ArmProcess(job, self.scratch, **variables)
        self.stack.callback(process.end)
        return process

    def warm_up(self, thin: ArmProcess) -> None:
        thin.wait_for_imports(self.options.limit)
        outcome = thin.run(self.options.limit)
        title = f"thin {thin.job.case} {thin.job.arm}"
        say(f"{title}: {outcome['wall_s']:.0f} s {(outcome['error'] or '')[:300]}")
        if outcome["error"]:
            self.append("log.txt", title, thin.read("log.txt"))

    def measure(self, arm: ArmProcess) -> None:
        job, runs_file = arm.job, self.output / "runs.parquet"
        memory = None
        if "held" in arm.flags and runs_file.exists():
            liger = report.fastest(pd.read_parquet(runs_file), job.case, "liger")
            memory = None if liger is None else float(liger["reserved_gib"])
        if "held" in arm.flags and memory is None:
            arm.end()
            run = {"error": "no Liger arm of this case has run", "wall_s": 0.0}
        else:
            run = arm.run(self.options.limit, memory)
        steps = run.pop("log", [])
        run |= report.summarise(steps) if steps else {}
        run |= {
            "library": arm.library,
            "model": self.options.model or CASES[job.case].model,
            "longest": job.longest,
            "steps": job.steps,
            "held_to_gib": memory,
            "tuning": json.dumps(job.tuning),
        }
        key, title = {"case": job.case, "arm": job.arm}, f"{job.case} {job.arm}"
        report.store(self.output / "steps.parquet", key, steps)
        report.store(runs_file, key, [run])
        self.append("log.txt", title, arm.read("log.txt"))
        if profile := arm.read("profile.txt"):
            mallocs = f"{run['mallocs']} cudaMalloc calls in the timed steps"
            self.append("profiles.txt", title, f"{mallocs}\n{profile}")
        say(f"{title}: {(run['error'] or '')[:300] or format(run['median_rate'], ',.0f')}")

    def append(self, name: str, title: str, text: str) -> None:
        with (self.output / name).open("a") as file:
            file.write(f"==== {title}\n{text}\n\n")

    def run(self, chosen: list[tuple[str, str]]) -> None:
        to_warm: dict[str, tuple[str, str]] = {}
        if self.options.warm_up:
            cold = {cache_name(case, arm) for case, arm in chosen if "cold" in arm}
            # The slowest go first. TRL's own few kernels are compiled under the other rivals.
            for library in ("ours", "unsloth", "liger"):
                for case, arm in chosen:
                    name = cache_name(case, arm)
                    if arm.startswith(library) and name not in cold:
                        to_warm.setdefault(name, (case, arm))
        thin = [self.start(case, arm, is_thin=True) for case, arm in to_warm.values()]
        arms = [self.start(case, arm) for case, arm in chosen]
        for folder, builder in self.builders.items():
            if builder.wait():
                say(f"could not build {folder}")
        say("the models are built")
        pool = ThreadPoolExecutor(THIN_AT_ONCE)
        self.stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        list(pool.map(self.warm_up, thin))
        for arm in arms:
            arm.wait_for_imports(self.options.limit)
        os.sync()  # or the models would be written back during the timed steps
        say("every arm is ready")
        for arm in arms:
            self.measure(arm)


def parse() -> tuple[argparse.Namespace, list[tuple[str, str]]]:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="flags:\n" + "\n".join(f"  {flag:9}{text}" for flag, text in FLAGS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("text", type=Path, help="a text file, such as WikiText-2's valid.txt")
    add("output", type=Path)
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--arms", nargs="+", help="ARM for each case, or CASE:ARM; by default each case's own")
    add("--skip", nargs="+", default=[], help="ARM or CASE:ARM")
    add("--steps", type=int, default=24, help="the first third is warm-up")
    add("--model", help=f"for every case: a folder, or one of {', '.join(SHAPES)}")
    add("--layers", type=int, help="fewer layers, with random weights")
    add("--longest", type=int, help="the most tokens in a sample")
    add("--tokenizer", help="the shapes' tokenizer.json; by default GPT-2's, from the hub")
    add("--tuning", type=json.loads, help="our `trainer.tuning`, as JSON")
    add("--warm-up", action="store_true", help="first fill the compiler's caches, on thin models")
    add("--profile", nargs="*", metavar="ARM", help="profile 2 more steps of these arms, or of all")
    add("--limit", type=float, default=120, help="seconds for one arm")
    options = parser.parse_args()
    if options.steps < 3:
        parser.error("--steps must be at least 3")
    chosen = []
    for case in options.cases:
        for name in options.arms or CASES[case].arms.split():
            only_for, _, arm = name.rpartition(":")
            try:
                library_and_flags(arm)
            except ValueError as error:
                parser.error(str(error))
            if only_for and only_for not in CASES:
                parser.error(f"{only_for} is no case")
            if only_for in ("", case) and not {arm, f"{case}:{arm}"} & set(options.skip):
                chosen.append((case, arm))
    return options, list(dict.fromkeys(chosen))


def main() -> None:
    options, chosen = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    try:
        with ExitStack() as stack:
            Benchmark(options, stack).run(chosen)
    finally:
        if (runs := options.output / "runs.parquet").exists():
            print(report.describe_runs(pd.read_parquet(runs)))


if __name__ == "__main__":
    main()
