//! Lowers the instructions of [`Hopper`] to inline PTX.

use std::fmt::Write;

use inkwell::values::BasicValueEnum;
use kernym_format::DType;

use super::lowering::{Lowered, Lowering};
use super::ptx::factor_type;
use crate::kir::hopper::{
    Hopper, INSTRUCTION_DEPTH, Left, ProductForm, SLAB_ROWS, SWIZZLE_ALIGNMENT, SWIZZLED_ROW_BYTES,
    TILE_DEPTH, TileProduct,
};
use crate::kir::{Function, Local, Statement, Type, Value};

/// A descriptor holds addresses and distances in units of this many bytes.
const DESCRIPTOR_UNIT: usize = 16;

/// The version of PTX, times ten, that `function` needs beyond its architecture's. Only the kernels
/// that must ask for a later one do, so that the others run with older drivers.
pub(super) fn least_ptx_version(function: &Function) -> u32 {
    let mixes_signs = |statement: &Statement| match statement {
        Statement::Hopper(Hopper::Wgmma(product)) => product.form.dtype == DType::U8,
        _ => false,
    };
    if function.statements().any(mixes_signs) { 84 } else { 0 }
}

impl<'c> Lowering<'_, 'c> {
    pub fn hopper(&self, instruction: &Hopper) -> Lowered<()> {
        let text = match instruction {
            Hopper::GridDependencyWait { .. } => {
                return self.log_start_after("griddepcontrol.wait;");
            }
            Hopper::LaunchDependents => "griddepcontrol.launch_dependents;",
            // `arrive` is not `.relaxed`, since that would not wait for a load whose result is unused.
            Hopper::ClusterBarrier => {
                "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
            }
            Hopper::StoreCluster { pointer, value } => return self.store_cluster(*pointer, *value),
            Hopper::FenceProxyAsync => "fence.proxy.async.shared::cta;",
            Hopper::Wgmma(product) => return self.wgmma(product),
            Hopper::WgmmaWait { unfinished, sums } => {
                let text = format!("wgmma.wait_group.sync.aligned {unfinished};");
                return self.write_accumulators(&text, sums, true, &[]);
            }
        };
        self.instruction(text, "", &[])
    }

    fn store_cluster(&self, pointer: Value, value: Value) -> Lowered<()> {
        let operands = [self.shared_address(pointer)?, self.get(value)];
        (0..self.function.directives.cluster.unwrap_or(1)).try_for_each(|rank| {
            let text = format!(
                "{{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $0, {rank}; \
                 st.shared::cluster.f32 [remote], $1; }}"
            );
            self.instruction(&text, "r,f,", &operands)
        })
    }

    pub fn load_cluster(
        &self,
        pointer: Value,
        rank: usize,
        ty: Type,
    ) -> Lowered<BasicValueEnum<'c>> {
        let text = format!(
            "{{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $4, {rank}; \
             ld.shared::cluster.v4.f32 {{$0, $1, $2, $3}}, [remote]; }}"
        );
        let (results, address) =
            ([self.context.f32_type().into(); 4], self.shared_address(pointer)?);
        let words = self.assembly(&text, "=f,=f,=f,=f,r,~{memory}", &results, &[address])?;
        self.builder.build_bit_cast(self.pack(&words)?, self.ty(ty), "")
    }

    /// Emits one piece of assembly, since ptxas serialises `wgmma` instructions if a register move
    /// comes between them.
    fn wgmma(&self, product: &TileProduct) -> Lowered<()> {
        let ProductForm { dtype, right_type, depth, transposed, overwrites } = product.form;
        let [left_type, right_type] = [dtype, right_type].map(factor_type);
        let sum_type = if dtype.is_float() { "f32" } else { "s32" };
        // Bytes lie in shared memory as half as many halves would.
        let (depth, steps) = (depth * dtype.size() / 2, INSTRUCTION_DEPTH * 2 / dtype.size());
        let sums: Vec<_> = product.slabs.iter().flat_map(|slab| slab.sums.clone()).collect();
        // Operands are numbered with the accumulators first as results, then as inputs if they are read.
        let first_operand = if overwrites { sums.len() } else { 2 * sums.len() };
        let (mut text, mut operands) = ("wgmma.fence.sync.aligned;".to_string(), Vec::new());
        let mut name = |values: Vec<BasicValueEnum<'c>>| {
            let names = numbered(first_operand + operands.len(), values.len());
            operands.extend(values);
            names
        };
        for step in (0..depth).step_by(INSTRUCTION_DEPTH) {
            for (n, slab) in product.slabs.iter().enumerate() {
                // Only a left factor in shared memory has a flag for transposing it.
                let (left, left_flag) = match &slab.left {
                    Left::Shared(tile) => {
                        (name(vec![self.descriptor(*tile, SLAB_ROWS, step, false)?]), "0, ")
                    }
                    Left::Registers(fragments) => {
                        let words = self.words(self.get(fragments[step / INSTRUCTION_DEPTH]), 4)?;
                        (format!("{{{}}}", name(words)), "")
                    }
                };
                let rows = if transposed { depth } else { slab.columns() };
                let right = name(vec![self.descriptor(product.right, rows, step, transposed)?]);
                let flags = match dtype.is_float() {
                    true if dtype.is_narrow() => ", 1, 1".into(),
                    true => format!(", 1, 1, {left_flag}{}", u8::from(transposed)),
                    false => String::new(),
                };
                write!(
                    text,
                    "\n\twgmma.mma_async.sync.aligned.m64n{}k{steps}.{sum_type}.{left_type}.{right_type} \
                     {{{}}}, {left}, {right}, {}{flags};",
                    slab.columns(),
                    numbered(n * slab.sums.len(), slab.sums.len()),
                    u8::from(step > 0 || !overwrites),
                )
                .expect("a string takes any text");
            }
        }
        text += "\n\twgmma.commit_group.sync.aligned;";
        self.write_accumulators(&text, &sums, !overwrites, &operands)
    }

    /// The matrix descriptor of a swizzled tile whose panels have so many `rows`, from position
    /// `step` of its inner dimension on.
    fn descriptor(
        &self,
        tile: Value,
        rows: usize,
        step: usize,
        transposed: bool,
    ) -> Lowered<BasicValueEnum<'c>> {
        const ADDRESS_BITS: u64 = 0x3_ffff;
        const SWIZZLE_128_BYTES: u64 = 1 << 62;
        let units = |bytes: usize| (bytes / DESCRIPTOR_UNIT) as u64;
        let panel_bytes = rows * SWIZZLED_ROW_BYTES;
        let (skipped, between_panels) = match transposed {
            true => (step * SWIZZLED_ROW_BYTES, panel_bytes),
            false => (
                step / TILE_DEPTH * panel_bytes + step % TILE_DEPTH * size_of::<u16>(),
                DESCRIPTOR_UNIT,
            ),
        };
        let (builder, word, wide) =
            (&self.builder, self.context.i32_type(), self.context.i64_type());
        let address = self.shared_address(tile)?.into_int_value();
        let address = builder.build_and(address, word.const_int(ADDRESS_BITS, false), "")?;
        let shift = word.const_int(DESCRIPTOR_UNIT.ilog2().into(), false);
        let start = builder.build_right_shift(address, shift, false, "")?;
        let rest = word.const_int(units(between_panels) << 16 | units(skipped), false);
        let low = builder.build_int_z_extend(builder.build_int_add(start, rest, "")?, wide, "")?;
        let high = wide.const_int(SWIZZLE_128_BYTES | units(SWIZZLE_ALIGNMENT) << 32, false);
        Ok(builder.build_or(low, high, "")?.into())
    }

    /// Emits `text`, which writes `sums` and perhaps `reads` them too. It takes `operands`, which are
    /// integers of 32 or 64 bits, after them.
    fn write_accumulators(
        &self,
        text: &str,
        sums: &[Local],
        reads: bool,
        operands: &[BasicValueEnum<'c>],
    ) -> Lowered<()> {
        let dtype = sums.first().map_or(DType::F32, |sum| self.function.locals[sum.0].dtype());
        let (ty, read) = (self.ty(Type::data(dtype, 1)), if reads { sums } else { &[] });
        let result = if dtype.is_float() { "=f," } else { "=r," };
        let tied: String = (0..read.len()).map(|n| format!("{n},")).collect();
        let is_wide =
            |operand: &BasicValueEnum| operand.get_type() == self.context.i64_type().into();
        let others: String =
            operands.iter().map(|it| if is_wide(it) { "l," } else { "r," }).collect();
        let constraints = format!("{}{tied}{others}~{{memory}}", result.repeat(sums.len()));
        let old = read.iter().map(|sum| self.builder.build_load(ty, self.locals[sum.0], ""));
        let inputs = [old.collect::<Lowered<Vec<_>>>()?, operands.to_vec()].concat();
        let new = self.assembly(text, &constraints, &vec![ty; sums.len()], &inputs)?;
        let mut changes = sums.iter().zip(new);
        changes
            .try_for_each(|(sum, new)| self.builder.build_store(self.locals[sum.0], new).map(drop))
    }
}

/// `count` operands of inline assembly, from number `first` on.
fn numbered(first: usize, count: usize) -> String {
    (first..first + count).map(|n| format!("${n}")).collect::<Vec<_>>().join(", ")
}
