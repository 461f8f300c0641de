//! Times in whole microseconds.
//!
//! Holistic Trace Analysis rounds fractional starts up and ends down, which gives short kernels
//! negative lengths, and it loses the dependencies of a launch that takes no time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

/// Rounds to the nearest microsecond, but never reorders two times, and never empties a span.
pub(super) struct Clock(BTreeMap<Duration, u64>);

impl Clock {
    pub(super) fn new(spans: impl Iterator<Item = Range<Duration>>) -> Self {
        // For each time, the latest start of a span that ends then.
        let mut starts: BTreeMap<Duration, Option<Duration>> = BTreeMap::new();
        for Range { start, end } in spans.map(widen) {
            starts.entry(start).or_default();
            let latest = starts.entry(end).or_default();
            *latest = Some(start).max(*latest);
        }
        let (mut micros, mut now) = (BTreeMap::new(), 0);
        for (time, start) in starts {
            let nearest = (time + Duration::from_nanos(500)).as_micros() as u64;
            now = nearest.max(now).max(start.map_or(0, |start| micros[&start] + 1));
            micros.insert(time, now);
        }
        Self(micros)
    }

    /// One of the spans that the clock was made for.
    pub(super) fn round(&self, span: Range<Duration>) -> Range<u64> {
        let Range { start, end } = widen(span);
        self.0[&start]..self.0[&end]
    }

    /// The end of the last span.
    pub(super) fn end(&self) -> u64 {
        self.0.last_key_value().map_or(0, |(_, &micros)| micros)
    }
}

fn widen(Range { start, end }: Range<Duration>) -> Range<Duration> {
    start..end.max(start + Duration::from_nanos(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_spans_keep_their_order_and_do_not_shift_what_comes_later() {
        let spans = [100..300, 300..300, 400..900, 10_400..20_600]
            .map(|span| Duration::from_nanos(span.start)..Duration::from_nanos(span.end));
        let clock = Clock::new(spans.iter().cloned());
        assert_eq!(spans.map(|span| clock.round(span)), [0..1, 1..2, 2..3, 10..21]);
    }
}
