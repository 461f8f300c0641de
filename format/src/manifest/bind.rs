//! Finds the open dimensions from a call's shapes, and checks that the artifact can run at them.

use std::cell::LazyCell;

use indexmap::IndexMap;

use super::{Formula, Manifest, Open, OpenDim, SizeId, Sizes};

/// Why an artifact cannot run at some sizes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum SizeError {
    /// The rank differs, or an axis that is not open.
    #[error("input {input:?} has shape {found:?}, but the model was compiled for [{}]", expected.join(", "))]
    Shape { input: String, expected: Vec<String>, found: Vec<usize> },

    /// `input` is the one that the value came from, and `reason` the condition that it breaks.
    #[error(
        "dimension `{name}` is {value}{}, outside its range {low}..{high}{}",
        input.as_ref().map_or(String::new(), |input| format!(" in input {input:?}")),
        reason.as_ref().map_or(String::new(), |reason| format!(": {reason}"))
    )]
    Range {
        name: String,
        value: usize,
        input: Option<String>,
        low: usize,
        high: usize,
        reason: Option<String>,
    },

    /// A size disagrees with the others. `subject` names it and its value.
    #[error("{subject}, but it must be {formula}, which is {expected} for {dims}")]
    Relation { subject: String, formula: String, expected: i64, dims: String },

    #[error("{message}; the inputs have {dims}")]
    Condition { message: String, dims: String },

    /// A size that the run found breaks a limit or an assumption. `values` says what was found.
    #[error("{message}; but {values}")]
    Found { message: String, values: String },

    #[error("the model has no dimension `{name}`; it has {known:?}")]
    UnknownDimension { name: String, known: Vec<String> },

    #[error("the artifact cannot run at {dims}: {reason}")]
    Impossible { dims: String, reason: String },
}

type Result<T> = std::result::Result<T, SizeError>;

/// Every method needs a valid manifest, and panics unless `shapes` has one entry for each input.
impl Manifest {
    /// The sizes of a run whose inputs have `shapes`. What the run has yet to find has its example.
    pub fn sizes_for(&self, shapes: &[impl AsRef<[usize]>]) -> Result<Sizes> {
        let shapes: Vec<_> = shapes.iter().map(|shape| Some(shape.as_ref())).collect();
        Ok(self.complete_sizes(&shapes, &IndexMap::new())?.0)
    }

    /// The sizes of a run for which only some `shapes` and `named` dimensions are given. The open
    /// dimensions that those leave free have their example values, and are returned too.
    pub fn complete_sizes(
        &self,
        shapes: &[Option<&[usize]>],
        named: &IndexMap<String, usize>,
    ) -> Result<(Sizes, Vec<&OpenDim>)> {
        assert_eq!(shapes.len(), self.inputs.len(), "one shape for each input");
        let given =
            || shapes.iter().enumerate().filter_map(|(input, shape)| Some((input, (*shape)?)));
        given().try_for_each(|(input, shape)| self.check_fixed_axes(input, shape))?;
        let Some(open) = &self.open else { return Ok((Sizes::stated(self), Vec::new())) };

        // Each dimension's value, with the input that it came from.
        let mut free = Vec::new();
        let (dims, sources): (Vec<_>, Vec<_>) = (open.dims.iter())
            .map(|dim| {
                let id = open.inputs[dim.input][dim.axis];
                let own = shapes[dim.input].map(|shape| (shape[dim.axis], Some(dim.input)));
                let in_other = |(input, shape): (usize, &[usize])| {
                    Some((shape[open.inputs[input].iter().position(|&it| it == id)?], Some(input)))
                };
                own.or_else(|| given().find_map(in_other))
                    .or_else(|| Some((*named.get(&dim.name)?, None)))
                    .unwrap_or_else(|| {
                        free.push(dim);
                        (self.inputs[dim.input].shape[dim.axis], None)
                    })
            })
            .unzip();

        let values = open.evaluate(&dims);
        // The run checks those that depend on what it finds.
        let last_found = LazyCell::new(|| open.last_found());
        let broken = open
            .conditions
            .iter()
            .find(|it| values[it.size.0] < 0 && last_found[it.size.0].is_none());
        for ((dim, &value), source) in open.dims.iter().zip(&dims).zip(sources) {
            if !(dim.low..=dim.high).contains(&value) {
                return Err(SizeError::Range {
                    name: dim.name.clone(),
                    value,
                    input: source.map(|input| self.inputs[input].name.clone()),
                    low: dim.low,
                    high: dim.high,
                    reason: broken.map(|condition| condition.message.clone()),
                });
            }
        }
        let check = |id: SizeId, found: usize, subject: &dyn Fn() -> String| {
            let expected = values[id.0];
            if usize::try_from(expected) == Ok(found) {
                return Ok(());
            }
            let (formula, dims) = (open.formula_text(id), open.dims_text(&dims));
            Err(SizeError::Relation { subject: subject(), formula, expected, dims })
        };
        for (input, shape) in given() {
            for (axis, (&id, &found)) in open.inputs[input].iter().zip(shape).enumerate() {
                let name = &self.inputs[input].name;
                check(id, found, &|| match open.name_of(id) {
                    Some(dim) => format!("dimension `{dim}` is {found} in input {name:?}"),
                    None => format!("axis {axis} is {found} in input {name:?}"),
                })?;
            }
        }
        for (name, &found) in named {
            let known = || open.named.keys().cloned().collect();
            let unknown = || SizeError::UnknownDimension { name: name.clone(), known: known() };
            let id = *open.named.get(name).ok_or_else(unknown)?;
            check(id, found, &|| format!("dimension `{name}` was given as {found}"))?;
        }
        if let Some(condition) = broken {
            let (message, dims) = (condition.message.clone(), open.dims_text(&dims));
            return Err(SizeError::Condition { message, dims });
        }
        let sizes = Sizes::new(self, open, dims.clone(), values);
        let impossible = |reason| SizeError::Impossible { dims: open.dims_text(&dims), reason };
        Ok((sizes.map_err(impossible)?, free))
    }

    /// Checks the rank of a shape for the input at that position, and the axes that are not open.
    pub fn check_fixed_axes(&self, input: usize, shape: &[usize]) -> Result<()> {
        let port = &self.inputs[input];
        let open_axis = |axis: usize| -> Option<(&Open, SizeId)> {
            let open = self.open.as_ref()?;
            let id = open.inputs[input][axis];
            (!matches!(open.formulas[id.0], Formula::Number(_))).then_some((open, id))
        };
        let fits = |axis: usize| shape[axis] == port.shape[axis] || open_axis(axis).is_some();
        if shape.len() == port.shape.len() && (0..shape.len()).all(fits) {
            return Ok(());
        }
        let text = |axis| match open_axis(axis) {
            Some((open, id)) => {
                open.name_of(id).map_or_else(|| open.formula_text(id), String::from)
            }
            None => port.shape[axis].to_string(),
        };
        Err(SizeError::Shape {
            input: port.name.clone(),
            expected: (0..port.shape.len()).map(text).collect(),
            found: shape.to_vec(),
        })
    }
}
