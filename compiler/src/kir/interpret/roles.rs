//! Runs warps that have different roles at the same time.
//!
//! Each warpgroup of each role, in each block, is an agent with its own place in the code. An agent
//! runs until it has to wait. If all of them have to, that is a deadlock.

use std::collections::VecDeque;
use std::mem::swap;
use std::rc::Rc;

use super::cluster::{Cluster, Lanes};
use super::wgmma::PendingWgmma;
use crate::dsl::Scalar;
use crate::kir::hopper::WARPGROUP;
use crate::kir::{Problem, Statement, WARP};

struct Agent<'f> {
    /// The blocks of code that it is in, outermost first. It has finished when there are none.
    frames: Vec<Frame<'f>>,
    threads: Vec<bool>,
    values: Vec<Lanes>,
    locals: Vec<Lanes>,
    wgmmas: VecDeque<Vec<PendingWgmma>>,
}

struct Frame<'f> {
    /// The role, the loop or the branch that it is the body of.
    owner: &'f Statement,
    /// The number of the loop's step.
    step: i64,
    rest: &'f [Statement],
    active: Vec<bool>,
}

impl<'f> Frame<'f> {
    fn new(owner: &'f Statement, step: i64, active: Vec<bool>) -> Self {
        Self { owner, step, rest: owner.body().unwrap_or_default(), active }
    }
}

impl Cluster<'_> {
    /// Runs the roles among `statements` to their ends.
    pub fn run_roles<'f>(
        &mut self,
        statements: &'f [Statement],
        active: &[bool],
    ) -> Result<(), Problem<'f>> {
        let at_start = |message: String| Problem::at(&statements[0], message);
        if active.contains(&false) {
            return Err(at_start("only some threads reach this".into()));
        }
        let mut agents = Vec::from_iter(statements.iter().flat_map(|role| self.agents(role)));
        self.memory.begin_roles(agents.len()).map_err(at_start)?;
        while let Some(unfinished) = agents.iter().position(|agent| !agent.frames.is_empty()) {
            let mut has_moved = false;
            for (number, agent) in agents.iter_mut().enumerate() {
                self.memory.ordering.agent = Some(number);
                self.swap_registers(agent);
                has_moved |= self.advance(&mut agent.frames)?;
                self.swap_registers(agent);
            }
            if !has_moved {
                let frame = agents[unfinished].frames.last().expect("it has not finished");
                return Err(Problem::at(&frame.rest[0], "the warps are deadlocked here".into()));
            }
        }
        self.memory.ordering.end_roles().map_err(at_start)
    }

    fn agents<'f>(&self, role: &'f Statement) -> Vec<Agent<'f>> {
        let Statement::Role { warp, warps, .. } = role else { return Vec::new() };
        let (all, per_block) = (0..self.grid.cluster_threads(), self.grid.block_threads);
        let mut values = self.values.clone();
        let number = |thread| Scalar::Int((thread % per_block / WARP) as i64);
        values[warp.0] = Rc::new(all.clone().map(number).collect());
        let mut agents = Vec::new();
        for block in all.clone().step_by(per_block) {
            let end = block + warps.end * WARP;
            for first in (block + warps.start * WARP..end).step_by(WARPGROUP) {
                let own = first..end.min(first + WARPGROUP);
                let threads = Vec::from_iter(all.clone().map(|thread| own.contains(&thread)));
                let frames = vec![Frame::new(role, 0, threads.clone())];
                let (values, locals) = (values.clone(), self.locals.clone());
                agents.push(Agent { frames, threads, values, locals, wgmmas: VecDeque::new() });
            }
        }
        agents
    }

    fn swap_registers(&mut self, agent: &mut Agent) {
        swap(&mut self.together, &mut agent.threads);
        swap(&mut self.values, &mut agent.values);
        swap(&mut self.locals, &mut agent.locals);
        swap(&mut self.wgmmas, &mut agent.wgmmas);
    }

    /// Runs one agent until it waits or ends, and says whether it got any further.
    fn advance<'f>(&mut self, frames: &mut Vec<Frame<'f>>) -> Result<bool, Problem<'f>> {
        let mut has_moved = false;
        while let Some(frame) = frames.last_mut() {
            let (owner, step) = match frame.rest {
                [] => frames.pop().map(|done| (done.owner, done.step + 1)).expect("there is one"),
                [statement, rest @ ..] => {
                    match statement {
                        Statement::For { .. } | Statement::If(..) => {}
                        Statement::Pipeline(instruction) => {
                            let is_done = self.pipeline(instruction, &frame.active);
                            if !is_done.map_err(|message| Problem::at(statement, message))? {
                                return Ok(has_moved);
                            }
                        }
                        _ => self.statement(statement, &frame.active)?,
                    }
                    frame.rest = rest;
                    (statement, 0)
                }
            };
            let inner = frames.last().and_then(|outer| self.enter(owner, step, &outer.active));
            frames.extend(inner.map(|active| Frame::new(owner, step, active)));
            has_moved = true;
        }
        Ok(has_moved)
    }
}
