"""The execution provider, inside the stock onnxruntime package."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import command
import kernym
import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from onnx_harness import MICROSOFT, assert_agree, random
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from sessions import NAME, devices, graph, reference, results, serialised, session
from test_profilers import find, rows

ENCODER = command.ROOT / "examples" / "tiny_encoder.onnx"
LEFT = "kernym leaves these nodes to ONNX Runtime:"


def text(batch, tokens):
    ids = np.random.default_rng(tokens).integers(0, 64, (batch, tokens))
    return {"ids": ids, "mask": np.ones_like(ids)}


def check(ours, model, inputs):
    """Compares with ONNX Runtime's own provider, and gives the symbols that ran."""
    with kernym.trace(alone=True) as trace:
        got = results(ours, inputs)
    assert_agree(got, results(reference(model), inputs))
    return trace.names


def test_one_compile_serves_every_size_under_the_files_own_names(device, tmp_path, capfd):
    ours = session(ENCODER, device, cache_dir=str(tmp_path))
    for size in [(1, 5), (3, 17), (2, 1)]:
        assert check(ours, ENCODER, text(*size)) == command.symbols(ENCODER)
    session(ENCODER, device, cache_dir=str(tmp_path))
    assert len(list(tmp_path.glob("artifacts/*"))) == 1
    assert "kernym" not in capfd.readouterr().err


def test_it_is_chosen_by_name_and_a_monitor_sees_it(device):
    devices()
    ours = onnxruntime.InferenceSession(ENCODER, providers=[(NAME, {"target": device})])
    with kernym.Monitor() as monitor:
        results(ours, text(1, 5))
        assert "layers.1.mlp.up" in [row.layer for row in monitor.read()]


def test_a_model_from_memory_is_named_after_the_file_in_model_path():
    ours = session(ENCODER.read_bytes(), model_path=str(ENCODER))
    assert check(ours, ENCODER, text(1, 5)) == command.symbols(ENCODER)


def split_model():
    """One module has a product on each side of an operator that we lack."""
    nodes = [
        node("MatMul", ["x", "w"], ["a"], "/block/MatMul"),
        node("Shape", ["a"], ["shape"], "/block/Shape"),
        node("Inverse", ["a"], ["b"], "/block/Inverse", domain=MICROSOFT),
        node("Add", ["a", "b"], ["c"], "/block/Add"),
        node("DequantizeLinear", ["levels", "scale"], ["v"], "/block/DequantizeLinear"),
        node("MatMul", ["x", "v"], ["d"], "/block/MatMul_1"),
        node("Inverse", ["c"], ["e"], "/block/Inverse_1", domain=MICROSOFT),
        node("MatMul", ["e", "v"], ["f"], "/block/MatMul_2"),
        node("Reshape", ["f", "shape"], ["y"], "/block/Reshape"),
    ]
    stored = {"w": np.eye(4, dtype=np.float32) * 3, "scale": np.float32(0.5)}
    stored["levels"] = np.arange(16, dtype=np.int8).reshape(4, 4)
    return serialised(nodes, {"x": ["batch", 4, 4]}, ["y", "d"], stored)


def matrices(batch):
    return {"x": random(batch, 4, 4) / 8 + np.eye(4, dtype=np.float32)}


def test_what_we_lack_is_left_and_is_said_once(device, capfd):
    ours = session(split_model(), device)
    for batch in (1, 5):
        names = check(ours, split_model(), matrices(batch))
        assert len(set(names)) == len(names) == 4
        assert all(name.startswith("block_compute_") for name in names)
    said = capfd.readouterr().err
    assert said.count(LEFT) == 1 and "Reshape" not in said and "again" not in said
    assert "Inverse (2 nodes, the first `/block/Inverse`): kernym lacks this operator" in said


