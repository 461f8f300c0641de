"""Times kernym beside a peer, in alternating rounds, and prints a Markdown table."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import command
import numpy as np

ROUNDS = 5
WARM_UP_SECONDS = 0.2
ROUND_SECONDS = 1.0


def median_us(run: Callable[[], object]) -> float:
    """Times single runs, as `kernym bench` does."""
    times: list[float] = []
    for duration in (WARM_UP_SECONDS, ROUND_SECONDS):
        times, first = [], time.perf_counter()
        while time.perf_counter() - first < duration:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def print_header(peers: list[str]) -> None:
    columns = ["Model", "kernym, us"]
    for peer in peers:
        columns += [f"{peer}, us", "Its time over ours"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def print_row(
    label: str,
    model: Path,
    inputs: dict[str, Any],
    options: list[str],
    peers: list[Callable[[], object]],
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "inputs.npz")
        np.savez(given, **inputs)
        rounds = []
        for _ in range(ROUNDS):
            ours = command.kernym_json("bench", model, "--inputs", given, *options)["median_us"]
            rounds.append([ours, *map(median_us, peers)])
            # A peer's threads spin for a while after its last run.
            time.sleep(0.3)
    ours, *theirs = zip(*rounds, strict=True)
    cells = [label, spread(ours)]
    for times in theirs:
        cells += [spread(times), f"{statistics.median(times) / statistics.median(ours):.2f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def spread(times: tuple[float, ...]) -> str:
    return f"{statistics.median(times):,.0f} ({min(times):,.0f} to {max(times):,.0f})"
