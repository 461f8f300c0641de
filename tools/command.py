"""Calls the kernym command: the one that KERNYM names, or else the release build."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
KERNYM = os.environ.get("KERNYM", str(ROOT / "target" / "release" / "kernym"))


def output_of(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command} exited {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


def kernym_json(*arguments: str | Path) -> Any:
    return json.loads(output_of(KERNYM, *arguments, "--json"))


def symbols(model: Path, *options: str) -> list[str]:
    return output_of(KERNYM, "names", model, *options).split()


def run(model: Path, inputs: dict[str, Any], *options: str) -> dict[str, NDArray[Any]]:
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "in.npz"), Path(folder, "out.npz")
        np.savez(given, **inputs)
        output_of(KERNYM, "run", model, "--inputs", given, "--outputs", results, *options)
        return dict(np.load(results))