@pytest.mark.parametrize(
    ("nodes", "inputs", "reason"),
    [
        (
            [node("Reshape", ["a", "shape"], ["y"])],
            {"shape": np.array([3, 2])},
            "Reshape (node `y`): its shape or its kernel depends on the values of input `shape`",
        ),
        (
            [node("Cast", ["a"], ["s"], to=8), node("Cast", ["s"], ["y"], to=1)],
            {},
            "the element type string is not supported",
        ),
        (
            [
                node("SplitToSequence", ["a"], ["s"]),
                node("SequenceErase", ["s", "at"], ["rest"]),
                node("ConcatFromSequence", ["rest"], ["y"], axis=0),
            ],
            {"at": np.array(1)},
            "its output `s` is not a tensor",
        ),
    ],
)
def test_a_node_that_the_importer_refuses_is_left(nodes, inputs, reason, capfd):
    inputs = inputs | {"x": random(2, 3)}
    declared = {name: (it.dtype, it.shape) for name, it in inputs.items()}
    model = serialised([node("Tanh", ["x"], ["a"], "/first/Tanh"), *nodes], declared, ["y"])
    assert check(session(model), model, inputs) == ["first_compute_tanh"]
    assert reason in capfd.readouterr().err


def test_a_model_of_which_we_take_nothing_runs(capfd):
    model = serialised([node("Inverse", ["x"], ["y"], domain=MICROSOFT)], {"x": [1, 4, 4]}, ["y"])
    assert check(session(model), model, matrices(1)) == []
    assert capfd.readouterr().err.count(LEFT) == 1


@pytest.mark.parametrize(
    ("to", "is_left"), [(TensorProto.FLOAT8E5M2, False), (TensorProto.INT4, True)]
)
def test_only_a_type_that_onnx_runtime_packs_is_left(to, is_left, capfd):
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["levels"]),
        node("DequantizeLinear", ["levels", "other", "zero"], ["y"]),
    ]
    zero = helper.make_tensor("zero", to, [], [0])
    stored = {"scale": np.float32(0.125), "other": np.float32(3), "zero": zero}
    model, inputs = serialised(nodes, {"x": [3, 7]}, ["y"], stored), {"x": random(3, 7)}
    assert_agree(results(session(model), inputs), results(reference(model), inputs))
    said = capfd.readouterr().err
    assert (LEFT in said, "a packed tensor of i4 cannot be passed" in said) == (is_left, is_left)


def test_the_branches_of_an_if_are_compiled(device):
    def branch(layer):
        return graph([node("MatMul", ["x", "w"], [layer], f"/{layer}/MatMul")], {}, [layer])

    choice = node("If", ["flag"], ["y"], then_branch=branch("yes"), else_branch=branch("no"))
    inputs = {"x": ["rows", 32], "flag": (np.bool_, [])}
    model = serialised([choice], inputs, ["y"], {"w": random(32, 32)})
    ours = session(model, device)
    for flag, layer in [(True, "yes"), (False, "no")]:
        given = {"x": random(3, 32), "flag": np.array(flag)}
        assert check(ours, model, given) == [f"{layer}_compute_matmul"]


def test_a_function_is_compiled_once_it_is_inlined(capfd):
    body = [node("Tanh", ["a"], ["b"]), node("Mul", ["b", "b"], ["c"])]
    function = helper.make_function("local", "F", ["a"], ["c"], body, [helper.make_opsetid("", 21)])
    nodes = [node("Exp", ["x"], ["e"]), node("F", ["e"], ["y"], domain="local")]
    model = serialised(nodes, {"x": [5]}, ["y"], functions=[function])
    assert len(check(session(model), model, {"x": random(5)})) == 1
    assert LEFT not in capfd.readouterr().err


def test_weights_come_from_the_session_and_not_from_the_file(tmp_path, device):
    path, weights = tmp_path / "model.onnx", random(32, 32) + 1
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    path.write_bytes(serialised(nodes, {"x": [2, 32]}, ["y"], {"w": random(32, 32)}))
    settings, x = onnxruntime.SessionOptions(), random(2, 32)
    # ONNX Runtime ignores a replacement that is not on the device of its node.
    value = onnxruntime.OrtValue.from_dlpack(torch.from_numpy(weights).to(device))
    settings.add_initializer("w", value)
    assert_agree(results(session(path, device, settings), {"x": x}), {"y": x @ weights})
    plain = session(path, device, file_weights="1")
    assert_agree(results(plain, {"x": x}), {"y": x @ random(32, 32)})


