//! Reads the keywords of `kernym.compile` into the library's [`Settings`].

use std::fmt::Display;
use std::num::NonZeroUsize;

use kernym::Settings;
use kernym::client::parse;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList, PyMapping, PyString, PyTuple};

use crate::error::refuse;

type Value<'py> = Bound<'py, PyAny>;
/// The error says what is wrong with a value. The caller adds its keyword.
type Parsed<T> = Result<T, String>;
type Setter = fn(&mut Settings, &Value) -> Parsed<()>;

const KEYWORDS: &[(&str, Setter)] = &[
    ("target", |to, value| text(value, str::parse).map(|it| to.target = Some(it))),
    ("arch", |to, value| text(value, str::parse).map(|it| to.arch = Some(it))),
    ("isa", |to, value| text(value, str::parse).map(|it| to.isa = Some(it))),
    ("precision", |to, value| text(value, parse::variant).map(|it| to.precision = Some(it))),
    ("schedule", |to, value| text(value, parse::variant).map(|it| to.schedule = Some(it))),
    ("winograd", |to, value| flag(value).map(|it| to.winograd = it)),
    ("quantize", |to, value| text(value, str::parse).map(|it| to.quantize = Some(it))),
    ("tune", |to, value| flag(value).map(|it| to.tune = it)),
    ("rename", |to, value| pairs(value, string, parse::rename_rule).map(|it| to.rename = it)),
    ("dim", add_dims),
    ("shape", set_shapes),
    ("threads", |to, value| count(value).map(|it| to.session.threads = Some(it))),
    ("streams", |to, value| count(value).map(|it| to.session.streams = it)),
    ("no_graph", |to, value| flag(value).map(|it| to.session.graph = !it)),
    ("real_run", |to, value| flag(value).map(|it| to.session.real_run = it)),
    ("gpu", |to, value| size(value).map(|it| to.session.gpu = it)),
    ("device_asserts", |to, value| flag(value).map(|it| to.session.asserts = it)),
    ("seed", |to, value| size(value).map(|it| to.session.seed = it as u64)),
    ("focus", |to, value| string(value).map(|it| to.session.focus = Some(it))),
];

/// The settings for `options`, with the sizes in `dims` added. An option that is `None` or `False`
/// keeps its default.
pub fn settings(options: &Bound<'_, PyDict>, dims: Option<&Value>) -> PyResult<Settings> {
    let mut settings = Settings::default();
    for (keyword, value) in options {
        let keyword = keyword.to_string();
        let Some(&(_, set)) = KEYWORDS.iter().find(|(name, _)| *name == keyword) else {
            let known: Vec<_> = KEYWORDS.iter().map(|(name, _)| *name).collect();
            let known = known.join(", ");
            return Err(refuse(format!("there is no option `{keyword}`; the options are {known}")));
        };
        if !value.is_none() && flag(&value) != Ok(false) {
            set(&mut settings, &value).map_err(invalid(&keyword, &value))?;
        }
    }
    if let Some(dims) = dims {
        add_dims(&mut settings, dims).map_err(invalid("dims", dims))?;
    }
    Ok(settings)
}

fn invalid(keyword: &str, value: &Value) -> impl FnOnce(String) -> PyErr {
    move |problem| refuse(format!("invalid value {value:?} for `{keyword}=`: {problem}"))
}

fn add_dims(settings: &mut Settings, value: &Value) -> Parsed<()> {
    parse::add_dims(&mut settings.dimensions, &pairs(value, dim_value, parse::named_dim)?)
}

/// A size, a pair of the least and the greatest size, or text such as `1..512`.
fn dim_value(value: &Value) -> Parsed<parse::DimValue> {
    match items(value).as_deref() {
        Some([low, high]) => parse::range(size(low)?, size(high)?),
        Some(_) => Err("a range is a pair (low, high)".into()),
        None => text(value, parse::dim_value),
    }
}

fn set_shapes(settings: &mut Settings, value: &Value) -> Parsed<()> {
    settings.dimensions.shapes = parse::unique(&pairs(value, shape, parse::named_shape)?)?;
    Ok(())
}

/// Parses `str(value)`. So a number may be an `int`, a NumPy integer or its digits.
fn text<T, E: Display>(value: &Value, parse: fn(&str) -> Result<T, E>) -> Parsed<T> {
    parse(&string(value)?).map_err(|problem| problem.to_string())
}

fn string(value: &Value) -> Parsed<String> {
    value.str().and_then(|text| text.extract()).map_err(|error| error.to_string())
}

fn flag(value: &Value) -> Parsed<bool> {
    value.cast::<PyBool>().map(|flag| flag.is_true()).map_err(|_| "expected True or False".into())
}

fn size(value: &Value) -> Parsed<usize> {
    text(value, parse::size)
}

fn count(value: &Value) -> Parsed<NonZeroUsize> {
    string(value)?.parse().map_err(|_| "expected a whole number of at least 1".into())
}

/// A sequence of sizes, or text such as `1x3x224x224`.
fn shape(value: &Value) -> Parsed<Vec<usize>> {
    items(value).map_or_else(|| text(value, parse::shape), |sizes| sizes.iter().map(size).collect())
}

/// The entries of a mapping, whose values `read_value` reads. Like the command's options, they may
/// instead be one or more strings of the form `KEY=VALUE`, which `parse_pair` reads.
fn pairs<T>(
    value: &Value,
    read_value: fn(&Value) -> Parsed<T>,
    parse_pair: fn(&str) -> Parsed<(String, T)>,
) -> Parsed<Vec<(String, T)>> {
    if let Ok(mapping) = value.cast::<PyMapping>() {
        let entries = mapping.items().and_then(|items| items.extract::<Vec<(Value, Value)>>());
        let entries = entries.map_err(|error| error.to_string())?;
        return entries.iter().map(|(key, entry)| Ok((string(key)?, read_value(entry)?))).collect();
    }
    let single = || value.is_instance_of::<PyString>().then(|| vec![value.clone()]);
    let texts = items(value).or_else(single).ok_or("expected a dictionary")?;
    texts.iter().map(|pair| text(pair, parse_pair)).collect()
}

/// The items of a list or a tuple.
fn items<'py>(value: &Value<'py>) -> Option<Vec<Value<'py>>> {
    let is_sequence = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
    value.extract().ok().filter(|_| is_sequence)
}
