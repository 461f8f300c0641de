//! Binding shapes to open dimensions, and validating the `open` part.

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::tests::parse;
use super::{Formula, Launch, Manifest, Open, SizeId};

/// Joins `past` and `new` in one kernel, and has a `mask` for both.
fn valid() -> Manifest {
    let port = |name, length: usize, buffer: usize| json!({ "name": name, "dtype": "u8", "shape": [1, length], "buffer": buffer });
    let launch = json!({ "cuda": { "blocks": 5, "threads": 32, "shared_bytes": 0 } });
    let body = |body: usize| json!({ "body": body, "schedule": format!("body {body}"), "launch": launch, "count": 2, "sizes": [0] });
    let dim = |name, low: usize, input: usize| json!({ "name": name, "low": low, "high": 8, "input": input, "axis": 1 });
    let open = json!({
        "dims": [dim("past", 0, 0), dim("seq", 1, 1)],
        "formulas": [
            { "dim": 0 }, { "dim": 1 }, { "add": [0, 1] }, { "number": 1 }, { "number": 0 },
            { "if_at_most": [1, 3, 4, 3] }, { "number": -1 }, { "mul": [2, 6] }, { "number": 10 },
            { "add": [7, 8] },
        ],
        "conditions": [{ "size": 9, "message": "past + seq must be at most 10" }],
        "named": { "past": 0, "seq": 1, "total": 2 },
        "inputs": [[3, 0], [3, 1], [3, 2]], "outputs": [[3, 2]], "buffers": [0, 1, 2, 2],
        "kernels": [{
            "bodies": [body(0), body(1)], "selection": 5,
            "reads": [], "writes": [[2]], "flops": 2, "bytes": 4,
        }],
    });
    let manifest = json!({
        "format": 2, "machine": { "target": "cuda", "arch": "sm_80" }, "schedule": "tuned",
        "dims": { "past": 3, "seq": 2, "total": 5 }, "removed": [], "open": open,
        "digests": { "body_0.ptx": "", "body_1.ptx": "" },
        "inputs": [port("past", 3, 0), port("new", 2, 1), port("mask", 5, 2)],
        "outputs": [port("present", 5, 3)],
        "buffers": [{ "bytes": 3 }, { "bytes": 2 }, { "bytes": 5 }, { "bytes": 5 }],
        "kernels": [{
            "symbol": "cache_compute_concat", "layer": "", "sources": [], "schedule": "body 1",
            "body": 1, "reads": [0, 1], "writes": [3], "launch": launch,
            "work": { "reads": [], "writes": [{ "dtype": "u8", "shape": [5] }], "flops": 5, "bytes": 0 },
        }],
    });
    parse(&manifest.to_string()).unwrap()
}

fn open(manifest: &mut Manifest) -> &mut Open {
    manifest.open.as_mut().unwrap()
}

#[test]
fn shapes_decide_the_outputs_the_body_and_the_work() {
    let manifest = valid();
    let sizes = manifest.sizes_for(&[[1, 6], [1, 1], [1, 7]]).unwrap();
    assert_eq!((&sizes.outputs[0], &sizes.buffers), (&vec![1, 7], &vec![6, 1, 7, 7]));
    assert_eq!(sizes.launches, [(0, Launch::Cuda { blocks: 7, threads: 32, shared_bytes: 0 })]);
    assert!(manifest.size_arguments(0, &sizes).eq([6]));
    assert_eq!((manifest.work(0, &sizes).flops, manifest.schedule(0, &sizes)), (7, "body 0"));
    let moved = manifest.at(&sizes);
    assert_eq!(parse(&moved.to_json()).unwrap().example_sizes(), sizes);
    assert_eq!(manifest.files()[..2], ["body_1.ptx", "body_0.ptx"]);
}

#[test]
fn each_refusal_names_the_input_the_dimension_and_the_rule() {
    let cases = [
        (
            [[2, 1], [1, 1], [1, 2]],
            r#"input "past" has shape [2, 1], but the model was compiled for [1, past]"#,
        ),
        (
            [[1, 1], [1, 0], [1, 1]],
            r#"dimension `seq` is 0 in input "new", outside its range 1..8"#,
        ),
        (
            [[1, 4], [1, 2], [1, 7]],
            r#"dimension `total` is 7 in input "mask", but it must be past + seq, which is 6 for past = 4, seq = 2"#,
        ),
        (
            [[1, 8], [1, 3], [1, 11]],
            "past + seq must be at most 10; the inputs have past = 8, seq = 3",
        ),
    ];
    for (shapes, expected) in cases {
        assert_eq!(valid().sizes_for(&shapes).unwrap_err().to_string(), expected);
    }
}

#[test]
fn what_is_not_given_has_the_example_size() {
    let (manifest, named) = (valid(), IndexMap::from([("past".to_string(), 7)]));
    let (sizes, free) = manifest.complete_sizes(&[None; 3], &named).unwrap();
    assert_eq!((sizes.dims, &*free[0].name, free.len()), (vec![7, 2], "seq", 1));
    let error = manifest.complete_sizes(&[Some(&[1, 6]), None, None], &named).unwrap_err();
    assert!(error.to_string().starts_with("dimension `past` was given as 7"), "{error}");
}

