"""The tables of fine_tuning.py, their comparison with the targets, and the text of a profile."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd
from fine_tuning_cases import CASES

KEY = ["case", "arm"]
COLUMNS = {
    "median_rate": ("median", "{:,.0f}"),
    "overall_rate": ("overall", "{:,.0f}"),
    "first_step_s": ("first s", "{:.1f}"),
    "slowest_step_s": ("slowest s", "{:.2f}"),
    "reserved_gib": ("reserved", "{:.1f}"),
    "allocated_gib": ("allocated", "{:.1f}"),
    "late_graphs": ("late graphs", "{:.0f}"),
    "mallocs": ("mallocs", "{:.0f}"),
}


def summarise(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """The first third of the steps is warm-up. Counts and peaks in `steps` are running totals."""
    warm = len(steps) // 3
    timed, last = steps[warm:], steps[-1]
    rates = [step["tokens"] / step["seconds"] for step in timed]
    low, median, high = statistics.quantiles(rates, method="inclusive")
    seconds = [step["seconds"] for step in timed]
    return {
        "median_rate": median,
        "rate_iqr": high - low,
        "overall_rate": sum(step["tokens"] for step in timed) / sum(seconds),
        "first_step_s": steps[0]["seconds"],
        "slowest_step_s": max(seconds),
        "reserved_gib": last.get("reserved_gib"),
        "allocated_gib": last.get("allocated_gib"),
        "late_graphs": last["graphs"] - steps[0]["graphs"],
        "mallocs": last["mallocs"] - steps[warm - 1]["mallocs"] if "mallocs" in last else None,
    }


def store(file: Path, key: dict[str, str], rows: list[dict[str, Any]]) -> None:
    """The rows take the place of that arm's earlier ones."""
    earlier = pd.read_parquet(file).to_dict("records") if file.exists() else []
    kept = [row for row in earlier if any(row[name] != key[name] for name in KEY)]
    table = pd.DataFrame(kept + [key | row for row in rows])
    if "losses" in table:  # a failed arm has none, and Arrow takes no NaN for a list
        table["losses"] = table["losses"].astype(object).where(table["losses"].notna(), None)
    partial = file.with_suffix(".partial")
    table.to_parquet(partial)
    partial.replace(file)


def fastest(runs: pd.DataFrame, case: str, *libraries: str) -> Any:
    """That run, or None."""
    found = runs[(runs["case"] == case) & runs["library"].isin(libraries) & runs["error"].isna()]
    return found.loc[found["median_rate"].idxmax()] if len(found) else None


def verdicts(runs: pd.DataFrame, case: str) -> list[str]:
    done = runs[(runs["case"] == case) & runs["error"].isna()]
    arms = {run["arm"]: run for _, run in done.iterrows()}
    best = fastest(runs, case, "trl", "liger", "unsloth")
    ratios = [
        ("ours", best, CASES[case].target),
        ("ours-held", fastest(runs, case, "liger"), 1.5),
        ("ours-zero3", arms.get("ours-fp32"), 0.9),
        ("ours-fsdp2", arms.get("ours-fp32"), 0.9),
    ]
    if case == "dpo" and best is not None and best["library"] == "unsloth":
        ratios.append(("ours", fastest(runs, case, "trl", "liger"), CASES[case].target))
    lines = []
    for arm, other, target in ratios:
        if arm in arms and other is not None:
            median, overall = (arms[arm][rate] / other[rate] for rate in list(COLUMNS)[:2])
            lines.append(
                f"{arm} is {median:.2f}x {other['arm']} by the median step, {overall:.2f}x overall "
                f"(target {target}x)"
            )
    if "ours" in arms:
        share = arms["ours"]["overall_rate"] / arms["ours"]["median_rate"]
        lines.append(f"our overall rate is {share:.0%} of the median step's (target 90%)")
    for arm, target in (("ours-cold", 60), ("ours", 15)):
        if arm in arms:
            lines.append(f"{arm} starts in {arms[arm]['first_step_s']:.1f} s (target {target} s)")
    return [f"{case}: {line}" for line in lines]


