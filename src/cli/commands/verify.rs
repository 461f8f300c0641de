//! `kernym verify`.

use clap::Args;
use indexmap::IndexMap;
use kernym::{Opened, Plan, Purpose, Session, Sizes};
use kernym_compiler::Comparison;
use kernym_runtime::manifest::Port;
use serde_json::json;

use super::verify_quantized::QuantizationError;
use super::verify_sizes::sizes_to_verify;
use crate::cache::open_just_written;
use crate::cli::args::inputs::Inputs;
use crate::cli::args::session::SessionArgs;
use crate::cli::args::sizes::given_sizes;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::{note, print, print_json};

/// Compare each kernel with the reference interpreter, and name the first that differs
#[derive(Args)]
#[command(
    after_help = "Example: kernym verify model.onnx --precision f16 --dim sequence_length=16"
)]
pub struct Verify {
    #[command(flatten)]
    session: SessionArgs,
    /// Print the errors as JSON
    #[arg(long)]
    json: bool,
}

impl Verify {
    pub fn execute(self) -> Outcome {
        let (mut request, Opened::Model(model, options)) = self.session.open(Purpose::Run)? else {
            return Err(Failure::Refused(
                "an artifact holds no definitions to compare with; give its model".into(),
            ));
        };
        // The reference takes the random numbers of a model's first run, from the seed 0.
        request.settings.session.seed = 0;
        let (plan, folder) = (model.plan(&options)?, request.cache.staging_folder()?);
        plan.write_exposed(folder.path())?;
        let artifact = open_just_written(folder.path())?;
        let mut session = request.load_artifact(&artifact)?.session()?;
        let (manifest, given) = (artifact.manifest(), &request.settings.dimensions);
        let (sizes, free) = given_sizes(manifest, given)?;
        let seed = self.session.seed();
        for (name, tensor) in &given.inputs {
            session.set_input(name, tensor)?.into_iter().for_each(note);
        }
        let is_seeded =
            |port: &&Port| port.fixed_bytes.is_none() && !given.inputs.contains_key(&port.name);
        let seeded: Vec<_> = manifest.inputs.iter().filter(is_seeded).map(|it| &*it.name).collect();
        if !seeded.is_empty() {
            note(format_args!("made from seed {seed}: {}", seeded.join(", ")));
        }

        let mut quantization = QuantizationError::for_request(&request)?;
        let (mut described, mut departure) = (Vec::new(), None);
        for sizes in sizes_to_verify(manifest, sizes, &free) {
            if model.has_steps() {
                session = request.load_artifact(&artifact)?.session()?;
            }
            let (comparisons, inputs) = compare(&plan, &mut session, &sizes, &given.inputs, seed)?;
            let dims = manifest.open.as_ref().map(|open| open.dims_text(&sizes.dims));
            let at = dims.map_or(String::new(), |dims| format!(" at {dims}"));
            if !self.json {
                let row = |c: &Comparison| {
                    format!("{:9.1e} {:9.1e}  {}\n", c.error, c.tolerance, subject(c))
                };
                let rows: String = comparisons.iter().map(row).collect();
                print(&format!("{:>9} {:>9}  result{at}\n{rows}", "error", "allowed"))?;
            }
            if let Some(quantization) = &mut quantization {
                let table = quantization.measure(&inputs, &session)?;
                if !self.json {
                    print(&table)?;
                }
            }
            let names = manifest.open.iter().flat_map(|open| &open.dims).map(|dim| &dim.name);
            let dims: IndexMap<_, _> = names.zip(&sizes.dims).collect();
            let describe = |c: &Comparison| json!({ "symbol": c.symbol, "error": c.error, "tolerance": c.tolerance, "dims": dims });
            described.extend(comparisons.iter().map(describe));
            if let Some(first) = comparisons.iter().find(|c| c.error > c.tolerance) {
                let message = format!("{} departs from the reference{at}", subject(first));
                departure = Some((describe(first), message));
                break;
            }
        }
        let (first, message) = departure.unzip();
        if self.json {
            let mut all = json!({ "comparisons": described, "first_departure": first });
            quantization.into_iter().for_each(|it| all["quantization"] = it.describe());
            print_json(&all)?;
        }
        message.map_or(Ok(()), |message| Err(Failure::Check(message)))
    }
}

/// Runs the model at `sizes`, on the `given` inputs and on seeded ones, and checks each kernel. It
/// also gives all the inputs.
fn compare(
    plan: &Plan,
    session: &mut Session,
    sizes: &Sizes,
    given: &Inputs,
    seed: u64,
) -> Outcome<(Vec<Comparison>, Inputs)> {
    let manifest = session.manifest().at(sizes);
    let mut inputs = Inputs::new();
    for port in &manifest.inputs {
        let tensor = match given.get(&port.name) {
            Some(tensor) => kernym_runtime::accept_input(port, tensor)?.0,
            None => port.seeded(seed),
        };
        session.set_input(&port.name, &tensor)?;
        inputs.insert(port.name.clone(), tensor);
    }
    session.run()?;
    let flops: u64 = manifest.kernels.iter().map(|kernel| kernel.work.flops).sum();
    if flops > 1 << 30 {
        note(format_args!(
            "interpreting {} GFLOP, at seconds each; smaller sizes are quicker",
            flops >> 30
        ));
    }
    Ok((plan.compare(&inputs, &session.outputs()?)?, inputs))
}

fn subject(comparison: &Comparison) -> &str {
    comparison.symbol.as_ref().map_or("the whole model", |symbol| symbol.as_str())
}
