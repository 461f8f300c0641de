"""What the tests of `report`, `diff` and `profile` share."""

import json
import os
import subprocess

import command

PROFILES = command.ROOT / "tests" / "profiles"
TINY = command.ROOT / "examples" / "tiny_encoder.onnx"


def kernym(*arguments, status=0, env=None, **options):
    """Runs the command, and fails with all that it said unless it exits with `status`."""
    env = {**os.environ, "COLUMNS": "", **(env or {})}
    words = [command.KERNYM, *map(str, arguments)]
    result = subprocess.run(words, capture_output=True, text=True, env=env, **options)
    assert result.returncode == status, f"{words}\n{result.stdout}\n{result.stderr}"
    return result


def report(*arguments, **options):
    return json.loads(kernym("report", *arguments, "--json", **options).stdout)


def totals(report):
    return {kernel["symbol"]: (kernel["count"], kernel["total_us"]) for kernel in report["kernels"]}


def refusal(*arguments, **options):
    result = kernym(*arguments, status=2, **options)
    assert result.stdout == ""
    return result.stderr


def write_trace(path, runs, on_cpu=False, **header):
    """A Kineto trace of `runs`, each of which maps kernels to their microseconds."""
    events, clock = [], 0
    for run in runs:
        for name, time in run.items():
            event = {"ph": "X", "cat": "kernel", "name": name, "ts": clock, "dur": time}
            args = {"duration_ns": round(time * 1000)} if on_cpu else {"stream": 7}
            events.append({**event, "pid": 0, "tid": 7, "args": args})
            clock += time
    path.write_text(json.dumps({**header, "traceEvents": events}))
    return path


def manifest_of(folder, *options, model=TINY):
    kernym("compile", model, *options, "-o", folder)
    return json.loads((folder / "manifest.json").read_text())


def launch_events(manifest):
    """One run of a CUDA artifact, as another profiler would see it."""

    def event(position, kernel):
        launch = kernel["launch"]["cuda"]
        args = {"grid": [launch["blocks"], 1, 1], "block": [launch["threads"], 1, 1]}
        args["shared memory"] = launch["shared_bytes"]
        times = {"ts": 100 * position, "dur": 2 + position}
        return {"ph": "X", "cat": "kernel", "name": kernel["symbol"], **times, "args": args}

    return [event(*each) for each in enumerate(manifest["kernels"])]
