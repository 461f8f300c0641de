//! How a CUDA kernel times itself, and how it reports a fault to a host that does not wait.
//!
//! After its sizes, a kernel takes three pointers. Each turns one feature on unless it is null.
//!
//! | Pointer | To | What the kernel does |
//! |---|---|---|
//! | start | a [`Cursor`] | Logs `%globaltimer` once the previous kernel has ended. |
//! | end | a [`Cursor`] | Logs `%globaltimer` when its own blocks have ended. |
//! | messages | C strings, [`MESSAGE_BYTES`] apart | Makes a fault fail a device-side assertion. They are what the driver prints as the file and as the function, and then the message of each fault. |
//!
//! A body whose PTX never reads `%globaltimer` does not have these parameters. The driver passes
//! only as many as a kernel declares, so both kinds are launched in the same way.

/// The size of the circular log that timestamps are written to. It is a power of two.
pub const LOG_BYTES: u32 = 2 << 20;
/// The room for each message, with its NUL.
pub const MESSAGE_BYTES: usize = 256;
/// A kernel counts as ended when this many of its last blocks have, or all of them if it has fewer.
/// Blocks start in order, and counting every one would slow a large grid down.
pub const END_BLOCKS: u32 = 256;

/// Where one kernel logs its next start, or its next end.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(16))]
pub struct Cursor {
    /// The address of the log.
    pub log: u64,
    /// The timestamp goes to this offset, modulo [`LOG_BYTES`].
    pub position: u32,
    /// What is then added to `position`, which wraps around.
    pub stride: u32,
    /// How many blocks have ended in the current launch.
    pub ended_blocks: u32,
    /// Fills the size up to the alignment.
    pub padding: [u32; 3],
}
