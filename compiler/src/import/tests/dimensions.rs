use kernym_format::Tensor;

use super::{Dimensions, FLOAT, GraphProto, INT64, Imported, assert_fails};
use super::{graph, import, node};

fn decoder() -> GraphProto {
    graph([node("Relu", "x", "y")])
        .fed("mask", FLOAT, "batch past+1")
        .fed("x", FLOAT, "batch past 4")
        .fed("extra", FLOAT, "? ?")
}

fn shapes(imported: &Imported) -> Vec<Vec<usize>> {
    imported.graph.inputs.values().map(|&input| imported.graph[input].ty.fixed_shape()).collect()
}

fn options(named: &[(&str, usize)], shapes: &[(&str, &[usize])]) -> Dimensions {
    Dimensions {
        named: named.iter().map(|&(name, size)| (name.into(), size)).collect(),
        shapes: shapes.iter().map(|&(name, shape)| (name.into(), shape.into())).collect(),
        ..Dimensions::default()
    }
}

#[test]
fn open_sizes_get_defaults_and_notes() {
    let imported = import(decoder(), &Dimensions::default()).unwrap();
    assert_eq!(shapes(&imported), [vec![1, 129], vec![1, 128, 4], vec![1, 128]]);
    assert_eq!(imported.notes.len(), 3);
    assert_eq!(imported.notes[1].to_string(), "dimension `past` is open and was set to 128");
}

#[test]
fn one_shape_sizes_the_names_that_others_share() {
    let imported =
        import(decoder(), &options(&[], &[("x", &[3, 7, 4]), ("extra", &[5, 6])])).unwrap();
    assert_eq!(shapes(&imported), [vec![3, 8], vec![3, 7, 4], vec![5, 6]]);
    assert_eq!((imported.dims["batch"].get(), imported.notes.len()), (3, 0));
}

#[test]
fn unknown_and_conflicting_options_are_refused() {
    for (options, expected) in [
        (options(&[("seq", 2)], &[]), "no open dimension `seq`; it has batch, past"),
        (options(&[], &[("z", &[1])]), "no input `z`; it has extra, mask, x"),
        (options(&[], &[("x", &[1, 2, 5])]), "[batch, past, 4], not [1, 2, 5]"),
        (options(&[("batch", 2)], &[("x", &[3, 1, 4])]), "`batch` is 3 in input `x` but 2"),
    ] {
        assert_fails(import(decoder(), &options), expected);
    }
}

#[test]
fn only_values_that_decide_a_shape_are_compiled_in() {
    let model = graph([node("Abs", "sizes", "shape"), node("Reshape", "x shape", "y")])
        .fed("x", FLOAT, "6")
        .fed("sizes", INT64, "2");
    let open = import(model.clone(), &Dimensions::default()).unwrap();
    assert!(open.bound_inputs.is_empty() && open.graph.control.found.len() == 2);
    let inputs = [
        ("x".into(), Tensor::from_slice(&[6], &[0f32; 6]).unwrap()),
        ("sizes".into(), Tensor::from_slice(&[2], &[-3i32, 2]).unwrap()),
    ];
    let imported =
        import(model, &Dimensions { inputs: inputs.into(), ..Default::default() }).unwrap();
    assert_eq!(imported.graph[imported.graph.outputs[0]].ty.shape, [3, 2]);
    assert_eq!(imported.bound_inputs.len(), 1);
    assert_eq!(imported.bound_inputs["sizes"].to_vec(), Some(vec![-3i64, 2]));
}

#[test]
fn the_nodes_do_not_depend_on_sizes() {
    let model = graph([node("Reshape", "x flat", "row"), node("Expand", "row flat", "y")])
        .fed("x", FLOAT, "n 1")
        .integers("flat", &[2], &[1, 1]);
    let graph = import(model, &Dimensions::default()).unwrap().graph;
    let words: Vec<_> = graph.values().map(|value| graph[value].op.word()).collect();
    assert_eq!(words, ["input", "constant", "reshape", "expand"]);
}
