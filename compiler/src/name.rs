//! Gives every kernel its symbol. Nothing else makes one.
//!
//! Each task reserves its names whether or not the schedule gave each of them a kernel. So a
//! schedule can add symbols, but never changes one.

use std::collections::HashMap;

pub use kernym_format::manifest::KernelInfo;
use kernym_naming::{Origin, Site, assign_after};

use crate::fuse::{FusedTask, TaskGraph};
use crate::rename::Renames;
use crate::schedule::{Kernel, Scheduled};
use crate::size::Size;

pub(crate) fn name(tasks: &TaskGraph, scheduled: &Scheduled, renames: &Renames) -> Vec<KernelInfo> {
    let mut sites = Vec::new();
    let mut positions = HashMap::new();
    for index in tasks.tasks.node_indices() {
        let fused = &tasks.tasks[index];
        let scans = fused.task.enclosing_scans();
        let nodes = fused.task.ids().filter(|&id| fused.task.tensor(id).body.is_some());
        for id in nodes.filter(|id| scans[id.0].is_none()) {
            let node = match &fused.words {
                None => &fused.task.tensor(id).name,
                Some(words) if fused.task.outputs[0] == id => words,
                Some(_) => continue,
            };
            let mut site = Site::new(&fused.origins.layer.path, node);
            site.alias = renames.alias(&site.layer);
            site.call = fused.origins.layer.call;
            positions.insert((index, id), sites.len());
            sites.push(site);
        }
    }

    // A helper kernel stores partial results, or an intermediate node of a fused task. It is named
    // after the task's own kernel, with its role appended.
    let mut places = Vec::new();
    for kernel in &scheduled.kernels {
        let task = &tasks.tasks[kernel.task].task;
        let own = positions.get(&(kernel.task, kernel.nodes[0])).copied();
        let site = own.unwrap_or_else(|| positions[&(kernel.task, task.outputs[0])]);
        let node = own.is_none().then_some(task.tensor(kernel.nodes[0]).name.as_str());
        let role: Vec<_> = node.into_iter().chain(kernel.is_partial.then_some("partial")).collect();
        let helpers = &mut sites[site].helpers;
        places.push((site, (!role.is_empty()).then_some(helpers.len())));
        helpers.extend((!role.is_empty()).then(|| role.join("_")));
    }

    let assigned = assign_after(&sites, &renames.taken);
    let describe = |(kernel, (site, helper)): (&Kernel, (usize, Option<usize>))| {
        let (FusedTask { origins, remarks, .. }, body) =
            (&tasks.tasks[kernel.task], &scheduled.bodies[kernel.body(Size::at_example)]);
        let sources = origins.sources.iter().map(|source| tasks.graph.sources[source.0].clone());
        KernelInfo {
            origin: Origin {
                symbol: helper
                    .map_or(&assigned[site].symbol, |n| &assigned[site].helpers[n])
                    .clone(),
                layer: origins.layer.path.clone(),
                sources: sources.collect(),
            },
            schedule: body.to_string(),
            remarks: remarks.iter().chain(&kernel.remarks).cloned().collect(),
            work: kernel.work.at_example(),
        }
    };
    scheduled.kernels.iter().zip(places).map(describe).collect()
}
