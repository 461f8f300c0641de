//! Executes statements. `active` says which threads take the branch or loop step being executed.

use std::rc::Rc;

use super::cluster::{Cluster, ElementAccess, PendingCopy};
use super::wgmma::PendingWgmma;
use crate::dsl::Scalar;
use crate::kir::hopper::{Hopper, WARPGROUP};
use crate::kir::{CHUNK_BYTES, Problem, Statement, Value};

impl Cluster<'_> {
    pub fn execute<'f>(
        &mut self,
        block: &'f [Statement],
        active: &[bool],
    ) -> Result<(), Problem<'f>> {
        block.iter().try_for_each(|statement| self.statement(statement, active))
    }

    fn statement<'f>(
        &mut self,
        statement: &'f Statement,
        active: &[bool],
    ) -> Result<(), Problem<'f>> {
        let at = |message| Problem::at(statement, message);
        match statement {
            Statement::Let(value, op) => {
                self.values[value.0] = self.evaluate(*value, op, active).map_err(at)?
            }
            Statement::Set(local, value) => {
                let (new, lanes) = (self.get(*value), self.function.ty(*value).lanes);
                let old = Rc::make_mut(&mut self.locals[local.0]);
                (0..new.len()).filter(|i| active[i / lanes]).for_each(|i| old[i] = new[i]);
            }
            Statement::Store(access, value) => {
                let (dtype, values) = (self.function.ty(*value).dtype(), self.get(*value));
                let elements = self.elements(access, *value, active).map_err(at)?;
                for ElementAccess { thread, slot, address } in elements {
                    let bytes = values[slot].bits(dtype).to_le_bytes();
                    self.memory.write(thread, address, &bytes[..dtype.size()]).map_err(at)?;
                }
            }
            Statement::Raise { word, number } => {
                let (word, number) = (self.get(*word), self.get(*number));
                for thread in (0..active.len()).filter(|&thread| active[thread]) {
                    let bytes = (number[thread].int() as u32).to_le_bytes();
                    self.memory.write(thread, word[thread].int(), &bytes).map_err(at)?;
                }
            }
            Statement::For { counter, start, end, body } => {
                let (start, end) = (self.get(*start), self.get(*end));
                for step in 0.. {
                    let now: Vec<_> =
                        start.iter().map(|start| Scalar::Int(start.int() + step)).collect();
                    let active = narrow(active, |thread| now[thread].int() < end[thread].int());
                    if !active.contains(&true) {
                        break;
                    }
                    self.values[counter.0] = Rc::new(now);
                    self.execute(body, &active)?;
                }
            }
            Statement::If(condition, body) => {
                let condition = self.get(*condition);
                let active = narrow(active, |thread| condition[thread].int() != 0);
                if active.contains(&true) {
                    self.execute(body, &active)?;
                }
            }
            Statement::Prefetch(_)
            | Statement::Line(_)
            | Statement::Hopper(Hopper::LaunchDependents) => {}
            Statement::CopyAsync { to, from, valid, .. } => {
                self.start_copies([*to, *from, *valid], active).map_err(at)?
            }
            Statement::Hopper(Hopper::GridDependencyWait { weights }) => {
                self.memory.grid_dependency_wait(weights).map_err(at)?
            }
            // The remaining instructions are modelled only for all threads at once.
            _ if active.contains(&false) => return Err(at("only some threads reach this".into())),
            Statement::Barrier => self.memory.barrier(),
            Statement::CommitCopies => self.copies.push_back(Vec::new()),
            Statement::WaitCopies(unfinished) => {
                let finished = self.copies.len().saturating_sub(unfinished + 1);
                for PendingCopy { thread, to, data } in self.copies.drain(..finished).flatten() {
                    self.memory.end_copy(thread, to, &data).map_err(at)?;
                }
            }
            Statement::Hopper(Hopper::ClusterBarrier) => self.memory.cluster_barrier(),
            Statement::Hopper(Hopper::FenceProxyAsync) => self.memory.proxy_fence(),
            Statement::Hopper(Hopper::Wgmma(product)) => {
                let mut group = Vec::new();
                for first_thread in (0..active.len()).step_by(WARPGROUP) {
                    for slab in &product.slabs {
                        let (values, memory) = (&self.values, &mut self.memory);
                        let started =
                            PendingWgmma::start(product, slab, first_thread, values, memory);
                        group.push(started.map_err(at)?);
                    }
                }
                self.wgmmas.push_back(group);
            }
            Statement::Hopper(Hopper::WgmmaWait { unfinished, .. }) => {
                let finished = self.wgmmas.len().saturating_sub(*unfinished);
                for wgmma in self.wgmmas.drain(..finished).flatten() {
                    wgmma.finish(&mut self.locals, &mut self.memory).map_err(at)?;
                }
            }
        }
        Ok(())
    }

    fn start_copies(&mut self, operands: [Value; 3], active: &[bool]) -> Result<(), String> {
        let [to, from, valid] = operands.map(|operand| self.get(operand));
        for thread in (0..active.len()).filter(|&thread| active[thread]) {
            let mut copy = PendingCopy { thread, to: to[thread].int(), data: [0; CHUNK_BYTES] };
            if valid[thread].int() != 0 {
                copy.data.copy_from_slice(self.memory.read_chunk(thread, from[thread].int())?);
            }
            self.memory.begin_copy(thread, copy.to)?;
            self.copies.back_mut().expect("a group is open").push(copy);
        }
        Ok(())
    }
}

/// The active threads that also meet `condition`.
fn narrow(active: &[bool], condition: impl Fn(usize) -> bool) -> Vec<bool> {
    (0..active.len()).map(|thread| active[thread] && condition(thread)).collect()
}
