"""Makes the code that Inductor generates say which layer each launch is for.

Inductor's provenance lists the graph nodes behind each launch, and each node knows its module. The
generated code gets a marker before the launch: an instant in the profile, with the layer's path.
"""

import contextlib
import os.path
import re
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from torch import fx

# The parts of a source such as `L['self']._modules['layers'][0].up` that name no module.
_NOT_MODULES = {"L", "G", "self", "_modules", "__dict__"}


class _Layers:
    def __init__(self, paths: Iterable[str]) -> None:
        """`paths` are those of the model's modules."""
        # Any of the modules may be the one that was compiled, and Inductor's paths start there.
        self._relative_paths = {""} | {
            path.split(".", cut)[-1] for path in paths for cut in range(path.count(".") + 1)
        }

    def of_launch(self, nodes: Iterable[fx.Node], is_backward: bool) -> str:
        """Only the deepest modules count: the others add little, such as a residual connection.

        Inductor lists the node of a kernel's result first, and then those of its operands, which
        may be mere views. A backward kernel has several results, so it takes their common parent.
        """
        modules = [parts for node in nodes if (parts := self._module_of(node))]
        depth = max(map(len, modules), default=0)
        deepest = [parts for parts in modules if len(parts) == depth]
        return ".".join(os.path.commonprefix(deepest if is_backward else deepest[:1]))

    def _module_of(self, node: fx.Node) -> list[str]:
        stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
        if not stack:
            return []
        source, _ = next(reversed(stack.values()))
        parts = [it for it in re.findall(r"[^.\[\]'\"]+", source) if it not in _NOT_MODULES]
        # A source starts with the variable that held the module, unless that is called `self`.
        whole, rest = (".".join(it) in self._relative_paths for it in (parts, parts[1:]))
        return parts[1:] if rest and not whole else parts


@contextlib.contextmanager
def tracking(paths: Iterable[str]) -> Iterator[None]:
    """Graphs that Inductor compiles in this block mark each launch."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config, debug
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.virtualized import V

    layers = _Layers(paths)

    def write_marker(wrapper: Any, kernel: str, handle: int | None = None) -> None:
        if handle is None or V.graph.cpp_wrapper:
            return
        names = debug._inductor_triton_kernel_to_post_grad_node_info.get(f"{kernel}:{handle}", [])
        nodes = {node.name: node for node in V.graph.graph.nodes}
        layer = layers.of_launch((nodes[it] for it in names if it in nodes), V.graph.is_backward)
        marker = f"inductor: {kernel} in {layer}"
        wrapper.writeline(f"with torch._C._profiler._RecordFunctionFast({marker!r}): pass")

    # A cached graph has no markers, and a lazy backward graph might be compiled after the block.
    with (
        mock.patch.object(PythonWrapperCodegen, "write_provenance_debug_handle", write_marker),
        config.patch(
            {
                "trace.provenance_tracking_level": max(1, config.trace.provenance_tracking_level),
                "fx_graph_cache": False,
                "fx_graph_remote_cache": False,
            }
        ),
        autograd_config.patch(
            enable_autograd_cache=False,
            enable_remote_autograd_cache=False,
            force_non_lazy_backward_lowering=True,
        ),
    ):
        yield
