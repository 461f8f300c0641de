//! Lowers the instructions of [`Pipeline`], and the tensor maps that they use, to inline PTX.

use std::ops::Range;

use inkwell::IntPredicate;
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::context::Context;
use inkwell::types::AnyType;
use inkwell::values::{BasicValueEnum, FunctionValue, IntValue};
use kernym_format::manifest::PTX_ENTRY;

use super::lowering::{Lowered, Lowering, enum_attribute};
use crate::kir::pipeline::Pipeline;
use crate::kir::{Builtin, WARP};

const TENSOR_MAP_BYTES: u32 = 128;
const TENSOR_MAP_ALIGNMENT: u64 = 64;

/// Makes the last `count` parameters tensor maps that are passed by value.
pub(super) fn declare_tensor_maps(context: &Context, entry: FunctionValue, count: usize) {
    let bytes = context.i8_type().array_type(TENSOR_MAP_BYTES).as_any_type_enum();
    let by_value = context.create_type_attribute(Attribute::get_named_enum_kind_id("byval"), bytes);
    for parameter in (0..entry.count_params()).rev().take(count).map(AttributeLoc::Param) {
        entry.add_attribute(parameter, by_value);
        entry.add_attribute(parameter, enum_attribute(context, "align", TENSOR_MAP_ALIGNMENT));
    }
}

impl<'c> Lowering<'_, 'c> {
    pub fn pipeline(&self, instruction: &Pipeline) -> Lowered<()> {
        let operand = |value| match self.get(value) {
            BasicValueEnum::PointerValue(_) => self.shared_address(value),
            number => Ok(number),
        };
        let operands = instruction.operands().into_iter().map(operand);
        let operands = operands.collect::<Lowered<Vec<_>>>()?;
        let text = match *instruction {
            Pipeline::Init { arrivals, .. } => format!(
                "mbarrier.init.shared::cta.b64 [$0], {arrivals}; fence.mbarrier_init.release.cluster;"
            ),
            Pipeline::Arrive { rank: None, .. } => {
                "mbarrier.arrive.shared::cta.b64 _, [$0];".into()
            }
            Pipeline::Arrive { .. } => {
                "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $0, $1; \
                mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                    .into()
            }
            Pipeline::Expect { bytes, .. } => {
                format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};")
            }
            Pipeline::Wait { .. } => "{ .reg .pred done; WAIT: \
                mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra WAIT; }"
                .into(),
            Pipeline::CopyTile { map, is_multicast, .. } => {
                let blocks = self.function.directives.cluster.unwrap_or(1);
                let (multicast, mask) = match is_multicast {
                    true => (".multicast::cluster", format!(", {}", (1 << blocks) - 1)),
                    false => ("", String::new()),
                };
                let (setup, rank, coordinates) =
                    match self.function.tensor_maps[map].rows_per_thread {
                        None => (String::new(), 3, "$2, $3, $4"),
                        Some(count) => (
                            format!(".reg .b32 group; shr.u32 group, $3, {};", (4 * count).ilog2()),
                            5,
                            "$2, 0, 0, 0, group",
                        ),
                    };
                format!(
                    "{{ {} {setup} cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::\
                     complete_tx::bytes{multicast} [$0], [map, {{{coordinates}}}], [$1]{mask}; }}",
                    self.tensor_map_address(map)
                )
            }
        };
        self.instruction(&text, &"r,".repeat(operands.len()), &operands)
    }

    /// Starts to fetch the descriptors, which the first copies would otherwise wait for.
    pub fn prefetch_tensor_maps(&self) -> Lowered<()> {
        (0..self.function.tensor_maps.len()).try_for_each(|map| {
            let text = format!(
                "{{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x; \
                 setp.eq.u32 first, thread, 0; {} @first prefetch.tensormap [map]; }}",
                self.tensor_map_address(map)
            );
            self.instruction(&text, "", &[])
        })
    }

    /// Declares the register `map`. It names the parameter, since LLVM would copy one whose address
    /// is taken to the stack.
    fn tensor_map_address(&self, map: usize) -> String {
        let position = self.entry.count_params() as usize - self.function.tensor_maps.len() + map;
        format!(
            ".reg .b64 map; mov.b64 map, {PTX_ENTRY}_param_{position}; cvta.param.u64 map, map;"
        )
    }

    /// The warp's number, and whether it is among `warps`. The number goes through a shuffle, which
    /// shows the assembler that all of a warp's threads agree on it.
    pub fn warp_among(&self, warps: &Range<usize>) -> Lowered<(BasicValueEnum<'c>, IntValue<'c>)> {
        let (builder, int) = (&self.builder, |number| self.int32(number).into_int_value());
        let thread = self.gpu_builtin(Builtin::Thread)?.into_int_value();
        let own = builder.build_int_unsigned_div(thread, int(WARP), "")?;
        let operands = [int(u32::MAX as usize), own, int(0), int(WARP - 1)].map(Into::into);
        let warp = self.intrinsic("llvm.nvvm.shfl.sync.idx.i32", &[], &operands)?;
        let offset = builder.build_int_sub(warp.into_int_value(), int(warps.start), "")?;
        Ok((warp, builder.build_int_compare(IntPredicate::ULT, offset, int(warps.len()), "")?))
    }
}
