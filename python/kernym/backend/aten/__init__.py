"""Turns a graph of ATen operators into ONNX that computes what eager PyTorch does.

PyTorch's ONNX exporter ignores some arguments, rounds Python numbers, and has formulas that fail
at the edges. So an operator is compiled only if `rules.py` lists it. Any other is left to PyTorch.

| `rules.py`     | the operators that are compiled, and for which arguments        |
| `lower.py`     | decomposes a graph into those, and converts their operands      |
| `pointwise.py` | our translations of functions of single elements                |
| `tensors.py`   | our translations of views, reductions, look-ups and layers      |
| `nodes.py`     | writes the ONNX nodes of a translation                          |
"""

from .lower import to_onnx

__all__ = ["to_onnx"]
