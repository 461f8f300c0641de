use super::{
    Dimensions, FLOAT, ModelProto, NodeProto, assert_refused, graph, import, node, run, words,
};
use crate::graph::Removal;
use crate::import::proto::FunctionProto;

fn with_function(nodes: impl Into<Vec<NodeProto>>, body: impl Into<Vec<NodeProto>>) -> ModelProto {
    let (name, input, output) = ("Block".into(), words("x"), words("y"));
    let function = FunctionProto { name, input, output, node: body.into(), ..Default::default() };
    ModelProto { functions: vec![function], ..graph(nodes).fed("x", FLOAT, "2").into() }
}

#[test]
fn all_unsupported_operators_are_listed_at_once() {
    let custom = NodeProto { domain: "com.example".into(), ..node("Relu", "b", "y") };
    let nodes = [node("Frobnicate", "x", "a").named("first"), node("Block", "a", "b"), custom];
    assert_refused(
        with_function(nodes, [node("Swizzle", "x", "t"), node("Swizzle", "t", "y")]),
        "operators: Frobnicate (node `first`), com.example.Relu, Swizzle (2 nodes)",
    );
}

#[test]
fn faults_name_their_node() {
    let pool = || node("MaxPool", "x", "y").ints("kernel_shape", &[2]);
    for (nodes, expected) in [
        (
            vec![node("Add", "x lost", "y").named("sum")],
            "`sum` (Add): nothing defines its input `lost`",
        ),
        (vec![node("Neg", "y", "a"), node("Neg", "a", "y")], "node 1 (Neg) is in a cycle"),
        (vec![node("Neg", "x", "y"), node("Abs", "x", "y")], "`y` is already defined"),
        (vec![node("Neg", "x", "a")], "nothing defines the output `y`"),
        (vec![node("Relu", "x", "y").int("novel", 1)], "attribute `novel` is not supported"),
        (vec![node("Softmax", "x", "y").int("axis", i64::MIN)], "(Softmax): there is no axis"),
        (vec![node("MatMul", "x x", "y")], "(MatMul): cannot multiply"),
        (vec![node("Conv", "x", "y")], "(Conv): input 1 is missing"),
        (vec![pool().ints("strides", &[0])], "each of `strides` must be between 1 and"),
        (vec![pool().ints("pads", &[i64::MAX, 0])], "each of `pads` must be between 0 and"),
    ] {
        assert_refused(graph(nodes).fed("x", FLOAT, "1 2 3"), expected);
    }
}

#[test]
fn unsorted_nodes_keep_their_indices_and_all_are_accounted_for() {
    let nodes = [
        node("Reshape", "same shape", "y"),
        node("Identity", "x", "same"),
        node("Shape", "x", "shape"),
    ];
    let graph = import(graph(nodes).fed("x", FLOAT, "2"), &Dimensions::default()).unwrap().graph;
    assert_eq!(graph.sources[graph[graph.outputs[0]].origins.sources[0].0].index, 0);
    let removals: Vec<_> = graph.removals.iter().map(|(id, &reason)| (id.0, reason)).collect();
    assert_eq!(removals, [(1, Removal::Identity), (2, Removal::Folded)]);
}

#[test]
fn functions_take_attributes_from_each_call() {
    let call = |x, y, slope| node("Block", x, y).with("slope", |attribute| attribute.f = slope);
    let body = [node("LeakyRelu", "x", "y").with("alpha", |a| a.ref_attr_name = "slope".into())];
    let model = with_function([call("x", "t", 0.5), call("t", "y", 0.25)], body);
    assert_eq!(run(model, &[-8.0, 3.0]).1, [-1.0, 3.0]);
}

#[test]
fn a_recursive_function_is_refused() {
    let call = [node("Block", "x", "y")];
    assert_refused(with_function(call.clone(), call), "nest more than 32 deep");
}

#[test]
fn a_condition_on_a_shape_picks_its_branch() {
    let branch = |op_type| Some(Box::new(graph([node(op_type, "x", "y")])));
    let choose = node("If", "single", "y")
        .with("then_branch", |attribute| attribute.g = branch("Neg"))
        .with("else_branch", |attribute| attribute.g = branch("Abs"));
    let model = graph([node("Size", "x", "n"), node("Equal", "n one", "single"), choose]).integers(
        "one",
        &[],
        &[1],
    );
    assert_eq!(run(model.clone().fed("x", FLOAT, "1"), &[2.0]).1, [-2.0]);
    assert_eq!(run(model.fed("x", FLOAT, "2"), &[2.0, -3.0]).1, [2.0, 3.0]);
}
