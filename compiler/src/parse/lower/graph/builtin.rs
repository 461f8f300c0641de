//! The built-in operators on whole tensors. They lower to the same operators as an ONNX model's
//! nodes, and so they fuse in the same way.

use std::ops::RangeInclusive;

use kernym_format::DType;

use super::options::{Options, items};
use crate::dsl::{Expr, Index, Reduction, TaskBuilder, TensorRef, TensorType};
use crate::error::Result;
use crate::graph::{Build, Graph, Host, Origins, Steer, ValueId};
use crate::ops::random::Generator;
use crate::ops::{
    Attention, Class, Op, Reduce, ReduceKind, SliceAxis, Window, WindowAxis, gather, pool,
};
use crate::parse::diagnostic::{ParseResult, pluralize};
use crate::parse::source::Span;
use crate::parse::syntax::Name;
use crate::size::Size;

const EPSILON: f64 = 1e-5;
const MAX_CONCATENATED: usize = 64;

pub(super) struct Builtin {
    name: &'static str,
    operands: RangeInclusive<usize>,
    pub options: &'static [&'static str],
    pub lower: fn(Call) -> ParseResult<ValueId>,
}

pub(super) struct Call<'a, 's, 'h> {
    pub graph: &'a mut Graph,
    pub host: &'a mut Host<'h>,
    pub inputs: Vec<ValueId>,
    pub options: Options<'a, 's>,
    pub origins: Origins,
    pub span: Span,
}

const fn builtin(
    name: &'static str,
    operands: RangeInclusive<usize>,
    options: &'static [&'static str],
    lower: fn(Call) -> ParseResult<ValueId>,
) -> Builtin {
    Builtin { name, operands, options, lower }
}

const NORM: &[&str] = &["axis", "epsilon"];
const POOL: &[&str] = &["size", "stride", "padding", "dilation"];
const REDUCE: &[&str] = &["axis", "keep"];

static BUILTINS: [Builtin; 23] = [
    builtin("matmul", 2..=2, &[], |call| call.finish(Op::MatMul)),
    builtin("conv", 2..=3, &["stride", "padding", "dilation", "groups"], conv),
    builtin("attention", 3..=4, &["scale"], attention),
    builtin("max_pool", 1..=1, POOL, max_pool),
    builtin("average_pool", 1..=1, POOL, average_pool),
    builtin("softmax", 1..=1, &["axis"], softmax),
    builtin("layer_norm", 1..=3, NORM, layer_norm),
    builtin("rms_norm", 1..=2, NORM, rms_norm),
    builtin("batch_norm", 5..=5, &["epsilon"], batch_norm),
    builtin("sum", 1..=1, REDUCE, |call| reduce(call, ReduceKind::Plain(Reduction::Sum))),
    builtin("product", 1..=1, REDUCE, |call| reduce(call, ReduceKind::Plain(Reduction::Product))),
    builtin("max", 1..=1, REDUCE, |call| reduce(call, ReduceKind::Plain(Reduction::Max))),
    builtin("min", 1..=1, REDUCE, |call| reduce(call, ReduceKind::Plain(Reduction::Min))),
    builtin("mean", 1..=1, REDUCE, |call| reduce(call, ReduceKind::Mean)),
    builtin("reshape", 1..=1, &["shape"], |call| shaped(call, Op::Reshape)),
    builtin("expand", 1..=1, &["shape"], |call| shaped(call, Op::Expand)),
    builtin("transpose", 1..=1, &["order"], transpose),
    builtin("slice", 1..=1, &["axis", "start", "end", "step"], slice),
    builtin("concat", 1..=MAX_CONCATENATED, &["axis"], concat),
    builtin("gather", 2..=2, &["axis"], gather),
    builtin("nonzero", 1..=1, &[], |mut call| {
        call.nonzero("nonzero", call.inputs[0]).map_err(|it| call.span.wrap(it))
    }),
    builtin("random_uniform", 0..=0, &["shape"], |call| {
        random(call, "random_uniform", Generator::uniform)
    }),
    builtin("random_normal", 0..=0, &["shape"], |call| {
        random(call, "random_normal", Generator::normal)
    }),
];

pub(super) fn named(name: &str) -> Option<&'static Builtin> {
    BUILTINS.iter().find(|builtin| builtin.name == name)
}

pub(super) fn names<'a>() -> impl Iterator<Item = &'a str> {
    BUILTINS.iter().map(|builtin| builtin.name)
}

