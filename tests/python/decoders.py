"""Decoders of one layer, in each form that a cache takes in real files."""

import numpy as np
import onnx
from onnx import TensorProto, helper
from onnx_harness import MICROSOFT, as_initializer, random

HEADS, SHARED, WIDTH, WORDS = 4, 2, 16, 50
CACHE = ["batch", SHARED, "past", WIDTH]
INT64 = TensorProto.INT64


def serialised(nodes, inputs, results, stored):
    """`inputs` are floats, unless their shapes have fewer than three axes."""
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT if len(it) > 2 else INT64, it)
        for name, it in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in results]
    graph = helper.make_graph(
        nodes, "g", inputs, outputs, [as_initializer(*it) for it in stored.items()]
    )
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def model(form):
    """One layer of attention, whose cache is extended as `form` says."""
    node, new, past = helper.make_node, ["k", "v"], ["past_k", "past_v"]
    results = ["y", "present_k", "present_v"]
    stored = {"q_table": random(WORDS, HEADS * WIDTH), "axis": np.array([1]), "one": np.array(1)}
    stored |= {
        "k_table": random(WORDS, SHARED * WIDTH),
        "v_table": random(WORDS + 1, SHARED * WIDTH),
    }
    nodes = [node("Gather", [f"{part}_table", "ids"], [part], f"/{part}/Gather") for part in "qkv"]
    heads = {"kv_num_heads": SHARED, "name": "/attn/Attention"}
    if form == "Attention":
        operands = ["q", *new, "", *past]
        nodes.append(node("Attention", operands, results, q_num_heads=HEADS, is_causal=1, **heads))
    elif form == "GroupQueryAttention":
        operands = ["q", *new, *past, "last32", "total32"]
        nodes += [
            node("ReduceSum", ["mask", "axis"], ["count"], keepdims=0),
            node("Sub", ["count", "one"], ["last"]),
            node("Shape", ["mask"], ["shape"]),
            node("Gather", ["shape", "one"], ["total"]),
            *(node("Cast", [it], [f"{it}32"], to=TensorProto.INT32) for it in ("last", "total")),
            node(form, operands, results, domain=MICROSOFT, num_heads=HEADS, **heads),
        ]
    else:
        stored["split"] = np.array([0, 0, SHARED, WIDTH])
        for part in new:
            nodes += [
                node("Reshape", [part, "split"], [f"{part}_heads"]),
                node("Transpose", [f"{part}_heads"], [f"new_{part}"], perm=[0, 2, 1, 3]),
                node(
                    "Concat",
                    [f"past_{part}", f"new_{part}"],
                    [f"present_{part}"],
                    f"/{part}/Concat",
                    axis=2,
                ),
            ]
        nodes += [
            node("Transpose", ["present_k"], ["keys"], perm=[0, 1, 3, 2]),
            node("MatMul", ["new_k", "keys"], ["scores"], "/attn/MatMul"),
            node("Softmax", ["scores"], ["weights"], "/attn/Softmax"),
            node("MatMul", ["weights", "present_v"], ["y"], "/attn/MatMul_1"),
        ]
    inputs = {"ids": ["batch", "new"], "mask": ["batch", "total"]} | dict.fromkeys(past, CACHE)
    return serialised(nodes, inputs, results, stored)


def windowed_model(window, rows="recent", is_windowed=True):
    """GroupQueryAttention, and a second layer whose cache holds only its latest positions."""
    file = onnx.load_from_string(model("GroupQueryAttention"))
    operands = ["y", "k", "v", "window_k", "window_v", "last32", "total32"]
    results = ["z", "next_k", "next_v"]
    attributes = {"num_heads": HEADS, "kv_num_heads": SHARED, "local_window_size": window}
    attributes |= {"sliding_window_cache": int(is_windowed), "domain": MICROSOFT}
    graph, shape = file.graph, ["batch", SHARED, rows, WIDTH]
    graph.node.append(helper.make_node("GroupQueryAttention", operands, results, **attributes))
    graph.input.extend(
        helper.make_tensor_value_info(it, TensorProto.FLOAT, shape) for it in operands[3:5]
    )
    graph.output.extend(map(helper.make_empty_tensor_value_info, results))
    return file.SerializeToString()


def scattering_model(room, mode="linear", reads_past=False):
    """Opset 24's form, in which inputs say where each sequence writes, and how long it is."""
    node, results = helper.make_node, ["y", "present_k", "present_v"]
    nodes = [
        node(
            "TensorScatter",
            [f"past_{it}", it, "write_indices"],
            [f"present_{it}"],
            f"/{it}/S",
            mode=mode,
        )
        for it in "kv"
    ]
    operands = [
        "q",
        "present_k",
        "past_v" if reads_past else "present_v",
        "",
        "",
        "",
        "nonpad_kv_seqlen",
    ]
    nodes.append(node("Attention", operands, ["y"], "/attn/Attention"))
    inputs = {
        "q": ["batch", HEADS, "new", WIDTH],
        "write_indices": ["batch"],
        "nonpad_kv_seqlen": ["batch"],
    }
    inputs |= dict.fromkeys("kv", ("batch", SHARED, "new", WIDTH))
    inputs |= dict.fromkeys(["past_k", "past_v"], ("batch", SHARED, room, WIDTH))
    return serialised(nodes, inputs, results, {})
