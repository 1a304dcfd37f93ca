"""The figures that the manual gives, as they follow from results/reference/."""

from functools import cache

from shardbench.report import cells, tables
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
    yield row("bf16 matrix product", f"{cells.matmul_ceiling(found, run) / 1e12:.0f} TFLOP/s")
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


def lines():
    return [line for part in (tuning, ceilings, engines) for line in part()]


def headlines():
    return [speed_up(*study("zero3-tuning", f"shape-{shape}")) for shape in "ab"]
