//! Models with open sizes: what is assumed, and that they compute what they do at fixed sizes.

use std::ops::RangeInclusive;

use indexmap::IndexMap;
use kernym_format::Tensor;
use prost::Message;

use super::{Dimensions, FLOAT, GraphProto, INT64, ModelProto, NodeProto, graph, node};
use crate::error::Result;
use crate::testing::open::{
    all_open, check_against_fixed, check_outputs, signature, tasks_of, words,
};
use crate::{Model, Note};

pub(super) fn model(proto: &GraphProto, dimensions: &Dimensions) -> Result<Model> {
    let bytes = ModelProto::from(proto.clone()).encode_to_vec();
    Model::from_onnx_bytes("m.onnx", bytes.into(), IndexMap::new(), dimensions)
}

/// Nodes written as `Op inputs > outputs; ...`. A number among the inputs is a list of that one
/// integer, and `'2` is a scalar.
fn nodes(text: &str) -> Vec<NodeProto> {
    let parse = |line: &str| {
        let (op, rest) = line.trim().split_once(' ').unwrap();
        let (inputs, outputs) = rest.split_once('>').unwrap();
        node(op, inputs, outputs)
    };
    text.split(';').map(parse).collect()
}

/// A graph of `parts` in which `x` has these `sizes`, with the numbers that its nodes name.
fn with_numbers(parts: impl IntoIterator<Item = Vec<NodeProto>>, sizes: &str) -> GraphProto {
    let all: Vec<_> = parts.into_iter().flatten().collect();
    let names: indexmap::IndexSet<_> = all.iter().flat_map(|node| node.input.clone()).collect();
    names.iter().fold(graph(all).fed("x", FLOAT, sizes), |graph, name| {
        let list: Result<Vec<i64>, _> =
            name.trim_start_matches('\'').split(',').map(str::parse).collect();
        match (list, name.parse()) {
            (Ok(list), _) if name.starts_with('\'') => graph.integers(name, &[], &list),
            (Ok(list), _) => graph.integers(name, &[list.len() as i64], &list),
            (_, Ok(number)) => graph.floats(name, &[], &[number]),
            _ => graph,
        }
    })
}

pub(super) fn sketch(text: &str, sizes: &str) -> GraphProto {
    with_numbers([nodes(text)], sizes)
}

fn ramp(count: usize) -> Vec<f32> {
    (0..count).map(|n| (n as f32 * 0.7).sin()).collect()
}

#[track_caller]
fn check(proto: GraphProto, expected: &str) {
    assert_eq!(check_against_fixed(&|dimensions| model(&proto, dimensions)), expected);
}

fn ranges(ranges: &[(&str, RangeInclusive<usize>)]) -> Dimensions {
    let ranges = ranges.iter().map(|(name, range)| (name.to_string(), range.clone())).collect();
    Dimensions { ranges, ..Dimensions::default() }
}

fn open_at(examples: &[(&str, &[usize])]) -> Dimensions {
    let examples = examples.iter().map(|&(name, shape)| (name.into(), shape.into())).collect();
    Dimensions { examples, ..all_open() }
}

/// One step of a decoder with 600 positions, a cache and a causal mask.
fn decoder() -> GraphProto {
    let parts = [
        nodes(
            "Shape x > s; Gather s '1 > seq; Shape cache > c; Gather c '1 > past; Add past seq > end",
        ),
        nodes("Range past end '1 > places; Gather table places > rows; Add x rows > q"),
        vec![
            node("Concat", "cache q", "keys").int("axis", 1),
            node("Transpose", "keys", "kt").ints("perm", &[0, 2, 1]),
        ],
        nodes("Range '0 end '1 > all; Unsqueeze places 1 > column; Less column all > hidden"),
        nodes("Where hidden -inf 0.0 > causal; Unsqueeze mask 1 > padding; MatMul q kt > dots"),
        nodes(
            "Mul dots 0.5 > scaled; Add scaled causal > a; Add a padding > b; Softmax b > w; MatMul w keys > y",
        ),
    ];
    with_numbers(parts, "batch seq 4")
        .fed("cache", FLOAT, "batch past 4")
        .fed("mask", FLOAT, "batch total")
        .floats("table", &[600, 4], &ramp(2400))
}

