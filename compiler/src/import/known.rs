//! Gives operators the values that they need at compile time, such as axes and shapes.

use super::node::{Builder, CompiledIn};
use crate::constant::Constant;
use crate::error::{Error, Result, refuse};
use crate::graph::{Graph, Origins, ValueId};
use crate::ops::{Class, Function, Op};
use crate::size::{Size, fixed_shape};

/// The most elements of an input that is taken to be a setting and not data.
const MAX_SETTING: usize = 64;

impl Builder<'_> {
    /// Evaluates `value` at compile time. The inputs that it depends on are bound to their given
    /// values.
    pub fn known(&mut self, value: ValueId) -> Result<Constant> {
        let (given, bound) = (self.host.given, &mut self.bound);
        self.host.fold(&mut self.graph, value, |_, _| true, &mut |_, graph, leaf| {
            let Op::Input(position) = graph[leaf].op else {
                refuse!("it needs at compile time a value that only a run can give");
            };
            let name = input_name(graph, position);
            let Some(given) = given.get(name) else {
                return Err(Error::NeedsValues(format!(
                    "its shape or its kernel depends on the values of input `{name}`"
                )));
            };
            fixed_shape(&graph[leaf].ty.shape)?;
            let convert = Op::Elementwise(Function::Cast(graph[leaf].ty.dtype));
            let tensor = convert.compute(vec![given.clone().into()])?.tensor()?;
            bound.insert(name.into(), tensor.clone());
            Ok(tensor.into())
        })
    }

    /// Whether [`known`](Self::known) is how to get `value`, though it only decides a size.
    pub fn is_known(&self, value: ValueId) -> bool {
        let (graph, is_setting) = (&self.graph, self.compiled_in == CompiledIn::Settings);
        let suits = |&value: &ValueId| match &graph[value].op {
            Op::Input(position) => {
                self.host.given.contains_key(input_name(graph, *position))
                    && (!is_setting || graph[value].ty.elements().is_at_most(MAX_SETTING))
            }
            op => !(op.varies() || (is_setting && op.class() == Class::Product)),
        };
        graph.constant(value).is_some()
            || !self.host.may_steer()
            || (self.compiled_in != CompiledIn::Nothing
                && self.host.needed(graph, value, |_, _| true).iter().all(suits))
    }

    /// The integers of a short list, which the run finds if they depend on data.
    pub fn sizes(&mut self, mut value: ValueId, origins: &Origins) -> Result<Vec<Size>> {
        if self.graph.constant(value).is_none() && self.is_known(value) {
            let constant = self.known(value)?;
            value = self.graph.add_constant(constant);
        }
        self.host.sizes(&mut self.graph, value, origins)
    }

    /// Whether all the elements of `value` are data, with nothing known about any.
    pub fn is_opaque(&self, value: ValueId) -> bool {
        !self.is_known(value) && !self.graph.is_arithmetic(value)
    }
}

fn input_name(graph: &Graph, position: usize) -> &str {
    graph.inputs.get_index(position).expect("it is an input").0
}
