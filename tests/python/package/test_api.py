"""kernym.compile and kernym.trace, on NumPy arrays."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import command
import kernym
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import parser

ENCODER = command.ROOT / "examples" / "tiny_encoder.onnx"
MATMUL = "task mul(a: f32[m, k], b: f32[k, n]) -> c { c[i, j] = sum[p](a[i, p] * b[p, j]) }"
LOOKUP = """<ir_version: 9, opset_import: ["": 20]>
    lookup (int64[n] ids) => (float[n] y, int64[n] same) <float[3] table = {1, 2, 3}> {
        y = Gather(table, ids)
        same = Identity(ids)
    }"""
RESHAPE = """<ir_version: 9, opset_import: ["": 20]>
    fold (float[6] x, int64[2] shape) => (float[a, b] y) { r = Reshape(x, shape)  y = Relu(r) }"""


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_close(found, expected):
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * abs(expected).max())


def encoder_inputs():
    session = onnxruntime.InferenceSession(ENCODER)
    inputs = {}
    for port in session.get_inputs():
        shape = [size if isinstance(size, int) else 5 for size in port.shape]
        inputs[port.name] = random(*shape) if "float" in port.type else np.ones(shape, np.int64)
    return inputs, session.run(None, inputs)[0]


@pytest.mark.parametrize("read", [str, Path, onnx.load, Path.read_bytes])
def test_a_model_comes_from_a_path_or_from_memory(read, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    inputs, expected = encoder_inputs()
    model = kernym.compile(read(ENCODER))
    assert model.names == command.symbols(ENCODER)
    assert_close(model(**inputs), expected)
    assert_close(model(inputs), expected)
    assert_close(model(*(inputs[name] for name in model.inputs)), expected)


def test_arrays_run_on_either_target_and_the_trace_has_the_names(device):
    inputs, expected = encoder_inputs()
    model = kernym.compile(ENCODER, target=device)
    with kernym.trace() as trace:
        for _ in range(2):
            assert_close(model(inputs), expected)
    assert (trace.names, trace.dropped) == (model.names * 2, 0)


def test_explain_is_the_commands():
    model = kernym.compile(ENCODER, dims={"batch": 1, "tokens": (1, 64)})
    assert model.explain("layers.1") == command.output_of(
        command.KERNYM, "explain", ENCODER, "layers.1", "--dim=tokens=1..64"
    )
    assert all(f"{name}\n" in model.explain() for name in model.names)


def test_options_are_the_commands():
    model = kernym.compile(ENCODER, target="cuda", precision="f16", rename={r"^layers\.": "block"})
    options = ["--target=cuda", "--precision=f16", r"--rename=^layers\.=block"]
    assert model.names == command.symbols(ENCODER, *options) != command.symbols(ENCODER)


@pytest.mark.parametrize(
    "options",
    [
        {"dims": {"m": 2, "k": np.int64(3), "n": 4}},
        {"dim": ["m=2", "k=3"], "dims": {"n": 4}},
        {"shape": {"a": (2, 3), "b": "3x4"}, "tune": False, "precision": None},
        {"shape": "a=2x3", "dim": {"n": 4}, "threads": "1", "no_graph": True, "streams": 2},
    ],
)
def test_sizes_are_given_as_python_values_or_as_the_commands_text(options):
    assert "reads     f32[2, 3], f32[3, 4]\n" in kernym.compile(MATMUL, **options).explain()


def test_a_model_in_memory_never_reads_external_data_from_disk(tmp_path, monkeypatch):
    onnx.save(onnx.load(ENCODER), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kernym.Error, match="external data `w` was not given with the model"):
        kernym.compile((tmp_path / "m.onnx").read_bytes())


def test_a_panic_is_an_internal_error_and_the_process_goes_on(tmp_path):
    """The CUDA bindings panic if a library that passes for the driver lacks its functions."""
    library = command.ROOT / "tests" / "formats" / "artifact-1" / "cpu" / "kernels.so"
    shutil.copy(library, tmp_path / "libcuda.so")
    script = f"""if True:
        import kernym
        try:
            kernym.compile({MATMUL!r}, target="cuda")([[1]], [[2]])
        except kernym.InternalError as error:
            print(isinstance(error, kernym.Error), "This is a bug in kernym" in str(error))
        print(kernym.compile({MATMUL!r})([[3]], [[2]]))"""

    def run(*words):
        variables = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
        return subprocess.run(
            [sys.executable, *words], env=variables, capture_output=True, text=True
        )

    assert run("-c", script).stdout == "False True\n[[6.]]\n"
    result = run("-m", "kernym", "run", ENCODER, "--target=cuda")
    assert result.returncode == 70 and "This is a bug in kernym" in result.stderr


def test_tuning_is_for_the_shapes_that_are_called(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("KERNYM_CACHE_DIR", str(tmp_path))
    model, a = kernym.compile(MATMUL, tune=True), random(96, 96)
    assert "tuning" not in capfd.readouterr().err
    assert_close(model(a, a), a @ a)
    assert "tuning" in capfd.readouterr().err


def test_an_artifact_runs_at_its_own_shapes_alone(tmp_path):
    (tmp_path / "mul.kn").write_text(MATMUL)
    shapes = ["--shape=a=2x3", "--shape=b=3x4"]
    command.output_of(command.KERNYM, "compile", tmp_path / "mul.kn", *shapes, "-o", tmp_path / "a")
    model = kernym.compile(tmp_path / "a")
    assert_close(model(random(2, 3), random(3, 4)), random(2, 3) @ random(3, 4))
    with pytest.raises(kernym.Error, match=r'"a" has shape \[5, 3\], but .* for \[2, 3\]'):
        model(random(5, 3), random(3, 4))
    with pytest.raises(kernym.Error, match="^dims= differs from the artifact"):
        kernym.compile(tmp_path / "a", dims={"m": 5})


def test_all_shapes_compile_once(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNYM_CACHE_DIR", str(tmp_path / "first"))
    model = kernym.compile(MATMUL)
    for cache in ("first", "second"):
        monkeypatch.setenv("KERNYM_CACHE_DIR", str(tmp_path / cache))
        for rows in (3, 17, 3):
            assert_close(model(random(rows, 8), random(8, 5)), random(rows, 8) @ random(8, 5))
    assert len(os.listdir(tmp_path / "first" / "artifacts")) == 1
    assert not (tmp_path / "second").exists()


def test_arrays_may_be_strided_read_only_swapped_wide_unaligned_or_lists():
    model, a, b = kernym.compile(MATMUL), random(6, 32), random(32, 16)
    frozen = a.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + a.tobytes(), np.float32, offset=1).reshape(a.shape)
    forms = [np.asfortranarray(a), frozen, a.astype(">f4"), a.astype(float), unaligned, a.tolist()]
    for form in forms:
        assert_close(model(form, b), a @ b)
    assert model(a[:0], b).shape == (0, 16)


def test_pythons_own_numbers_take_the_inputs_type():
    model = kernym.compile("""task f(x: f32[n], h: f16[n], k: i8[n], s: f32[]) -> y {
        y[i] = (x[i] + f32(h[i]) + f32(k[i])) * s }""")
    assert model([1, 2], [0.5, 1], [3, 4], 2).tolist() == [9, 14]
    with pytest.raises(kernym.Error, match='"k" has type i64, but the model takes i8'):
        model([1, 2], [0.5, 1], [3, 400], 2)


def test_results_are_the_callers_to_keep():
    model = kernym.compile(parser.parse_model(LOOKUP))
    ids = np.array([2, 0], np.int32)
    first, second = model(ids), model(ids[::-1])
    assert model.outputs == ["y", "same"]
    assert [x.tolist() for x in (*first, *second)] == [[3, 1], [2, 0], [1, 3], [0, 2]]


def test_an_input_that_decides_a_shape_is_compiled_in_for_each_value():
    x = random(6)
    model = kernym.compile(parser.parse_model(RESHAPE), inputs={"shape": [2, 3]})
    for shape in ([2, 3], [3, 2], [2, 3]):
        assert_close(model(x, shape), np.maximum(x.reshape(shape), 0))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m: m(), r'missing inputs: \["ids"\]'),
        (lambda m: m([0], [1]), r'2 inputs were given for \["ids"\]'),
        (lambda m: m([0], ids=[1]), '"ids" is given twice'),
        (lambda m: m([0], idz=[1]), r'no input "idz"; its inputs are \["ids"\]'),
        (lambda m: m([0.5]), '"ids" has type f64, but the model takes i64'),
        (lambda m: m(["a"]), '"ids", of <U1, cannot be read'),
        (lambda m: m([1j]), '"ids" has a type that kernym does not support'),
        (lambda m: m([[0]]), r"^model.onnx: input `ids` must have the shape \[n\]"),
        (lambda m: m([7]), r"out of range.*\(in kernel \w+_compute_gather\)"),
        (lambda m: m.explain("nothing"), "is no symbol, layer or source node"),
        (lambda _: kernym.compile(MATMUL, precision="f17"), "'f17' for `precision=`: .*`bf16`"),
        (
            lambda _: kernym.compile(MATMUL, threads=0),
            "^invalid value 0 for `threads=`: .* least 1",
        ),
        (lambda _: kernym.compile(MATMUL, colour=1), "no option `colour`; the options are target"),
        (lambda _: kernym.compile(MATMUL, dims={"m": -1}), "`dims=`: `-1` is not a size"),
        (lambda _: kernym.compile(MATMUL, dims=3), "3 for `dims=`: expected a dictionary"),
        (lambda _: kernym.compile(MATMUL, tune="no"), "'no' for `tune=`: expected True or False"),
        (lambda _: kernym.compile(MATMUL, target="tpu"), "'tpu' for `target=`: .* cpu or cuda"),
        (lambda _: kernym.compile(MATMUL, arch="sm_80"), '^arch= needs target="cuda"$'),
        (lambda _: kernym.compile(MATMUL.replace("b[p", "d[p")), r"(?s)`d`.*program.kn:1"),
        (lambda _: kernym.compile(b"<html>"), "^model.onnx: not an ONNX model"),
    ],
)
def test_a_mistake_is_an_exception_and_the_model_goes_on(call, message):
    model = kernym.compile(parser.parse_model(LOOKUP))
    with pytest.raises(kernym.Error, match=message):
        call(model)
    assert model([1])[0].tolist() == [2]


def test_errors_have_the_commands_words(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(ENCODER.read_bytes()[:1000])
    for path in (tmp_path / "cut.onnx", tmp_path / "absent.onnx"):
        with pytest.raises(kernym.Error) as raised:
            kernym.compile(path)
        said = subprocess.run([command.KERNYM, "names", path], capture_output=True, text=True)
        assert said.stderr == f"error: {raised.value}\n"


def test_the_gil_is_released_to_compile_and_to_run(tmp_path, monkeypatch):
    """With switching all but off, the other thread gets a turn only if the GIL is given up."""
    monkeypatch.setenv("KERNYM_CACHE_DIR", str(tmp_path))
    a, interval = random(1024, 1024), sys.getswitchinterval()
    request = kernym._native.Request(
        kernym._native.Source.from_text(MATMUL), {"threads": 1}, {"m": 1024}, [], [], False, []
    )
    model = kernym.compile(MATMUL, threads=1)
    model(a, a)
    for work in (request.load, lambda: [model(a, a) for _ in range(10)]):
        go, seen = threading.Event(), []
        other = threading.Thread(target=lambda go=go, seen=seen: seen.append(go.wait()))
        other.start()
        sys.setswitchinterval(100)
        try:
            go.set()
            work()
            assert seen
        finally:
            sys.setswitchinterval(interval)
            other.join()


def test_threads_share_a_model_and_a_trace(device):
    model, b = kernym.compile(MATMUL, target=device, threads=1), random(64, 64)

    def work(scale):
        a = random(8 + scale % 2, 64) * scale
        for _ in range(50):
            assert_close(model(a, b), a @ b)

    with kernym.trace() as trace, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 9)))
    assert trace.names.count("mul_compute_c") == 400


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_and_compiles():
    model, b = kernym.compile(MATMUL, threads=2), random(64, 64)
    model(b, b)

    def child():
        assert_close(model(b, b), b @ b)
        assert_close(model(b[:3], b), b[:3] @ b)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_a_trace_is_a_table_a_page_and_a_file(tmp_path):
    model, (inputs, _) = kernym.compile(ENCODER), encoder_inputs()
    with kernym.trace(tmp_path / "trace.json") as trace:
        model(inputs)
    assert str(trace) == trace.table() and "layers" in trace.table()
    assert model.names[-1] in trace.html()
    assert trace._repr_html_().startswith("<iframe") and "<script" not in trace._repr_html_()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "kernel"] == model.names


def test_traces_do_not_nest_and_an_exception_ends_one():
    with pytest.raises(kernym.Error, match="another trace"), kernym.trace(), kernym.trace():
        pass
    with kernym.trace() as trace, pytest.raises(kernym.Error, match="only after"):
        trace.table()
    assert trace.names == [] and "no kernel ran" in repr(trace)


def test_assertions_on_what_ran():
    with kernym.trace() as trace:
        kernym.compile(ENCODER)(encoder_inputs()[0])
    trace.assert_ran("layers_0_*", "layers_1_*_gelu")
    trace.assert_did_not_run("*_erf")
    with pytest.raises(AssertionError, match=r"nothing like layers_0_\* ran after layers_1_"):
        trace.assert_ran("layers_1_*", "layers_0_*")
    with pytest.raises(AssertionError, match=r"layers_0_\w+ ran, but nothing like \*_gelu"):
        trace.assert_did_not_run("*_gelu")


def test_a_file_that_changed_is_not_mixed_with_its_former_self(tmp_path):
    path = tmp_path / "scale.kn"
    path.write_text("task scale(x: f32[n]) -> y { y[i] = x[i] * 2 }")
    model, not_yet_called = kernym.compile(path), kernym.compile(path)
    assert model(np.ones(2, np.float32)).tolist() == [2, 2]
    path.write_text("task scale(x: f32[n]) -> y { y[i] = x[i] * 30 }")
    assert model(np.ones(3, np.float32)).tolist() == [2, 2, 2]
    with pytest.raises(kernym.Error, match="has changed"):
        not_yet_called(np.ones(3, np.float32))


def test_external_data_that_changed_is_seen_even_with_its_size_and_time_kept(tmp_path):
    path, data = tmp_path / "m.onnx", tmp_path / "weights.json"
    onnx.save(onnx.load(ENCODER), path, save_as_external_data=True, location=data.name)
    model, (inputs, expected) = kernym.compile(path), encoder_inputs()
    data.chmod(0o750)
    with kernym.trace() as trace:
        assert_close(model(inputs), expected)
    with pytest.raises(kernym.Error, match="it is the model's external data"):
        trace.save(data)

    model, before = kernym.compile(path), data.stat()
    data.write_bytes(bytes(before.st_size))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(kernym.Error, match="weights.json has changed"):
        model(inputs)


def test_a_loaded_artifact_outlives_its_files(tmp_path):
    inputs, expected = encoder_inputs()
    shapes = [f"--shape={name}=5x5" for name in inputs]
    command.output_of(command.KERNYM, "compile", ENCODER, *shapes, "-o", tmp_path)
    model = kernym.compile(tmp_path)
    model(inputs)
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    assert_close(model(inputs), expected)


def interrupt(work):
    """Sends Ctrl-C's signal once `work` has released the GIL."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            work()
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_ends_a_call_between_kernels_and_the_model_goes_on(tmp_path):
    products = "\n".join(f"t{n + 1} = MatMul(t{n}, w)" for n in range(300))
    text = f"""<ir_version: 9, opset_import: ["": 20]>
        chain (float[n, n] t0, float[n, n] w) => (float[n, n] t300) {{ {products} }}"""
    model, eye = kernym.compile(parser.parse_model(text), threads=1), np.eye(512, dtype=np.float32)
    x = random(512, 512)
    outputs = []
    model(x, eye)
    (loaded,) = model._sized.values()
    # The outputs of a call that raises can be seen only by making them for it.
    allocate = loaded.runner._allocators[0]
    loaded.runner._allocators[0] = lambda: outputs.append(np.zeros_like(x)) or outputs[-1]
    interrupt(lambda: model(x, eye))
    assert not outputs[0].any(), "the last kernel ran"
    loaded.runner._allocators[0] = allocate
    assert_close(model(x, eye), x)


def test_ctrl_c_ends_tuning_and_leaves_nothing_half_made(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNYM_CACHE_DIR", str(tmp_path))
    model, a = kernym.compile(MATMUL, tune=True, threads=1), random(1024, 1024)
    interrupt(lambda: model(a, a))
    assert not list(tmp_path.glob("artifacts/*")) and not list(tmp_path.glob("tuning/*"))
    assert_close(model(a[:2, :2], a[:2, :2]), a[:2, :2] @ a[:2, :2])


def test_a_trace_makes_its_folder_and_refuses_another_format_at_once(tmp_path):
    with kernym.trace(tmp_path / "a" / "b" / "trace.json"):
        kernym.compile("task twice(x: f32[n]) -> y { y[i] = x[i] * 2 }")(np.ones(2, np.float32))
    assert (tmp_path / "a" / "b" / "trace.json").is_file()
    with pytest.raises(kernym.Error, match=".json file"):
        kernym.trace(tmp_path / "report.html")