def describe_runs(runs: pd.DataFrame) -> str:
    rows, remarks = [], []
    for _, run in runs.iterrows():
        row = {"case": run["case"], "arm": run["arm"], "wall s": f"{run['wall_s']:.0f}"}
        if pd.notna(run["error"]):
            remarks.append(f"{run['case']} {run['arm']} FAILED: {run['error'][:300]}")
            continue
        for name, (title, form) in COLUMNS.items():
            row[title] = form.format(run[name]) if pd.notna(run[name]) else "-"
        rows.append(row | {"losses": " ".join(f"{loss:.3f}" for loss in run["losses"])})
        if pd.notna(run.get("not_tuned")) and run["not_tuned"] != "{}":
            remarks.append(f"{run['case']} {run['arm']} not tuned: {run['not_tuned'][:300]}")
    for case in runs["case"].unique():
        remarks += verdicts(runs, case)
    table = pd.DataFrame(rows).to_string(index=False)
    return "\n".join(["Real tokens a second, and GiB", table, *remarks])


def describe_trace(trace: dict[str, Any], seconds: float, steps: int) -> str:
    """From a Chrome trace, whose times are microseconds."""
    events = sorted(
        (event for event in trace["traceEvents"] if event.get("ph") == "X"), key=lambda e: e["ts"]
    )
    kernels = [e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    host_kinds = ("cpu_op", "user_annotation", "cuda_runtime", "cuda_driver")
    host = [event for event in events if event.get("cat") in host_kinds]
    times: dict[str, list[float]] = defaultdict(list)
    gaps, busy, latest = [], 0.0, None  # `latest` ends last of the kernels so far, on any stream
    for kernel in kernels:
        times[kernel["name"]].append(kernel["dur"])
        idle_from = _end(latest) if latest else kernel["ts"]
        if latest and kernel["ts"] > idle_from:
            gaps.append((kernel["ts"] - idle_from, latest, kernel))
        if _end(kernel) > idle_from:
            busy += _end(kernel) - max(idle_from, kernel["ts"])
            latest = kernel
    each = 1000 * steps
    short = sum(gap for gap, _, _ in gaps if gap < 200)
    lines = [
        f"A profiled step: wall {seconds * 1000 / steps:.1f} ms, GPU busy {busy / each:.1f} ms, "
        f"{len(kernels) / steps:.0f} kernels, {short / each:.1f} ms in gaps under 0.2 ms",
        "Kernels: ms and calls a step",
    ]
    for name, spans in sorted(times.items(), key=lambda item: -sum(item[1]))[:45]:
        lines.append(f"{sum(spans) / each:8.2f} {len(spans) / steps:6.0f}  {_short(name, 130)}")
    lines.append("Idle gaps: ms, at ms, the kernels around it, and the host's ops")
    for gap, before, after in sorted(gaps, key=lambda item: -item[0])[:15]:
        start, end = _end(before), after["ts"]
        during = [event for event in host if event["ts"] < end and _end(event) > start]
        ended = [event for event in host if _end(event) <= start][-1:]
        longest = sorted(during, key=lambda e: max(e["ts"], start) - min(_end(e), end))[:4]
        lines.append(
            f"{gap / 1000:8.2f} {(start - kernels[0]['ts']) / 1000:6.0f}  "
            f"{_short(before['name'])} -> {_short(after['name'])}"
        )
        parts = {"before": ended, "longest": longest, "last": during[-3:]}
        named = (f"{k}: {', '.join(_short(e['name'], 40) for e in v)}" for k, v in parts.items())
        lines.append(f"{'':17}{len(during)} ops; {'; '.join(named)}")
    return "\n".join(lines)


def _end(event: dict[str, Any]) -> float:
    return float(event["ts"] + event["dur"])


def _short(name: str, length: int = 60) -> str:
    for noise in ("void ", "at::native::", "(anonymous namespace)::", "autograd::engine::"):
        name = name.replace(noise, "")
    return name[:length]
