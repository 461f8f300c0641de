//! What `--quantize` does to a model's outputs, which `kernym verify` reports.

use std::sync::Arc;

use kernym::{Model, Opened, Purpose, Request, Session};
use kernym_compiler::relative_error;
use serde_json::{Value, json};

use crate::cli::args::inputs::Inputs;
use crate::cli::failure::Outcome;

pub struct QuantizationError {
    /// The model with its float weights.
    exact: Box<Model>,
    errors: Vec<(String, f64)>,
}

impl QuantizationError {
    /// `None` unless `request` quantises.
    pub fn for_request(request: &Request) -> Outcome<Option<Self>> {
        let mut plain = request.clone();
        if plain.settings.quantize.take().is_none() {
            return Ok(None);
        }
        // Its notes were shown when it was first read.
        plain.on_event = Arc::new(|_| {});
        plain.settings.tune = false;
        Ok(match plain.open(Purpose::Describe)? {
            Opened::Model(exact, _) => Some(Self { exact, errors: Vec::new() }),
            Opened::Artifact(_) => None,
        })
    }

    /// Compares the outputs that `session` has just made from `inputs`, and gives a table.
    pub fn measure(&mut self, inputs: &Inputs, session: &Session) -> Outcome<String> {
        let mut table = format!("\n{:>9}  output, against the float weights\n", "L2 error");
        for (name, expected) in self.exact.evaluate(inputs)? {
            let error = relative_error(&session.output(&name)?, &expected);
            table += &format!("{error:9.1e}  {name}\n");
            self.errors.push((name, error));
        }
        Ok(table)
    }

    pub fn describe(&self) -> Value {
        self.errors.iter().map(|(name, error)| json!({ "output": name, "error": error })).collect()
    }
}
