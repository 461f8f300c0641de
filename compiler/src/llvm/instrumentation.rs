//! A CUDA kernel's timestamps and device-side assertions, as [`instrumentation`] specifies them.
//!
//! Neither keeps a register through the kernel's body, and each costs a few instructions when it is
//! off. So the code that is timed is the code that ships.

use std::mem::offset_of;

use inkwell::attributes::AttributeLoc;
use inkwell::basic_block::BasicBlock;
use inkwell::values::BasicValueEnum;
use inkwell::{AddressSpace, IntPredicate};
#[cfg(doc)]
use kernym_format::manifest::instrumentation;
use kernym_format::manifest::instrumentation::{Cursor, END_BLOCKS, LOG_BYTES, MESSAGE_BYTES};

use super::lowering::{Lowered, Lowering, enum_attribute};
use crate::kir::hopper::Hopper;
use crate::kir::{Statement, Value};

/// The pointers that end a kernel's parameters.
#[derive(Clone, Copy)]
enum Parameter {
    Start,
    End,
    Messages,
}

pub(super) const PARAMETERS: usize = 3;

const REGISTERS: &str = ".reg .pred skip; .reg .b32 low, high, position, stride, a, b; \
                         .reg .b64 log, offset, now;";
const LOAD_CURSOR: &str = "ld.volatile.global.v4.b32 {low, high, position, stride}, [$0];";
const ASSERTION_BLOCK: &str = "assertion";