impl Builtin {
    pub fn check_count(&self, function: Name, given: usize) -> ParseResult<()> {
        if self.operands.contains(&given) {
            return Ok(());
        }
        let (least, most) = (*self.operands.start(), *self.operands.end());
        let from = if least < most { format!("{least} to ") } else { String::new() };
        let takes = from + &pluralize(most, "tensor", "tensors");
        let error = function.span.error(format!("`{function}` takes {takes}, not {given}"));
        Err(match self.options.first() {
            Some(option) if given > most => error.help(format!("name an option: `{option} = …`")),
            _ => error,
        })
    }
}

impl Build for Call<'_, '_, '_> {
    fn graph(&self) -> &Graph {
        self.graph
    }

    fn parts(&mut self) -> (&mut Graph, &Origins) {
        (self.graph, &self.origins)
    }
}

impl<'h> Steer<'h> for Call<'_, '_, 'h> {
    fn host(&mut self) -> (&mut Host<'h>, &mut Graph) {
        (self.host, self.graph)
    }
}

impl Call<'_, '_, '_> {
    fn shape(&self, operand: usize) -> &[Size] {
        &self.graph[self.inputs[operand]].ty.shape
    }

    fn rank(&self) -> usize {
        self.shape(0).len()
    }

    fn require_floats(&self) -> ParseResult<()> {
        let mut types = self.inputs.iter().map(|&x| self.graph[x].ty.dtype);
        match types.find(|dtype| !dtype.is_float() || dtype.is_narrow()) {
            Some(dtype) => Err((self.span.error(format!("this is not defined on {dtype}")))
                .help("cast the operand, as in `f32(x)`")),
            None => Ok(()),
        }
    }

    /// The axes to normalise over, by default the last.
    fn normalised_axes(&self) -> ParseResult<Vec<usize>> {
        self.require_floats()?;
        Ok(self.options.axes(self.rank())?.unwrap_or(vec![self.rank().saturating_sub(1)]))
    }

    /// The sizes of an operand after its first two axes.
    fn spatial(&self, operand: usize) -> ParseResult<&[Size]> {
        let spatial = self.shape(operand).get(2..).filter(|spatial| !spatial.is_empty());
        spatial.ok_or_else(|| {
            let shape = self.shape(operand);
            self.span.error(format!("{shape:?} needs two channel or batch axes, then spatial ones"))
        })
    }

    fn window(&self, taps: &[Size], default_strides: Vec<usize>) -> ParseResult<Window> {
        let (spatial, count) = (self.spatial(0)?, taps.len());
        let strides = self.options.per_axis("stride", count, 1)?.unwrap_or(default_strides);
        let paddings = self.options.per_axis("padding", count, 0)?.unwrap_or(vec![0; count]);
        let dilations = self.options.per_axis("dilation", count, 1)?.unwrap_or(vec![1; count]);
        let mismatch =
            || self.span.error(format!("a window of {taps:?} does not fit in {spatial:?}"));
        let along = |axis: usize| {
            let (size, stride, dilation) = (taps[axis], strides[axis], dilations[axis]);
            let (padding, padded) = (paddings[axis].into(), spatial[axis] + 2 * paddings[axis]);
            let slack = padded - ((size - 1) * dilation + 1);
            let fits = self.span.ask(size.at_least(1))? && self.span.ask(slack.at_least(0))?;
            if !fits || padded.is_at_least(1i64 << 31) {
                return Err(mismatch());
            }
            Ok(WindowAxis { size, stride, dilation, padding, outputs: slack / stride + 1 })
        };
        if spatial.len() != count {
            return Err(mismatch());
        }
        (0..count).map(along).collect::<ParseResult<_>>().map(Window)
    }

    fn pool_window(&self) -> ParseResult<Window> {
        self.options.required("size")?;
        let taps = self.options.per_axis("size", self.spatial(0)?.len(), 1)?.unwrap_or_default();
        self.window(&Size::list(&taps), taps)
    }

    fn finish(self, op: Op) -> ParseResult<ValueId> {
        self.graph.add(op, &self.inputs, self.origins).map_err(|error| self.span.wrap(error))
    }

    fn define(
        self,
        word: &str,
        class: Class,
        body: impl FnOnce(&mut TaskBuilder, &[TensorRef]) -> TensorRef,
    ) -> ParseResult<ValueId> {
        let types: Vec<_> = self.inputs.iter().map(|&input| &self.graph[input].ty).collect();
        let op: Result<Op> =
            Op::defined(word, class, &types, |task, inputs| Ok(body(task, inputs)));
        let op = op.map_err(|error| self.span.wrap(error))?;
        self.finish(op)
    }
}

fn conv(call: Call) -> ParseResult<ValueId> {
    let taps = call.spatial(1)?;
    let window = call.window(taps, vec![1; taps.len()])?;
    let groups = call.options.count("groups")?;
    call.finish(Op::Conv { window, groups })
}

