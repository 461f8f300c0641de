"""Export or download the reference models whose sizes or branches depend on data.

The speech models are their publishers' own files. The others have seeded weights. NAME-short has
fewer layers or a smaller backbone.
"""

import argparse
import io
import shutil
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from onnx import helper
from torch import nn
from zoo import Arrays

Random = np.random.Generator
IMAGE_AXES = {"image": {1: "height", 2: "width"}}
CACHE_PARTS = ["decoder.key", "decoder.value", "encoder.key", "encoder.value"]
WHISPER_HEADS, WHISPER_DEPTH = 6, 64
# "Hello world", "The cat sat on the mat, and slept." and "Yes".
SENTENCES = ["həlˈoʊ wˈɜːld", "ðə kˈæt sˈæt ɔn ðə mˈæt, ænd slˈɛpt.", "jˈɛs"]
KOKORO_IDS = {letter: 43 + at for at, letter in enumerate(string.ascii_lowercase)}
KOKORO_IDS |= zip(",. æɔðəɛɜʊˈː", [3, 4, 16, 72, 76, 81, 83, 86, 87, 135, 156, 158], strict=True)


@dataclass(frozen=True)
class Recipe:
    make: Callable[[], onnx.ModelProto | Path]
    # Takes a generator, and which of three sizes to give.
    inputs: Callable[[Random, int], Arrays]


def download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def export(module: nn.Module, example: tuple[Any, ...], **options: Any) -> onnx.ModelProto:
    file: Any = io.BytesIO()
    # Only a verbose export keeps each node's Python stack. It would also print the whole graph.
    with mock.patch.object(torch._C, "_jit_onnx_log"):
        options |= {"dynamo": False, "opset_version": 17, "verbose": True}
        torch.onnx.export(module.eval(), example, file, **options)
    return onnx.load_from_string(file.getvalue())


def phonemes(random: Random, size: int) -> Arrays:
    """The scales of the two kinds of noise are zero, so the samples can be compared."""
    length, scales = [30, 71, 12][size], np.array([0, 1, 0], np.float32)
    ids = random.integers(1, 100, (1, length))
    return {"input": ids, "input_lengths": np.array([length]), "scales": scales}


def styled_phonemes(random: Random, size: int) -> Arrays:
    """English. On random phonemes, ONNX Runtime's own levels of optimisation differ by 6e-4."""
    ids = np.array([[0, *(KOKORO_IDS[it] for it in SENTENCES[size]), 0]])
    style = random.normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}


def image(random: Random, size: int) -> Arrays:
    """Patches of colour, so that regions differ as they do in a photograph."""
    height, width = [(230, 240), (271, 158), (212, 300)][size]
    patches = random.random((3, 16, 16), np.float32).repeat(19, 1).repeat(19, 2)
    return {"image": patches[:, :height, :width] * random.random((3, height, width), np.float32)}


def detector(kind: str, is_short: bool) -> onnx.ModelProto:
    from torchvision.models import detection
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    if kind == "ssd":
        options = {"weights_backbone": None, "num_classes": 5, "detections_per_img": 20}
        model = detection.ssdlite320_mobilenet_v3_large(**options)
        heads = [layer[1] for layer in model.head.classification_head.module_list]
    else:
        name = "resnet18" if is_short else "resnet50"
        backbone = resnet_fpn_backbone(backbone_name=name, weights=None, norm_layer=nn.BatchNorm2d)
        sizes = {"min_size": 160, "max_size": 224} if is_short else {"min_size": 480}
        sizes["rpn_post_nms_top_n_test"] = 40 if is_short else 1000
        sizes["box_detections_per_img"] = 5 if is_short else 20
        model = getattr(detection, kind)(backbone, num_classes=5, **sizes)
        heads = [model.rpn.head.cls_logits, model.roi_heads.box_predictor.cls_score]
    # Untrained norms let activations vanish or explode, and untrained heads score all boxes alike.
    # Which boxes are kept would then be decided by rounding.
    for norm in (it for it in model.modules() if isinstance(it, nn.BatchNorm2d)):
        norm.momentum = 1.0
    for head in heads:
        nn.init.normal_(head.weight, std=2 / head.weight[0].numel() ** 0.5)
    if kind == "MaskRCNN":
        # With steeper masks, ONNX Runtime's own rounding puts it over 1e-4 from the f64 result.
        logits = model.roi_heads.mask_predictor.mask_fcn_logits.weight
        nn.init.normal_(logits, std=0.5 / logits[0].numel() ** 0.5)
    examples = [
        torch.from_numpy(image(np.random.default_rng(seed), 0)["image"]) for seed in range(4)
    ]
    with torch.no_grad():
        batch = model.eval().transform(examples)[0].tensors
        features = model.backbone.train()(batch)
        if kind == "ssd":
            model.head.train()(list(features.values()))
    outputs = ["boxes", *(["scores", "labels"] if kind == "ssd" else ["labels", "scores"])]
    names = {"input_names": ["image"], "output_names": outputs + ["masks"] * (kind == "MaskRCNN")}
    return export(model, (examples[:1],), dynamic_axes=IMAGE_AXES, **names)


