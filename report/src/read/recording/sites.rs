//! The layer of each span on the host, from the ranges around it.
//!
//! A backward operator runs long after its module has returned, and often on another thread. It has
//! the sequence number of the forward operator that made its node, and takes that one's layer.

use std::cmp::Reverse;
use std::collections::HashMap;

use indexmap::IndexSet;

use super::host::{HostSpans, Source, Span};
use super::inductor;
use super::phases::Interval;
use super::ranges::{Meaning, meaning};
use super::scope::Scope;
use crate::profile::site::{Place, Site};

pub(super) struct Sites {
    scopes: IndexSet<Scope>,
    /// An index into `scopes` for each span.
    of_spans: Vec<u32>,
    /// The place of each module that Kineto has named, by the index of that name.
    classes: HashMap<u32, Place>,
    /// The ranges that the user marked as phases.
    pub phases: Vec<(String, Interval)>,
    pub has_layers: bool,
}

/// The call that launched a kernel.
pub(super) struct Call<'s> {
    pub site: &'s Site,
    pub start: i64,
    pub is_graph: bool,
}

#[derive(Clone, Default)]
struct ThreadState {
    stack: Vec<Open>,
    /// The scope of the last backward node.
    last_node: Option<u32>,
}

/// A span that has not ended.
#[derive(Clone, Copy, Default)]
struct Open {
    end: i64,
    scope: u32,
    /// The sequence number of the backward node that it is in.
    node: Option<u32>,
    /// Its own index, if it is a backward node whose number has not been seen yet.
    unnumbered: Option<usize>,
}

/// The scope of the latest forward operator with each process and sequence number. Each thread
/// counts by itself, so an operator that is recomputed in the backward pass can repeat a number.
/// Those are kept apart by their backward depth.
type ForwardOperators = HashMap<(u32, u32, u32), u32>;

impl Sites {
    /// This also sorts the spans by time, outermost first.
    pub(super) fn new(host: &mut HostSpans, notes: &mut Vec<String>) -> Self {
        let order = |span: &Span| (span.start, Reverse(span.end), span.source);
        host.spans.sort_by_key(order);
        let has_markers = inductor::extend_markers(host);
        if has_markers {
            host.spans.sort_by_key(order);
        }
        let mut sites = Self {
            scopes: [Scope::default()].into(),
            of_spans: Vec::with_capacity(host.spans.len()),
            classes: HashMap::new(),
            phases: Vec::new(),
            has_layers: false,
        };
        let mut threads = vec![ThreadState::default(); host.threads.len()];
        let mut forward = ForwardOperators::new();
        for span in &host.spans {
            sites.enter(span, host, &mut threads[span.thread as usize], &mut forward);
        }
        let is_layer =
            |scope: &Scope| matches!(scope.site.place, Place::Module(_) | Place::Range(_));
        sites.has_layers = sites.scopes.iter().any(is_layer);
        let ran_inductor = host.names.iter().any(|it| it.starts_with("## Call CompiledFxGraph"));
        if ran_inductor && !has_markers {
            notes.push(
                "Inductor's kernels lack their provenance; for their layers, compile and profile \
                 inside `with kernym.annotate(model, inductor=True):`"
                    .into(),
            );
        }
        sites
    }

    pub(super) fn of_span(&self, index: usize) -> &Site {
        &self.scopes[self.of_spans[index] as usize].site
    }

