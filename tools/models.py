"""Export or download the reference models.

A bare name uses torch.onnx's default exporter, NAME-legacy uses the TorchScript exporter, and
NAME-hub is the publisher's own ONNX file. An export also saves its PyTorch module as NAME.pt.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Arrays = dict[str, NDArray[Any]]

MINILM_SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
TEXT_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", MINILM_SIZES),
    "bert-base": ("google-bert/bert-base-uncased", {}),
}
IMAGE_MODELS = ["resnet18", "resnet50"]
DOWNLOADS = {"minilm-hub": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")}
EXPORTS = [*TEXT_MODELS, *IMAGE_MODELS]
NAMES = [*EXPORTS, *(f"{name}-legacy" for name in EXPORTS), *DOWNLOADS]


class TextModel(nn.Module):
    """Gives a transformers model a signature of plain tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        return self.model(input_ids, attention_mask, token_type_ids)[0]


def inputs(name: str, batch: int = 1, tokens: int = 128) -> Arrays:
    """Seeded inputs. Each text after the first has more padding than the one before."""
    random = np.random.default_rng(0)
    if name.startswith("resnet"):
        return {"x": random.standard_normal((batch, 3, 224, 224), np.float32)}
    lengths = tokens - np.arange(batch)[:, None] * tokens // (batch + 1)
    arrays = {
        "input_ids": random.integers(1000, 2000, (batch, tokens)),
        "attention_mask": (np.arange(tokens) < lengths).astype(np.int64),
    }
    if name in DOWNLOADS:
        arrays["token_type_ids"] = random.integers(0, 2, (batch, tokens))
    return arrays


def build(name: str, pretrained: bool) -> nn.Module:
    import timm
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    module: nn.Module
    if name in IMAGE_MODELS:
        module = timm.create_model(f"{name}.a1_in1k", pretrained=pretrained)
    elif pretrained:
        module = TextModel(BertModel.from_pretrained(TEXT_MODELS[name][0], dtype=torch.float32))
    else:
        module = TextModel(BertModel(BertConfig(**TEXT_MODELS[name][1])))
    if not pretrained:
        # Fresh biases are zero, as is a residual branch's last scale, and would hide mistakes.
        for vector in (parameter for parameter in module.parameters() if parameter.dim() == 1):
            vector.data += torch.randn_like(vector) / 10
    return module.eval()


def load(path: Path) -> nn.Module:
    """The PyTorch module that has the weights of the model at `path`."""
    if path.stem not in DOWNLOADS:
        module: nn.Module = torch.load(path.with_suffix(".pt"), weights_only=False)
        return module
    graph = onnx.load(path).graph
    stored = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in graph.initializer}
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in stored:
            layer = node.name.removesuffix("/MatMul").strip("/").replace("/", ".")
            stored[f"{layer}.weight"] = stored[node.input[1]].T
    module = build(path.stem.removesuffix("-hub"), pretrained=False)
    module.load_state_dict({f"model.{name}": value for name, value in stored.items()}, strict=False)
    return module


def export(name: str, path: Path, pretrained: bool) -> None:
    module = build(name.removesuffix("-legacy"), pretrained)
    example = {key: torch.from_numpy(value) for key, value in inputs(name, 2, 16).items()}
    axes = {key: {0: "batch"} if key == "x" else {0: "batch", 1: "seq"} for key in example}
    options: dict[str, Any] = {"dynamic_shapes": tuple(axes.values()), "verbose": False}
    if name.endswith("-legacy"):
        options = {"dynamo": False, "dynamic_axes": axes}
    output = "logits" if "x" in example else "last_hidden_state"
    torch.save(module, path.with_suffix(".pt"))
    arguments = tuple(example.values())
    torch.onnx.export(
        module, arguments, path, input_names=list(example), output_names=[output], **options
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--out", type=Path, default=Path("models"), help="what is there is kept")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        path = arguments.out / f"{name}.onnx"
        if path.exists():
            continue
        if name not in DOWNLOADS:
            export(name, path, pretrained=not arguments.random_weights)
        elif arguments.random_weights:
            print(f"SKIPPED {name}: it can only be downloaded")
        else:
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(*DOWNLOADS[name]), path)


if __name__ == "__main__":
    # Under its own name, so that the saved modules can be loaded by other programs.
    import models

    models.main()
