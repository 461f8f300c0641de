"""kernym beside ONNX Runtime, in f32 at batch 1."""

import argparse
import os
from functools import partial
from pathlib import Path

import models
import onnxruntime
import side_by_side


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    return f"{fields['model name']} (family {fields['cpu family']}), {os.cpu_count()} cores"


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


if __name__ == "__main__":
    main()
