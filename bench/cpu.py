"""kernym beside ONNX Runtime, in f32 at batch 1; and the cost of a cold compile."""

import argparse
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import command
import models
import onnxruntime
import side_by_side


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    return f"{fields['model name']} (family {fields['cpu family']}), {os.cpu_count()} cores"


def print_cold_start(model: Path) -> None:
    weights = sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*"))
    with tempfile.TemporaryDirectory() as cache:
        peak = Path(cache, "peak")
        # A child of this large process would start with its peak, so GNU time is the parent.
        timed: list[str | Path] = ["/usr/bin/time", "-f", "%M", "-o", peak]
        environment = {**os.environ, "KERNYM_CACHE_DIR": cache}
        start = time.perf_counter()
        subprocess.run(
            [*timed, command.KERNYM, "run", model], env=environment, capture_output=True, check=True
        )
        seconds, used = time.perf_counter() - start, int(peak.read_text()) * 1024
    print(f"| {model.stem} | {seconds:.2f} | {weights / 1e6:.0f} | {used / 1e6:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files from tools/models.py")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    print(f"{processor()}, {arguments.threads} threads, ONNX Runtime {onnxruntime.__version__}\n")
    side_by_side.print_header(["ONNX Runtime"])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = arguments.threads
    for model in arguments.models:
        inputs = models.inputs(model.stem)
        peer = partial(onnxruntime.InferenceSession(model, settings).run, None, inputs)
        options = ["--threads", str(arguments.threads)]
        side_by_side.print_row(model.stem, model, inputs, options, [peer])

    print("\n| Model | Cold compile and first run, s | Weights, MB | Peak memory, MB |")
    print("|---|---|---|---|")
    for model in arguments.models:
        print_cold_start(model)


if __name__ == "__main__":
    main()
