"""Attention beside cuDNN's and products beside cuBLAS's, in microseconds."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import command
import numpy as np
import torch
import torch.nn.functional as F
from gpu import RUNS, graphed, median_us
from side_by_side import ROUNDS, Peer, Table
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# Batch, heads, tokens, the size of a head, and whether the mask is causal.
SHAPES = [
    (1, 32, 4096, 64, True),
    (1, 32, 4096, 128, True),
    (1, 32, 4096, 128, False),
    (16, 16, 512, 64, False),
    (2, 8, 2048, 256, True),
]
# The first shape again, with scores of these standard deviations. Peaks slow our softmax.
SPREADS = [4, 16]
# The side of each square product. Neither factor is a constant.
SIDES = [2048, 4096, 8192]
FLOAT8_PRODUCT = """
task product(a: f8e4m3fn[n, n], b: f8e4m3fn[n, n], scales: f32[2]) -> out {
    out[i, j] = f16(sum[k](f32(a[i, k]) * f32(b[j, k])) * (scales[0] * scales[1]))
}
"""


class Attention(nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)


class Product(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b


def uniform(shape: list[int]) -> Tensor:
    """As `kernym bench` makes its inputs. The numbers decide the power, and so the GPU's clock."""
    return torch.empty(shape, dtype=torch.half, device="cuda").uniform_(-1, 1)


def times(module: nn.Module, inputs: dict[str, Tensor], rounds: int) -> list[list[float]]:
    """Ours in each round, and those of PyTorch's kernel in a CUDA graph."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        peer = graphed(module.eval(), list(inputs.values()))
    with tempfile.TemporaryDirectory() as folder:
        model, artifact, arrays = (Path(folder, it) for it in ("model.onnx", "artifact", "in.npz"))
        torch.onnx.export(module, tuple(inputs.values()), model, verbose=False)
        command.kernym_json("compile", model, "--target", "cuda", "-o", artifact)
        np.savez(
            arrays, allow_pickle=False, **{name: x.cpu().numpy() for name, x in inputs.items()}
        )
        return alternate([artifact, "--inputs", arrays], peer, rounds)


def float8_times(side: int, rounds: int) -> list[list[float]]:
    """Both sides add their partial sums in f32, and scale the result."""
    a, b = (uniform([side, side]).to(torch.float8_e4m3fn) for _ in range(2))
    scale = torch.tensor(0.5, device="cuda")
    peer = graphed(partial(torch._scaled_mm, out_dtype=torch.half), [a, b.T, scale, scale])
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "product.kn")
        model.write_text(FLOAT8_PRODUCT)
        return alternate([model, "--target", "cuda", f"--dim=n={side}"], peer, rounds)


def alternate(arguments: list[str | Path], peer: Peer, rounds: int) -> list[list[float]]:
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(command.kernym_json("bench", *arguments, "--runs", str(RUNS))["median_us"])
        theirs.append(median_us(peer))
    return [ours, theirs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    rounds = parser.parse_args().rounds
    title = f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}; f16"
    table = Table(title, ["cuDNN"])
    cases = [(shape, None) for shape in SHAPES] + [(SHAPES[0], spread) for spread in SPREADS]
    for (*shape, is_causal), spread in cases:
        label = "x".join(map(str, shape)) + (", causal" if is_causal else "")
        inputs = {name: uniform(shape) for name in "qkv"}
        if spread:
            label += f", spread {spread}"
            # The scores of uniform inputs have a standard deviation of a third.
            inputs["q"] *= 3 * spread
        table.add_times(label, times(Attention(bool(is_causal)), inputs, rounds))
    table.finish()
    table = Table(title, ["cuBLAS"])
    for side in SIDES:
        inputs = {name: uniform([side, side]) for name in "ab"}
        table.add_times(f"{side} cubed", times(Product(), inputs, rounds))
    table.finish()
    table = Table(title.replace("f16", "f8e4m3fn"), ["torch._scaled_mm"])
    for side in SIDES:
        table.add_times(f"{side} cubed", float8_times(side, rounds))
    table.finish()


if __name__ == "__main__":
    main()
