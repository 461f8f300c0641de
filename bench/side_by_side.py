"""Times kernym beside its peers, in alternating rounds, for a Markdown table and a chart."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import command
import numpy as np

ROUNDS = 5
WARM_UP_SECONDS = 0.2
ROUND_SECONDS = 1.0
# A peer's threads spin for a while after its last run.
REST_SECONDS = 0.3

Peer = Callable[[], object]


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    cores = len(os.sched_getaffinity(0))
    return f"{fields['model name']} (family {fields['cpu family']}), {cores} cores"


def median_us(run: Peer, seconds: float = ROUND_SECONDS) -> float:
    """Times single runs, as `kernym bench` does."""
    times: list[float] = []
    for duration in (min(WARM_UP_SECONDS, seconds), seconds):
        times, first = [], time.perf_counter()
        while time.perf_counter() - first < duration:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    time.sleep(REST_SECONDS)
    return statistics.median(times) * 1e6


def take_turns(
    model: Path,
    inputs: dict[str, Any],
    variants: Sequence[Sequence[str]],
    peers: Sequence[Peer],
    rounds: int,
) -> list[Sequence[float]]:
    """Each round's time, for kernym with each variant of its options, then for each peer."""
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "inputs.npz")
        np.savez(given, **inputs)
        times = []
        for _ in range(rounds):
            ours = [command.kernym_json("bench", model, "--inputs", given, *v) for v in variants]
            times.append([*(timed["median_us"] for timed in ours), *map(median_us, peers)])
    return list(zip(*times, strict=True))


def spread(values: Sequence[float], digits: int = 0) -> str:
    middle, least, most = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({least} to {most})"


def print_cells(cells: Sequence[str], is_header: bool = False) -> None:
    rule = f"\n|{'---|' * len(cells)}" if is_header else ""
    print(f"| {' | '.join(cells)} |{rule}", flush=True)


@dataclass(frozen=True)
class Row:
    label: str
    # For each round, the time of the peer that is fastest overall, over ours.
    ratios: list[float]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


class Table:
    """Prints each row as it is added. `title` names the hardware and the versions."""

    def __init__(self, title: str, peers: Sequence[str]) -> None:
        self.title = title
        self.rows: list[Row] = []
        self.measure = f"{'The fastest peer' if len(peers) > 1 else peers[0]}'s time over ours"
        print(f"{title}\n")
        times = [f"{name}, us" for name in ("kernym", *peers)]
        print_cells(["Model", *times, self.measure], is_header=True)

    def add_times(self, label: str, times: Sequence[Sequence[float]]) -> None:
        """Takes each round's time, for kernym and then for each peer."""
        ours, *theirs = times
        fastest = min(theirs, key=statistics.median)
        row = Row(label, [peer / mine for peer, mine in zip(fastest, ours, strict=True)])
        self.rows.append(row)
        print_cells([label, spread(ours), *map(spread, theirs), spread(row.ratios, 2)])

    def finish(self, chart: Path | None = None) -> None:
        ratios = [row.ratio for row in self.rows]
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean {mean:.2f}, lowest {min(ratios):.2f}.\n", flush=True)
        if chart:
            self.draw(chart, mean)

    def draw(self, chart: Path, mean: float) -> None:
        """A bar for each model, with whiskers from its worst round to its best."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7.5, 1.3 + 0.35 * len(self.rows)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            [row.label for row in self.rows],
            [row.ratio for row in self.rows],
            xerr=np.transpose(
                [abs(np.percentile(r.ratios, [0, 100]) - r.ratio) for r in self.rows]
            ),
            color=["#2b7a78" if row.ratio >= 1 else "#b5533c" for row in self.rows],
        )
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel(f"{self.measure}; geometric mean {mean:.2f}")
        figure.suptitle(self.title, fontsize=8, wrap=True)
        chart.parent.mkdir(parents=True, exist_ok=True)
        # The same figures give the same file, and its text stays text.
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kernym"}):
            figure.savefig(chart, metadata={"Date": None})
