//! Regroups a row of sums among the four threads that hold it, so that each can store a wider vector.

use crate::kir::{Builder, Builtin, Val};

/// The threads that hold one row of a fragment.
const QUAD: usize = 4;

/// Takes the thread's pair of sums from each of one, two or four consecutive fragments. Gives as many
/// consecutive sums.
pub(super) fn regroup<'b>(pairs: &[[Val<'b>; 2]]) -> Val<'b> {
    let builder = pairs[0][0].builder;
    let thread = builder.builtin(Builtin::Thread) % QUAD;
    let mut pieces: Vec<_> = pairs.iter().map(|pair| pair.to_vec()).collect();
    for bit in (0..pairs.len().ilog2()).map(|round| 1 << round) {
        // The lower of two threads keeps the first piece of each, and the upper one the second.
        let is_lower = (thread & bit).eq(0);
        let exchange = |pieces: &[Vec<Val<'b>>]| {
            let halves = pieces[0].iter().zip(&pieces[1]).map(|(&first, &second)| {
                let received = is_lower.select(second, first).shuffle_xor(bit);
                (is_lower.select(first, received), is_lower.select(received, second))
            });
            let (low, high): (Vec<_>, Vec<_>) = halves.unzip();
            [low, high].concat()
        };
        pieces = pieces.chunks(2).map(exchange).collect();
    }
    builder.pack(&pieces[0])
}

/// Which of the quad's four vectors of so many `lanes` [`regroup`] gives this thread.
pub(super) fn position(builder: &Builder, lanes: usize) -> Val<'_> {
    let thread = builder.builtin(Builtin::Thread) % QUAD;
    if lanes == 4 { thread % 2 * 2 + thread / 2 } else { thread }
}
