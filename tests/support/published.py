"""The figures that the manual gives, as they follow from results/reference/.

`python -m support.published` prints them, for when an experiment has been measured again.
"""

import json
from functools import cache
from statistics import median

from shardbench.analysis import ceilings as limits
from shardbench.analysis import diagnosis, rows, tables
from shardbench.analysis.cells import cells
from shardbench.specs import communication
from shardbench.specs.engines import ENGINES
from shardbench.specs.memory import Machine
from support.experiments import ROOT

TIMES = "\N{MULTIPLICATION SIGN}"
STEP = "{step_seconds:.3f} ({step_seconds_p25:.3f}-{step_seconds_p75:.3f})"


@cache
def reference(name):
    return tables.read(ROOT / "results/reference" / name)


def study(name, part):
    return reference(name).studies()[part]


def row(*values):
    return "| " + " | ".join(values) + " |"


def gib(size):
    return f"{size / 2**30:.1f}"


def speed_up(slow, fast):
    return f"{slow['step_seconds'] / fast['step_seconds']:.2f}{TIMES}"


def speeds(run):
    texts = (STEP, "{tokens_per_second:,.0f}", "{mfu:.1%}")
    return [*(text.format(**run) for text in texts), gib(run["peak_device_bytes"])]


@cache
def arms():
    """The runs beside the rivals, by case and arm."""
    runs = (run for run in reference("rivals").runs if run["status"] == "ok")
    return {tuple(run["label"].split(", ")): run for run in runs}


def over_the_best_rival(case, arm="shardbench"):
    rates = {own: run["tokens_per_second"] for (of, own), run in arms().items() if of == case}
    best = max(rate for own, rate in rates.items() if not own.startswith("shardbench"))
    return f"{rates[arm] / best:.2f}{TIMES}"


def beside_rivals():
    for (case, arm), run in arms().items():
        ratio = over_the_best_rival(case, arm) if arm == "shardbench" else ""
        rates = ("{tokens_per_second:,.0f}", "{sustained_tokens_per_second:,.0f}")
        texts = [text.format(**run) for text in (*rates, "{startup_seconds:.1f}")]
        reserved, loss = gib(run["peak_device_reserved_bytes"]), f"{run['final_loss']:.3f}"
        yield row(case, arm, *texts, reserved, loss, ratio)


def rehearsed():
    for job in reference("rehearsals").studies().values():
        runs = [run for run in job if run["status"] == "ok"]
        for run in runs:
            gain = runs[-1]["compute_seconds"] / run["compute_seconds"]
            texts = [f"{run['compute_seconds']:.3f}", gib(run["peak_device_bytes"])]
            texts.append(f"{run['predicted_step_seconds']:.2f}")
            yield row(*texts, f"{gain:.2f}{TIMES}" if run["tuned"] else "")


def shape_q():
    """Stock and tuned, for each engine."""
    return list(zip(*[iter(study("shape-q", "shape-q"))] * 2, strict=True))


def hugging_face():
    for stock, tuned in shape_q():
        for run, ratio in ((stock, ""), (tuned, speed_up(stock, tuned))):
            yield row(*speeds(run), f"{run['final_loss']:.3f}", ratio)
    for run in study("hugging-face", "families"):
        yield row(*speeds(run)[:3])


def fp8_gaps(part):
    """The losses in bf16, and how far those in fp8 lie from them."""
    losses = reference("lora-and-fp8").steps.pivot(index="step", columns="run_id", values="loss")
    bf16, fp8 = (losses[run["run_id"]].dropna() for run in study("lora-and-fp8", part))
    return bf16, fp8 - bf16


def lora_and_fp8():
    for part in ("lora", "fp8-losses"):
        slow, fast = study("lora-and-fp8", part)
        for run, ratio in ((slow, ""), (fast, speed_up(slow, fast))):
            yield row(*speeds(run)[:3], f"{run['final_loss']:.3f}", ratio)
    yield f"{gib(fast['peak_device_bytes'])} GiB, against {gib(slow['peak_device_bytes'])} GiB"
    bf16, gaps = fp8_gaps("fp8-losses")
    apart = (gaps / bf16).abs()
    running = (gaps.rolling(10).mean() / bf16.rolling(10).mean()).abs()
    yield f"{apart.mean():.1%} on average, and by {apart.iloc[-1]:.1%} in the last step"
    yield f"ten steps differ by at most {running.max():.1%}"
    yield f"up to {apart.max():.1%}, and by more than 2% in {(apart > 0.02).sum()} of"
    yield f"higher in {(gaps > 0).sum()} of"
    bf16, gaps = fp8_gaps("fp8")
    yield f"differ by up to {(gaps / bf16).abs().max():.0%}"


