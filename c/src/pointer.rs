//! Checks the caller's pointers. Each function needs the contract on the crate's front page.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use crate::status::{Failure, Result, guard, invalid};

fn null(name: &str) -> Failure {
    invalid(format!("`{name}` is null"))
}

pub(crate) unsafe fn borrow<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the contract.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// An array, which may be null if it is empty.
pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    match (count, start.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(null(name)),
        // SAFETY: the contract.
        _ => Ok(unsafe { slice::from_raw_parts(start, count) }),
    }
}

pub(crate) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the contract.
    unsafe { borrow(start, name).map(|_| CStr::from_ptr(start)) }
}

/// Writes a result, without reading what was there.
pub(crate) unsafe fn give<T>(place: *mut T, name: &str, value: T) -> Result<()> {
    if place.is_null() {
        return Err(null(name));
    }
    // SAFETY: the contract.
    unsafe { place.write(value) };
    Ok(())
}

/// Gives the caller a new object, or null if it cannot be made.
pub(crate) unsafe fn create<T>(
    place: *mut *mut T,
    name: &str,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    // SAFETY: the contract.
    unsafe {
        give(place, name, ptr::null_mut())?;
        give(place, name, Box::into_raw(Box::new(make()?)))
    }
}

pub(crate) unsafe fn free<T>(object: *mut T) {
    if !object.is_null() {
        guard(|| {
            // SAFETY: by the contract, `create` made it, and this is its last use.
            drop(unsafe { Box::from_raw(object) });
            Ok(())
        });
    }
}
