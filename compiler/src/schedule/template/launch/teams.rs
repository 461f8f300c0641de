//! Launches independent items on any device.

use kernym_format::DType;

use super::Launch;
use super::{blocks, threads};
use crate::device::{Device, Features};
use crate::dsl::TensorId;
use crate::kir::{Builder, Builtin, Val};
use crate::schedule::template::emitter::Emitter;
use crate::size::Size;

/// Stands for the global memory that a kernel works in when shared memory is too small.
pub(crate) const WORKSPACE: TensorId = TensorId(usize::MAX);
/// What vector accesses may assume of a team's memory.
pub(crate) const ALIGNMENT: usize = 64;
/// Smaller teams are put side by side in blocks of this many threads.
const BLOCK_THREADS: usize = 128;
/// A larger block would leave each thread too few registers.
const MAX_TEAM: usize = 512;

/// Gives each of `items` to a team of `size` threads. `body` gets the item and the thread's number
/// within its team. An item takes about `work` vector operations.
pub(crate) fn for_each<'b>(
    builder: &'b Builder,
    items: Size,
    size: usize,
    work: usize,
    body: impl FnOnce(Val<'b>, Val<'b>),
) -> Launch {
    if builder.device.has(Features::THREAD_BLOCKS) {
        blocks::for_each_team(builder, items, size, size.max(BLOCK_THREADS), body)
    } else {
        threads::for_each_item(builder, items, work, |item| body(item, builder.index(0)))
    }
}

/// Teams that each have memory of their own: a CPU thread's scratch memory, or a block's shared
/// memory, or a part of the workspace if that is too small or its size is open.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Teams {
    count: Size,
    size: usize,
    bytes: Size,
    uses_workspace: bool,
}

/// One member's view of its team.
#[derive(Clone, Copy)]
pub(crate) struct Team<'b> {
    pub item: Val<'b>,
    pub memory: Val<'b>,
    member: Val<'b>,
    size: usize,
}

impl Teams {
    /// `count` teams with `bytes` each, which have work for at most `width` threads.
    pub fn new(device: &Device, count: Size, width: Size, bytes: Size) -> Self {
        let largest = device.max_block_threads.min(MAX_TEAM);
        let size =
            width.example().next_multiple_of(device.warp_size).clamp(device.warp_size, largest);
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let uses_workspace = device.has(Features::THREAD_BLOCKS)
            && bytes.known().is_none_or(|bytes| bytes > device.shared_bytes_per_block(1));
        Self { count, size, bytes, uses_workspace }
    }

    pub fn workspace_bytes(&self) -> Size {
        if self.uses_workspace { self.count * self.bytes } else { Size::ZERO }
    }

    /// What a team is, for a template's text.
    pub fn word(&self) -> &'static str {
        if self.size > 1 { "block" } else { "thread" }
    }

    /// Runs `body` for each item, which takes about `work` vector operations.
    pub fn launch<'b>(
        &self,
        kernel: &'b Emitter<'b>,
        work: usize,
        body: impl FnOnce(Team<'b>),
    ) -> Launch {
        let (builder, &Self { count, size, bytes, .. }) = (kernel.builder, self);
        let team = |item: Val<'b>, member| {
            let memory = if self.workspace_bytes() != 0 {
                kernel.pointer(WORKSPACE).offset(item * (bytes / DType::U64.size()), DType::U64)
            } else {
                builder.builtin(Builtin::Scratch)
            };
            body(Team { item, memory, member, size });
        };
        // Each team has a block to itself, since it has barriers and shared memory.
        let mut launch = match size {
            1 => for_each(builder, count, 1, work, team),
            _ => blocks::for_each_team(builder, count, size, size, team),
        };
        match &mut launch {
            Launch::Cpu { scratch_bytes, .. } => *scratch_bytes = bytes,
            Launch::Cuda { shared_bytes, .. } if !self.uses_workspace => {
                *shared_bytes = bytes.get()
            }
            Launch::Cuda { .. } => {}
        }
        launch
    }
}

impl<'b> Team<'b> {
    /// A block of `size` threads with its shared memory, whose item is its position in the grid.
    pub fn of_block(builder: &'b Builder, size: usize) -> Self {
        let [item, memory, member] =
            [Builtin::Block, Builtin::Scratch, Builtin::Thread].map(|it| builder.builtin(it));
        Self { item, memory, member, size }
    }

    /// The same as [`Team::share`], for a count that the kernel has computed.
    pub fn share_computed(self, items: Val<'b>, body: impl FnOnce(Val<'b>)) {
        let builder = self.member.builder;
        builder.for_range(builder.index(0), (items + (self.size - 1)) / self.size, |round| {
            let item = round * self.size + self.member;
            builder.when(item.lt(items), || body(item));
        });
        if self.size > 1 {
            builder.barrier();
        }
    }

    /// Shares `items` out among the members, and waits until all have been done.
    pub fn share(self, items: Size, mut body: impl FnMut(Val<'b>)) {
        let builder = self.member.builder;
        builder.repeat(items.div_ceil(self.size), 0, |round| {
            let item = round * self.size + self.member;
            let whole = items.is_multiple_of(self.size);
            builder.when(if whole { builder.boolean(true) } else { item.lt(items) }, || body(item));
        });
        if self.size > 1 {
            builder.barrier();
        }
    }

    pub fn is_alone(self) -> bool {
        self.size == 1
    }
}
