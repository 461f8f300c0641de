//! An artifact's kernels, as the system's loader sees them.
//!
//! The library is loaded from where it lies: perf finds symbols only in a file that stays on
//! disk. So a library that may be in use must be replaced by renaming, never written over.

use std::ffi::{CStr, c_void};
use std::fs;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use object::LittleEndian;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, ProgramHeader};

use crate::manifest::CPU_LIBRARY_FILE;
use crate::{Error, Result};

/// The signature that [`Launch::Cpu`](crate::manifest::Launch::Cpu) describes.
pub(crate) type KernelFn = unsafe extern "C" fn(*const *mut u8, u64, u64, *mut u8);

pub(super) struct Library {
    path: PathBuf,
    handle: libloading::Library,
}

impl Library {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let path = dir.join(CPU_LIBRARY_FILE);
        let image = fs::read(&path).map_err(Error::io(&path))?;
        // The loader maps segments unchecked, and would die of SIGBUS in a truncated file.
        if !is_whole_elf(&image) {
            return Err(Error::damaged(&path, "it is not a whole ELF library"));
        }
        // SAFETY: an artifact's code is trusted, as `Artifact` says.
        match unsafe { libloading::Library::new(fresh_spelling(dir)) } {
            Ok(handle) => Ok(Self { path, handle }),
            Err(error) => Err(Error::damaged(&path, loader_message(&error))),
        }
    }

    /// The function called `symbol`, which is valid for as long as this library is.
    pub(super) fn kernel(&self, symbol: &str) -> Result<KernelFn> {
        // SAFETY: the artifact format gives every kernel this signature.
        match unsafe { self.handle.get::<KernelFn>(symbol) } {
            Ok(function) => Ok(*function),
            Err(_) => Err(Error::damaged(&self.path, format!("it has no kernel {symbol}"))),
        }
    }
}

/// The loader's name for the code at `address`, or the address itself if it has none.
pub(super) fn name_at(address: *const c_void) -> String {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address, and all zeros are a valid `Dl_info` should it fail.
    let name = unsafe {
        libc::dladdr(address, info.as_mut_ptr());
        info.assume_init().dli_sname
    };
    if name.is_null() {
        return format!("{address:p}");
    }
    // SAFETY: the name is in the string table of a library that the caller keeps loaded.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
}

/// What `dlerror` said, which libloading keeps as the source of its own error.
pub(crate) fn loader_message(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

fn is_whole_elf(image: &[u8]) -> bool {
    FileHeader64::<LittleEndian>::parse(image)
        .and_then(|header| header.program_headers(LittleEndian, image))
        .is_ok_and(|segments| segments.iter().all(|s| s.data(LittleEndian, image).is_ok()))
}

/// A path to the library in `dir` that this process has not given to the loader before.
///
/// Asked for a path that it knows, the loader returns the library it has, although the file may
/// have been replaced. A new spelling makes it compare inodes. This one writes a counter in
/// binary, with `/.` and `//.` for digits.
fn fresh_spelling(dir: &Path) -> PathBuf {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    let mut digits = LOADS.fetch_add(1, Ordering::Relaxed);
    let mut spelling = dir.as_os_str().to_owned();
    while digits > 0 {
        spelling.push(if digits & 1 == 0 { "/." } else { "//." });
        digits >>= 1;
    }
    PathBuf::from(spelling).join(CPU_LIBRARY_FILE)
}
