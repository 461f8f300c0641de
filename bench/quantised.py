"""Quantised models on the CPU, beside ONNX Runtime on the same file. It needs the wheel.

The decoders are SmolLM2-135M-Instruct from onnxruntime-genai's model builder. The image models have
random weights, and are quantised to QDQ form by ONNX Runtime.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import command
import kernym
import models
import numpy as np
import onnxruntime
from onnxruntime import quantization
from side_by_side import ROUNDS, Peer, Table, median_us, print_cells, processor
from zoo import Arrays

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, CAPACITY = 128, 512
PRECISIONS, IMAGE_MODELS = ["int4", "int8"], ["resnet50", "mobilenetv2"]
TEXT = """The river rises in the hills to the north, and runs for two hundred miles through farms
and forests before it reaches the sea. In spring the snow melts, and the water can climb ten feet
in a week. The towns along its banks have learned to build on high ground, and to keep their boats
ready. In summer it is slow and warm, and children swim below the old stone bridge."""


def decoder(folder: Path, precision: str) -> Path:
    """`precision` is `int4`, `int8` or `fp32`."""
    from huggingface_hub import snapshot_download

    path = folder / f"smollm2-{precision}" / "model.onnx"
    if not path.exists():
        package = find_spec("onnxruntime_genai")
        if package is None or package.origin is None:
            sys.exit("onnxruntime-genai is missing; see bench/requirements.txt")
        builder = Path(package.origin).with_name("models") / "builder.py"
        places = ["-i", snapshot_download(DECODER), "-o", path.parent, "-c", folder / "builder"]
        words = [sys.executable, builder, "-p", precision, "-e", "cpu", *places]
        subprocess.run(list(map(str, words)), check=True, capture_output=True)
    return path


def in_qdq_form(folder: Path, name: str) -> Path:
    class Samples(quantization.CalibrationDataReader):
        batches = iter([models.inputs(name, batch=2)])

        def get_next(self) -> Arrays | None:
            return next(self.batches, None)

    path, whole = folder / f"{name}-qdq.onnx", folder / f"{name}-legacy.onnx"
    if not path.exists():
        models.export(whole.stem, whole, pretrained=False)
        # ONNX Runtime is fastest on x86 with unsigned activations and signed weights.
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            whole, path, Samples(), per_channel=True, activation_type=unsigned
        )
    return path


def session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, settings)


def decoder_inputs(peer: onnxruntime.InferenceSession, ids: Any, past: int) -> Arrays:
    random, ids = np.random.default_rng(0), np.array([ids])
    caches = (it for it in peer.get_inputs() if it.name.startswith("past"))
    shapes = {it.name: (1, it.shape[1], past, 64) for it in caches}
    inputs = {"input_ids": ids, "attention_mask": np.ones((1, past + ids.shape[1]), np.int64)}
    return inputs | {name: random.standard_normal(it, np.float32) for name, it in shapes.items()}


def our_step(path: Path, options: dict[str, Any], ids: Any, past: int) -> Peer:
    """Steps on `ids`. As in a real run, no two steps in a row after a past have the same length."""
    ours = kernym.Decoder(path, CAPACITY, **options)
    ours.step(input_ids=[list(range(past + 1))], attention_mask=np.ones((1, past + 1), np.int64))
    lengths = [past, past + 1] if past else [0]
    masks = itertools.cycle([np.ones((1, n + ids.shape[1]), np.int64) for n in lengths])

    def step() -> object:
        mask = next(masks)
        ours.truncate(mask.shape[1] - ids.shape[1])
        return ours.step(input_ids=ids, attention_mask=mask)

    return step


def in_place(peer: onnxruntime.InferenceSession, inputs: Arrays) -> Peer:
    """Runs as onnxruntime-genai does, with one buffer for each past and its present."""
    binding, added = peer.io_binding(), inputs["input_ids"].shape[1]
    binding.bind_output("logits")
    for name, array in inputs.items():
        if name.startswith("past"):
            array = np.pad(array, [(0, 0), (0, 0), (0, added), (0, 0)])
        value = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        binding.bind_ortvalue_input(name, value)
        if name.startswith("past"):
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)
        KEPT.append(value)
    return partial(peer.run_with_iobinding, binding)


# A binding does not keep its arrays alive.
KEPT: list[object] = []


def cases(
    folder: Path, names: list[str], options: dict[str, Any]
) -> Iterator[tuple[str, Peer, Peer]]:
    for precision in (it for it in names if it in PRECISIONS):
        path = decoder(folder, precision)
        peer = session(path, options["threads"])
        for work, new, past in (("a step", 1, TOKENS), ("a prompt", TOKENS, 0)):
            inputs = decoder_inputs(peer, range(1000, 1000 + new), past)
            yield (
                f"SmolLM2 in {precision}, {work}",
                our_step(path, options, inputs["input_ids"], past),
                in_place(peer, inputs),
            )
    for name in (it for it in names if it in IMAGE_MODELS):
        path, inputs = in_qdq_form(folder, name), models.inputs(name)
        shapes = {key: array.shape for key, array in inputs.items()}
        ours, peer = (
            kernym.compile(path, shape=shapes, **options),
            session(path, options["threads"]),
        )
        yield f"{name} in QDQ form", partial(ours, inputs), partial(peer.run, None, inputs)


def speed(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    table = Table(f"{processor()}; ONNX Runtime {onnxruntime.__version__}", ["ONNX Runtime"])
    for label, *runs in cases(arguments.folder, arguments.models, options):
        runs[0]()
        rounds = [[median_us(run) for run in runs] for _ in range(arguments.rounds)]
        table.add_times(label, list(zip(*rounds, strict=True)))
    table.finish()


def accuracy(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    from transformers import AutoTokenizer

    whole = session(decoder(arguments.folder, "fp32"), options["threads"])
    inputs = decoder_inputs(whole, AutoTokenizer.from_pretrained(DECODER).encode(TEXT), 0)
    exact = whole.run(["logits"], inputs)[0]
    columns = ["kernym", "ONNX Runtime", "`--precision f32`", "`--quantize`, on the f32 file"]
    print_cells(["Relative error of the logits", *columns], is_header=True)
    for precision in PRECISIONS:
        path, floats = decoder(arguments.folder, precision), decoder(arguments.folder, "fp32")
        logits = [
            kernym.compile(path, **options)(inputs)[0],
            session(path, options["threads"]).run(["logits"], inputs)[0],
            kernym.compile(path, precision="f32", **options)(inputs)[0],
            kernym.compile(floats, quantize=precision, **options)(inputs)[0],
        ]
        errors = [np.linalg.norm(it - exact) / np.linalg.norm(exact) for it in logits]
        print_cells([f"SmolLM2 in {precision}", *(f"{error:.4f}" for error in errors)])


# In a process of its own, whose peak is its own.
FOOTPRINT = """
import json, re, sys, time, kernym
path, options, capacity, tokens = json.loads(sys.argv[1])
start = time.perf_counter()
decoder = kernym.Decoder(path, capacity, **options)
seconds = time.perf_counter() - start
for new in [tokens] + [1] * (capacity - tokens):
    decoder.step(input_ids=[[1] * new], attention_mask=[[1] * (decoder.length + new)])
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def footprint(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    """Fills the cache in two processes, of which the first compiles and the second only loads."""
    columns = ["File, MB", "Compiling, s", "Peak, MB", "Loading, s", "Peak, MB"]
    print_cells(["Model", *columns], is_header=True)
    for precision in PRECISIONS:
        path = decoder(arguments.folder, precision)
        size = sum(file.stat().st_size for file in path.parent.glob("model.onnx*"))
        given = json.dumps([str(path), options, CAPACITY, TOKENS])
        cells = [f"SmolLM2 in {precision}", f"{size / 1e6:.0f}"]
        with tempfile.TemporaryDirectory() as cache:
            program = ["env", f"KERNYM_CACHE_DIR={cache}", sys.executable, "-c", FOOTPRINT, given]
            for _ in range(2):
                seconds, kilobytes = map(float, command.output_of(*program).split())
                cells += [f"{seconds:.1f}", f"{kilobytes * 1024 / 1e6:.0f}"]
        print_cells(cells)


ROWS: dict[str, Callable[..., None]] = {
    "speed": speed,
    "accuracy": accuracy,
    "footprint": footprint,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    names = PRECISIONS + IMAGE_MODELS
    parser.add_argument("--models", nargs="+", choices=names, default=names, help="for `speed`")
    parser.add_argument("--folder", type=Path, default=Path("models"), help="where files are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--isa", help="for kernym alone")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    options = {"threads": arguments.threads} | ({"isa": arguments.isa} if arguments.isa else {})
    for row in arguments.rows:
        ROWS[row](arguments, options)


if __name__ == "__main__":
    main()
