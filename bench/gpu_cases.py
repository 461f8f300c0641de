"""The work that bench/gpu.py times. Each case is a PyTorch module with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from gpu_decoder_files import Step
from plain_models import Bert, Decoder, DecoderSize, Dit, StepInPlace, Vit, WhisperEncoder
from torch import Tensor, nn

DECODER_135M = DecoderSize(30, 576, 9, 3, 1536, 49152)
DECODER_1B = DecoderSize(16, 2048, 32, 8, 8192, 128256)

# A module and its arguments.
Call = tuple[nn.Module, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Work:
    call: Call
    # kernym gets the export of `call`, unless it is this step of a decoder.
    step: Step | None = None


def token_ids(batch: int, length: int) -> Tensor:
    return torch.randint(1000, 2000, (batch, length))


def bert(layers: int, width: int, heads: int, batch: int, length: int) -> Work:
    return Work((Bert(layers, width, heads), (token_ids(batch, length),)))


def vision(build: Callable[[], nn.Module], batch: int) -> Work:
    return Work((build(), (torch.randn(batch, 3, 224, 224),)))


def from_timm(name: str, batch: int) -> Work:
    import timm

    return vision(partial(timm.create_model, name), batch)


def whisper(layers: int, width: int, heads: int, batch: int) -> Work:
    return Work((WhisperEncoder(layers, width, heads), (torch.randn(batch, 80, 3000),)))


def dit(layers: int, width: int, heads: int, batch: int) -> Work:
    steps, labels = torch.randint(1000, (batch,)), torch.randint(1000, (batch,))
    return Work((Dit(layers, width, heads), (torch.randn(batch, 4, 32, 32), steps, labels)))


def prompt(size: DecoderSize, length: int) -> Work:
    return Work((Decoder(size, length).half(), (token_ids(1, length),)))


def step(size: DecoderSize, batch: int, context: int) -> Work:
    # Drawing a billion random weights is slow on the CPU.
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = Decoder(size, context).half()
        shape = (batch, size.kv_heads, context, size.head)
        caches = [torch.randn(shape).half() for _ in range(2 * size.layers)]
    token = (token_ids(batch, 1), torch.tensor([context - 1]))
    return Work((StepInPlace(model, caches), token), Step(size, batch, context))


# Each name ends with the batch size, and for text with the length.
CASES: dict[str, Callable[[], Work]] = {
    "minilm-1x128": partial(bert, 6, 384, 12, 1, 128),
    "bert-base-1x128": partial(bert, 12, 768, 12, 1, 128),
    "bert-base-32x128": partial(bert, 12, 768, 12, 32, 128),
    "bert-large-16x512": partial(bert, 24, 1024, 16, 16, 512),
    "vit-base-1": partial(vision, partial(Vit, 12, 768, 12), 1),
    "vit-large-32": partial(vision, partial(Vit, 24, 1024, 16), 32),
    "resnet50-1": partial(from_timm, "resnet50", 1),
    "resnet50-32": partial(from_timm, "resnet50", 32),
    "swin-t-16": partial(from_timm, "swin_tiny_patch4_window7_224", 16),
    "convnext-t-16": partial(from_timm, "convnext_tiny", 16),
    "whisper-small-encoder-4": partial(whisper, 12, 768, 12, 4),
    "dit-xl-8": partial(dit, 28, 1152, 16, 8),
    "decoder-135m-step-1x1024": partial(step, DECODER_135M, 1, 1024),
    "decoder-135m-step-32x1024": partial(step, DECODER_135M, 32, 1024),
    "decoder-1b-step-1x1024": partial(step, DECODER_1B, 1, 1024),
    "decoder-1b-step-32x1024": partial(step, DECODER_1B, 32, 1024),
    "decoder-1b-prompt-1x4096": partial(prompt, DECODER_1B, 4096),
}
