use super::{FLOAT, GraphProto, NodeProto, ValueInfoProto, entry, graph, node};
use crate::import::{layers, order, scopes};

/// Each node's path, followed by `#2`, `#3` and so on for later calls.
fn paths(graph: GraphProto) -> Vec<String> {
    let graph = graph.fed("x", FLOAT, "2");
    let layers = layers::assign(&graph, &order::topological(&graph.node).unwrap(), None);
    let text = |layer: crate::graph::Layer| match layer.call {
        1 => layer.path,
        call => format!("{}#{call}", layer.path),
    };
    layers.into_iter().map(text).collect()
}

/// The paths of unconnected nodes with these names.
fn named(op_type: &str, names: &[&str]) -> Vec<String> {
    let node = |(i, name): (usize, &&str)| node(op_type, "x", &format!("t{i}")).named(name);
    paths(graph(names.iter().enumerate().map(node).collect::<Vec<_>>()))
}

fn noted(mut node: NodeProto, key: &str, value: &str) -> NodeProto {
    node.metadata_props.push(entry(key, value));
    node
}

fn dynamo(module: &str, node: NodeProto) -> NodeProto {
    noted(node.named("node_7"), "pkg.torch.onnx.name_scopes", &format!("['', '{module}', 'fx']"))
}

fn with_weights(graph: GraphProto, names: &[&str]) -> GraphProto {
    names.iter().fold(graph, |graph, name| graph.floats(name, &[2], &[0.0; 2]))
}

#[test]
fn legacy_paths_lose_repeats_operators_and_quantisers_suffixes() {
    let names = [
        "/layer2/layer2.0/downsample/downsample.0/Conv",
        "/model/model/layer.0/value/MatMul_quant",
        "/0/0.1/Conv_2",
        "/Add",
    ];
    assert_eq!(
        named("Conv", &names),
        ["layer2.0.downsample.0", "model.model.layer.0.value", "0.1", ""]
    );
}

#[test]
fn a_legacy_suffix_is_a_call_only_after_an_earlier_call() {
    let names =
        ["/b/relu/Relu", "/b/relu_1/Relu", "/b/relu_2/Relu", "/b/ln_1/Relu", "/b/ln_2/Relu"];
    assert_eq!(named("Relu", &names), ["b.relu", "b.relu#2", "b.relu#3", "b.ln_1", "b.ln_2"]);
    let nodes =
        [node("Mul", "x v", "a").named("/fc/Mul"), node("Mul", "a w", "y").named("/fc_1/Mul")];
    assert_eq!(paths(with_weights(graph(nodes), &["v", "w"])), ["fc", "fc_1"]);
}

#[test]
fn dynamo_calls_are_counted_as_the_legacy_exporter_counts_them() {
    let nodes = [
        dynamo("b", node("Neg", "x", "t0")),
        dynamo("b.relu", node("Relu", "t0", "t1")),
        dynamo("other", node("Shape", "t1", "shape")),
        dynamo("b", node("Add", "t1 x", "t2")),
        dynamo("b.relu", node("Relu", "t2", "t3")),
        dynamo("fc", node("Mul", "t3 w", "t4")),
        dynamo("fc", node("Mul", "t4 w", "y")),
    ];
    let expected = ["b", "b.relu", "other", "b", "b.relu#2", "fc", "fc#2"];
    assert_eq!(paths(with_weights(graph(nodes), &["w"])), expected);
}

#[test]
fn a_table_that_is_applied_twice_does_not_make_a_second_call() {
    let nodes = [
        dynamo("attn", node("Neg", "x", "a")),
        dynamo("attn", node("Mul", "a cos", "q")),
        dynamo("cache", node("Abs", "q", "k")),
        dynamo("attn", node("Add", "k q", "b")),
        dynamo("attn", node("Mul", "b cos", "y")),
    ];
    let expected = ["attn", "attn", "cache", "attn", "attn"];
    assert_eq!(paths(with_weights(graph(nodes), &["cos"])), expected);
}

#[test]
fn the_stack_tells_a_second_call_from_a_second_line() {
    let at = |caller: u32, own: u32, input, output| {
        let frame = |line| format!("File \"m.py\", line {line}, in forward\n");
        let stack = frame(caller) + &frame(own);
        noted(dynamo("scale", node("Mul", input, output)), "pkg.torch.onnx.stack_trace", &stack)
    };
    let nodes = [at(9, 2, "x w", "a"), at(9, 3, "a w", "b"), at(10, 2, "b b", "y")];
    assert_eq!(paths(with_weights(graph(nodes), &["w"])), ["scale", "scale", "scale#2"]);
}