#[test]
fn a_buffer_that_is_too_small_only_at_another_size_is_found_there() {
    let mut manifest = valid();
    open(&mut manifest).formulas.push(Formula::Number(5));
    open(&mut manifest).buffers[3] = SizeId(10);
    let error =
        parse(&manifest.to_json()).unwrap().sizes_for(&[[1, 4], [1, 2], [1, 6]]).unwrap_err();
    assert!(error.to_string().contains("does not fit in 5 bytes"), "{error}");
}

#[test]
fn each_inconsistency_is_named() {
    type Damage = fn(&mut Manifest);
    let cases: [(Damage, &str); 11] = [
        (|m| open(m).formulas[2] = Formula::Add(SizeId(2), SizeId(0)), "formula 2 refers"),
        (|m| open(m).formulas[0] = Formula::Dim(2), "formula 0 refers"),
        (|m| open(m).conditions[0].size = SizeId(10), "there is no formula 10"),
        (|m| open(m).inputs[1].clear(), "inputs differ in number or in rank"),
        (|m| open(m).buffers.clear(), "another number of buffers"),
        (|m| open(m).dims[0].axis = 2, "on no axis"),
        (|m| open(m).dims[0].high = 2, "example of `past` is out of range"),
        (|m| open(m).kernels[0].bodies.truncate(1), "has no body 1"),
        (|m| open(m).kernels[0].bodies[0].body = 9, "body_9.ptx has no digest"),
        (|m| open(m).kernels[0].flops = SizeId(0), "disagrees about cache_compute_concat"),
        (|m| open(m).named["total"] = SizeId(0), "disagrees about the dimensions"),
    ];
    for (damage, expected) in cases {
        let mut manifest = valid();
        damage(&mut manifest);
        let message = parse(&manifest.to_json()).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn steps_are_checked() {
    let with = |steps: Value| {
        let mut manifest = serde_json::to_value(valid()).unwrap();
        manifest["open"]["steps"] = steps;
        parse(&manifest.to_string())
    };
    let launch = json!({ "launch": { "kernels": { "start": 0, "end": 1 } } });
    with(json!([{ "jump_unless": { "condition": 0, "to": 2 } }, launch])).unwrap();
    for (step, expected) in [
        (launch.clone(), "launches the wrong kernels"),
        (json!({ "jump": { "to": 3 } }), "cannot jump to 3"),
        (json!({ "jump_unless": { "condition": 0, "to": 0 } }), "cannot jump to 0"),
        (json!({ "jump_unless": { "condition": 10, "to": 2 } }), "no formula 10"),
        (json!({ "draw": { "sizes": [0] } }), "finds an unknown size"),
        (json!({ "read": { "buffer": 4, "dtype": "u8", "sizes": [] } }), "unknown buffer"),
        (json!({ "read": { "buffer": 3, "dtype": "f32", "sizes": [] } }), "sizes of f32"),
        (json!({ "assign": { "sizes": [], "buffers": [[0, 3]] } }), "replaces an input"),
        (json!({ "append": { "to": 3, "from": 3 } }), "cannot append"),
    ] {
        let message = with(json!([launch, step])).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let message = with(json!([{ "jump": { "to": 1 } }])).unwrap_err().to_string();
    assert!(message.contains("no step launches kernel 0"), "{message}");
}

/// The JSON pointer of each number and each array in `value`.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let within = |(key, value): (String, _)| pointers(value, &format!("{at}/{key}"));
    match value {
        Value::Object(fields) => {
            fields.iter().map(|(k, v)| (k.clone(), v)).flat_map(within).collect()
        }
        Value::Array(items) => {
            let inner = items.iter().enumerate().map(|(i, v)| (i.to_string(), v)).flat_map(within);
            inner.chain([at.into()]).collect()
        }
        Value::Number(_) => vec![at.into()],
        _ => Vec::new(),
    }
}

#[test]
fn no_damage_makes_reading_or_binding_panic() {
    let (valid, mut refused, mut accepted) = (serde_json::to_value(valid()).unwrap(), 0, 0);
    for pointer in pointers(&valid["open"], "/open") {
        for value in [json!(0), json!(2), json!(9), json!(-1), json!(i64::MAX), json!([])] {
            let mut damaged = valid.clone();
            *damaged.pointer_mut(&pointer).unwrap() = value;
            let Ok(manifest) = parse(&damaged.to_string()) else {
                refused += 1;
                continue;
            };
            for [past, seq, total] in [[0, 1, 1], [8, 2, 10], [1, 1, 9], [usize::MAX; 3]] {
                if let Ok(sizes) = manifest.sizes_for(&[[1, past], [1, seq], [1, total]]) {
                    let moved = manifest.at(&sizes);
                    assert!(moved.outputs[0].bytes() as u64 <= moved.buffers[3].bytes);
                    accepted += 1;
                }
            }
        }
    }
    assert!(refused > 300 && accepted > 50, "{refused} refused, {accepted} accepted");
}