#[test]
fn a_decoder_infers_its_relation_and_its_limit() {
    check(
        decoder(),
        "[batch, seq, 4]; [batch, past, 4]; [batch, seq + past]; seq + past must be at most 600",
    );
    let tasks = tasks_of(&model(&decoder(), &all_open()).unwrap());
    assert_eq!(words(&tasks).len(), 3);
    let text = tasks.to_string();
    assert!(text.contains("task attention") && !text.contains("checked"), "{text}");
    assert!(text.contains("weight[i0 + past, i1]"), "{text}");
}

#[test]
fn attention_is_recognised_with_a_scale_that_is_open() {
    let parts = [
        nodes(
            "Shape x > s; Gather s '1 > d; Add d '1 > depth; CastLike depth x > real; Sqrt real > root; Div x root > q",
        ),
        nodes("Transpose x > k; MatMul q k > scores; Softmax scores > w; MatMul w x > y"),
    ];
    let proto = with_numbers(parts, "n depth");
    assert_eq!(words(&tasks_of(&model(&proto, &all_open()).unwrap())).len(), 1);
    check(proto, "[n, depth]");
}

fn microsoft(op: &str, inputs: &str, outputs: &str) -> Vec<NodeProto> {
    vec![NodeProto {
        domain: "com.microsoft".into(),
        ..node(op, inputs, outputs).int("num_heads", 2)
    }]
}

#[test]
fn fused_attention_operators_take_open_sizes() {
    let cached =
        |proto: GraphProto, heads| proto.fed("cache", FLOAT, &format!("batch {heads} past 2"));
    let standard = node("Attention", "x x x _ cache cache", "y").int("is_causal", 1);
    let standard =
        with_numbers([vec![standard.int("q_num_heads", 2).int("kv_num_heads", 2)]], "batch seq 4");
    check(cached(standard, 2), "[batch, seq, 4]; [batch, 2, past, 2]");

    let mut separate = microsoft("MultiHeadAttention", "x x x _ mask _ cache cache", "y");
    separate[0] = separate[0].clone().int("unidirectional", 1);
    let separate =
        cached(with_numbers([separate], "batch seq 4"), 2).fed("mask", INT64, "batch total");
    check(separate, "[batch, seq, 4]; [batch, 2, past, 2]; [batch, seq + past]");

    for positions in ["_", "ids"] {
        let inputs = format!("x _ _ cache cache last total table table {positions}");
        let mut grouped = microsoft("GroupQueryAttention", &inputs, "y");
        grouped[0] = grouped[0].clone().int("kv_num_heads", 1).int("do_rotary", 1);
        let lengths = "Shape x > s; Gather s '1 > seq; Shape cache > c; Gather c '2 > past; Add past seq > total; \
            Sub total '1 > end; Gather s 0 > batch; Expand end batch > last";
        let proto = cached(with_numbers([nodes(lengths), grouped], "batch seq 8"), 1).fed(
            "ids",
            INT64,
            "batch seq",
        );
        let proto = proto.floats("table", &[64, 1], &ramp(64));
        // At fixed sizes, the first task is `range_gather` for a prompt and `gather` for a step.
        let found = check_outputs(&|dimensions| model(&proto, dimensions), &|open, fixed| {
            assert_eq!(words(open)[1..], words(fixed)[1..]);
        });
        assert!(found.starts_with("[batch, seq, 8]; [batch, 1, past, 2]; [batch, seq]"), "{found}");
    }
}

#[test]
fn guesses_that_clash_are_derived_from_each_other() {
    let fixed = model(&decoder(), &Dimensions::default()).unwrap();
    assert_eq!(signature(&fixed), "[1, 128, 4]; [1, 128, 4]; [1, 256]");
    assert!(!fixed.is_open());
    assert!(
        fixed
            .notes()
            .iter()
            .any(|note| note.to_string().starts_with("total must be 256, because of node"))
    );
}