#[test]
fn a_weight_that_is_transposed_for_each_call_still_marks_the_second() {
    let nodes = [
        dynamo("fc", node("Transpose", "w", "first")),
        dynamo("fc", node("MatMul", "x first", "t")),
        node("Transpose", "w", "second"),
        dynamo("fc", node("MatMul", "t second", "y")),
    ];
    assert_eq!(paths(with_weights(graph(nodes), &["w"])), ["fc", "fc", "fc#2", "fc#2"]);
}

#[test]
fn a_convolution_is_not_named_for_its_batch_norm_nor_a_table_for_its_tied_weight() {
    let conv = dynamo("layer1.0.bn2", node("Conv", "x layer1.0.conv2.weight", "a"));
    let conv = noted(conv, "pkg.onnxscript.rewriter.rule_name", "FuseBatchNormIntoConv, Other");
    let nodes = [conv, dynamo("wte", node("Gather", "lm_head.weight a", "y"))];
    let graph = with_weights(graph(nodes), &["layer1.0.conv2.weight", "lm_head.weight"]);
    assert_eq!(paths(graph), ["layer1.0.conv2", "wte"]);
}

#[test]
fn holes_take_a_neighbours_scope() {
    let nodes = [
        dynamo("_empty_nn_module_stack_from_metadata_hook", node("Neg", "x", "a")),
        dynamo("attn.c_attn", node("Neg", "a", "b")),
        node("Split", "b", "c").named("node_Split_3"),
        dynamo("attn", node("Neg", "c", "y")),
    ];
    assert_eq!(paths(graph(nodes)), ["attn.c_attn", "attn.c_attn", "attn", "attn"]);
}

#[test]
fn weights_name_nodes_that_have_only_counters() {
    let nodes = [
        node("MatMul", "x val_1", "a").named("MatMul_0"),
        node("Relu", "a", "b").named("Relu_1"),
        node("MatMul", "b onnx::MatMul_9", "c").named("MatMul_2"),
        node("Add", "c fc2.bias", "y").named("Add_3"),
    ];
    let mut graph = with_weights(graph(nodes), &["val_1", "onnx::MatMul_9", "fc2.bias"]);
    let metadata_props = vec![entry("pkg.onnxscript.optimizer.folded_from", "['fc1.weight']")];
    graph.value_info.push(ValueInfoProto { name: "val_1".into(), ty: None, metadata_props });
    assert_eq!(paths(graph), ["fc1", "fc1", "fc2", "fc2"]);
}

#[test]
fn tensorflow_paths_lose_their_operators() {
    let names =
        ["dense_1/BiasAdd:0", "m/dense/Tensordot/MatMul;m/dense/BiasAdd", "bn/batchnorm/add_1"];
    assert_eq!(named("Add", &names), ["dense_1", "m.dense", "bn"]);
    assert_eq!(named("Conv", &["m/depthwise_conv2d/depthwise"]), ["m.depthwise_conv2d"]);
}

#[test]
fn other_names_are_kept_as_they_are() {
    let names = ["a/b", "a.b", "/a/b", "A/B", "a//b", "517", "输入层", "MatMul_3"];
    assert_eq!(named("MatMul", &names), names);
    assert_eq!(paths(graph([node("Relu", "x", "y"), node("Neg", "x", "_")])), ["y", "Neg"]);
}

#[test]
fn the_location_is_the_authors_innermost_frame() {
    let stack = "File \"/src/net.py\", line 80, in forward\n    x = self.block(x)\n  \
        File \"/src/block.py\", line 14, in forward\n    x = self.bn(x)\n  \
        File \"/lib/torch/nn/modules/batchnorm.py\", line 210, in forward\n    return f(";
    let mut relu = node("Relu", "x", "y");
    let traced = noted(relu.clone(), "pkg.torch.onnx.stack_trace", stack);
    assert_eq!(scopes::location(&traced).unwrap(), "block.py:14");
    assert_eq!(scopes::location(&relu), None);
    relu.doc_string = "/lib/torch/nn/functional.py(9): relu\n/src/net.py(31): forward\n".into();
    assert_eq!(scopes::location(&relu).unwrap(), "net.py:31");
    assert_eq!([&traced, &relu].map(scopes::function), [Some("forward"); 2]);
}
