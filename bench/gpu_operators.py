"""Attention beside cuDNN's and products beside cuBLAS's, in microseconds."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import command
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


def times(module: nn.Module, shapes: list[list[int]], rounds: int) -> list[list[float]]:
    """Ours in each round, and those of PyTorch's kernel in a CUDA graph."""
    inputs = [uniform(shape) for shape in shapes]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        peer = graphed(module.eval(), inputs)
    with tempfile.TemporaryDirectory() as folder:
        model, artifact = Path(folder, "model.onnx"), Path(folder, "artifact")
        torch.onnx.export(module, tuple(inputs), model, verbose=False)
        command.kernym_json("compile", model, "--target", "cuda", "-o", artifact)
        return alternate([artifact], peer, rounds)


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
    for *shape, is_causal in SHAPES:
        label = "x".join(map(str, shape)) + (", causal" if is_causal else "")
        table.add_times(label, times(Attention(bool(is_causal)), [shape] * 3, rounds))
    table.finish()
    table = Table(title, ["cuBLAS"])
    for side in SIDES:
        table.add_times(f"{side} cubed", times(Product(), [[side, side]] * 2, rounds))
    table.finish()
    table = Table(title.replace("f16", "f8e4m3fn"), ["torch._scaled_mm"])
    for side in SIDES:
        table.add_times(f"{side} cubed", float8_times(side, rounds))
    table.finish()


if __name__ == "__main__":
    main()
