"""What `shardbench search` prints."""

from collections.abc import Iterator
from typing import Any

from shardbench.advice import listing, search_experiment
from shardbench.advice.forecast import Forecast
from shardbench.advice.search import USUAL_HOST_BYTES, Answer, Candidate
from shardbench.analysis.labels import counted, number, size
from shardbench.specs import costs
from shardbench.specs.architectures import model_label
from shardbench.specs.memory import GIB
from shardbench.system import text_table

STUDY = "layouts"
_ENDS = ("", "_low", "_high")


class Costs:
    """Turns step times into the time and the price of a whole training."""

    def __init__(
        self, answer: Answer, forecast: Forecast, tokens: int | None, gpu_hour_price: float | None
    ) -> None:
        self.tokens, self.gpu_hour_price = tokens, gpu_hour_price
        self._forecast, self._fastest = forecast, answer.candidates[0].predicted

    def of(self, candidate: Candidate) -> dict[str, Any]:
        """Each figure with both ends of its interval, and None for what is unknown."""
        settings = candidate.run.settings
        flops, peak = costs.flops_of(settings), self._forecast.peak_flops(settings)
        times = {end: candidate.predicted[f"predicted_step_seconds{end}"] for end in _ENDS}
        found: dict[str, Any] = {"tokens": self.tokens}
        # The low end of a speed is that of the longest step.
        for end, other_end in zip(_ENDS, ("", "_high", "_low"), strict=True):
            speed = mfu = hours = gpu_hours = cost = None
            if times[other_end]:
                speed = settings.tokens_per_step / times[other_end]
            if speed and flops and peak:
                mfu = costs.utilisation(flops, speed, settings.ranks, peak)
            if times[end] and self.tokens:
                steps = -(-self.tokens // settings.tokens_per_step)
                hours = steps * times[end] / 3600
                gpu_hours = hours * settings.ranks
                cost = self.gpu_hour_price and self.gpu_hour_price * gpu_hours
            found |= {
                f"predicted_tokens_per_second{end}": speed,
                f"predicted_mfu{end}": mfu,
                f"predicted_days{end}": hours and hours / 24,
                f"predicted_gpu_hours{end}": gpu_hours,
                f"predicted_cost{end}": cost,
            }
        longest = self._fastest["predicted_step_seconds_high"]
        found["may_be_fastest"] = times["_low"] <= longest if times["_low"] and longest else None
        return found


def entries(answer: Answer, forecast: Forecast, totals: Costs) -> list[listing.PlannedRun]:
    """For `--json`."""
    return [
        listing.entry_of(candidate.run, STUDY, forecast, candidate.predicted) | totals.of(candidate)
        for candidate in answer.candidates
    ]


def text(answer: Answer, best: list[Candidate], forecast: Forecast, totals: Costs) -> Iterator[str]:
    settings = best[0].run.settings
    machine = forecast.machine(settings)
    hardware = "; ".join(forecast.machine_names) or machine.device
    yield (
        f"{model_label(settings.model)} in {settings.precision}, {settings.global_batch:,} samples "
        f"of {settings.seq_len:,} tokens a step, on {settings.nodes} x {settings.ranks_per_node} "
        f"of {hardware}\n"
    )
    rows = [candidate.predicted | totals.of(candidate) for candidate in best]
    shows_host = machine.device == "cpu" or any(candidate.offloads for candidate in best)
    columns = [  # heading, key, unit, and whether its interval is shown
        ("GPU GiB", "device_bytes", GIB, False),
        *[("node GiB", "host_bytes", GIB / settings.ranks_per_node, False)] * shows_host,
        ("step s", "step_seconds", 1, True),
        ("tokens/s", "tokens_per_second", 1, False),
        ("MFU %", "mfu", 0.01, False),
        ("days", "days", 1, True),
        ("GPU-hours", "gpu_hours", 1, False),
        ("cost", "cost", 1, True),
    ]
    table = [["", *map(str, range(1, len(best) + 1))]]
    for heading, key, unit, has_interval in columns:
        if any(row[f"predicted_{key}"] is not None for row in rows):
            table.append([heading, *(_cell(row, key, unit, has_interval) for row in rows)])
    yield from text_table.lines(list(zip(*table, strict=True)))
    yield ""
    for place, candidate in enumerate(best, 1):
        yield f"  {place}  {search_experiment.as_line(candidate.choices)}"
    yield ""

    yield (
        f"These are the best that differ of the {counted(len(answer.candidates), 'configuration')} "
        "that fit. --json lists all."
    )
    if inexact := len(answer.dropped.inexact):
        yield f"Left out: {inexact:,} that change the mathematics (see --inexact)."
    if (alike := [n for n, row in enumerate(rows, 1) if row["may_be_fastest"]])[1:]:
        listed = f"{', '.join(map(str, alike[:-1]))} and {alike[-1]}"
        yield f"{listed} cannot be told apart, since their intervals overlap."
    if shows_host and not machine.host_bytes:
        yield (
            f"A node is taken to have {size(USUAL_HOST_BYTES)} for each GPU. Give its own as "
            "`cluster.host_memory`."
        )
    if not totals.tokens:
        yield "--tokens 100B adds the days and the cost of a training."
    else:
        price = "A cost needs `cluster.gpu_hour_price`."
        if totals.gpu_hour_price is not None:
            price = f"A GPU-hour costs {totals.gpu_hour_price:g}."
        yield f"Days are for {totals.tokens:,} tokens, without saves and failures. {price}"


def _cell(row: dict[str, Any], key: str, unit: float, has_interval: bool) -> str:
    value, low, high = (row.get(f"predicted_{key}{end}") for end in _ENDS)
    if value is None:
        return "-"
    if not has_interval or low is None or high is None:
        return _rounded(value / unit)
    return f"{_rounded(value / unit)} ({_rounded(low / unit)} to {_rounded(high / unit)})"


def _rounded(value: float) -> str:
    """To three digits. More would claim a precision that no prediction has."""
    return number(float(f"{value:.3g}"))