def test_sizes_that_break_the_declared_shapes_compile_again(capfd):
    model = serialised([node("Add", ["a", "b"], ["y"])], {"a": ["n", 4], "b": ["n", 4]}, ["y"])
    ours = session(model)
    for first, second in [(3, 3), (1, 5), (6, 1), (1, 7), (3, 3)]:
        assert len(check(ours, model, {"a": random(first, 4), "b": random(second, 4)})) == 1
    assert capfd.readouterr().err.count("kernym compiled the model again") == 1
    with pytest.raises(InvalidArgument, match="Compiling the model for these sizes failed too"):
        ours.run(None, {"a": random(2, 4), "b": random(3, 4)})


def test_an_empty_tensor(device):
    model = serialised([node("Relu", ["x"], ["y"])], {"x": ["rows", 4]}, ["y"])
    assert session(model, device).run(None, {"x": random(0, 4)})[0].shape == (0, 4)


def test_options_are_those_of_compile():
    ours = session(ENCODER, rename="^layers=blocks;mlp=ff", dim="tokens=1..8", isa="portable")
    assert "blocks_1_ff_up_compute_matmul_add_gelu" in check(ours, ENCODER, text(1, 8))
    with pytest.raises(InvalidArgument, match=r"outside its range 1\.\.8"):
        ours.run(None, text(1, 9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colour": "red"}, "there is no option `colour`; the options are target, "),
        ({"threads": "0"}, 'invalid value "0" for `threads`'),
        ({"dim": "words=4"}, "the model has no open dimension `words`"),
        ({"arch": "sm_90"}, "the option `arch` needs the target cuda"),
        ({"cache_dir": str(ENCODER)}, "cannot use the cache"),
    ],
)
def test_a_bad_option_fails_the_session(options, message):
    with pytest.raises(Exception, match=message):
        session(ENCODER, **options)


def test_a_fault_is_a_status_and_the_session_goes_on(device):
    ours = session(ENCODER, device)
    with pytest.raises(InvalidArgument, match="out of range.*in kernel embedding_compute"):
        ours.run(None, text(1, 5) | {"ids": np.full((1, 5), 999)})
    check(ours, ENCODER, text(1, 5))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_concurrent_runs_use_onnx_runtimes_threads_and_start_none(threads):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    ours, theirs = session(ENCODER, settings=settings, threads="4"), reference(ENCODER)

    def ours_running():
        names = [task.read_text() for task in Path("/proc/self/task").glob("*/comm")]
        return sum(name.startswith("kernym-") for name in names)

    def work(tokens):
        assert_agree(results(ours, text(8, tokens)), results(theirs, text(8, tokens)))

    before = ours_running()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, list(range(1, 33)) * 4))
        assert ours_running() <= before


def test_terminate_stops_a_part_between_its_kernels():
    nodes = [node("MatMul", [f"x{n}", "w"], [f"x{n + 1}"], f"/l{n}/MatMul") for n in range(100)]
    model = serialised(nodes, {"x0": ["rows", 512]}, ["x100"], {"w": random(512, 512) / 13})
    ours, options, long = session(model), onnxruntime.RunOptions(), {"x0": random(16384, 512)}
    timer = threading.Timer(0.2, lambda: setattr(options, "terminate", True))
    timer.start()
    # ONNX Runtime's own message, from between two nodes, is another.
    with pytest.raises(Fail, match="kernym: the run's terminate flag was set"):
        ours.run(None, long, options)
    options.terminate = False
    assert ours.run(None, {"x0": random(1, 512)}, options)[0].shape == (1, 512)


def test_the_library_can_be_unregistered_and_registered_again():
    script = """if True:
        import kernym.onnxruntime as provider, numpy as np, onnxruntime as ort, sys
        for _ in range(2):
            ort.register_execution_provider_library("k", provider.get_library_path())
            session = ort.InferenceSession(sys.argv[1], providers=[provider.get_ep_name()])
            ids = np.ones((1, 4), np.int64)
            print(session.get_providers()[0], session.run(None, {"ids": ids, "mask": ids})[0].shape)
            del session
            ort.unregister_execution_provider_library("k")"""
    assert command.output_of(sys.executable, "-c", script, ENCODER) == f"{NAME} (1, 4, 32)\n" * 2