fn attention(mut call: Call) -> ParseResult<ValueId> {
    call.require_floats()?;
    let &[.., _, depth] = call.shape(1) else {
        return Err(call.span.error("the keys need the axes `[…, keys, depth]`"));
    };
    let depth =
        if call.options.get("scale").is_some() { 1 } else { call.span.ask(depth.fixed())? };
    let scale = call.options.real("scale", 1.0 / (depth as f64).sqrt())?;
    let swap = Op::Transpose(last_two_swapped(call.shape(1).len()));
    let keys = call.graph.add(swap, &call.inputs[1..2], call.origins.clone());
    call.inputs[1] = keys.map_err(|error| call.span.wrap(error))?;
    call.finish(Op::Attention(Attention { scale, zeroed: None }))
}

fn max_pool(call: Call) -> ParseResult<ValueId> {
    let window = call.pool_window()?;
    call.define("max_pool", Class::Reduction, |task, x| pool::max(task, &x[0], &window))
}

fn average_pool(call: Call) -> ParseResult<ValueId> {
    call.require_floats()?;
    let window = call.pool_window()?;
    let counted = vec![[Size::ZERO; 2]; window.0.len()];
    call.define("average_pool", Class::Reduction, |task, x| {
        pool::average(task, &x[0], &window, &counted)
    })
}

fn softmax(call: Call) -> ParseResult<ValueId> {
    let axes = call.normalised_axes()?;
    call.finish(Op::Softmax(axes))
}

fn layer_norm(call: Call) -> ParseResult<ValueId> {
    let (axes, epsilon) = (call.normalised_axes()?, call.options.real("epsilon", EPSILON)?);
    call.finish(Op::LayerNorm { axes, epsilon })
}

fn rms_norm(call: Call) -> ParseResult<ValueId> {
    let (axes, epsilon) = (call.normalised_axes()?, call.options.real("epsilon", EPSILON)?);
    call.finish(Op::RmsNorm { axes, epsilon })
}

fn batch_norm(call: Call) -> ParseResult<ValueId> {
    call.require_floats()?;
    let epsilon = call.options.real("epsilon", EPSILON)?;
    call.finish(Op::BatchNorm { epsilon })
}

fn reduce(call: Call, kind: ReduceKind) -> ParseResult<ValueId> {
    if kind == ReduceKind::Mean {
        call.require_floats()?;
    }
    let axes = call.options.axes(call.rank())?.unwrap_or((0..call.rank()).collect());
    let keep_axes = call.options.flag("keep")?;
    call.finish(Op::Reduce(Reduce { kind, axes, keep_axes }))
}

fn shaped(call: Call, op: fn(Vec<Size>) -> Op) -> ParseResult<ValueId> {
    let shape = call.options.sizes("shape")?;
    call.finish(op(shape))
}

fn last_two_swapped(rank: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..rank).collect();
    order[rank.saturating_sub(2)..].reverse();
    order
}

fn transpose(call: Call) -> ParseResult<ValueId> {
    let order = match call.options.get("order") {
        Some(order) => {
            let axes = items(order).iter().map(|axis| call.options.axis_at(axis, call.rank()));
            axes.collect::<ParseResult<_>>()?
        }
        None => last_two_swapped(call.rank()),
    };
    call.finish(Op::Transpose(order))
}

fn slice(call: Call) -> ParseResult<ValueId> {
    let axis = call.options.axis(call.rank())?;
    let (start, step) =
        (call.options.size("start", Size::ZERO, Size::ZERO)?, call.options.count("step")?);
    let end = call.options.size("end", start, call.shape(0)[axis].max(start))?;
    let mut axes = SliceAxis::along(call.shape(0), axis, start, (end - start).div_ceil(step));
    axes[axis].step = step as i64;
    call.finish(Op::Slice(axes))
}

fn concat(call: Call) -> ParseResult<ValueId> {
    let axis = call.options.axis(call.rank())?;
    call.finish(Op::Concat(axis))
}

fn gather(call: Call) -> ParseResult<ValueId> {
    let axis = call.options.axis(call.rank())?;
    call.define("gather", Class::Indexing, |task, x| gather::slices(task, &x[0], &x[1], axis))
}

fn random(
    mut call: Call,
    word: &str,
    element: fn(Generator, &Index, DType) -> Expr,
) -> ParseResult<ValueId> {
    let ty = TensorType::new(DType::F32, &call.options.sizes("shape")?);
    call.random(word, &ty, None, |it, position| element(it, position, ty.dtype))
        .map_err(|error| call.span.wrap(error))
}