impl<'c> Lowering<'_, 'c> {
    /// Logs the start on entry, unless the kernel has a wait to log it after.
    pub fn begin_kernel(&mut self) -> Lowered<()> {
        let start = self.parameter(Parameter::Start);
        let unlogged = self.builder.build_alloca(start.get_type(), "")?;
        self.builder.build_store(unlogged, start)?;
        self.locals.push(unlogged);
        let is_wait =
            |it: &Statement| matches!(it, Statement::Hopper(Hopper::GridDependencyWait { .. }));
        if self.function.statements().any(is_wait) { Ok(()) } else { self.log_start_after("") }
    }

    /// Emits `wait`, and has the grid's first thread log the time. The cursor is loaded first, so
    /// that the wait hides the load's latency.
    pub fn log_start_after(&self, wait: &str) -> Lowered<()> {
        let text = format!(
            "{{ {REGISTERS}
            mov.u32 a, %tid.x; mov.u32 b, %ctaid.x; or.b32 a, a, b;
            setp.eq.u64 skip, $0, 0; setp.ne.or.u32 skip, a, 0, skip;
            @!skip {LOAD_CURSOR}
            {wait}
            @skip bra LOGGED;
            mov.u64 now, %globaltimer;
            {}
            LOGGED: }}",
            append("")
        );
        // A kernel may wait again, but must move its cursor only once.
        let unlogged = self.locals[self.function.locals.len()];
        let ty = self.parameter(Parameter::Start).into_pointer_value().get_type();
        let cursor = self.builder.build_load(ty, unlogged, "")?;
        self.builder.build_store(unlogged, ty.const_null())?;
        self.instruction(&text, "l,", &[cursor])
    }

    /// Has the last block to get here log the time. The host takes a new position to mean that the
    /// run's timestamps are complete, so a fence comes before that store.
    pub fn end_kernel(&self) -> Lowered<()> {
        let text = format!(
            "{{ {REGISTERS}
            setp.eq.u64 skip, $0, 0;
            @skip bra LOGGED;
            mov.u32 a, %nctaid.x; mov.u32 b, %ctaid.x; sub.u32 b, a, b;
            setp.gt.u32 skip, b, {END_BLOCKS}; mov.u32 b, %tid.x; setp.ne.or.u32 skip, b, 0, skip;
            @skip bra LOGGED;
            mov.u64 now, %globaltimer;
            {LOAD_CURSOR}
            min.u32 a, a, {END_BLOCKS}; sub.u32 a, a, 1;
            atom.global.inc.u32 b, [$0+{}], a;
            setp.ne.u32 skip, a, b;
            @skip bra LOGGED;
            {}
            LOGGED: }}",
            offset_of!(Cursor, ended_blocks),
            append("membar.gl;")
        );
        self.instruction(&text, "l,", &[self.parameter(Parameter::End)])
    }

    /// Only the first thread to raise a fault asserts, so that the driver prints one message.
    pub fn raise_on_gpu(&self, word: Value, number: Value) -> Lowered<()> {
        let earlier = self.assembly(
            "atom.global.exch.b32 $0, [$1], $2;",
            "=r,l,r,~{memory}",
            &[self.context.i32_type().into()],
            &[self.get(word), self.get(number)],
        )?;
        let (builder, zero) = (&self.builder, self.int32(0).into_int_value());
        let is_first =
            builder.build_int_compare(IntPredicate::EQ, earlier[0].into_int_value(), zero, "")?;
        let messages = self.parameter(Parameter::Messages).into_pointer_value();
        let asserts = builder.build_and(is_first, builder.build_is_not_null(messages, "")?, "")?;
        let after = self.context.append_basic_block(self.entry, "after");
        builder.build_conditional_branch(asserts, self.assertion()?, after)?;
        builder.position_at_end(after);
        Ok(())
    }

    /// The block that fails the assertion, which all of a kernel's faults share.
    fn assertion(&self) -> Lowered<BasicBlock<'c>> {
        let is_it = |block: &BasicBlock| block.get_name().to_bytes() == ASSERTION_BLOCK.as_bytes();
        if let Some(block) = self.entry.get_basic_block_iter().find(is_it) {
            return Ok(block);
        }
        let (context, builder) = (self.context, self.context.create_builder());
        let block = context.append_basic_block(self.entry, ASSERTION_BLOCK);
        builder.position_at_end(block);
        let (text, int, long) =
            (context.ptr_type(AddressSpace::default()), context.i32_type(), context.i64_type());
        let word = self.entry.get_params()[self.function.arguments - 1].into_pointer_value();
        let number = builder.build_load(int, word, "")?.into_int_value();
        let messages = self.parameter(Parameter::Messages).into_pointer_value();
        let file = builder.build_address_space_cast(messages, text, "")?;
        let entry = context.i8_type().array_type(MESSAGE_BYTES as u32);
        // SAFETY: this only emits addresses. The runtime has a message for each fault, from 1 on.
        let (symbol, message) = unsafe {
            let symbol = builder.build_gep(entry, file, &[int.const_int(1, false)], "")?;
            (symbol, builder.build_gep(entry, symbol, &[number], "")?)
        };

        // It takes the message, the file, the line, the function, and the size of a character.
        let parameters = [text.into(), text.into(), int.into(), text.into(), long.into()];
        let fail = self.module.add_function(
            "__assertfail",
            context.void_type().fn_type(&parameters, false),
            None,
        );
        fail.add_attribute(AttributeLoc::Function, enum_attribute(context, "noreturn", 0));
        let (line, character) = (int.const_zero(), long.const_int(1, false));
        let arguments = [message.into(), file.into(), line.into(), symbol.into(), character.into()];
        builder.build_call(fail, &arguments, "")?;
        builder.build_unreachable()?;
        Ok(block)
    }

    fn parameter(&self, parameter: Parameter) -> BasicValueEnum<'c> {
        let first = self.function.arguments + self.function.sizes.len();
        self.entry.get_params()[first + parameter as usize]
    }
}

/// Writes `now` to the log, and after `fence` moves the cursor on.
fn append(fence: &str) -> String {
    format!(
        "mov.b64 log, {{low, high}}; and.b32 a, position, {}; cvt.u64.u32 offset, a;
            add.u64 log, log, offset; st.global.u64 [log], now; {fence}
            add.u32 position, position, stride; st.global.u32 [$0+{}], position;",
        LOG_BYTES - 1,
        offset_of!(Cursor, position)
    )
}
