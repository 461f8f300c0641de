//! The processor's limits. The loops are in assembly, so that no build setting changes them.

use std::arch::asm;
use std::convert::Infallible;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use super::best_time;

const ROUNDS: u64 = 1 << 20;
/// Independent sums, which are enough to hide the latency of two pipes.
const CHAINS: u64 = 12;
/// Memory for all threads together, and for each: more than their share of a cache.
const LEAST_BYTES: (usize, usize) = (256 << 20, 16 << 20);
/// Memory is read in this many places at once, as one stream does not fill a core's queues.
const STREAMS: usize = 4;

/// FLOPs and bytes in a second.
pub(super) fn measure(threads: usize) -> (f64, f64) {
    let share = (LEAST_BYTES.0 / threads).max(LEAST_BYTES.1).next_multiple_of(4096);
    let flops = rate(threads, || (), |()| multiply_and_add());
    // Each thread fills its own memory, which puts that on its own socket.
    (flops, rate(threads, || vec![1_u8; share], |memory| read(memory)))
}

/// The best rate at which threads do `work` in step. It says how much it did.
fn rate<T>(threads: usize, prepare: impl Fn() -> T + Sync, work: impl Fn(&T) -> u64 + Sync) -> f64 {
    let (step, is_over) = (Barrier::new(threads), AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 1..threads {
            scope.spawn(|| {
                let state = prepare();
                step.wait();
                while !is_over.load(Ordering::Relaxed) {
                    work(&state);
                    step.wait();
                    step.wait();
                }
            });
        }
        let (state, mut amount) = (prepare(), 0);
        let Ok(seconds) = best_time::<Infallible>(|| {
            step.wait();
            amount = work(&state);
            step.wait();
            Ok(())
        });
        is_over.store(true, Ordering::Relaxed);
        step.wait();
        (amount * threads as u64) as f64 / seconds
    })
}

/// Gives the FLOPs that it did, with the widest vectors that the processor has.
fn multiply_and_add() -> u64 {
    macro_rules! rounds {
        ($clear:literal, $step:literal, $end:literal) => {
            // SAFETY: the caller checked for these instructions. They touch no memory, and only
            // registers that the C convention lets a call change.
            unsafe {
                asm!(
                    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13", $clear, ".endr",
                    "2:", ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11", $step, ".endr",
                    "dec rcx", "jnz 2b", $end,
                    inout("rcx") ROUNDS => _, clobber_abi("C"), options(nomem, nostack),
                )
            }
        };
    }
    let lanes = if is_x86_feature_detected!("avx512f") {
        rounds!(r"vpxor xmm\n, xmm\n, xmm\n", r"vfmadd231ps zmm\n, zmm12, zmm13", "vzeroupper");
        16
    } else if is_x86_feature_detected!("fma") {
        rounds!(r"vpxor xmm\n, xmm\n, xmm\n", r"vfmadd231ps ymm\n, ymm12, ymm13", "vzeroupper");
        8
    } else {
        rounds!(r"pxor xmm\n, xmm\n", r"mulps xmm\n, xmm12; addps xmm\n, xmm13", "");
        4
    };
    2 * lanes * CHAINS * ROUNDS
}

/// Touches each cache line of `memory`, and gives the bytes that this fetched.
fn read(memory: &[u8]) -> u64 {
    let part = memory.len() / STREAMS / 64 * 64;
    assert!(part > 0, "the loop runs at least once");
    // SAFETY: it reads a byte in every 64 of four parts, which all lie inside `memory`.
    unsafe {
        asm!(
            "lea {late}, [{at} + 2 * {part}]",
            "2:",
            "cmp byte ptr [{at}], 0",
            "cmp byte ptr [{at} + {part}], 0",
            "cmp byte ptr [{late}], 0",
            "cmp byte ptr [{late} + {part}], 0",
            "add {at}, 64",
            "add {late}, 64",
            "sub {left}, 64",
            "jnz 2b",
            at = inout(reg) memory.as_ptr() => _,
            late = out(reg) _,
            left = inout(reg) part => _,
            part = in(reg) part,
            options(readonly, nostack),
        );
    }
    (part * STREAMS) as u64
}
