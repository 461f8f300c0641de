"""Each worker traces its own copy of a model.

torchrun --standalone --nproc-per-node 2 examples/workers.py
kernym report traces
"""

import kernym
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
compiled = torch.compile(model, backend="kernym")
x = torch.randn(64, 256)

with torch.no_grad():
    compiled(x)
    with kernym.trace("traces"):
        for _ in range(10):
            compiled(x)
