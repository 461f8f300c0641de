//! Lowers a kernel's signature and control flow, and hands each instruction to the file for it.

use std::path::Path;

use inkwell::attributes::AttributeLoc;
use inkwell::context::Context;
use inkwell::module::Module;
use inkwell::values::{BasicValueEnum, FunctionValue, IntValue};
use inkwell::{AddressSpace, IntPredicate};
use kernym_format::manifest::{Launch, PTX_ENTRY};

use super::lines::Locations;
use super::lowering::{Lowered, Lowering, enum_attribute};
use super::{instrumentation, pipeline};
use crate::kir::{Builtin, Directives, Function, Op, Statement, Type, Value};

const PTX_KERNEL_CONVENTION: u32 = 71;

pub(super) fn lower<'c>(
    context: &'c Context,
    module: &Module<'c>,
    function: &Function,
    program: Option<&Path>,
) -> Lowered<()> {
    let entry = declare(context, module, function);
    let builder = context.create_builder();
    builder.position_at_end(context.append_basic_block(entry, "entry"));
    let values = vec![None; function.values.len()];
    let (locals, locations) = (Vec::new(), program.map(|file| Locations::new(module, entry, file)));
    let mut lowering =
        Lowering { context, module, builder, function, entry, values, locals, locations };
    for &local in &function.locals {
        lowering.locals.push(lowering.builder.build_alloca(lowering.ty(local), "")?);
    }
    if lowering.is_gpu() {
        lowering.prefetch_tensor_maps()?;
        lowering.begin_kernel()?;
        lowering.block(&function.body)?;
        lowering.end_kernel()?;
    } else {
        lowering.block(&function.body)?;
    }
    lowering.builder.build_return(None).map(drop)
}

fn declare<'c>(
    context: &'c Context,
    module: &Module<'c>,
    function: &Function,
) -> FunctionValue<'c> {
    let pointer = |space: u16| context.ptr_type(AddressSpace::from(space)).into();
    let (name, parameters, attributes) = match function.launch {
        Launch::Cpu { .. } => (
            "body",
            vec![pointer(0), context.i64_type().into(), context.i64_type().into(), pointer(0)],
            // A body is linked with no library, so it must not call memcpy or a stack probe.
            vec![
                ("no-builtins", String::new()),
                ("probe-stack", "inline-asm".into()),
                ("tune-cpu", "generic".into()),
            ],
        ),
        Launch::Cuda { threads, .. } => {
            let Directives { cluster, resident, no_unroll, .. } = function.directives;
            if no_unroll {
                module.set_inline_assembly(".pragma \"nounroll\";");
            }
            let mut attributes = vec![("nvvm.maxntid", threads.to_string())];
            attributes.extend(cluster.map(|size| ("nvvm.cluster_dim", format!("{size},1,1"))));
            attributes.extend(resident.map(|blocks| ("nvvm.minctasm", blocks.to_string())));
            let sizes = vec![context.i32_type().into(); function.sizes.len()];
            let [tensors, instruments] =
                [function.arguments, instrumentation::PARAMETERS].map(|n| vec![pointer(1); n]);
            let maps = vec![pointer(0); function.tensor_maps.len()];
            (PTX_ENTRY, [tensors, sizes, instruments, maps].concat(), attributes)
        }
    };
    let entry = module.add_function(name, context.void_type().fn_type(&parameters, false), None);
    for (key, value) in attributes {
        entry.add_attribute(AttributeLoc::Function, context.create_string_attribute(key, &value));
    }
    entry.add_attribute(AttributeLoc::Function, enum_attribute(context, "nounwind", 0));
    if matches!(function.launch, Launch::Cuda { .. }) {
        pipeline::declare_tensor_maps(context, entry, function.tensor_maps.len());
        entry.set_call_conventions(PTX_KERNEL_CONVENTION);
        entry.add_attribute(AttributeLoc::Function, enum_attribute(context, "convergent", 0));
    }
    entry
}

