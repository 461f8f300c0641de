"""The names under which each tool's profile shows the work of one MiniLM or BERT run."""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import command
import models
import onnxruntime
import torch
from zoo import Arrays


def cuda_kernels(run: Callable[[], object]) -> list[str]:
    for _ in range(3):
        run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    events = sorted(profile.events() or [], key=lambda event: event.time_range.start)
    return [e.name for e in events if e.device_type.name == "CUDA" and "Mem" not in e.name]


def onnx_runtime_nodes(model: Path, inputs: Arrays) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        settings = onnxruntime.SessionOptions()
        settings.enable_profiling, settings.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(model, settings)
        session.run(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_text())
    return [event["name"] for event in events if event["name"].endswith("_kernel_time")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a text model from tools/models.py")
    model = parser.parse_args().model
    torch.set_grad_enabled(False)
    inputs = models.inputs(model.stem)
    module, ids = models.load(model).cuda().half(), torch.from_numpy(inputs["input_ids"]).cuda()
    compiled = torch.compile(module)
    trace = command.kernym_json("trace", model, "--target", "cuda", "--precision", "f16")
    for tool, names in {
        "kernym": trace["launched"],
        "PyTorch, eager": cuda_kernels(lambda: module(ids)),
        "torch.compile": cuda_kernels(lambda: compiled(ids)),
        "ONNX Runtime's own profile, on the CPU": onnx_runtime_nodes(model, inputs),
    }.items():
        own = sum(count == 1 for count in Counter(names).values())
        print(f"{tool}: {len(names)} launches, {own} with a name of their own. The last are:")
        print(*(f"  {name[:120]}" for name in names[-12:]), sep="\n")


if __name__ == "__main__":
    main()
