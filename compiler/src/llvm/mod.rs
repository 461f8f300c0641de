//! From kernel IR to machine code and PTX, through LLVM.
//!
//! Schedules have already tiled, unrolled and vectorised, so LLVM runs only a few clean-up passes,
//! selects instructions and allocates registers. That keeps compiles short, and leaves the loops as
//! the schedule wrote them.

mod arithmetic;
mod code;
mod elf;
mod fatal;
mod hopper;
mod instrumentation;
mod lines;
mod lower;
mod lowering;
mod memory;
mod pipeline;
mod ptx;
mod vectors;
mod x86;

use std::path::Path;
use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::context::Context;
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{
    self, CodeModel, FileType, InitializationConfig, RelocMode, TargetMachine, TargetTriple,
};

pub(crate) use code::Code;
pub(crate) use elf::write_library;

use self::code::failed;
use crate::device::Target;
use crate::error::Result;
use crate::kir::Function;

const PASSES: &str = "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,reassociate,\
    loop-mssa(loop-rotate,licm),gvn,instcombine<no-verify-fixpoint>,adce,simplifycfg)";

/// Generates machine code or PTX. `program` is the `.kn` file that the function's lines refer to.
pub(crate) fn generate(
    function: &Function,
    target: Target,
    program: Option<&Path>,
) -> Result<Code> {
    with_module(function, target, program, move |module, machine| {
        let emit = |kind| machine.write_to_memory_buffer(module, kind).map_err(failed);
        match target {
            Target::Cpu(_) => {
                let object = emit(FileType::Object)?;
                Ok(Code {
                    bytes: elf::flatten(object.as_slice())?,
                    rows: lines::read_rows(object.as_slice())?,
                })
            }
            Target::Cuda(_) => {
                let text = emit(FileType::Assembly)?;
                let text = String::from_utf8_lossy(text.as_slice());
                let ptx = lines::without_debug_sections(text.trim_end_matches('\0'));
                Ok(Code { bytes: ptx.into(), rows: Vec::new() })
            }
        }
    })
}

/// The optimised LLVM IR of one body.
pub(crate) fn text(function: &Function, target: Target, program: Option<&Path>) -> Result<String> {
    with_module(function, target, program, |module, _| Ok(module.print_to_string().to_string()))
}

fn with_module<T: Send + 'static>(
    function: &Function,
    target: Target,
    program: Option<&Path>,
    finish: impl FnOnce(&Module, &TargetMachine) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (function, program) = (function.clone(), program.map(Path::to_path_buf));
    fatal::guarded(move || {
        let machine = target_machine(target, hopper::least_ptx_version(&function))?;
        let context = Context::create();
        let module = context.create_module("kernym");
        module.set_triple(&machine.get_triple());
        module.set_data_layout(&machine.get_target_data().get_data_layout());
        lower::lower(&context, &module, &function, program.as_deref()).map_err(failed)?;
        module.verify().map_err(failed)?;
        module.run_passes(PASSES, &machine, PassBuilderOptions::create()).map_err(failed)?;
        finish(&module, &machine)
    })
}

fn initialise() {
    static INITIALISED: Once = Once::new();
    INITIALISED.call_once(|| {
        fatal::handle_fatal_errors();
        targets::Target::initialize_x86(&InitializationConfig::default());
        targets::Target::initialize_nvptx(&InitializationConfig::default());
    });
}

fn target_machine(target: Target, least_ptx: u32) -> Result<TargetMachine> {
    initialise();
    let (triple, processor, features) = match target {
        Target::Cpu(isa) => (
            "x86_64-unknown-linux-gnu",
            "x86-64".into(),
            format!("+{}", isa.extensions().join(",+")),
        ),
        Target::Cuda(arch) => {
            let (sm, ptx) = arch.ptx_target();
            ("nvptx64-nvidia-cuda", sm.to_string(), format!("+ptx{}", ptx.max(least_ptx)))
        }
    };
    let triple = TargetTriple::create(triple);
    let level = OptimizationLevel::Aggressive;
    (targets::Target::from_triple(&triple).map_err(failed)?)
        .create_target_machine(
            &triple,
            &processor,
            &features,
            level,
            RelocMode::PIC,
            CodeModel::Small,
        )
        .ok_or_else(|| failed(format!("there is no target machine for {target:?}")))
}