#[test]
fn an_error_says_whether_it_rests_on_a_guess() {
    let message = |proto| model(&proto, &Dimensions::default()).unwrap_err().to_string();
    let odd = message(sketch("Reshape x 0,3,5 > y", "n 4"));
    assert!(odd.ends_with("these sizes were only guessed: `n` = 1"), "{odd}");
    assert!(!message(sketch("Unsqueeze x 7 > y", "n 4")).contains("guessed"));
}

#[test]
fn ranges_leave_other_dimensions_fixed_or_derived() {
    let mut dimensions = ranges(&[("past", 0..=599)]);
    dimensions.named.insert("seq".into(), 1);
    let step = model(&decoder(), &dimensions).unwrap();
    assert_eq!(signature(&step), "[1, 1, 4]; [1, past, 4]; [1, past + 1]");
    assert_eq!((step.dim_axes.clone(), step.open_dims.dims[0].example), (vec![(1, 1)], 24));

    dimensions.ranges["past"] = 0..=1000;
    let error = model(&decoder(), &dimensions).unwrap_err().to_string();
    assert!(
        error.contains(
            "range 0..1000, but the model works only in 0..599, because of node 6 (Gather)"
        ),
        "{error}"
    );
    let joint = model(&decoder(), &ranges(&[("past", 0..=600), ("seq", 1..=600)])).unwrap();
    assert!(
        joint
            .notes()
            .iter()
            .any(|note| note.to_string().starts_with("seq + past must be at most 600"))
    );
}

