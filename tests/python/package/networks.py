"""Small networks with random weights, and the comparison of results."""

import torch
from torch import nn


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, [2, 1, 1, 1], num_classes=10)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.running_mean.normal_(0, 0.1)
        norm.running_var.uniform_(0.5, 1.5)
    return model, {"x": torch.randn(2, 3, 64, 64)}


def text():
    mask = torch.ones(2, 24, dtype=torch.int64)
    mask[1, 17:] = 0
    return {"input_ids": torch.randint(0, 500, (2, 24)), "attention_mask": mask}


def bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return BertModel(BertConfig(vocab_size=500, num_hidden_layers=2, **sizes)), text()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=500, n_layer=2, n_embd=64, n_head=2, use_cache=False)
    return GPT2LMHeadModel(config), text()


def build(name, device):
    """The model and its keyword arguments."""
    torch.manual_seed(0)
    model, inputs = {"resnet": resnet, "bert": bert, "gpt2": gpt2}[name]()
    for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        # Fresh biases are zero, and would hide mistakes.
        vector.data += torch.randn_like(vector) / 10
    return model.eval().to(device), {key: x.to(device) for key, x in inputs.items()}


def assert_same(found, expected):
    """Within 1e-4 of the largest value, on the same device, and of the same type."""
    found, expected = map(torch.utils._pytree.tree_leaves, (found, expected))
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        largest = float(torch.as_tensor(theirs).abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * largest)
