"""Transformers in plain PyTorch, written for speed, with random weights.

Each has one product for query, key and value, and attention that reaches PyTorch's fused kernels.
The same arithmetic in the `transformers` package is a slower peer, even under torch.compile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Takes a layer's new keys and values, and gives all those that its queries attend to.
Cache = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, norm_first: bool) -> None:
        super().__init__()
        self.heads, self.norm_first = heads, norm_first
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))

    def forward(self, x: Tensor) -> Tensor:
        if self.norm_first:
            x = x + self.attend(self.attention_norm(x))
            return x + self.mlp(self.mlp_norm(x))
        x = self.attention_norm(x + self.attend(x))
        return self.mlp_norm(x + self.mlp(x))


class Bert(nn.Module):
    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(30522, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.Sequential(*(EncoderLayer(width, heads, False) for _ in range(layers)))

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.norm(self.words(ids) + self.positions.weight[: ids.shape[1]]))


class Vit(nn.Module):
    """For images of 224 x 224, in patches of 16 x 16."""

    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.first = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(197, width))
        self.layers = nn.Sequential(*(EncoderLayer(width, heads, True) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.expand(len(images), -1, -1), patches], 1) + self.positions
        return self.head(self.norm(self.layers(x)[:, 0]))


class WhisperEncoder(nn.Module):
    """For 30 seconds of sound, as 3,000 frames of 80 mel bins."""

    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv1d(80, width, 3, 1, 1), nn.Conv1d(width, width, 3, 2, 1)
        self.positions = nn.Parameter(torch.randn(1500, width))
        self.layers = nn.Sequential(*(EncoderLayer(width, heads, True) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, mel: Tensor) -> Tensor:
        x = F.gelu(self.conv2(F.gelu(self.conv1(mel)))).transpose(1, 2) + self.positions
        return self.norm(self.layers(x.contiguous()))


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class DitLayer(EncoderLayer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, True)
        del self.attention_norm, self.mlp_norm
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:  # type: ignore[override]
        parts = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        x = x + parts[2] * self.attend(modulate(x, *parts[:2]))
        return x + parts[5] * self.mlp(modulate(x, *parts[3:5]))


class Dit(nn.Module):
    """One denoising step on latents of 4 x 32 x 32, in patches of 2 x 2."""

    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(4, width, 2, 2)
        self.positions = nn.Parameter(torch.randn(256, width))
        self.steps, self.labels = nn.Embedding(1000, width), nn.Embedding(1001, width)
        self.layers = nn.ModuleList(DitLayer(width, heads) for _ in range(layers))
        self.modulation, self.head = nn.Linear(width, 2 * width), nn.Linear(width, 32)

    def forward(self, latents: Tensor, step: Tensor, label: Tensor) -> Tensor:
        x = self.patches(latents).flatten(2).transpose(1, 2) + self.positions
        condition = self.steps(step) + self.labels(label)
        for layer in self.layers:
            x = layer(x, condition)
        return self.head(modulate(x, *self.modulation(F.silu(condition))[:, None].chunk(2, -1)))


@dataclass(frozen=True)
class DecoderSize:
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int

    @property
    def head(self) -> int:
        return self.width // self.heads


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


class DecoderLayer(nn.Module):
    def __init__(self, size: DecoderSize) -> None:
        super().__init__()
        self.head, self.heads = size.head, [size.heads, size.kv_heads, size.kv_heads]
        self.attention_norm = nn.RMSNorm(size.width, 1e-5)
        self.mlp_norm = nn.RMSNorm(size.width, 1e-5)
        self.qkv = nn.Linear(size.width, sum(self.heads) * size.head, bias=False)
        self.out = nn.Linear(size.width, size.width, bias=False)
        self.gate_up = nn.Linear(size.width, 2 * size.hidden, bias=False)
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache | None, mask: Tensor | None
    ) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head)).transpose(1, 2)
        q, k, v = heads.split(self.heads, 1)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if cache:
            k, v = cache(k, v)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=not cache, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    """A Llama. It takes a whole prompt to the last token's logits."""

    cos: Tensor
    sin: Tensor

    def __init__(self, size: DecoderSize, context: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.vocabulary, size.width)
        self.layers = nn.ModuleList(DecoderLayer(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width, 1e-5)
        self.lm_head = nn.Linear(size.width, size.vocabulary, bias=False)
        rates = 500_000 ** -(torch.arange(0, size.head, 2) / size.head)
        angles = torch.outer(torch.arange(context).float(), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def logits(
        self,
        ids: Tensor,
        positions: Tensor,
        cache: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        x, cos, sin = self.embed(ids), self.cos[positions], self.sin[positions]
        for number, layer in enumerate(self.layers):
            x = layer(x, cos, sin, cache and partial(cache, number), mask)
        return self.lm_head(self.norm(x[:, -1]))

    def forward(self, ids: Tensor) -> Tensor:
        return self.logits(ids, torch.arange(ids.shape[1], device=ids.device))


class StepInPlace(nn.Module):
    """One token, as serving code takes it: the cache is written in place."""

    def __init__(self, model: Decoder, caches: list[Tensor]) -> None:
        super().__init__()
        self.model = model
        for number, cache in enumerate(caches):
            self.register_buffer(f"cache{number}", cache)

    def forward(self, ids: Tensor, position: Tensor) -> Tensor:
        def write(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = (getattr(self, f"cache{2 * layer + part}") for part in (0, 1))
            return keys.index_copy_(2, position, k), values.index_copy_(2, position, v)

        seen = torch.arange(len(self.model.cos), device=ids.device) <= position[:, None]
        return self.model.logits(ids, position, write, seen)


class CachedDecoder(nn.Module):
    """Any number of tokens after any past, with the inputs that published ONNX files have."""

    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, past: list[Tensor]
    ) -> tuple[Tensor, ...]:
        present: list[Tensor] = []

        def extend(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = past[2 * layer : 2 * layer + 2]
            present.extend([torch.cat([keys, k], 2), torch.cat([values, v], 2)])
            return present[-2], present[-1]

        rows = positions[:, None]
        seen = (torch.arange(mask.shape[1]) <= rows[..., None]) & mask[:, None, None].bool()
        return self.model.logits(ids, rows, extend, seen), *present
