"""Sets the joules that joulemux bills to a GPU beside those that its counter saw."""

import time
from dataclasses import dataclass
from typing import Any

from .nvml import Counter
from .product import Service

# The counter lags behind the work, and the board takes a moment to come to rest.
SETTLE_S = 1.0


@dataclass(frozen=True)
class Comparison:
    """Joules above idle, over one window of jobs."""

    billed_j: float
    uncertainty_j: float
    counted_j: float
    methods: frozenset[str]


def compare(service: Service, job: dict[str, Any], window_s: float, rest_s: float) -> Comparison:
    """Repeats the job for `window_s`, and at least once. Idle power is read in the second half of `rest_s`."""
    counter = Counter()
    time.sleep(rest_s / 2)
    idle_w = counter.mean_w(rest_s / 2)
    start = counter.next_tick()

    parts: list[Any] = []
    while not parts or time.monotonic() < start.time_s + window_s:
        parts += [part for part in service.post("/v1/jobs", job)["energy"]["parts"] if part["domain"] != "host"]
    time.sleep(SETTLE_S)
    end = counter.next_tick()

    counted_j = end.joules - start.joules - idle_w * (end.time_s - start.time_s)
    if counted_j <= 0:
        raise RuntimeError(f"the counter saw nothing above the idle {idle_w:.0f} W")
    billed_j, uncertainty_j = (sum(part[key] for part in parts) / 1e6 for key in ("above_idle_uj", "uncertainty_uj"))
    return Comparison(billed_j, uncertainty_j, counted_j, frozenset(part["method"] for part in parts))
