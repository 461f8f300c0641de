//! What tools are told during a run, worked out once for a model.

use std::ffi::CString;

use crate::manifest::{Kernel, Manifest};
use crate::pattern::{matches, modules};
use crate::{Error, Result};

#[derive(Debug, PartialEq)]
pub(super) enum Cue {
    /// Opens the range of a module.
    Enter(CString),
    Leave,
    /// Launches a step, and announces it if it has a symbol, which it has if it is in focus.
    Launch(usize, Option<CString>),
    /// Turns the profiler on or off.
    Profile(bool),
}

/// Every launch, in ranges that nest like the model's modules. All that it opens, it closes.
pub(super) fn script(manifest: &Manifest, focus: Option<&str>) -> Result<Vec<Cue>> {
    let shown = match focus {
        Some(pattern) => focused(&manifest.kernels, pattern)?,
        None => vec![true; manifest.kernels.len()],
    };
    let (mut cues, mut open, mut is_on) = (Vec::new(), Vec::new(), false);
    // One step past the end, where nothing is shown, closes what is left.
    for step in 0..=shown.len() {
        let kernel = manifest.kernels.get(step).filter(|_| shown[step]);
        let wanted: Vec<&str> = kernel.iter().flat_map(|k| modules(&k.layer)).collect();
        let kept = open.iter().zip(&wanted).take_while(|(a, b)| a == b).count();
        cues.extend(open[kept..].iter().map(|_| Cue::Leave));
        if focus.is_some() && is_on != kernel.is_some() {
            is_on = !is_on;
            cues.push(Cue::Profile(is_on));
        }
        cues.extend(wanted[kept..].iter().map(|module| Cue::Enter(label(module))));
        if step < shown.len() {
            cues.push(Cue::Launch(step, kernel.map(|kernel| label(&kernel.symbol))));
        }
        open = wanted;
    }
    Ok(cues)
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
