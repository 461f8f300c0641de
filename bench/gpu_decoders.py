"""How near a decoder's step on the GPU comes to the limit of its memory.

A step must read every product's weights and the whole cache. Those bytes over its time are compared
with the bandwidth of a large copy, which counts the bytes that it reads and that it writes.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from gpu_cases import DECODER_1B
from gpu_decoder_files import Step
from plain_models import DecoderSize
from side_by_side import print_cells

DECODER_8B = DecoderSize(32, 4096, 32, 8, 14336, 128256)
CONTEXT = 1024
CASES = {
    "1b-f16": Step(DECODER_1B, 1, CONTEXT),
    "8b-f16": Step(DECODER_8B, 1, CONTEXT),
    "8b-int4": Step(DECODER_8B, 1, CONTEXT, bits=4),
}
COPY_BYTES = 1 << 31


def copy_bytes_per_us() -> float:
    source = torch.randint(256, (COPY_BYTES,), dtype=torch.uint8, device="cuda")
    target, times = torch.empty_like(source), []
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return 2 * COPY_BYTES / statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    limit = copy_bytes_per_us()
    print(f"{torch.cuda.get_device_name()}; a copy moves {limit / 1e6:.2f} TB/s\n")
    print_cells(["Model", "A step, us", "GB read", "TB/s", "Share of a copy's"], is_header=True)
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            read, time = CASES[name].write(path), CASES[name].median_us(path)
        rate = read / time
        cells = [f"{time:,.0f}", f"{read / 1e9:.2f}", f"{rate / 1e6:.2f}", f"{rate / limit:.0%}"]
        print_cells([name, *cells])


if __name__ == "__main__":
    main()
