//! Picks a few bodies for a kernel whose extents are open, and says which to launch at which sizes.
//!
//! The cost model is run on a grid of samples. Bodies are then added one at a time, each time the
//! one that brings the samples nearest to their own best costs.

use indexmap::IndexSet;

use super::problem::Problem;
use crate::device::Device;
use crate::size::Size;

/// Another body is worth its compile time only if it gains this share of the time at some sample.
const MIN_GAIN: f64 = 0.04;
/// What every launch costs beside its body, in cycles. It keeps tiny kernels from taking all the bodies.
const LAUNCH_COST: f64 = 2500.0;
/// By the number of open extents: the ratio between samples, and the largest sample.
const GRIDS: [(usize, usize); 3] = [(2, 1 << 20), (2, 1 << 14), (4, 1 << 14)];
/// Above this, a single extent is sampled at every power of two, and halfway between.
const FINE_FROM: usize = 32;

/// Which of a kernel's bodies to launch.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Selection {
    Body(usize),
    /// The first case whose limit `size` does not exceed, or else the last.
    By {
        size: Size,
        cases: Vec<(usize, Selection)>,
    },
}

impl Selection {
    pub fn evaluate(&self, value: &impl Fn(Size) -> i64) -> usize {
        match self {
            Self::Body(body) => *body,
            Self::By { size, cases } => {
                let case = cases.iter().position(|case| value(*size) <= case.0 as i64);
                cases[case.unwrap_or(cases.len() - 1)].1.evaluate(value)
            }
        }
    }

    /// `bodies` has one for each sample of `axes`, in row-major order.
    fn of_grid(axes: &[(Size, Vec<usize>)], bodies: &[usize]) -> Self {
        let [(size, values), inner @ ..] = axes else { return Self::Body(bodies[0]) };
        let mut cases: Vec<(usize, Self)> = Vec::new();
        for (&limit, bodies) in values.iter().zip(bodies.chunks(bodies.len() / values.len())) {
            let selection = Self::of_grid(inner, bodies);
            cases.pop_if(|previous| previous.1 == selection);
            cases.push((limit, selection));
        }
        if cases.len() == 1 { cases.swap_remove(0).1 } else { Self::By { size: *size, cases } }
    }
}

/// The bodies for `problem`, and when to launch each. A `tuned` candidate was timed at the example,
/// and is launched there.
pub(super) fn select<P: Problem>(
    problem: &P,
    tuned: Option<P::Candidate>,
    device: &Device,
) -> (Vec<P::Candidate>, Selection) {
    let open: IndexSet<_> = problem.extents().into_iter().filter(|size| size.is_open()).collect();
    let axes: Vec<_> = open.iter().map(|&size| (size, samples(size, open.len()))).collect();
    let points = axes.iter().fold(vec![Vec::new()], |points, (_, values)| {
        points
            .iter()
            .flat_map(|point| values.iter().map(move |&it| [&point[..], &[it]].concat()))
            .collect()
    });
    let at = |point: &Vec<usize>| {
        problem.at(&|size| open.get_index_of(&size).map_or_else(|| size.get(), |n| point[n]))
    };
    let problems: Vec<_> = points.iter().map(at).collect();

    let mut pool = Vec::from_iter(tuned.clone());
    for best in problems.iter().map(|sample| sample.ranked(device).swap_remove(0)) {
        if !pool.contains(&best) {
            pool.push(best);
        }
    }
    // Each candidate's time at each sample, relative to the best there.
    let relative = |sample: &P| {
        let costs: Vec<_> = pool.iter().map(|it| sample.cost(it, device) + LAUNCH_COST).collect();
        let best = costs.iter().copied().fold(f64::INFINITY, f64::min);
        costs.into_iter().map(|cost| cost / best).collect::<Vec<_>>()
    };
    let times: Vec<_> = problems.iter().map(relative).collect();
    let mut picks = IndexSet::<_>::from_iter(tuned.is_some().then_some(0));
    // A decoder spends nearly all its time at one corner: the fewest rows, and the most keys.
    if let Some(((_, last), others)) = axes.split_last().filter(|_| device.max_bodies > 1) {
        let corner = if others.is_empty() { 0 } else { last.len() - 1 };
        picks.extend(times[corner].iter().position(|&time| time == 1.0));
    }
    let picks = cover(&times, picks.into_iter().collect(), device.max_bodies);

    let is_example = |point: &[usize]| {
        tuned.is_some() && open.iter().zip(point).all(|(size, &it)| size.example().max(1) == it)
    };
    let body = |(point, times): (&Vec<usize>, &Vec<f64>)| {
        let fastest = (0..picks.len()).min_by(|&a, &b| times[picks[a]].total_cmp(&times[picks[b]]));
        fastest.filter(|_| !is_example(point)).unwrap_or(0)
    };
    let bodies: Vec<_> = points.iter().zip(&times).map(body).collect();
    // A later pick may have taken all the samples of an earlier one.
    let used: IndexSet<_> = bodies.iter().copied().collect();
    let renumbered: Vec<_> = bodies.iter().filter_map(|body| used.get_index_of(body)).collect();
    (
        used.iter().map(|&body| pool[picks[body]].clone()).collect(),
        Selection::of_grid(&axes, &renumbered),
    )
}

/// Adds to `picks`, up to `most` in all. `times` is by sample and then by candidate.
fn cover(times: &[Vec<f64>], mut picks: Vec<usize>, most: usize) -> Vec<usize> {
    while picks.len() < most {
        let best =
            |times: &Vec<f64>| picks.iter().map(|&pick| times[pick]).fold(f64::INFINITY, f64::min);
        let so_far: Vec<_> = times.iter().map(best).collect();
        // Squares make it care most about the samples that are furthest from their best.
        let regret = |pick: usize| {
            times
                .iter()
                .zip(&so_far)
                .map(|(it, old)| (it[pick].min(*old) - 1.0).powi(2))
                .sum::<f64>()
        };
        let gains = |&pick: &usize| {
            times.iter().zip(&so_far).any(|(it, old)| it[pick] < old * (1.0 - MIN_GAIN))
        };
        match (0..times[0].len()).filter(gains).min_by(|&a, &b| regret(a).total_cmp(&regret(b))) {
            Some(pick) => picks.push(pick),
            None => break,
        }
    }
    picks
}

/// Ascending values of `size`, which is one of `count` open extents. Each stands for those down to
/// the one before it. The example is among them.
fn samples(size: Size, count: usize) -> Vec<usize> {
    let (ratio, largest) = GRIDS[count.min(GRIDS.len()) - 1];
    let dims = &size.dims().expect("it is open").dims;
    let ends = [
        dims.iter().map(|dim| dim.low).collect::<Vec<_>>(),
        dims.iter().map(|dim| dim.high).collect(),
    ];
    let [low, high] = ends.map(|dims| size.at(&dims).clamp(1, largest as i64) as usize);
    // A multiple of twelve heads, say, is sampled only at multiples of twelve.
    let step = size.polynomial().content().unsigned_abs() as usize;
    let next = |&value: &usize| match count == 1 && value >= FINE_FROM {
        true => value + (1 << value.ilog2()) / 2,
        false => value * ratio,
    };
    let grid = std::iter::successors(Some(1), |value| Some(next(value))).map(|value| value * step);
    let mut values: Vec<_> =
        grid.take_while(|&value| value < high).filter(|&value| value >= low).collect();
    values.extend([high, size.example().max(1)]);
    values.sort_unstable();
    values.dedup();
    values
}
