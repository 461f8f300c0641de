//! `kernym compile`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use kernym::{Opened, Purpose, Stage};
use kernym_format::files::artifact_files;
use serde_json::json;

use crate::cli::args::model::ModelArgs;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::{print, print_json, say};

/// Write an artifact; for CUDA too, with no GPU
#[derive(Args)]
#[command(
    after_help = "Example: kernym compile model.onnx --target cuda --arch sm_90a -o model.kernym"
)]
pub struct Compile {
    #[command(flatten)]
    model: ModelArgs,
    /// The artifact's folder: a new one, an empty one, or an artifact to replace
    #[arg(short, long, value_name = "DIR", required_unless_present = "emit")]
    output: Option<PathBuf>,
    /// Compile a decoder that keeps a cache of this many positions in place, for C or Rust
    #[arg(long, value_name = "N")]
    capacity: Option<NonZeroUsize>,
    /// Print a stage: program, graph, rewrite, tasks, schedule, kernel, llvm or ptx
    #[arg(long, value_name = "STAGE")]
    emit: Option<Stage>,
    /// Print the artifact's folder and symbols as JSON
    #[arg(long, conflicts_with = "emit")]
    json: bool,
}

impl Compile {
    pub fn execute(mut self) -> Outcome {
        if let Some(capacity) = self.capacity {
            self.model.keep_cache(capacity.get());
        }
        self.model.protect_from(self.output.iter().flat_map(|folder| artifact_files(folder)))?;
        let (_, Opened::Model(model, options)) = self.model.open(Purpose::Compile)? else {
            return Err(Failure::Refused(
                "that is an artifact already; give the model that it came from".into(),
            ));
        };
        let plan = model.plan(&options)?;
        if let Some(stage) = self.emit {
            print(&plan.text(stage)?)?;
        }
        let Some(folder) = self.output else { return Ok(()) };
        plan.write(&folder)?;
        say(format_args!("wrote {} kernels to {}", plan.kernels().len(), folder.display()));
        if self.json {
            let symbols: Vec<_> = plan.kernels().iter().map(|kernel| &kernel.symbol).collect();
            print_json(&json!({ "artifact": folder.to_string_lossy(), "symbols": symbols }))?;
        }
        Ok(())
    }
}