PROGRAM = """if True:
    import kernym.onnxruntime as provider, numpy as np, onnxruntime as ort, sys
    ort.register_execution_provider_library("k", provider.get_library_path())
    model, target, runs = sys.argv[1:]
    session = ort.InferenceSession(model, providers=[(provider.get_ep_name(), {"target": target})])
    ids = np.ones((16, 64), np.int64)
    for _ in range(int(runs)):
        session.run(None, {"ids": ids, "mask": ids})"""


def test_perf_shows_the_symbols(tmp_path):
    record = ["perf", "record", "-q", "-N", "-e", "cpu-clock", "-o", tmp_path / "perf.data"]
    if not shutil.which("perf") or subprocess.run([*record, "true"]).returncode:
        pytest.skip("perf cannot record here")
    command.output_of(*record, sys.executable, "-c", PROGRAM, ENCODER, "cpu", "300")
    report = command.output_of("perf", "report", "-i", record[-1], "--stdio", "--sort", "symbol")
    assert {it for it in command.symbols(ENCODER) if "matmul" in it} <= set(report.split())


@pytest.mark.gpu
def test_nsys_shows_the_symbols(tmp_path):
    nsys, profile = find("nsys"), tmp_path / "run.nsys-rep"
    flags = ["-t", "cuda", "--cuda-graph-trace=node", "-s", "none", "--cpuctxsw=none"]
    program = [sys.executable, "-c", PROGRAM, ENCODER, "cuda", "1"]
    command.output_of(nsys, "profile", *flags, "-o", profile, *program)
    report = command.output_of(nsys, "stats", "-r", "cuda_gpu_kern_sum", "-f", "csv", profile)
    assert sorted(it["Name"] for it in rows(report, "Time (%)")) == sorted(command.symbols(ENCODER))


def test_the_library_loads_into_a_program_with_no_python(tmp_path):
    source = """#include <dlfcn.h>
        #include <stdio.h>
        int main(int, char **argv) {
          void *library = dlopen(argv[1], RTLD_NOW);
          puts(library && dlsym(library, "CreateEpFactories") ? "found" : dlerror());
        }"""
    (tmp_path / "host.cpp").write_text(source)
    command.output_of("c++", tmp_path / "host.cpp", "-o", tmp_path / "host")
    assert command.output_of(tmp_path / "host", kernym.onnxruntime.get_library_path()) == "found\n"


@pytest.mark.gpu
def test_bound_tensors_stay_on_the_gpu():
    ours, inputs = session(ENCODER, "cuda"), text(2, 9)
    binding, expected = ours.io_binding(), results(reference(ENCODER), inputs)
    tensors = {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
    for name, tensor in tensors.items():
        binding.bind_input(name, "cuda", 0, np.int64, tensor.shape, tensor.data_ptr())
    binding.bind_output("hidden", "cuda")
    ours.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cuda"
    assert_agree({"hidden": binding.copy_outputs_to_cpu()[0]}, expected)

    hidden = torch.zeros(2, 9, 32, device="cuda")
    binding.bind_output("hidden", "cuda", 0, np.float32, hidden.shape, hidden.data_ptr())
    with kernym.trace() as trace:
        ours.run_with_iobinding(binding)
    assert trace.names == command.symbols(ENCODER)
    assert_agree({"hidden": hidden.cpu().numpy()}, expected)


def test_a_panic_is_a_status_and_the_process_goes_on(tmp_path):
    """The CUDA bindings panic if a library that passes for the driver lacks its functions."""
    library = command.ROOT / "tests" / "formats" / "artifact-1" / "cpu" / "kernels.so"
    shutil.copy(library, tmp_path / "libcuda.so")
    script = f"""if True:
        import kernym.onnxruntime as ours, onnxruntime
        try:
            onnxruntime.register_execution_provider_library({NAME!r}, ours.get_library_path())
        except Exception as error:
            print(type(error).__name__, "kernym panicked" in str(error))
        print(len(onnxruntime.InferenceSession({str(ENCODER)!r}).get_inputs()))"""
    variables = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True)
    assert (result.returncode, result.stdout) == (0, b"Fail True\n2\n"), result.stderr
