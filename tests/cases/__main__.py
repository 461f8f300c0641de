"""Small ONNX models that kernym must run correctly or refuse clearly.

Usage: python tests/cases OUT_DIR         (needs numpy and onnx; output is deterministic)

Every folder in OUT_DIR is one case and holds model.onnx, any external data, and:

  names-*, onnx-*   inputs.npz and expected.npz, keyed by graph input and output name.
                    Shapes, types and integers must match exactly. Floats must satisfy
                    numpy.allclose(got, expected, RTOL, ATOL, equal_nan=True).
                    In names-*, every MatMul also needs its own, distinctly named kernel.
  bad-*             refuse.txt. Compiling or running must fail promptly with an error, not
                    a crash, and the lower-cased message must contain each line of the file.
                    There is an inputs.npz only where the fault lies in the input values.

A plain file in OUT_DIR is not a case: it is there for a bad-* model to point at.
"""

import importlib

from corpus import corpus

for module in ("names", "tricky", "refused"):
    importlib.import_module(module)
corpus.main()
