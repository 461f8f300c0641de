//! From kernel IR to machine code and PTX, through LLVM.
//!
//! Schedules have already tiled, unrolled and vectorised, so LLVM only tidies up, selects
//! instructions and allocates registers. That keeps compiles short and the code as it was planned.

mod arithmetic;
mod elf;
mod lower;
mod ptx;

use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::context::Context;
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{
    self, CodeModel, FileType, InitializationConfig, RelocMode, TargetMachine, TargetTriple,
};

pub(crate) use elf::write_library;

use crate::error::{Error, Result};
use crate::kir::Function;
use crate::target::Target;

const PASSES: &str = "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,reassociate,\
    loop-mssa(loop-rotate,licm),gvn,instcombine<no-verify-fixpoint>,adce,simplifycfg)";

/// Gives the code of one body: position-independent x86-64 that starts at its first byte, or PTX.
pub(crate) fn generate(function: &Function, target: Target) -> Result<Vec<u8>> {
    with_module(function, target, |module, machine| {
        let emit = |kind| machine.write_to_memory_buffer(module, kind).map_err(failed);
        match target {
            Target::Cpu(_) => elf::flatten(emit(FileType::Object)?.as_slice()),
            Target::Cuda(_) => {
                let text = emit(FileType::Assembly)?;
                Ok(text.as_slice().iter().copied().take_while(|&byte| byte != 0).collect())
            }
        }
    })
}

/// The optimised LLVM IR of one body.
pub(crate) fn text(function: &Function, target: Target) -> Result<String> {
    with_module(function, target, |module, _| Ok(module.print_to_string().to_string()))
}

fn with_module<T>(
    function: &Function,
    target: Target,
    finish: impl FnOnce(&Module, &TargetMachine) -> Result<T>,
) -> Result<T> {
    let machine = target_machine(target)?;
    let context = Context::create();
    let module = context.create_module("kernym");
    module.set_triple(&machine.get_triple());
    module.set_data_layout(&machine.get_target_data().get_data_layout());
    lower::lower(&context, &module, function).map_err(failed)?;
    module.verify().map_err(failed)?;
    module.run_passes(PASSES, &machine, PassBuilderOptions::create()).map_err(failed)?;
    finish(&module, &machine)
}

fn target_machine(target: Target) -> Result<TargetMachine> {
    static INITIALISED: Once = Once::new();
    INITIALISED.call_once(|| {
        targets::Target::initialize_x86(&InitializationConfig::default());
        targets::Target::initialize_nvptx(&InitializationConfig::default());
    });
    let (triple, processor, features) = match target {
        Target::Cpu(isa) => {
            ("x86_64-unknown-linux-gnu", "x86-64".into(), format!("+{}", isa.features().join(",+")))
        }
        Target::Cuda(arch) => {
            let (sm, ptx) = arch.ptx_target();
            ("nvptx64-nvidia-cuda", format!("sm_{sm}"), format!("+ptx{ptx}"))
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

fn failed(message: impl ToString) -> Error {
    Error::bug("LLVM", message)
}
