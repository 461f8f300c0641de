//! Computes the instructions that have a result.

use std::rc::Rc;

use kernym_format::DType;

use super::cluster::{Cluster, ElementAccess, Grid, Lanes};
use super::{memory, warp};
use crate::dsl::{BinaryOp, Scalar};
use crate::kir::{Builtin, Collective, Element, Op, Value, WARP};

impl Cluster<'_> {
    fn builtin(&self, builtin: Builtin, thread: usize) -> i64 {
        let Grid { blocks, block_threads, units, .. } = *self.grid;
        let rank = thread / block_threads;
        match builtin {
            Builtin::Argument(position) => memory::argument_address(position),
            Builtin::Size(position) => self.function.sizes[position],
            Builtin::Scratch => {
                memory::SCRATCH_ADDRESS + (rank * self.grid.scratch_stride()) as i64
            }
            Builtin::FirstUnit => (units * self.first_block / blocks) as i64,
            Builtin::EndUnit => (units * (self.first_block + 1) / blocks).min(units) as i64,
            Builtin::Block => (self.first_block + rank) as i64,
            Builtin::Thread => (thread % block_threads) as i64,
        }
    }

    pub fn evaluate(&mut self, result: Value, op: &Op, active: &[bool]) -> Result<Lanes, String> {
        let ty = self.function.ty(result);
        let (dtype, lanes) = (ty.dtype(), ty.lanes);
        let ids = op.operands();
        let x: Vec<Lanes> = ids.iter().map(|&operand| self.get(operand)).collect();
        let from = ids.first().map_or(ty, |&first| self.function.ty(first));
        let each = |value: &dyn Fn(usize) -> Scalar| {
            (0..active.len() * lanes).map(|i| value(i).fit(dtype)).collect()
        };
        Ok(Rc::new(match op {
            Op::Get(local) => return Ok(self.locals[local.0].clone()),
            Op::Builtin(builtin) => each(&|thread| Scalar::Int(self.builtin(*builtin, thread))),
            Op::Unary(op, _) => each(&|i| x[0][i].unary(*op, dtype)),
            Op::Binary(op, ..) => {
                let unsigned =
                    from.element == Element::Index && !matches!(op, BinaryOp::Max | BinaryOp::Min);
                each(&|i| {
                    x[0][i].binary(*op, x[1][i], if unsigned { DType::U64 } else { from.dtype() })
                })
            }
            Op::MulAdd(..) => {
                each(&|i| Scalar::Float(x[0][i].float().mul_add(x[1][i].float(), x[2][i].float())))
            }
            Op::MaxNum(..) => each(&|i| Scalar::Float(x[0][i].float().max(x[1][i].float()))),
            Op::Permute(..) => each(&|i| x[0][i - i % lanes + x[1][i].int() as usize % lanes]),
            Op::DotAdd(dot, ..) => each(&|i| dot.evaluate(x[0][i], x[1][i], x[2][i])),
            Op::FastExp2(_) => each(&|i| Scalar::Float(x[0][i].float().exp2())),
            Op::OptimizationBarrier(_) => return Ok(x[0].clone()),
            Op::FastReciprocal(_) => each(&|i| Scalar::Float(x[0][i].float().recip())),
            Op::Select(..) => each(&|i| if x[0][i].int() != 0 { x[1][i] } else { x[2][i] }),
            Op::Cast(_) => each(&|i| x[0][i].cast(from.dtype(), dtype)),
            Op::Bitcast(_) => {
                let bytes_of = |lane: &Scalar| {
                    lane.bits(from.dtype()).to_le_bytes().into_iter().take(from.dtype().size())
                };
                let bytes: Vec<_> = x[0].iter().flat_map(bytes_of).collect();
                each(&|i| Scalar::read(&bytes, i, dtype))
            }
            Op::Shuffle(_, picks) => each(&|i| x[0][i / lanes * from.lanes + picks[i % lanes]]),
            Op::Pack(_) => each(&|i| x[i % lanes][i / lanes]),
            Op::Offset(.., size) => {
                each(&|i| Scalar::Int(x[0][i].int() + x[1][i].int() * *size as i64))
            }
            Op::Load { access, .. } => {
                let mut values = vec![Scalar::number(0.0, dtype); active.len() * lanes];
                for ElementAccess { thread, slot, address } in
                    self.elements(access, result, active)?
                {
                    values[slot] =
                        Scalar::read(self.memory.read(thread, address, dtype.size())?, 0, dtype);
                }
                values
            }
            Op::LoadCluster(_, rank) => {
                let mut values = vec![Scalar::Float(0.0); active.len() * lanes];
                for (thread, own) in
                    values.chunks_mut(lanes).enumerate().filter(|own| active[own.0])
                {
                    let distance = *rank as i64 - (thread / self.grid.block_threads) as i64;
                    let address = x[0][thread].int() + distance * self.grid.scratch_stride() as i64;
                    let bytes = self.memory.read_remote(thread, address)?;
                    own.iter_mut()
                        .enumerate()
                        .for_each(|(n, to)| *to = Scalar::read(bytes, n, dtype));
                }
                values
            }
            Op::ShuffleXor(..)
            | Op::Collective(..)
            | Op::LoadFragments { .. }
            | Op::MatrixMulAdd { .. }
                if warp::diverges(active) =>
            {
                return Err("only part of a warp reaches this".into());
            }
            Op::ShuffleXor(_, mask) => each(&|thread| x[0][thread ^ mask]),
            Op::Collective(collective, _) => each(&|thread| {
                let warp = x[0][thread / WARP * WARP..][..WARP].iter().map(|it| it.int());
                let result = if *collective == Collective::Min { warp.min() } else { warp.max() };
                Scalar::Int(result.expect("a warp has threads"))
            }),
            Op::LoadFragments { transposed, .. } => {
                warp::ldmatrix(&mut self.memory, &x[0], *transposed, dtype, active)?
            }
            Op::MatrixMulAdd { .. } => warp::mma(&x[0], &x[1], &x[2], from.dtype()),
        }))
    }
}
