"""Whether two measurements differ by more than their noise. docs/answers.md has the method."""

import math
import statistics
from typing import NamedTuple

import numpy as np

from shardbench.analysis import samples
from shardbench.analysis.samples import Samples

_IQR_PER_SIGMA = 1.349  # of a normal distribution
_MIN_VALUES_FOR_QUARTILES = 7
_MAX_EXPONENT = 700  # math.exp overflows at about 710


class Ratio(NamedTuple):
    """A ratio with its confidence interval, which is 0 to infinity if a side has one sample."""

    value: float
    low: float
    high: float

    @property
    def known(self) -> bool:
        return math.isfinite(self.high)

    def beyond(self, tolerance: float = 0) -> bool:
        """Whether the whole interval lies further from 1 than the relative tolerance."""
        return self.low > 1 + tolerance or self.high < 1 / (1 + tolerance)


def ratio(top: Samples, bottom: Samples, confidence: float = 0.95) -> Ratio | None:
    """The ratio of the medians, with Welch's interval on the logarithms."""
    numerator, denominator = samples.median(top), samples.median(bottom)
    if not numerator or not denominator:
        return None
    value = numerator / denominator
    first, second = _uncertainty(top), _uncertainty(bottom)
    if first is None or second is None:
        return Ratio(value, 0, math.inf)
    variance = first[0] + second[0]
    if variance == 0:
        return Ratio(value, value, value)
    # The Welch-Satterthwaite equation.
    freedom = variance**2 / sum(own**2 / own_freedom for own, own_freedom in (first, second))
    half_width = student(confidence, freedom) * math.sqrt(variance)
    factor = math.exp(min(_MAX_EXPONENT, half_width))
    return Ratio(value, value / factor, value * factor)


def interval_of_repeating(baseline: Samples, confidence: float = 0.95) -> Ratio:
    """Where the ratio would lie if the baseline were measured again."""
    return ratio(baseline, baseline, confidence) or Ratio(1, 0, math.inf)


def _uncertainty(runs: Samples) -> tuple[float, int] | None:
    """The variance of the logarithm of the median, and its degrees of freedom.

    It comes from the spread between repeats, since the samples of one run are correlated. Without
    repeats, it comes from the spread of the run's samples. A single sample gives None.
    """
    log_runs, within_runs = [], []
    for run in runs:
        logs = [math.log(value) for value in run if value > 0]
        if logs:
            log_runs.append(logs)
        # Quartiles are better if there are enough values, since the median also ignores outliers.
        if len(logs) >= _MIN_VALUES_FOR_QUARTILES and (spread := samples.quartiles(logs)):
            within_runs.append(((spread.high - spread.low) / _IQR_PER_SIGMA) ** 2)
        elif len(logs) > 1:
            within_runs.append(statistics.variance(logs))

    repeats = len(log_runs)
    if repeats == 1:
        if not within_runs:
            return None
        return within_runs[0], len(log_runs[0]) - 1

    variance = statistics.variance(map(statistics.median, log_runs))
    if within_runs:
        # A few repeats can agree by chance, more closely than the noise of their samples allows.
        floor = statistics.mean(within_runs) / statistics.mean(map(len, log_runs))
        variance = max(variance, floor)
    return variance / repeats, repeats - 1


def student(confidence: float, freedom: float) -> float:
    """The two-sided critical value of Student's t distribution.

    With t = sqrt(freedom) tan(angle), the angle's density is a power of its cosine.
    """
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos(angles) ** (freedom - 1)
    # The trapezoid rule, without the constant factors that normalising cancels.
    mass = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(freedom) * math.tan(np.interp(confidence, mass / mass[-1], angles))
