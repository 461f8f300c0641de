//! The parameters of the cost models, with a table of values for each kind of device.
//!
//! The models themselves are beside their templates. `bench/fit_costs.rs` times each template's
//! candidates on a device, fits these parameters, and prints a table in the form below.

/// The parameters of one device's cost models.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(hidden)]
#[expect(clippy::large_enum_variant, reason = "it is part of a constant")]
pub enum Costs {
    Cpu(CpuCosts),
    Gpu(GpuCosts),
}

/// One parameter, for a program that fits it.
#[doc(hidden)]
pub struct Parameter<'a> {
    pub name: &'static str,
    pub unit: &'static str,
    pub value: &'a mut f64,
}

/// Declares a struct of parameters, each with its unit.
macro_rules! parameters {
    ($(#[$about:meta])* $table:ident { $($(#[$doc:meta])* $name:ident: $unit:literal,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $table {
            $($(#[$doc])* pub(crate) $name: f64,)*
        }

        impl $table {
            fn parameters(&mut self) -> Vec<Parameter<'_>> {
                vec![$(Parameter { name: stringify!($name), unit: $unit, value: &mut self.$name }),*]
            }
        }
    };
}

parameters! {
    /// Time is counted in FMAs: what a core takes for one vector multiply-add, at full throughput.
    CpuCosts {
        /// The least time for one step of a register tile. Two units with a latency of four cycles
        /// need eight independent accumulators, and a few more in practice.
        fma_latency: "FMAs",
        /// The part of a broadcast from the left operand that the arithmetic does not hide.
        broadcast: "FMAs",
        /// The same for loading a vector of the right operand from L2.
        vector_load: "FMAs",
        /// How fast one core reads weights from memory.
        memory_rate: "bytes per FMA",
        /// How much of the shorter of arithmetic and memory time prefetching fails to hide.
        exposed_share: "ratio",
        /// Winograd's input or output transform, for one vector at one point.
        winograd_transform: "FMAs",
    }
}

impl CpuCosts {
    pub(super) const AVX2: Self = Self {
        fma_latency: 10.0,
        broadcast: 0.25,
        vector_load: 1.0,
        memory_rate: 3.0,
        exposed_share: 0.25,
        winograd_transform: 9.0,
    };
    pub(super) const AVX512: Self = Self { vector_load: 0.75, ..Self::AVX2 };
}

parameters! {
    /// Time is counted in cycles of one multiprocessor. A chunk is 16 bytes.
    GpuCosts {
        /// `wgmma` on halves.
        wgmma_rate: "multiply-adds per cycle",
        /// `mma.sync` on halves.
        mma_half_rate: "multiply-adds per cycle",
        /// The same on quantised operands, whose sums move to `i32` after each stage.
        mma_integer_rate: "multiply-adds per cycle",
        mma_tf32_rate: "multiply-adds per cycle",
        /// Products of `f32`, which do not use the tensor cores.
        fma_rate: "multiply-adds per cycle",
        /// Turning the levels of quantised weights into halves.
        widen_rate: "weights per cycle",

        /// A multiprocessor's share of the bandwidth of the device's memory.
        memory_rate: "bytes per cycle",
        /// From issuing a copy to its arrival from that memory, while it is busy.
        loaded_latency: "cycles",
        /// How fast one multiprocessor reads L2.
        l2_rate: "bytes per cycle",
        /// How fast it reads its shared memory.
        shared_rate: "bytes per cycle",

        /// How fast `cp.async` fills shared memory.
        copy_rate: "chunks per cycle",
        /// What a chunk of the right factor costs if there are many rows, since many blocks read it at once.
        right_chunk: "ratio",
        /// What a step adds for each further warpgroup that reads the same rows of a tile.
        left_reread: "cycles per row",
        /// How much slower a chunk is when it has to pass through registers.
        computed_chunk: "ratio",
        /// The time that a thread takes to issue one copy.
        copy_issue: "cycles per chunk",
        /// The time that a thread waits for a chunk that passes through registers.
        computed_chunk_latency: "cycles per chunk",
        /// From issuing a copy to its arrival. The stages that are fetched ahead divide it.
        memory_latency: "cycles",
        /// The barrier and the bookkeeping of one step of the main loop.
        step_latency: "cycles",
        /// What a step adds to that if it waits for its own product.
        product_wait: "cycles",

        block_start: "cycles",
        thread_start: "cycles per thread",
        /// Starting a cluster's blocks together, and its barriers.
        cluster_start: "cycles",
        /// Reading one more block's partial results.
        cluster_block: "cycles per block",
        /// The overlap with neighbouring kernels that is lost by occupying every multiprocessor.
        full_occupancy: "cycles",
        /// What a product of few rows loses if it leaves no room for the next to fetch its weights early.
        late_weights: "cycles",

        store_result: "cycles per result",
        /// What that rises by if a warp's columns do not divide into the widest stores.
        narrow_store: "cycles per result",
        /// Passing a partial sum through shared memory.
        exchange_result: "cycles per result",
        epilogue_instruction: "cycles per instruction",
        /// The instructions that every result needs, to convert and address it.
        epilogue_base: "instructions",
        /// An `erf`, a `tanh` or a `log`.
        epilogue_function: "instructions",
        /// A load that differs from row to row, such as a residual.
        epilogue_load: "instructions",

        /// `wgmma` in a persistent kernel. The rest of this group is also for that kernel, and is fitted
        /// relative to the groups above.
        persistent_rate: "multiply-adds per cycle",
        /// The same when the warpgroups take alternate tiles.
        ping_pong_rate: "multiply-adds per cycle",
        /// What each row or column of a stage adds to its step.
        persistent_line: "cycles",
        persistent_store: "instructions",
        /// Regrouping a result among threads, if the copies did not reorder the columns.
        persistent_shuffle: "instructions",
        /// What a load such as a residual adds, since so few warps hide little of its latency.
        persistent_load: "instructions",
        persistent_instruction: "cycles per instruction",
        /// The latency of a cooperative tile's epilogue, which no other tile's products hide.
        persistent_drain: "cycles",
        persistent_start: "cycles",

        /// Attention's barriers and rescaling, for one tile of keys.
        attention_tile: "cycles",
        /// A warp's softmax for one key.
        attention_key: "cycles",
        /// A warp's two products, for one element of a key or of a value.
        attention_element: "multiply-adds",
        /// How fast keys and values arrive in shared memory.
        attention_fetch_rate: "bytes per cycle",
        /// Loading queries and storing results, for each warp that one warp scheduler has.
        attention_warp_start: "cycles",
        /// How much of its time a warp keeps its scheduler from the other warps.
        attention_issue_share: "ratio",
        /// Merging the results of warps that split the keys.
        attention_merge: "cycles",
        attention_merge_warp: "cycles per warp",

        /// Attention's two products with `wgmma`. The rest of this group is also for that kernel, and
        /// is fitted relative to the group above.
        attention_wgmma_rate: "multiply-adds per cycle",
        attention_score: "cycles per score",
        /// What a bias or a stored mask adds to that.
        attention_score_load: "cycles per score",
        /// The part of copying keys and values that nothing hides, with the power that it takes.
        attention_copy_rate: "bytes per cycle",
        /// How much of the shorter of products and softmax is not hidden, in a block that is alone.
        attention_exposed_share: "ratio",
        attention_group_start: "cycles",
        /// The barrier and the waits for one tile of keys.
        attention_group_tile: "cycles",
        attention_group_key: "cycles per key",
        attention_result: "cycles per result",

        /// All the warpgroups' turns at one tile of keys in a persistent kernel. The rest of this group is
        /// also for that kernel, and is fitted relative to the groups above.
        attention_turn: "cycles",
        attention_turn_key: "cycles per key",
        /// The products, with the share of the softmax that they do not hide.
        attention_turn_element: "cycles per multiply-add",
        /// What a bias or a stored mask adds.
        attention_turn_load: "cycles per score",
        /// Starting and storing one tile of queries.
        attention_round: "cycles",
        attention_persistent_start: "cycles",
    }
}

impl GpuCosts {
    /// Fitted on an H200.
    pub(super) const HOPPER: Self = Self {
        wgmma_rate: 2970.0,
        mma_half_rate: 1500.0,
        mma_integer_rate: 1000.0,
        mma_tf32_rate: 500.0,
        fma_rate: 100.0,
        widen_rate: 60.0,
        memory_rate: 13.0,
        loaded_latency: 2400.0,
        l2_rate: 32.0,
        shared_rate: 128.0,
        copy_rate: 9.4,
        right_chunk: 0.25,
        left_reread: 0.16,
        computed_chunk: 25.0,
        copy_issue: 1.8,
        computed_chunk_latency: 170.0,
        memory_latency: 640.0,
        step_latency: 190.0,
        product_wait: 70.0,
        block_start: 740.0,
        thread_start: 1.2,
        cluster_start: 1300.0,
        cluster_block: 400.0,
        full_occupancy: 1600.0,
        late_weights: 5000.0,
        store_result: 0.19,
        narrow_store: 0.06,
        exchange_result: 0.09,
        epilogue_instruction: 0.41,
        epilogue_base: 3.0,
        epilogue_function: 12.0,
        epilogue_load: 11.0,
        persistent_rate: 3210.0,
        ping_pong_rate: 3010.0,
        persistent_line: 0.72,
        persistent_store: 36.0,
        persistent_shuffle: 5.8,
        persistent_load: 4.4,
        persistent_instruction: 1.08,
        persistent_drain: 300.0,
        persistent_start: 4500.0,
        attention_tile: 200.0,
        attention_key: 8.0,
        attention_element: 120.0,
        attention_fetch_rate: 150.0,
        attention_warp_start: 500.0,
        attention_issue_share: 0.5,
        attention_merge: 100.0,
        attention_merge_warp: 60.0,
        attention_wgmma_rate: 1330.0,
        attention_score: 0.114,
        attention_score_load: 0.041,
        attention_copy_rate: 300.0,
        attention_exposed_share: 0.33,
        attention_group_start: 640.0,
        attention_group_tile: 440.0,
        attention_group_key: 7.3,
        attention_result: 0.01,
        attention_turn: 240.0,
        attention_turn_key: 8.8,
        attention_turn_element: 0.00067,
        attention_turn_load: 0.095,
        attention_round: 340.0,
        attention_persistent_start: 2500.0,
    };
}

impl Costs {
    pub fn parameters(&mut self) -> Vec<Parameter<'_>> {
        match self {
            Self::Cpu(costs) => costs.parameters(),
            Self::Gpu(costs) => costs.parameters(),
        }
    }

    pub(crate) fn cpu(&self) -> &CpuCosts {
        let Self::Cpu(costs) = self else { unreachable!("a CPU's template was given a GPU") };
        costs
    }

    pub(crate) fn gpu(&self) -> &GpuCosts {
        let Self::Gpu(costs) = self else { unreachable!("a GPU's template was given a CPU") };
        costs
    }
}