    /// The calls by process and correlation id, if any range could say something about them.
    pub(super) fn calls(&self, host: &HostSpans) -> HashMap<(u32, u32), Call<'_>> {
        let is_needed = self.has_layers || !self.phases.is_empty();
        let calls = host.spans.iter().enumerate().filter(|(_, it)| it.source == Source::Call);
        let entry = |(index, span): (usize, &Span)| {
            let is_graph = host.name(span).contains("GraphLaunch");
            let call = Call { site: self.of_span(index), start: span.start, is_graph };
            Some(((host.process(span), span.id()?), call))
        };
        calls.take_while(|_| is_needed).filter_map(entry).collect()
    }

    fn enter(
        &mut self,
        span: &Span,
        host: &HostSpans,
        thread: &mut ThreadState,
        forward: &mut ForwardOperators,
    ) {
        while thread.stack.pop_if(|open| open.end <= span.start).is_some() {}
        let (process, meaning) = (host.process(span), meaning(host.name(span), span.source));
        let number = span.id().filter(|_| span.source != Source::Call);
        self.identify_node(thread, meaning, number, process, forward);
        let around = thread.stack.last().copied().unwrap_or_default();
        let mut open = Open { end: span.end, unnumbered: None, ..around };
        let outer = &self.scopes[around.scope as usize];
        let depth = outer.backward_depth;
        let inner = match meaning {
            Meaning::BackwardNode => {
                (open.node, open.unnumbered) =
                    (number, number.is_none().then_some(self.of_spans.len()));
                // A parameter's gradient is accumulated right after the node that computed it.
                let made_by =
                    number.map_or(thread.last_node, |it| maker(forward, process, it, depth));
                Some(self.node_scope(made_by, around.scope))
            }
            Meaning::Phase(name) => {
                let interval = Interval { process, start: span.start, end: span.end };
                self.phases.push((name.into(), interval));
                None
            }
            Meaning::Marker(layer) => outer.inside_compiled(layer),
            // A module that is recomputed in the backward pass is not inside the node's own module.
            Meaning::Class(_) if depth > 0 && !outer.has_path => {
                let path = self.classes.get(&span.name);
                let site = path.map(|it| Site { place: it.clone(), is_backward: true });
                site.map(|site| Scope { site, ..outer.clone() })
            }
            _ => outer.inside(meaning),
        };
        open.scope = inner.map_or(around.scope, |scope| self.intern(scope));
        match (meaning, number) {
            (Meaning::BackwardNode, _) => thread.last_node = Some(open.scope),
            (Meaning::Class(_), _) if depth == 0 => {
                self.classes.insert(span.name, self.scopes[open.scope as usize].site.place.clone());
            }
            // An operator that makes no node has the number of the next, so the last one wins.
            (_, Some(number)) if open.node != Some(number) => {
                forward.insert((process, number, depth), open.scope);
            }
            _ => {}
        }
        thread.stack.push(open);
        self.of_spans.push(open.scope);
    }

    /// PyTorch does not always put a backward node's number on its outermost span. A span directly
    /// inside that then has the number, or `kernym.annotate` has named the module.
    fn identify_node(
        &mut self,
        thread: &mut ThreadState,
        child: Meaning,
        number: Option<u32>,
        process: u32,
        forward: &ForwardOperators,
    ) {
        let Some((node, enclosing)) = thread.stack.split_last_mut() else { return };
        let Some(index) = node.unnumbered else { return };
        let outer = enclosing.last().map_or(0, |open| open.scope);
        let scope = match (child, number) {
            (Meaning::Module { is_backward: true, .. }, _) => {
                self.scopes[node.scope as usize].inside(child)
            }
            (Meaning::Other, Some(number)) => {
                let depth = self.scopes[outer as usize].backward_depth;
                Some(self.node_scope(maker(forward, process, number, depth), outer))
            }
            _ => None,
        };
        if let Some(scope) = scope.map(|scope| self.intern(scope)) {
            *node = Open { end: node.end, scope, node: number, unnumbered: None };
            (self.of_spans[index], thread.last_node) = (scope, Some(scope));
        }
    }

    /// The scope of a backward node, from those of its forward operator and of the ranges around it.
    fn node_scope(&self, made_by: Option<u32>, outer: u32) -> Scope {
        let [made_by, outer] =
            [made_by.unwrap_or(outer), outer].map(|it| &self.scopes[it as usize]);
        let mut scope = if made_by.site.place == Place::Unknown { outer } else { made_by }.clone();
        (scope.site.is_backward, scope.backward_depth) = (true, outer.backward_depth + 1);
        scope
    }

    fn intern(&mut self, scope: Scope) -> u32 {
        self.scopes.insert_full(scope).0 as u32
    }
}

/// The scope of the forward operator that made a backward node.
fn maker(forward: &ForwardOperators, process: u32, number: u32, depth: u32) -> Option<u32> {
    [depth, depth + 1, 0].iter().find_map(|&depth| forward.get(&(process, number, depth)).copied())
}
