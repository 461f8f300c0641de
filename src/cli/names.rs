//! `kernym names`.

use clap::Args;
use kernym::{Source, Symbol};
use serde_json::{Value, json};

use super::model::{GpuNeed, ModelArgs, Opened};
use super::{Outcome, print, print_json};

/// Print the kernels' symbols in launch order; needs no GPU and generates no code
#[derive(Args)]
#[command(after_help = "Example: kernym names model.onnx --json")]
pub struct Names {
    #[command(flatten)]
    model: ModelArgs,
    /// Print each kernel's layer and source nodes too, and the nodes that need no kernel
    #[arg(long)]
    json: bool,
}

impl Names {
    pub fn execute(self) -> Outcome {
        let (kernels, removed): (Vec<(Symbol, String, Vec<Source>)>, _) =
            match self.model.open(GpuNeed::None)?.0 {
                Opened::Source(model, options) => {
                    let plan = model.plan(&options)?;
                    (
                        plan.kernels()
                            .iter()
                            .cloned()
                            .map(|k| (k.symbol, k.layer, k.sources))
                            .collect(),
                        plan.removed(),
                    )
                }
                Opened::Compiled(artifact) => {
                    let manifest = artifact.manifest().clone();
                    let kernels = manifest
                        .kernels
                        .into_iter()
                        .map(|k| Ok((Symbol::parse(&k.symbol)?, k.layer, k.sources)));
                    (kernels.collect::<Outcome<_>>()?, manifest.removed)
                }
            };
        if !self.json {
            return print(
                &kernels.iter().map(|(symbol, ..)| format!("{symbol}\n")).collect::<String>(),
            );
        }
        let describe = |(symbol, layer, sources): &(Symbol, String, Vec<Source>)| json!({ "symbol": symbol, "task": symbol.task(), "node": symbol.node(), "layer": layer, "sources": sources });
        print_json(
            &json!({ "kernels": kernels.iter().map(describe).collect::<Value>(), "removed": removed }),
        )
    }
}
