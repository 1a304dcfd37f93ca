"""The figures that the manual gives, as they follow from results/reference/."""

from functools import cache
from statistics import median

from shardbench.advice import forecast
from shardbench.analysis import ceilings as limits
from shardbench.analysis import rows, tables
from shardbench.report.figures import predictions
from shardbench.specs import timing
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


def hugging_face():
    stock, zero, fsdp = study("hugging-face", "shape-q")
    for run in (stock, zero, fsdp, *study("hugging-face", "families")):
        ratio = speed_up(stock, run) if run in (zero, fsdp) else ""
        yield row(*speeds(run)[:3], gib(run["peak_device_reserved_bytes"]), ratio)


def lora_and_fp8():
    for part in ("lora", "fp8"):
        slow, fast = study("lora-and-fp8", part)
        for run, ratio in ((slow, ""), (fast, speed_up(slow, fast))):
            yield row(*speeds(run), f"{run['final_loss']:.3f}", ratio)
    losses = reference("lora-and-fp8").steps.pivot(index="step", columns="run_id", values="loss")
    apart = (losses[fast["run_id"]] / losses[slow["run_id"]] - 1).abs()
    yield f"{apart.head(5).max():.1%} in the first five steps"
    yield f"{apart.max():.0%} during the spikes"
    yield f"{apart.tail(10).max():.1%} in the last ten"


def fine_tuning():
    ours, stock = study("fine-tuning", "shape-b")
    for run, ratio in ((ours, ""), (stock, speed_up(stock, ours))):
        yield row(*speeds(run), gib(run["peak_host_bytes"]), ratio)
    yield f"{ours['stalled_seconds']:.3f} s of each step"


def tuning():
    overheads = []
    for shape in "AB":
        stock, tuned = study("zero3-tuning", f"shape-{shape.lower()}")
        for name, run, ratio in (("stock", stock, ""), ("tuned", tuned, speed_up(stock, tuned))):
            yield row(shape, name, *speeds(run), f"{run['final_loss']:.3f}", ratio)
        overheads.append(f"{tuned['measuring_overhead']:+.2%} at Shape {shape}")
    yield " and ".join(overheads)


def ceilings():
    found = reference("zero3-tuning")
    (run,) = study("zero3-tuning", "saving")
    yield row("bf16 matrix product", f"{limits.matmul(found, run) / 1e12:.0f} TFLOP/s")
    copies = found.probes.query("size_bytes == 2**30").groupby("link")["bytes_per_second"]
    for link, rate in copies.median().items():
        yield row(f"pinned copy of 1 GiB, {link.replace('_', ' ')}", f"{rate / 1e9:.0f} GB/s")


def engines():
    for run in study("engines", "resident"):
        name = run["engine"] + ", compiled but not tuned" * (not run["tuned"])
        yield row(
            name, *speeds(run), f"{run['eval_tokens_per_second']:,.0f}", f"{run['eval_loss']:.3f}"
        )
    zero, fsdp, *_, untuned = study("engines", "resident")
    yield f"{speed_up(fsdp, zero)} as fast as tuned FSDP2, and {speed_up(untuned, zero)}"
    kinds = ("model", "gradient", "optimizer", "activation")
    yield ", ".join(f"{gib(zero[f'{kind}_bytes'])}" for kind in kinds[:3])
    yield f"and {gib(zero['activation_bytes'])} GiB"
    for run in study("engines", "offloaded"):
        method = run["offload_method"]
        name = run["engine"] + f", {method}" * (method not in (None, "plain"))
        yield row(name, *speeds(run), "yes" if run["exact"] else "no")


def mobius():
    for part in ("shape-b", "shape-a", "gptj-6b"):
        ours, *rivals = study("mobius", part)
        for run in (ours, *(run for run in rivals if run["status"] == "ok")):
            ratio = "" if run is ours else speed_up(run, ours)
            yield row(*speeds(run), gib(run["peak_host_bytes"]), ratio)
        moved = (f"{ours[f'bytes_to_{way}'] / 1e9:.1f}" for way in ("device", "host"))
        times = (f"{ours[f'{kind}_seconds']:.3f}" for kind in ("stalled", "predicted_step"))
        yield row(*moved, *times)
    first = reference("mobius").steps.set_index("run_id")["loss"][ours["run_id"]].iloc[0]
    yield f"from {first:.2f} to {ours['final_loss']:.2f}"


def saves(writer):
    """The writer's run, and the medians of its saves."""
    (run,) = (run for run in study("writers", "writers") if run["writer"] == writer)
    own = reference("writers").checkpoints.set_index("run_id").loc[[run["run_id"]]]
    return run, own.median(numeric_only=True)


def share_of_disk(writer, column, link):
    ceiling = limits.disk(reference("writers"), saves("direct")[0], link)
    save = saves(writer)[1]
    return f"{save['bytes'] / save[column] / ceiling:.0%}"


def writers():
    for writer in ("direct", "dcp_async", "dcp", "python", "torch", "decoupled", "fast"):
        save = saves(writer)[1]
        yield row(
            writer,
            f"{save['stall_seconds']:.{3 if writer == 'direct' else 1}f}",
            f"{save['durable_seconds']:.1f}",
            share_of_disk(writer, "durable_seconds", "disk_write"),
            f"{save['load_seconds']:.1f}",
            share_of_disk(writer, "load_seconds", "disk_read"),
        )
    yield row("mock", f"{saves('mock')[1]['stall_seconds']:.1f}", "", "", "", "")
    run = saves("direct")[0]
    write, read = (limits.disk(reference("writers"), run, f"disk_{w}") for w in ("write", "read"))
    yield f"writes {write / 1e9:.2f} GB/s and reads {read / 1e9:.2f} GB/s"
    yield f"{run['saving_step_seconds'] / run['step_seconds_mean'] - 1:.1%} slower"
    yield f"{gib(run['writer_host_bytes'])} GiB of buffers took {run['writer_setup_seconds']:.1f} s"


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
    return timing.bytes_between_nodes(settings, traffic)


def gpu_runs():
    names = ("zero3-tuning", "engines", "mobius", "writers")
    return [run for name in names for run in reference(name).runs if run["peak_device_bytes"]]


def prediction_errors():
    probes = forecast.probes_in([ROOT / "results/reference/zero3-tuning"])
    fitted = [run for run in gpu_runs() if run["model"] in ("gpt2-24x2048", "gpt2-medium")]
    for runs in ([run for run in gpu_runs() if run not in fitted], fitted):
        texts = [str(len(runs))]
        for predict, column in (
            (predictions.device_bytes, "peak_device_bytes"),
            (predictions.step_seconds, "step_seconds"),
        ):
            errors = [abs(predict(run, probes) / run[column] - 1) for run in runs]
            texts.append(f"{median(errors):.1%} ({max(errors):.0%})")
        yield row(*texts)


def lines():
    parts = (tuning, ceilings, engines, mobius, writers, storage_share, workloads, network)
    parts += (hugging_face, lora_and_fp8, fine_tuning, prediction_errors)
    return [line for part in parts for line in part()]


def headlines():
    stock, *tuned = study("hugging-face", "shape-q")
    ratios = [speed_up(stock, run) for run in tuned]
    ratios.append(speed_up(*study("zero3-tuning", "shape-a")))
    ratios.append(speed_up(*reversed(study("fine-tuning", "shape-b"))))
    times = (("direct", "durable"), ("torch", "stall"), ("torch", "durable"))
    return ratios + [f"{saves(writer)[1][f'{kind}_seconds']:.1f} s" for writer, kind in times]