def shape_b():
    exact, compact, *rivals = study("shape-b", "shape-b")
    for run in (exact, compact, *rivals):
        ratios = [speed_up(run, ours) if run in rivals else "" for ours in (exact, compact)]
        yield row(*speeds(run), gib(run["peak_host_bytes"]), f"{run['final_loss']:.3f}", *ratios)
    for run in (exact, compact):
        yield f"{run['stalled_seconds']:.3f} s of each step"


def fine_tuning():
    for run in study("fine-tuning", "large"):
        yield row(*speeds(run), gib(run["peak_host_bytes"]), f"{run['stalled_seconds']:.3f}")


def shape_a():
    stock, tuned = study("zero3-tuning", "shape-a")
    for name, run, ratio in (("stock", stock, ""), ("tuned", tuned, speed_up(stock, tuned))):
        yield row(name, *speeds(run), f"{run['final_loss']:.3f}", ratio)
    yield f"step time by {tuned['measuring_overhead']:+.2%}"


def ceilings():
    found = reference("zero3-tuning")
    (run,) = study("zero3-tuning", "ceilings")
    yield row("bf16 matmul", f"{limits.matmul(found, run) / 1e12:.0f} TFLOP/s")
    copies = found.probes.query("size_bytes == 2**30").groupby("link")["bytes_per_second"]
    for link, rate in copies.median().items():
        name = f"pinned copy of 1 GiB, {link.replace('_', ' ')}"
        yield row(
            "the host optimizer's memory traffic" if link == "host_optimizer" else name,
            f"{rate / 1e9:.0f} GB/s",
        )


def saves(part, writer):
    """The writer's run, and the medians of its saves."""
    (run,) = (run for run in study("writers", part) if run["writer"] == writer)
    own = reference("writers").checkpoints.set_index("run_id").loc[[run["run_id"]]]
    return run, own.median(numeric_only=True)


def writers():
    found = reference("writers")
    for part in ("asynchronous", "writers", "tmpfs"):
        for writer in (run["writer"] for run in study("writers", part) if run["status"] == "ok"):
            run, save = saves(part, writer)
            lost = [f"{save['stall_seconds']:.3f}", f"{save['cost_seconds']:.2f}"]
            if writer == "direct":  # it has since come to checksum its copy, which stalls longer
                lost = ["", ""]
            texts = [""] * 3
            if writer != "mock":
                rate = save["bytes"] / save["durable_seconds"]
                share = rate / limits.disk(found, run, "disk_write")
                texts = [f"{save['durable_seconds']:.2f}", f"{share:.0%}"]
                texts.append(f"{save['load_seconds']:.1f}")
            first = [run[f"first_{kind}_seconds"] for kind in ("stall", "durable")]
            yield row(writer, *lost, *texts, ", ".join(f"{value:.1f}" for value in first if value))
    for part in ("asynchronous", "tmpfs"):
        run = saves(part, "direct")[0]
        write, read = (limits.disk(found, run, f"disk_{way}") for way in ("write", "read"))
        yield f"writes {write / 1e9:.2f} GB/s and reads {read / 1e9:.2f} GB/s"
    yield f"{gib(run['writer_host_bytes'])} GiB of buffers"


def storage_share():
    found = reference("storage-share")
    for run in study("storage-share", "share"):
        (save,) = found.checkpoints.query("run_id == @run['run_id']").itertuples()
        texts = []
        for seconds, link in (
            (save.durable_seconds, "disk_write"),
            (save.load_seconds, "disk_read"),
        ):
            texts += [
                f"{seconds:.1f}",
                f"{save.bytes / seconds / limits.disk(found, run, link):.0%}",
            ]
        yield row(run["writer"], *texts, gib(run["peak_host_bytes"]))


