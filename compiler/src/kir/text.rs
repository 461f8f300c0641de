//! Deterministic text for kernel IR.

use std::fmt::{self, Display, Formatter};

use super::hopper::Hopper;
use super::{Access, Element, Function, Op, Space, Statement, Type, Value};

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.element {
            Element::Data(dtype) => write!(f, "{dtype}")?,
            Element::Index => f.write_str("index")?,
            Element::Pointer(Space::Global) => f.write_str("pointer")?,
            Element::Pointer(Space::Shared) => f.write_str("shared")?,
        }
        if self.lanes > 1 { write!(f, "x{}", self.lanes) } else { Ok(()) }
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let cluster = self.directives.cluster.map(|size| format!(" in clusters of {size}"));
        let Self { arguments, launch, .. } = self;
        writeln!(
            f,
            "kernel of {arguments} arguments on {launch:?}{} {{",
            cluster.unwrap_or_default()
        )?;
        self.write_block(f, &self.body, "  ")?;
        write!(f, "}}")
    }
}

impl Function {
    fn name(&self, value: Value) -> String {
        self.values[value.0]
            .constant
            .map_or(format!("%{}", value.0), |constant| constant.to_string())
    }

    fn place(&self, access: &Access) -> String {
        let mask = access.mask.map_or(String::new(), |mask| format!(" where {}", self.name(mask)));
        format!("[{}] align {}{mask}", self.name(access.pointer), access.alignment)
    }

    fn list(&self, values: Vec<Value>) -> String {
        values.into_iter().map(|value| self.name(value)).collect::<Vec<_>>().join(", ")
    }

    fn op_text(&self, op: &Op) -> String {
        let operands = self.list(op.operands());
        let word = match op {
            Op::Builtin(builtin) => return format!("{builtin:?}").to_lowercase(),
            Op::Get(local) => return format!("${}", local.0),
            Op::Load { access, .. } => return format!("load {}", self.place(access)),
            Op::Pick(_, lanes) => return format!("{operands}{lanes:?}"),
            Op::Offset(.., size) => return format!("offset {operands} x {size} bytes"),
            Op::LoadFromPeer(_, peer) => return format!("load [{operands}] of block {peer}"),
            Op::Exchange(_, bits) => return format!("exchange {operands} xor {bits}"),
            Op::Unary(op, _) => &op.to_string(),
            Op::Binary(op, ..) => &op.to_string(),
            Op::MulAdd(..) => "mul_add",
            Op::DotAdd(dot, ..) => &format!("dot_add {dot:?}"),
            Op::FastExp2(_) => "fast_exp2",
            Op::Settled(_) => "settled",
            Op::FastReciprocal(_) => "fast_reciprocal",
            Op::Select(..) => "select",
            Op::Cast(_) => "cast",
            Op::Bitcast(_) => "bitcast",
            Op::Pack(_) => "pack",
            Op::LoadFragments { transposed: false, .. } => "load_fragments",
            Op::LoadFragments { transposed: true, .. } => "load_fragments_transposed",
            Op::MatrixMulAdd { .. } => "matrix_mul_add",
        };
        format!("{word} {operands}")
    }

    fn write_block(&self, f: &mut Formatter<'_>, block: &[Statement], indent: &str) -> fmt::Result {
        for statement in block {
            let operands = self.list(statement.operands());
            let line = match statement {
                Statement::Let(value, op) => {
                    format!("%{}: {} = {}", value.0, self.ty(*value), self.op_text(op))
                }
                Statement::Set(local, _) => format!("${} = {operands}", local.0),
                Statement::Store(access, value) => {
                    format!("store {} to {}", self.name(*value), self.place(access))
                }
                Statement::For { counter, start, end, .. } => {
                    format!("for %{} in {}..{} {{", counter.0, self.name(*start), self.name(*end))
                }
                Statement::If(..) => format!("if {operands} {{"),
                Statement::Prefetch(_) => format!("prefetch {operands}"),
                Statement::Line(line) => format!("line {line}"),
                Statement::Barrier => "barrier".into(),
                Statement::CopyAsync { .. } => format!("copy_async {operands}"),
                Statement::CommitCopies => "commit_copies".into(),
                Statement::WaitCopies(groups) => format!("wait_copies {groups}"),
                Statement::Hopper(instruction) => hopper_text(instruction, &operands),
            };
            writeln!(f, "{indent}{line}")?;
            if let Statement::For { body, .. } | Statement::If(_, body) = statement {
                self.write_block(f, body, &format!("{indent}  "))?;
                writeln!(f, "{indent}}}")?;
            }
        }
        Ok(())
    }
}

fn hopper_text(instruction: &Hopper, operands: &str) -> String {
    match instruction {
        Hopper::AwaitInputs { .. } => "await_inputs".into(),
        Hopper::AdmitNext => "admit_next".into(),
        Hopper::ClusterBarrier => "cluster_barrier".into(),
        Hopper::PublishShared => "publish_shared".into(),
        Hopper::Multiply(product) => {
            let sums = || product.slabs.iter().flat_map(|slab| &slab.sums).map(|sum| sum.0);
            let [first, last] = [sums().min(), sums().max()].map(Option::unwrap_or_default);
            format!("${first} to ${last} += multiply_tiles {operands}")
        }
        Hopper::WaitProducts { unfinished, .. } => format!("wait_products {unfinished}"),
    }
}