#[test]
fn bad_ranges_are_refused() {
    let flat = sketch("Reshape x 12 > y", "n 4");
    for (dimensions, expected) in [
        (ranges(&[("n", 1..=8)]), "range 1..8, but it can only be 3, because of node 0 (Reshape)"),
        (ranges(&[("m", 1..=8)]), "no open dimension `m`"),
        (ranges(&[("n", RangeInclusive::new(8, 1))]), "cannot have the range 8..1"),
        (
            Dimensions { examples: [("x".into(), vec![9, 4])].into(), ..ranges(&[("n", 1..=8)]) },
            "outside its range",
        ),
    ] {
        let error = model(&flat, &dimensions).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_call_is_checked_against_every_assumption() {
    let open = model(&decoder(), &all_open()).unwrap();
    let values = |seq: usize, past: usize, total: usize| {
        let zeros = |shape: &[usize]| {
            Tensor::from_slice(shape, &vec![0f32; shape.iter().product()]).unwrap()
        };
        open.dim_values(&[zeros(&[2, seq, 4]), zeros(&[2, past, 4]), zeros(&[2, total])])
            .map_err(|it| it.to_string())
    };
    assert_eq!(values(3, 5, 8), Ok(vec![2, 3, 5]));
    assert!(
        values(3, 5, 9)
            .unwrap_err()
            .starts_with("input `mask` must be f32[batch, seq + past], not f32[2, 9]")
    );
    assert!(
        values(3, 598, 601)
            .unwrap_err()
            .starts_with("seq + past must be at most 600, because of node 6")
    );
}

#[test]
fn the_identity_does_not_depend_on_the_example() {
    let identity = |dimensions| model(&decoder(), &dimensions).unwrap().identity().unwrap();
    let prompt = identity(open_at(&[("x", &[1, 7, 4]), ("cache", &[1, 0, 4]), ("mask", &[1, 7])]));
    assert_eq!(
        prompt,
        identity(open_at(&[("x", &[3, 1, 4]), ("cache", &[3, 9, 4]), ("mask", &[3, 10])]))
    );
    assert_eq!(prompt, identity(all_open()));
    assert_ne!(prompt, identity(ranges(&[("batch", 1..=4)])));
}

#[test]
fn an_assumption_holds_at_the_sizes_that_were_given() {
    let add = sketch("Add x z > y", "? 4").fed("z", FLOAT, "? 4");
    let at = |x, z| model(&add, &open_at(&[("x", &[x, 4]), ("z", &[z, 4])]));
    assert_eq!(signature(&at(1, 1).unwrap()), "[x[0], 4]; [x[0], 4]");
    let stretched = at(5, 1).unwrap();
    assert_eq!(signature(&stretched), "[x[0], 4]; [1, 4]");
    let node = "node 0 (Add)".into();
    assert_eq!(stretched.notes(), [Note::FixedDimension { name: "z[0]".into(), size: 1, node }]);
    assert!(at(5, 2).unwrap_err().to_string().contains("[[5, 4], [2, 4]] do not broadcast"));

    let squeeze = sketch("Squeeze x > y", "n 4");
    assert_eq!(signature(&model(&squeeze, &open_at(&[("x", &[1, 4])])).unwrap()), "[1, 4]");
    check(squeeze, "[n, 4]; n must be at least 2");
}

#[test]
fn a_declared_formula_yields_to_the_nodes() {
    let mut proto = decoder();
    proto.input.pop();
    let open = model(&proto.fed("mask", FLOAT, "batch past+1"), &all_open()).unwrap();
    assert_eq!(open.dims["past+1"].to_string(), "seq + past");
    check(sketch("Relu x > y", "n").fed("z", FLOAT, "2*n+1"), "[n]; [n * 2 + 1]");
}

#[test]
fn layout_operators_take_open_sizes() {
    check(sketch("Reshape x 0,-1,2 > r; Flatten r > y", "n m 4"), "[n, m, 4]");
    check(sketch("Slice x 2 -1 1 > y", "n m"), "[n, m]");
    check(sketch("Slice x -3 9223372036854775807 1 2 > y", "n m"), "[n, m]");
    check(
        sketch("Slice x -1 -9223372036854775807 1 -1 > y", "n m"),
        "[n, m]; m must be at least 1",
    );
    check(sketch("Gather x '-1 > y", "n m"), "[n, m]; n must be at least 1");
    check(sketch("Tile x 2,3 > t; Pad t 1,0,0,2 > y", "n m"), "[n, m]");
    check(
        with_numbers([vec![node("Pad", "x 0,2,0,1", "y").text("mode", "reflect")]], "n m"),
        "[n, m]; m must be at least 1",
    );
    check(sketch("Split x > a y b", "n 2"), "[n, 2]");
    check(sketch("Reshape x -1,3 > y", "n"), "[(n / 3) * 3]");
}

#[test]
fn reductions_and_ordered_operators_take_open_sizes() {
    check(sketch("ReduceMean x 1 > m; Sub x m > d; Softmax d > y", "n m"), "[n, m]");
    check(sketch("CumSum x '1 > y", "n m"), "[n, m]");
    check(sketch("TopK x 3 > y i", "n m"), "[n, m]; m must be at least 3");
    check(sketch("ArgMax x > y", "n m"), "[n, m]; n must be at least 1");
    let rnn = sketch("RNN x w r > all y", "steps batch 2");
    check(
        rnn.floats("w", &[1, 3, 2], &ramp(6)).floats("r", &[1, 3, 3], &ramp(9)),
        "[steps, batch, 2]; steps must be at least 1",
    );
}

#[test]
fn windows_take_open_sizes() {
    let pool = |op| node(op, "x", "y").ints("kernel_shape", &[3]).ints("strides", &[2]);
    let over = |node| with_numbers([vec![node]], "n 2 w");
    check(over(pool("MaxPool")), "[n, 2, w]; w must be at least 3");
    check(over(pool("AveragePool").int("ceil_mode", 1).ints("pads", &[1, 2])), "[n, 2, w]");
    check(
        over(pool("AveragePool").text("auto_pad", "SAME_LOWER")),
        "[n, 2, w]; w must be at least 1",
    );
    let conv = over(node("Conv", "x k", "y").ints("strides", &[3]).text("auto_pad", "SAME_UPPER"));
    check(conv.floats("k", &[2, 2, 2], &ramp(8)), "[n, 2, w]; w must be at least 1");
}

#[test]
fn a_skip_connection_needs_a_multiple() {
    let down =
        |from, to| vec![node("MaxPool", from, to).ints("kernel_shape", &[2]).ints("strides", &[2])];
    let up = nodes("Resize c _ twice > d; Add d b > e; Resize e _ twice > f; Add f x > y");
    let net = with_numbers([down("x", "b"), down("b", "c"), up], "n 2 w").floats(
        "twice",
        &[3],
        &[1.0, 1.0, 2.0],
    );
    let ranged = model(&net, &ranges(&[("w", 1..=99)])).unwrap();
    assert!(
        ranged.notes().iter().any(|note| note.to_string().starts_with("w must be a multiple of 4"))
    );
    check(net, "[n, 2, (w / 4) * 4]; w must be at least 4; w must be at most 16777216");
}

#[test]
fn resizing_computes_what_the_tables_hold() {
    for mode in ["nearest", "linear", "cubic"] {
        for coordinates in ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"] {
            let resize = |inputs| {
                vec![
                    node("Resize", inputs, "y")
                        .text("mode", mode)
                        .text("coordinate_transformation_mode", coordinates),
                ]
            };
            let to_size = with_numbers([nodes("Shape z > s"), resize("x _ _ s")], "n w")
                .fed("z", FLOAT, "n v");
            let by =
                |scale| with_numbers([resize("x _ by")], "n w").floats("by", &[2], &[1.0, scale]);
            for proto in [to_size, by(3.0), by(1.5), by(0.5)] {
                let found = check_against_fixed(&|dimensions| model(&proto, dimensions));
                assert!(found.starts_with("[n, w]"), "{found}");
            }
        }
    }
}

#[test]
fn sizes_are_followed_through_floats() {
    let cast = |from, to, code: i32| vec![node("Cast", from, to).int("to", code.into())];
    let parts = [
        nodes("Shape x > s"),
        cast("s", "f", FLOAT),
        nodes("Div f 7.0 > q; Ceil q > c; Mul c 3.5 > m; Floor m > g"),
        cast("g", "size", INT64),
        nodes("ReduceSum x > sum; Expand sum size > y"),
    ];
    check(with_numbers(parts, "n"), "[n]; n must be at most 16777215");
    let pad = "Shape x > s; Mod s 7 > r; Sub 7 r > d; Mod d 7 > p; Mul p 0,1 > pads; Pad x pads > w; Reshape w -1,7 > y";
    check(sketch(pad, "n"), "[n]");
}

#[test]
fn open_constants_are_computed_by_their_readers() {
    check(sketch("Shape x > y", "n m 3"), "[n, m, 3]");
    check(
        sketch(
            "Shape x > s; ConstantOfShape s > z; Add z 1.0 > o; CumSum o '1 > c; Mul x c > y",
            "n m",
        ),
        "[n, m]",
    );
    check(sketch("Shape x > s; Expand 1.0 s > o; Trilu o > t; Mul x t > y", "n m"), "[n, m]");
    let sliced = sketch("Shape x > s; Slice table 0 s > rows; Add x rows > y", "n").floats(
        "table",
        &[20],
        &ramp(20),
    );
    check(sliced, "[n]; n must be at most 20");
    let written = "Size x > count; Range '0 count '2 > at; Unsqueeze at 1 > where; Gather x at > old; Neg old > new; ScatterND x where new > y";
    check(sketch(written, "n"), "[n]; n must be at least 1");
}

#[test]
fn gathers_at_positions_that_count_need_no_checks() {
    let stored =
        sketch("Shape x > s; Slice ids 0 s > at; Gather table at > rows; Add x rows > y", "n");
    let stored =
        stored.integers("ids", &[90], &Vec::from_iter(2..92)).floats("table", &[50], &ramp(50));
    let of_input =
        sketch("Size x > count; Range '0 count '1 > at; Gather z at > g; Add x g > y", "n")
            .fed("z", FLOAT, "m");
    for (proto, expected) in [
        (stored, "[n]; n must be at most 48"),
        (of_input, "[n]; [m]; m must be at least 1; m must be at least n"),
    ] {
        let text = tasks_of(&model(&proto, &all_open()).unwrap()).to_string();
        assert!(!text.contains("checked"), "{text}");
        check(proto, expected);
    }
}

#[test]
fn a_size_that_must_be_known_fixes_only_its_own_dimension() {
    let open = model(&sketch("DFT x > y", "n length 2"), &open_at(&[("x", &[3, 6, 2])])).unwrap();
    assert_eq!(signature(&open), "[n, 6, 2]");
    assert_eq!(
        open.notes()[0].to_string(),
        "dimension `length` cannot stay open and was fixed at 6, because of node 0 (DFT)"
    );
}