def workloads():
    (lm,), (pairs,), (masked,) = reference("workloads").studies().values()
    yield f"perplexity {lm['eval_perplexity']:.3f} over {lm['eval_samples']} windows"
    yield f"accuracy {pairs['eval_accuracy']:.1%} and F1 {pairs['eval_f1']:.1%}"
    first = reference("workloads").steps.set_index("run_id")["loss"][masked["run_id"]].iloc[0]
    yield f"from {first:.2f} to {masked['final_loss']:.2f}, and is {masked['eval_loss']:.2f}"


def network():
    found = reference("network")
    trained = study("network", "training") + study("network", "layouts")
    for label in ("200mbit", "1gbit", "10gbit"):
        runs = [run for run in trained if run["label"] == label]
        rate = f"{limits.collective(found, runs[0]) * 8 / 1e9:.2f}"
        yield row(rate, *(f"{run['step_seconds']:.2f}" for run in runs))
    yield row(*(f"{run['network_bytes_per_step'] / 1e6:.1f}" for run in runs))
    yield row(*(f"{between_nodes(rows.settings_of(run)) / 1e6:.1f}" for run in runs))


def between_nodes(settings):
    traffic = ENGINES[settings.engine].traffic(settings, Machine("cpu", None, None))
    leaving = communication.bytes_between_nodes(traffic.collectives, settings.ranks_per_node)
    return leaving * settings.ranks


def gpu_causes():
    found = reference("gpu-causes")
    for part in ("python", "host-optimizer", "cured"):
        (run,) = study("gpu-causes", part)
        (cell,) = cells([run])
        first = diagnosis.of_cell(cell, found)[0]
        cause = first.cause[0].lower() + first.cause[1:]
        share, efficiency = f"{1 - 1 / first.gain:.0%}", f"{run['tokens_per_joule']:.1f}"
        yield row(STEP.format(**run), efficiency, cause, share)
    yield f"{run['measuring_overhead']:+.1%} for tuned ZeRO-3 at Shape Q"


def blind_runs():
    return [run for run in reference("blind").runs if run["job"] == "train"]


def blind_errors():
    """Of the step times, and of the peak memory."""
    predicted = json.loads((ROOT / "benchmarks/blind_predictions.json").read_text())
    times, sizes = [], []
    for run in blind_runs():
        own = predicted[run["run_id"]]
        times.append(own["predicted_step_seconds"] / run["step_seconds"] - 1)
        sizes.append(own["predicted_device_bytes"] / run["peak_device_bytes"] - 1)
    return times, sizes


def blind():
    times, sizes = blind_errors()
    for run, time, size in zip(blind_runs(), times, sizes, strict=True):
        seconds, peak = f"{run['step_seconds']:.3f}", gib(run["peak_device_bytes"])
        yield row(seconds, f"{time:+.1%}", peak, f"{size:+.1%}")
    yield f"step time within {median_and_worst(times)}"
    yield f"GPU memory within {median_and_worst(sizes)}"


def median_and_worst(errors):
    sizes = [abs(error) for error in errors]
    return f"{median(sizes):.1%} at the median and {max(sizes):.1%} at worst"


def lines():
    parts = (beside_rivals, shape_a, ceilings, shape_b, writers, storage_share, workloads, network)
    parts += (hugging_face, lora_and_fp8, fine_tuning, gpu_causes, blind, rehearsed)
    return [line for part in parts for line in part()]


def headlines():
    ratios = [over_the_best_rival(case) for case in ("SFT", "LoRA", "DPO")]
    exact, _, offloaded, _ = study("shape-b", "shape-b")
    ratios += [speed_up(offloaded, exact), f"{study('fine-tuning', 'large')[0]['mfu']:.0%} MFU"]
    for part, writer in (
        ("asynchronous", "direct"),
        ("asynchronous", "dcp_async"),
        ("writers", "torch"),
    ):
        save = saves(part, writer)[1]
        ratios.append(f"{save['durable_seconds']:.1f} s")
        if writer != "direct":
            ratios.append(f"{save['cost_seconds']:.2f} s")
    times, sizes = ([abs(error) for error in errors] for errors in blind_errors())
    ratios += [f"{error:.1%}" for error in (median(times), max(times), max(sizes))]
    return ratios


if __name__ == "__main__":
    print(*lines(), "README.md:", *headlines(), sep="\n")
