"""One-sided confidence bounds on a mean over rows."""

import math
from statistics import NormalDist

STDERR = "_stderr"  # ends the name of a metric's standard error
ROWS = "rows"  # the metric that says how many rows were measured


def lower_bound(value: float, stderr: float, rows: int, confidence: float) -> float:
    return value + _reach(value, stderr, rows, -NormalDist().inv_cdf(confidence))


def upper_bound(value: float, stderr: float, rows: int, confidence: float) -> float:
    return value + _reach(value, stderr, rows, NormalDist().inv_cdf(confidence))


def most_provable(rows: int, confidence: float) -> float:
    """The lower bound of a share that is 1 on every row."""
    return lower_bound(1, 0, rows, confidence)


def rows_to_prove(share: float, confidence: float) -> int:
    """The fewest for which `most_provable` reaches a share below 1."""
    return math.ceil(NormalDist().inv_cdf(confidence) ** 2 * share / (1 - share))


def _reach(value: float, stderr: float, rows: int, z: float) -> float:
    """From the value to its bound: Wilson's where each row is 0 or 1, and else Student's."""
    # Only rows of 0 and 1 have so much variance for their mean.
    if 0 <= value <= 1 and math.isclose(stderr * stderr * (rows - 1), value * (1 - value), abs_tol=1e-12):
        spread = z * math.sqrt(value * (1 - value) / rows + (z / rows) ** 2 / 4)
        return (value + z**2 / (2 * rows) + spread) / (1 + z**2 / rows) - value
    return _student(z, rows - 1) * stderr


def _student(z: float, freedom: int) -> float:
    """The quantile of Student's t that matches the normal quantile `z`, by Fisher's series."""
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))
