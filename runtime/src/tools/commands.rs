//! The sequence of launches and tool callbacks in a run, which is computed once for each model.

use std::collections::HashMap;
use std::ffi::CString;
use std::ops::Range;

use kernym_format::manifest::{Kernel, Manifest, Step};

use crate::error::{Error, Result};
use crate::pattern::{matches, modules};

#[derive(Debug, PartialEq)]
pub(super) enum Command {
    /// Opens the range of a module.
    Enter(CString),
    Leave,
    /// Launches a step. If the step is in focus, its symbol is given, and tools are told of it.
    Launch(usize, Option<CString>),
    /// Turns the profiler on or off.
    Profile(bool),
}

/// The commands for each stretch of kernels that a run launches together, by its first kernel.
pub(super) fn commands_for(
    manifest: &Manifest,
    focus: Option<&str>,
) -> Result<HashMap<usize, Vec<Command>>> {
    let shown = match focus {
        Some(pattern) => focused(&manifest.kernels, pattern)?,
        None => vec![true; manifest.kernels.len()],
    };
    let launched = |step: &Step| {
        if let Step::Launch { kernels } = step { Some(kernels.clone()) } else { None }
    };
    let whole = manifest.steps().is_empty().then_some(0..shown.len());
    let stretches = manifest.steps().iter().filter_map(launched).chain(whole);
    Ok(stretches.map(|it| (it.start, stretch(manifest, it, &shown, focus.is_some()))).collect())
}

/// Launches `kernels` inside ranges that nest like the model's modules. Every range that the
/// commands open, they also close.
fn stretch(
    manifest: &Manifest,
    kernels: Range<usize>,
    shown: &[bool],
    has_focus: bool,
) -> Vec<Command> {
    let (mut commands, mut open, mut is_on) = (Vec::new(), Vec::new(), false);
    let is_shown = |step: usize| step < kernels.end && shown[step];
    // An extra step at the end, which shows nothing, closes the ranges that are still open.
    for step in kernels.start..=kernels.end {
        let kernel = manifest.kernels.get(step).filter(|_| is_shown(step));
        let wanted: Vec<&str> = kernel.iter().flat_map(|k| modules(&k.layer)).collect();
        let kept = open.iter().zip(&wanted).take_while(|(a, b)| a == b).count();
        commands.extend(open[kept..].iter().map(|_| Command::Leave));
        if has_focus && is_on != kernel.is_some() {
            is_on = !is_on;
            commands.push(Command::Profile(is_on));
        }
        commands.extend(wanted[kept..].iter().map(|module| Command::Enter(label(module))));
        if step < kernels.end {
            commands.push(Command::Launch(step, kernel.map(|kernel| label(&kernel.symbol))));
        }
        open = wanted;
    }
    commands
}

fn focused(kernels: &[Kernel], pattern: &str) -> Result<Vec<bool>> {
    let pick = |pattern: &str| {
        let is_in = |k: &Kernel| modules(&k.layer).chain([&*k.symbol]).any(|n| matches(pattern, n));
        Some(Vec::from_iter(kernels.iter().map(is_in))).filter(|shown| shown.contains(&true))
    };
    let shown = pick(pattern).or_else(|| pick(&format!("*{pattern}*")));
    shown.ok_or_else(|| Error::NothingInFocus { pattern: pattern.to_owned() })
}

/// `text` as a C string, without the characters that mean something in ncu's range filters.
pub(super) fn label(text: &str) -> CString {
    let plain = text.replace(['\0', '@', ',', '[', ']', '/', '*', '+', '\\'], "_");
    CString::new(plain).expect("NULs were replaced")
}