impl<'c> Lowering<'_, 'c> {
    fn block(&mut self, block: &[Statement]) -> Lowered<()> {
        let outer = self.builder.get_current_debug_location();
        block.iter().try_for_each(|statement| self.statement(statement))?;
        // A loop's increment and test get the loop's line, not that of its last statement.
        outer.into_iter().for_each(|outer| self.builder.set_current_debug_location(outer));
        Ok(())
    }

    fn statement(&mut self, statement: &Statement) -> Lowered<()> {
        match statement {
            Statement::Let(value, op) => {
                self.values[value.0] = Some(self.op(op, self.function.ty(*value))?)
            }
            Statement::Set(local, value) => {
                self.builder.build_store(self.locals[local.0], self.get(*value))?;
            }
            Statement::Store(access, value) => self.store(access, self.get(*value))?,
            Statement::For { counter, start, end, body } => {
                self.for_loop(*counter, [*start, *end], body)?
            }
            Statement::If(condition, body) => {
                self.branch(self.get(*condition).into_int_value(), body)?
            }
            Statement::Role { warp, warps, body } => {
                let (number, is_among) = self.warp_among(warps)?;
                self.values[warp.0] = Some(number);
                self.branch(is_among, body)?
            }
            Statement::Pipeline(instruction) => self.pipeline(instruction)?,
            Statement::Raise { word, number } if self.is_gpu() => {
                self.raise_on_gpu(*word, *number)?
            }
            Statement::Raise { word, number } => {
                let word = self.get(*word).into_pointer_value();
                self.builder.build_store(word, self.get(*number))?;
            }
            Statement::Prefetch(pointer) if self.is_gpu() => {
                self.instruction("prefetch.global.L2 [$0];", "l,", &[self.get(*pointer)])?
            }
            Statement::Prefetch(pointer) => {
                let pointer = self.get(*pointer);
                let [read, second_level, data] = [0, 2, 1].map(|flag| self.int32(flag));
                self.call(
                    "llvm.prefetch",
                    &[pointer.get_type()],
                    &[pointer, read, second_level, data],
                )?;
            }
            Statement::Line(line) => {
                if let Some(locations) = &self.locations {
                    self.builder.set_current_debug_location(locations.at(self.context, *line));
                }
            }
            Statement::Hopper(instruction) => self.hopper(instruction)?,
            Statement::Barrier => self.instruction("bar.sync 0;", "", &[])?,
            Statement::CopyAsync { to, from, valid, evict_first } => {
                self.copy_async([*to, *from, *valid], *evict_first)?
            }
            Statement::CommitCopies => self.instruction("cp.async.commit_group;", "", &[])?,
            Statement::WaitCopies(groups) => {
                self.instruction(&format!("cp.async.wait_group {groups};"), "", &[])?
            }
        }
        Ok(())
    }

    fn branch(&mut self, condition: IntValue<'c>, body: &[Statement]) -> Lowered<()> {
        let [then, after] =
            ["then", "after"].map(|name| self.context.append_basic_block(self.entry, name));
        self.builder.build_conditional_branch(condition, then, after)?;
        self.builder.position_at_end(then);
        self.block(body)?;
        self.builder.build_unconditional_branch(after)?;
        self.builder.position_at_end(after);
        Ok(())
    }

    fn for_loop(&mut self, counter: Value, bounds: [Value; 2], body: &[Statement]) -> Lowered<()> {
        let [start, end] = bounds.map(|bound| self.get(bound).into_int_value());
        let before = self.builder.get_insert_block().expect("the builder is in a block");
        let [test, step, after] =
            ["test", "step", "after"].map(|name| self.context.append_basic_block(self.entry, name));
        self.builder.build_unconditional_branch(test)?;

        self.builder.position_at_end(test);
        let phi = self.builder.build_phi(start.get_type(), "")?;
        let now = phi.as_basic_value().into_int_value();
        let more = self.builder.build_int_compare(IntPredicate::SLT, now, end, "")?;
        self.builder.build_conditional_branch(more, step, after)?;

        self.builder.position_at_end(step);
        self.values[counter.0] = Some(now.into());
        self.block(body)?;
        let next = self.builder.build_int_nsw_add(now, start.get_type().const_int(1, false), "")?;
        let last = self.builder.get_insert_block().expect("the builder is in a block");
        phi.add_incoming(&[(&start, before), (&next, last)]);
        self.builder.build_unconditional_branch(test)?;
        self.builder.position_at_end(after);
        Ok(())
    }

    fn op(&self, op: &Op, ty: Type) -> Lowered<BasicValueEnum<'c>> {
        match op {
            Op::Builtin(builtin) if self.is_gpu() => self.gpu_builtin(*builtin),
            Op::Builtin(builtin) => self.cpu_builtin(*builtin, ty),
            Op::Get(local) => self.builder.build_load(self.ty(ty), self.locals[local.0], ""),
            Op::Unary(op, a) => self.unary(*op, *a),
            Op::Binary(op, a, b) => self.binary(*op, *a, *b),
            Op::MulAdd(a, b, c) => {
                self.intrinsic("llvm.fmuladd", &[self.ty(ty)], &[*a, *b, *c].map(|x| self.get(x)))
            }
            Op::MaxNum(a, b) => {
                self.intrinsic("llvm.maxnum", &[self.ty(ty)], &[*a, *b].map(|x| self.get(x)))
            }
            Op::Permute(value, lanes) => self.permute(*value, *lanes),
            Op::DotAdd(dot, a, b, sum) => self.dot_add(*dot, [*a, *b, *sum]),
            Op::Select(condition, a, b) => {
                self.select(self.get(*condition), self.get(*a), self.get(*b))
            }
            Op::Cast(value) => self.cast(*value, ty),
            Op::Bitcast(value) => self.builder.build_bit_cast(self.get(*value), self.ty(ty), ""),
            Op::Shuffle(value, lanes) => self.shuffle(self.get(*value), lanes),
            Op::Pack(lanes) => {
                self.pack(&lanes.iter().map(|&lane| self.get(lane)).collect::<Vec<_>>())
            }
            Op::Offset(pointer, count, size) => {
                self.offset(self.get(*pointer), self.get(*count), *size)
            }
            Op::Load { access, constant } => self.load(access, ty, *constant),
            Op::FastExp2(value) => self.each_lane("ex2.approx.ftz.f32", *value),
            Op::OptimizationBarrier(value) => self.optimization_barrier(*value),
            Op::FastReciprocal(value) => self.each_lane("rcp.approx.ftz.f32", *value),
            Op::LoadCluster(pointer, rank) => self.load_cluster(*pointer, *rank, ty),
            Op::ShuffleXor(value, mask) => self.shuffle_xor(*value, *mask),
            Op::Collective(collective, value) => self.collective(*collective, *value),
            Op::LoadFragments { row, transposed } => self.ldmatrix(*row, *transposed, ty),
            Op::MatrixMulAdd { a, b, sum } => self.mma(*a, *b, *sum),
        }
    }

    fn cpu_builtin(&self, builtin: Builtin, ty: Type) -> Lowered<BasicValueEnum<'c>> {
        let parameters = self.entry.get_params();
        let slot = |position| {
            let slot = self.offset(parameters[0], self.int32(position), size_of::<u64>())?;
            self.builder.build_load(self.ty(ty), slot.into_pointer_value(), "")
        };
        Ok(match builtin {
            Builtin::Argument(position) => slot(position)?,
            // A size is read wherever it is used. As an invariant, it can stay in a register.
            Builtin::Size(position) => self.invariant(slot(self.function.arguments + position)?),
            Builtin::FirstUnit => parameters[1],
            Builtin::EndUnit => parameters[2],
            Builtin::Scratch => parameters[3],
            Builtin::Block | Builtin::Thread => unreachable!("the CPU has no {builtin:?}"),
        })
    }
}
