//! Pins a model's symbols in a test, so that an edit which renames a kernel is seen in review.
//!
//! `cargo test --example snapshot_test` checks them, and `cargo insta review` accepts a change.

fn main() -> Result<(), kernym::Error> {
    print!("{}", kernym::symbols("examples/tiny_encoder.onnx")?);
    Ok(())
}

#[test]
fn symbols() {
    // This project keeps its snapshots in one folder; the line inside is all that yours needs.
    insta::with_settings!({ snapshot_path => "../snapshots" }, {
        insta::assert_snapshot!(kernym::symbols("examples/tiny_encoder.onnx").unwrap());
    });
}
