//! Adds the nodes that need the host: for a count that a run finds, or for its random numbers.

use super::Build;
use crate::dsl::{Expr, Index, TensorType};
use crate::error::{Result, refuse};
use crate::graph::{Graph, Host, ValueId};
use crate::ops::random::Generator;
use crate::ops::{Class, Op, nonzero};
use crate::size::Size;

pub(crate) trait Steer<'h>: Build {
    fn host(&mut self) -> (&mut Host<'h>, &mut Graph);

    /// See [`Host::count`].
    fn count(&mut self, value: ValueId) -> Result<Size> {
        let (host, graph) = self.host();
        host.count(graph, value)
    }

    /// See [`Host::named`].
    fn named(&mut self, sizes: &[Size]) -> Result<Vec<Size>> {
        let (host, graph) = self.host();
        host.named(graph, sizes)
    }

    /// Where `x` is not zero, as `[axes, count]`. The kernels' words start with `word`.
    fn nonzero(&mut self, word: &str, x: ValueId) -> Result<ValueId> {
        let (shape, part) = (self.shape(x), |part: &str| format!("{word}_{part}"));
        let ranks = self.define(&part("rank"), Class::Ordered, &[x], |task, x| {
            Ok(nonzero::ranks(task, &x[0]))
        })?;
        let remaining = self.define(&part("count"), Class::Ordered, &[ranks], |task, x| {
            Ok(nonzero::remaining(task, &x[0]))
        })?;
        let count = self.count(remaining)?;
        let search =
            self.define(&part("search"), Class::Ordered, &[ranks, remaining], |task, x| {
                Ok(nonzero::search(task, [&x[0], &x[1]], count))
            })?;
        self.define(word, Class::Indexing, &[search], |task, x| {
            Ok(nonzero::coordinates(task, &x[0], &shape))
        })
    }

    /// A tensor whose `element` at each position is random. Those with the same `seed` get the same
    /// numbers, and those with none all differ.
    fn random(
        &mut self,
        word: &str,
        ty: &TensorType,
        seed: Option<u64>,
        element: impl FnOnce(Generator, &Index) -> Expr,
    ) -> Result<ValueId> {
        if !ty.dtype.is_float() {
            refuse!("it needs a type of floats, not {}", ty.dtype);
        }
        let (host, graph) = self.host();
        let (drawn, number) = host.drawn(graph)?;
        let generator = Generator { drawn, salt: seed.unwrap_or(!number) };
        let op = Op::defined(word, Class::Indexing, &[], |task, _| {
            Ok(task.map_as(word, ty.dtype, &ty.shape, |i| {
                element(generator, &Index::flatten(i, &ty.shape))
            }))
        })?;
        self.add(op.in_every_run(), &[])
    }
}
