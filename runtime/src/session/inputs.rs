//! A session's inputs, and the sizes that follow from their shapes.
//!
//! Inputs may be set in any order, so their shapes need to agree only when the model runs. One with
//! a new shape is therefore held on the host until then.

use std::sync::Arc;

use indexmap::IndexMap;
use kernym_format::Tensor;
use kernym_format::manifest::{Port, Sizes};

use super::{Session, names};
use crate::error::{Error, Result};
use crate::input::{Conversion, accept_input};
use crate::plan::Place;
use crate::tools::Direction;

#[derive(Clone, Default)]
pub(super) struct Input {
    shape: Option<Vec<usize>>,
    /// Its value, if the arena may yet move. It is written again whenever that happens.
    held: Option<Tensor>,
    is_in_arena: bool,
}

impl Input {
    pub(super) fn is_set(&self) -> bool {
        self.is_in_arena || self.held.is_some()
    }

    pub(super) fn unset(&mut self) {
        (self.held, self.is_in_arena) = (None, false);
    }
}

impl Session {
    /// Copies `tensor` to the input called `name`, and says whether [`accept_input`] converted it.
    ///
    /// Open dimensions may have any size here. The next run checks them against each other and
    /// against their ranges.
    pub fn set_input(&mut self, name: &str, tensor: &Tensor) -> Result<Option<Conversion>> {
        self.unbind_ports()?;
        let manifest = self.model.manifest();
        let Some(index) = manifest.inputs.iter().position(|port| port.name == name) else {
            return Err(Error::UnknownInput {
                name: name.to_owned(),
                known: names(&manifest.inputs),
            });
        };
        manifest.check_fixed_axes(index, tensor.shape())?;
        let (tensor, conversion) = accept_input(&manifest.inputs[index], tensor)?;
        let is_kept = manifest.inputs[index].fixed_bytes.is_some();
        let held =
            (manifest.open.is_some() || !self.is_laid_out || is_kept).then(|| tensor.clone());
        self.has_outputs = false;
        self.set_shape(index, tensor.shape());
        (self.inputs[index].held, self.inputs[index].is_in_arena) = (held, false);
        if self.is_laid_out {
            self.write_input(index, &tensor)?;
        }
        Ok(conversion)
    }

    /// Sets the shape of every input, in the manifest's order, and gives the sizes of a run at those
    /// shapes, which include the shapes of its outputs. An input whose shape changes loses its value.
    ///
    /// Call this before [`run_on`](Self::run_on) if the model has open dimensions. It allocates
    /// nothing if the shapes are the same as before, and changes nothing if it fails.
    ///
    /// # Panics
    ///
    /// If there is not one shape for each input.
    pub fn set_input_shapes(&mut self, shapes: &[impl AsRef<[usize]>]) -> Result<&Sizes> {
        let given = || shapes.iter().map(AsRef::as_ref);
        let is_same = |sizes: &Arc<Sizes>| sizes.inputs.iter().map(Vec::as_slice).eq(given());
        if !self.sizes.as_ref().is_some_and(is_same) {
            let sizes = self.manifest().sizes_for(shapes)?;
            given().enumerate().for_each(|(index, shape)| self.set_shape(index, shape));
            self.sizes = Some(Arc::new(sizes));
        }
        Ok(self.sizes.as_ref().expect("they were found or set above"))
    }

    /// As [`set_input_shapes`](Self::set_input_shapes), for `sizes` that this model's manifest gave.
    pub(crate) fn set_sizes(&mut self, sizes: &Arc<Sizes>) {
        sizes.inputs.iter().enumerate().for_each(|(index, shape)| self.set_shape(index, shape));
        self.sizes = Some(Arc::clone(sizes));
    }

    /// The sizes of a run at the shapes that the inputs have now, or why there can be no such run.
    /// Those that depend on data are right only after a run.
    pub fn sizes(&mut self) -> Result<Arc<Sizes>> {
        if let Some(sizes) = &self.sizes {
            return Ok(Arc::clone(sizes));
        }
        let shapes: Option<Vec<_>> = self.inputs.iter().map(|it| it.shape.as_deref()).collect();
        let sizes = self.manifest().sizes_for(&shapes.ok_or(Error::MissingShapes)?)?;
        Ok(Arc::clone(self.sizes.insert(Arc::new(sizes))))
    }

    /// Sets every input that has no value yet to [`Port::seeded`], and gives their names. An open
    /// dimension that no shape has decided yet gets its example value.
    pub fn seed_missing_inputs(&mut self, seed: u64) -> Result<Vec<String>> {
        let model = self.model.clone();
        let shapes: Vec<_> = self.inputs.iter().map(|input| input.shape.as_deref()).collect();
        let (sizes, _) = model.manifest().complete_sizes(&shapes, &IndexMap::new())?;
        let missing = names(self.missing_inputs());
        for (index, (port, shape)) in model.manifest().inputs.iter().zip(sizes.inputs).enumerate() {
            if !self.inputs[index].is_set() {
                self.set_input(&port.name, &Port { shape, ..port.clone() }.seeded(seed))?;
            }
        }
        Ok(missing)
    }

    pub(super) fn missing_inputs(&self) -> impl Iterator<Item = &Port> {
        let inputs = self.model.manifest().inputs.iter().zip(&self.inputs);
        inputs.filter(|(_, input)| !input.is_set()).map(|(port, _)| port)
    }

    /// Makes room for a run at the inputs' shapes, and puts the inputs that are held in it.
    pub(super) fn lay_out(&mut self) -> Result<Arc<Sizes>> {
        let sizes = self.sizes()?;
        if !self.is_laid_out {
            let own = |(&bytes, &is_external): (&u64, &bool)| if is_external { 0 } else { bytes };
            let (has_steps, is_given) = (self.has_steps(), &self.model.0.planner.is_given);
            let planned =
                |(bytes, &is_given): (u64, &bool)| if has_steps && !is_given { 0 } else { bytes };
            let needed =
                || sizes.buffers.iter().zip(&self.is_external).map(own).zip(is_given).map(planned);
            if !self.arena.has_room_for(needed()) {
                self.inputs.iter_mut().for_each(|input| input.is_in_arena = false);
                self.arena.grow(&self.model.0, &mut *self.backend, &Vec::from_iter(needed()))?;
            }
            self.launches.reset(&self.arena.addresses);
            self.is_laid_out = true;
        }
        for index in 0..self.inputs.len() {
            if let Input { held: Some(tensor), is_in_arena: false, .. } = &self.inputs[index] {
                self.write_input(index, &tensor.clone())?;
            }
        }
        Ok(sizes)
    }

    fn set_shape(&mut self, index: usize, shape: &[usize]) {
        let input = &mut self.inputs[index];
        if input.shape.as_deref() != Some(shape) {
            *input = Input { shape: Some(shape.to_vec()), ..Input::default() };
            (self.sizes, self.is_laid_out, self.has_outputs) = (None, false, false);
        }
    }

    fn write_input(&mut self, index: usize, tensor: &Tensor) -> Result<()> {
        let port = &self.model.manifest().inputs[index];
        let place @ Place::Arena(offset) = self.arena.plan.places[port.buffer] else {
            unreachable!("validation keeps inputs out of the weights");
        };
        let (port, bytes) = ((&*port.name, self.backend.address(place)), tensor.bytes());
        let mut write = || self.backend.write(offset, bytes);
        match &self.model.0.hooks {
            Some(hooks) => hooks.copy(Direction::In, port, bytes, write),
            None => write(),
        }?;
        self.inputs[index].is_in_arena = true;
        Ok(())
    }
}
