"""Experiments on a board's energy counter: what reading it, opening a context and ending a load do to it."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise

from .load import Load, Pattern
from .nvml import Counter

READ_RATES_PER_S = [0, 1, 10, 40, 100]
WINDOW_S = 4.0
TAIL_S = 6.0
STEADY = Pattern(side=2048)
TINY = Pattern(side=4)
# A counter that samples part of each 100 ms tick would misjudge a load of that period, and not one of 37 ms.
PULSE_PERIODS_S = [0.037, 0.1]


def say(name: str, value: str) -> None:
    print(f"{name:42} {value}", flush=True)


def level(counter: Counter, name: str) -> None:
    mean_w = counter.mean_w(WINDOW_S)
    state = f"{counter.clock_mhz()} MHz, {counter.process_count()} processes"
    say(name, f"{mean_w:.1f} W by the counter, {counter.power_w():.1f} W by the power reading, {state}")


def ticks(counter: Counter, duration_s: float) -> list[tuple[float, float]]:
    """The length in seconds and the mean power of each step of the counter."""
    seen = [counter.next_tick()]
    while seen[-1].time_s < seen[0].time_s + duration_s:
        seen.append(counter.next_tick())
    return [(later.time_s - earlier.time_s, later.watts_since(earlier)) for earlier, later in pairwise(seen)]


def call_costs(counter: Counter) -> None:
    calls: dict[str, Callable[[], object]] = {
        "energy": counter.read_mj,
        "power": counter.power_w,
        "processes": counter.process_count,
    }
    for name, read in calls.items():
        started_s, started_cpu_s, repeats = time.perf_counter(), time.process_time(), 50
        for _ in range(repeats):
            read()
        wall_ms = (time.perf_counter() - started_s) * 1e3 / repeats
        cpu_ms = (time.process_time() - started_cpu_s) * 1e3 / repeats
        say(f"one read of {name}", f"{wall_ms:.3f} ms, of which {cpu_ms:.3f} ms on the CPU")


def read_loss(counter: Counter, name: str) -> None:
    for rate in READ_RATES_PER_S:
        mean_w, power_w = counter.mean_w(WINDOW_S, rate), counter.power_w()
        say(f"{name}, read {rate} times a second", f"{mean_w:.1f} W, {mean_w / power_w:.3f} of the power reading")


def tail(counter: Counter, name: str) -> None:
    steps_w = [watts for _, watts in ticks(counter, TAIL_S)]
    say(f"each tick {name}, W", " ".join(f"{watts:.0f}" for watts in steps_w))


def pulses(counter: Counter, load: Load) -> None:
    for period_s in PULSE_PERIODS_S:
        load.run(Pattern(STEADY.side, period_s / 2, period_s))
        time.sleep(1)
        steps_w = [watts for _, watts in ticks(counter, WINDOW_S)]
        spread = f"ticks from {min(steps_w):.0f} to {max(steps_w):.0f} W"
        power = f"{counter.power_w():.1f} W by the power reading"
        say(f"busy for half of every {period_s * 1e3:.0f} ms", f"{statistics.mean(steps_w):.1f} W, {spread}, {power}")


def main() -> None:
    counter = Counter()
    level(counter, "no context")
    say("tick", f"{statistics.median(length_s for length_s, _ in ticks(counter, 1)) * 1e3:.0f} ms")
    call_costs(counter)
    with closing(Load()) as load:
        tail(counter, "after opening a context")
        level(counter, "open and idle")
        read_loss(counter, "idle")
        load.run(TINY)
        level(counter, "4 x 4 GEMMs")
        load.run(STEADY)
        time.sleep(WINDOW_S)
        read_loss(counter, "busy")
        load.run(None)
        tail(counter, "after the load")
        level(counter, "open and idle again")
        pulses(counter, load)
    tail(counter, "after closing the context")
    level(counter, "no context again")
