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
        let is_role = |it: &Statement| matches!(it, Statement::Role { .. });
        let mut rest = block;
        while let Some(first) = rest.first() {
            let roles =
                rest.iter().take_while(|it| is_role(it) || matches!(it, Statement::Line(_)));
            let count = if is_role(first) { roles.count() } else { 1 };
            match is_role(first) {
                true => self.run_roles(&rest[..count], active)?,
                false => self.statement(first, active)?,
            }
            rest = &rest[count..];
        }
        Ok(())
    }

    /// The threads that run the body of a loop or a branch for the time with this number, if any do.
    pub fn enter(
        &mut self,
        statement: &Statement,
        step: i64,
        active: &[bool],
    ) -> Option<Vec<bool>> {
        let active = match statement {
            Statement::For { counter, start, end, .. } => {
                let (start, end) = (self.get(*start), self.get(*end));
                let now: Vec<_> =
                    start.iter().map(|start| Scalar::Int(start.int() + step)).collect();
                let active = narrow(active, |thread| now[thread].int() < end[thread].int());
                self.values[counter.0] = Rc::new(now);
                active
            }
            Statement::If(condition, _) if step == 0 => {
                let condition = self.get(*condition);
                narrow(active, |thread| condition[thread].int() != 0)
            }
            _ => return None,
        };
        active.contains(&true).then_some(active)
    }

    pub fn statement<'f>(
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
            Statement::Hopper(Hopper::StoreCluster { pointer, value }) => {
                let (pointers, values, grid) = (self.get(*pointer), self.get(*value), self.grid);
                for thread in (0..active.len()).filter(|&thread| active[thread]) {
                    let bytes = (values[thread].float() as f32).to_le_bytes();
                    for rank in 0..grid.cluster_blocks as i64 {
                        let distance = rank - (thread / grid.block_threads) as i64;
                        let address =
                            pointers[thread].int() + distance * grid.scratch_stride() as i64;
                        self.memory.write_remote(address, &bytes).map_err(at)?;
                    }
                }
            }
            Statement::Raise { word, number } => {
                let (word, number) = (self.get(*word), self.get(*number));
                for thread in (0..active.len()).filter(|&thread| active[thread]) {
                    let bytes = (number[thread].int() as u32).to_le_bytes();
                    self.memory.write(thread, word[thread].int(), &bytes).map_err(at)?;
                }
            }
            Statement::For { body, .. } | Statement::If(_, body) => {
                for step in 0.. {
                    let Some(active) = self.enter(statement, step, active) else { break };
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
            Statement::Pipeline(instruction) => {
                self.pipeline(instruction, active).map(drop).map_err(at)?
            }
            Statement::Role { .. } => return Err(at("a role is inside another".into())),
            Statement::Barrier | Statement::Hopper(Hopper::ClusterBarrier)
                if self.together.contains(&false) =>
            {
                return Err(at("only some threads reach this".into()));
            }
            // The remaining instructions are modelled only for all threads at once.
            _ if active != self.together => return Err(at("only some threads reach this".into())),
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
                for first_thread in warpgroups(active, self.grid.block_threads).map_err(at)? {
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

/// The first thread of each active warpgroup.
fn warpgroups(active: &[bool], block_threads: usize) -> Result<Vec<usize>, String> {
    let firsts = (0..active.len())
        .filter(|&it| active[it] && (it % block_threads).is_multiple_of(WARPGROUP));
    let firsts = Vec::from_iter(firsts);
    match firsts.len() * WARPGROUP == active.iter().filter(|&&it| it).count() {
        true => Ok(firsts),
        false => Err("only part of a warpgroup reaches this".into()),
    }
}

/// The active threads that also meet `condition`.
fn narrow(active: &[bool], condition: impl Fn(usize) -> bool) -> Vec<bool> {
    (0..active.len()).map(|thread| active[thread] && condition(thread)).collect()
}
