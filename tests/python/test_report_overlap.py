"""In the real run kernels start early, and a report charges each only its own work."""

import random

import pytest
from reports import host_event, kernym, report, totals, write_events


def run(names, stream=7, lead=6):
    """Kernels that work for 10, 20 and 30 us in turn, each starting `lead` us before it can."""
    events, ready = [], 0
    for position, name in enumerate(names):
        start, end = ready - lead * (position > 0), ready + 10 * (1 + position)
        events.append(host_event(name, start, end - start, "kernel", stream=stream))
        ready = end
    return events


OURS = [f"{layer}_compute_x" for layer in "abc"]


@pytest.mark.parametrize("seed", range(3))
def test_overlap_is_taken_out_in_any_order_and_only_within_a_stream(seed, tmp_path):
    events = run(OURS) + run(OURS, stream=8)
    random.Random(seed).shuffle(events)
    read = report(path := write_events(tmp_path / "run.json", events))
    assert totals(read) == dict(zip(OURS, [(2, 20), (2, 40), (2, 60)], strict=True))
    assert read["is_real_run"] is True and "the real run" in kernym("report", path).stdout


def test_a_serial_run_says_so_even_if_its_file_is_out_of_order(tmp_path):
    read = report(path := write_events(tmp_path / "run.json", run(OURS, lead=0)[::-1]))
    assert read["total_us"] == 60 and read["is_real_run"] is False
    assert "a serial run" in kernym("report", path).stdout


def test_other_peoples_kernels_keep_the_profilers_times(tmp_path):
    read = report(write_events(tmp_path / "run.json", run(["gemm", "relu", "norm"])))
    assert read["total_us"] == 72 and read["is_real_run"] is None
