//! A decoder's state.

use std::ffi::c_char;
use std::sync::{Mutex, MutexGuard};

use kernym_runtime::{Error, KeyValueCache};

use crate::model::kernym_model;
use crate::pointer::{array, borrow, create, free, give, text};
use crate::status::{Result, guard, kernym_status, lock};
use crate::tensor::kernym_tensor;

/// The keys and values of one batch of sequences, which live from run to run in the target's
/// memory. Any session of a model can use it. Its first run decides its batch size.
pub struct kernym_cache(pub(crate) Mutex<KeyValueCache>);

unsafe fn locked<'a>(cache: *const kernym_cache) -> Result<MutexGuard<'a, KeyValueCache>> {
    // SAFETY: the contract.
    lock(&unsafe { borrow(cache, "cache") }?.0, "cache")
}

/// Makes an empty cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_cache_create(cache: *mut *mut kernym_cache) -> kernym_status {
    // SAFETY: the contract.
    guard(|| unsafe { create(cache, "cache", || Ok(kernym_cache(Mutex::default()))) })
}

/// Gives the number of positions that the cache holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_cache_length(
    cache: *const kernym_cache,
    length: *mut usize,
) -> kernym_status {
    // SAFETY: the contract.
    guard(|| unsafe { give(length, "length", locked(cache)?.length()) })
}

/// Forgets the positions from `length` on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_cache_truncate(
    cache: *mut kernym_cache,
    length: usize,
) -> kernym_status {
    // SAFETY: the contract.
    guard(|| unsafe { locked(cache) }.map(|mut cache| cache.truncate(length)))
}

/// Forgets every position, and every input that it holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_cache_reset(cache: *mut kernym_cache) -> kernym_status {
    // SAFETY: the contract.
    guard(|| unsafe { locked(cache) }.map(|mut cache| cache.reset()))
}

/// Makes each of `count` sequences a copy of the one that `sources` names, as beam search needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_cache_reorder(
    cache: *mut kernym_cache,
    sources: *const usize,
    count: usize,
) -> kernym_status {
    // SAFETY: the contract.
    guard(|| unsafe { Ok(locked(cache)?.reorder(array(sources, count, "sources")?)?) })
}

/// Keeps a copy of `tensor` as the input called `name`, for every run until a reset. This suits an
/// encoder-decoder's cross-attention. Any work that writes the tensor must have finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_cache_hold(
    cache: *mut kernym_cache,
    model: *const kernym_model,
    name: *const c_char,
    tensor: *const kernym_tensor,
) -> kernym_status {
    guard(|| {
        // SAFETY: the contract.
        let (mut cache, model, name, tensor) = unsafe {
            (
                locked(cache)?,
                borrow(model, "model")?,
                text(name, "name")?,
                borrow(tensor, "tensor")?,
            )
        };
        let (model, name) = (&model.loaded, name.to_string_lossy());
        let [ports, _] = model.manifest().callers_ports();
        let Some(port) = ports.iter().find(|port| port.name == name) else {
            let known = ports.iter().map(|port| port.name.clone()).collect();
            return Err(Error::UnknownInput { name: name.into(), known }.into());
        };
        let shape = tensor.shape_for(port)?;
        let (start, _) = tensor.memory_for(model, port, &shape)?;
        // SAFETY: the tensor has the port's type and room for its shape, in memory that suits the
        // model.
        Ok(unsafe { cache.hold_from(model, &name, &shape, start) }?)
    })
}

/// Frees a cache, or does nothing if it is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kernym_cache_free(cache: *mut kernym_cache) {
    // SAFETY: the contract.
    unsafe { free(cache) }
}