class Detr(nn.Module):
    """DETR, and the selection of the boxes that it is sure of."""

    def __init__(self, is_short: bool) -> None:
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

        super().__init__()
        layers = 1 if is_short else 6
        depths = [1] * 4 if is_short else [3, 4, 6, 3]
        backbone = ResNetConfig(depths=depths, out_features=["stage4"])  # type: ignore[call-arg]
        config = DetrConfig(backbone_config=backbone, encoder_layers=layers, decoder_layers=layers)
        self.detr = DetrForObjectDetection(config)
        for name, weight in self.detr.named_parameters():
            if "query_position" in name or "backbone" not in name and weight.dim() == 2:
                nn.init.normal_(weight, std=1 if "query_position" in name else 0.1)

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = self.detr(pixel_values=image[None])
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        is_kept = scores > scores.mean()
        return found.pred_boxes[0][is_kept], scores[is_kept], labels[is_kept]


def detr(is_short: bool) -> onnx.ModelProto:
    example = (torch.rand(3, 240, 300),)
    names = {"input_names": ["image"], "output_names": ["boxes", "scores", "labels"]}
    return export(Detr(is_short), example, dynamic_axes=IMAGE_AXES, **names)


def cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in CACHE_PARTS]


class WhisperStep(nn.Module):
    """Whisper's decoder. With no past it also computes the keys and values of the audio."""

    def __init__(self, layers: int) -> None:
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        super().__init__()
        vocabulary = 51865 if layers > 2 else 1000
        tokens: dict[str, Any] = dict.fromkeys(
            ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0
        )
        config = WhisperConfig(
            vocab_size=vocabulary, encoder_layers=0, decoder_layers=layers, **tokens
        )
        whole = WhisperForConditionalGeneration(config)
        self.decoder, self.proj_out = whole.model.decoder, whole.proj_out

    def forward(self, ids: torch.Tensor, audio: torch.Tensor, *past: torch.Tensor) -> Any:
        from transformers import DynamicCache, EncoderDecoderCache

        caches = [DynamicCache(), DynamicCache()]
        for at in range(0, len(past), 2):
            own: Any = caches[at // 2 % 2]
            own.update(past[at], past[at + 1], at // 4)
            # The update has made copies, which would be exported too.
            own.layers[-1].keys, own.layers[-1].values = past[at : at + 2]
        cache = EncoderDecoderCache(*caches)
        states = self.decoder(input_ids=ids, encoder_hidden_states=audio, past_key_values=cache)
        layers = [it for pair in zip(*(it.layers for it in caches), strict=True) for it in pair]
        presents = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        return self.proj_out(states.last_hidden_state), *presents


def whisper_inputs(layers: int, random: Random, size: int) -> Arrays:
    """A prompt, and then two steps. The side that is not taken gets no useful inputs."""
    batch, tokens, past, frames = [(1, 4, 0, 1500), (1, 1, 40, 1500), (2, 1, 7, 300)][size]
    lengths = {"decoder": past, "encoder": frames if past else 0}
    inputs: Arrays = {
        "input_ids": random.integers(1, 1000, (batch, tokens)),
        "encoder_hidden_states": random.standard_normal((batch, frames, 384), np.float32),
    }
    for name in cache_names("past_key_values", layers):
        shape = (batch, WHISPER_HEADS, lengths[name.split(".")[2]], WHISPER_DEPTH)
        inputs[name] = random.standard_normal(shape, np.float32)
    return inputs | {"use_cache_branch": np.array([past > 0])}


def merged_whisper(layers: int) -> onnx.ModelProto:
    """One If chooses between the exports with and without a past, as in Optimum's files."""
    module, example = WhisperStep(layers), whisper_inputs(layers, np.random.default_rng(0), 2)
    names, outputs = list(example)[:-1], ["logits", *cache_names("present", layers)]
    axes = {names[0]: {0: "batch", 1: "tokens"}, names[1]: {0: "batch", 1: "frames"}}
    # Optimum too gives the cross-attention cache the audio's length, though it starts empty.
    axes |= {name: {0: "batch", 2: "frames" if "encoder" in name else "past"} for name in names[2:]}
    example["input_ids"] = example["input_ids"].repeat(3, 1)
    sides, weights = [], dict[bytes, onnx.TensorProto]()
    for side, used in [("with_past", names), ("no_past", names[:2])]:
        tensors = tuple(torch.from_numpy(example[name]) for name in used)
        options = {"input_names": used, "dynamic_axes": {name: axes[name] for name in used}}
        graph = export(module, tensors, output_names=outputs, **options).graph
        sides.append(as_branch(graph, side, weights))

    def declared(name: str) -> onnx.ValueInfoProto:
        shape = [axes.get(name, {}).get(*it) for it in enumerate(example[name].shape)]
        dtype = helper.np_dtype_to_tensor_dtype(example[name].dtype)
        return helper.make_tensor_value_info(name, dtype, shape)

    choice = helper.make_node(
        "If",
        ["use_cache_branch"],
        outputs,
        "optimum::if",
        then_branch=sides[0],
        else_branch=sides[1],
    )
    results = [helper.make_tensor_value_info(it, onnx.TensorProto.FLOAT, None) for it in outputs]
    graph = helper.make_graph(
        [choice], "merged", list(map(declared, example)), results, list(weights.values())
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def as_branch(
    graph: onnx.GraphProto, side: str, weights: dict[bytes, onnx.TensorProto]
) -> onnx.GraphProto:
    """Gives its values names of their own, and moves its weights to those that the sides share."""
    renamed = {name: f"{name}_{side}" for node in graph.node for name in node.output}
    for weight in graph.initializer:
        old, weight.name = weight.name, f"{weight.name}_{side}"
        renamed[old] = weights.setdefault(str(weight.dims).encode() + weight.raw_data, weight).name

    def rename(names: Sequence[str]) -> list[str]:
        return [renamed.get(name, name) for name in names]

    for node in graph.node:
        node.input[:], node.output[:] = rename(node.input), rename(node.output)
    names = rename([output.name for output in graph.output])
    outputs = [helper.make_tensor_value_info(it, onnx.TensorProto.FLOAT, None) for it in names]
    return helper.make_graph(graph.node, side, [], outputs)


PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RECIPES = {
    "piper": Recipe(partial(download, "rhasspy/piper-voices", PIPER), phonemes),
    "kokoro": Recipe(
        partial(download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), styled_phonemes
    ),
    "ssdlite": Recipe(partial(detector, "ssd", False), image),
}
for suffix, is_short, layers in [("", False, 4), ("-short", True, 2)]:
    RECIPES |= {
        f"faster-rcnn{suffix}": Recipe(partial(detector, "FasterRCNN", is_short), image),
        f"mask-rcnn{suffix}": Recipe(partial(detector, "MaskRCNN", is_short), image),
        f"detr{suffix}": Recipe(partial(detr, is_short), image),
        f"whisper-merged{suffix}": Recipe(
            partial(merged_whisper, layers), partial(whisper_inputs, layers)
        ),
    }


def inputs(name: str, size: int) -> Arrays:
    """Seeded inputs, at one of three sizes."""
    return RECIPES[name].inputs(np.random.default_rng(size), size)


def provide(name: str, folder: Path) -> Path:
    """The model's file in `folder`, which is made unless it is there."""
    path, partial_path = folder / f"{name}.onnx", folder / f"{name}.partial"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        made = RECIPES[name].make()
        if isinstance(made, Path):
            shutil.copyfile(made, partial_path)
        else:
            partial_path.write_bytes(made.SerializeToString())
        partial_path.rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="+", choices=RECIPES, metavar="NAME", help=", ".join(RECIPES)
    )
    parser.add_argument("--out", type=Path, default=Path("models"), help="existing models are kept")
    arguments = parser.parse_args()
    for name in arguments.names:
        provide(name, arguments.out)


if __name__ == "__main__":
    main()
