//! The C interface of Kokkos Tools. A tool defines only the callbacks that it wants.

use std::ffi::{c_char, c_int, c_void};

use libloading::os::unix::Library;

pub(super) const VERSION: u64 = 20_240_906;

/// The name of a memory space, which is passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Space([u8; 64]);

impl Space {
    // Some tools abort at a name that they do not know.
    pub(super) const HOST: Self = Self::named(b"Host");
    pub(super) const CUDA: Self = Self::named(b"Cuda");

    const fn named(name: &[u8]) -> Self {
        let mut padded = [0; 64];
        padded.split_at_mut(name.len()).0.copy_from_slice(name);
        Self(padded)
    }
}

/// A device's type, index and instance, in 8, 7 and 17 bits. Instance 0 stands for all of them.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct DeviceId(u32);

impl DeviceId {
    pub(super) const THREADS: Self = Self(6 << 24 | 1);
    pub(super) const CUDA: Self = Self(2 << 24 | 1);

    pub(super) fn all_instances(self) -> Self {
        Self(self.0 & 0xff00_0000)
    }
}

#[repr(C)]
pub(super) struct Settings {
    /// A C `bool`.
    pub(super) requires_global_fencing: u8,
    pub(super) padding: [u8; 255],
}

/// What a tool may ask of us.
#[repr(C)]
pub(super) struct Actions {
    pub(super) fence: extern "C" fn(u32),
    pub(super) padding: [usize; 31],
}

pub(super) type Begin = unsafe extern "C" fn(*const c_char, DeviceId, *mut u64);
pub(super) type End = unsafe extern "C" fn(u64);
pub(super) type Data = unsafe extern "C" fn(Space, *const c_char, u64, u64);

macro_rules! callbacks {
    ($($name:ident: $signature:ty,)*) => {
        pub(super) struct Callbacks {
            $(pub(super) $name: Option<$signature>,)*
        }

        impl Callbacks {
            /// # Safety
            ///
            /// The library must be a Kokkos tool.
            pub(super) unsafe fn find(library: &'static Library) -> Self {
                Self {$(
                    // SAFETY: the caller's promise.
                    $name: unsafe { library.get::<$signature>(concat!("kokkosp_", stringify!($name))) }
                        .ok()
                        .map(|function| *function),
                )*}
            }
        }
    };
}

// Addresses of data are `u64`, since those on a GPU are not pointers to us.
callbacks! {
    init_library: unsafe extern "C" fn(c_int, u64, u32, *mut c_void),
    finalize_library: unsafe extern "C" fn(),
    request_tool_settings: unsafe extern "C" fn(u32, *mut Settings),
    provide_tool_programming_interface: unsafe extern "C" fn(u32, Actions),
    parse_args: unsafe extern "C" fn(c_int, *mut *mut c_char),
    begin_parallel_for: Begin,
    end_parallel_for: End,
    begin_fence: Begin,
    end_fence: End,
    push_profile_region: unsafe extern "C" fn(*const c_char),
    pop_profile_region: unsafe extern "C" fn(),
    allocate_data: Data,
    deallocate_data: Data,
    begin_deep_copy: unsafe extern "C" fn(Space, *const c_char, u64, Space, *const c_char, u64, u64),
    end_deep_copy: unsafe extern "C" fn(),
}
