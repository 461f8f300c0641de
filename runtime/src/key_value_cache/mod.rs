//! A decoder's cache, which lives from run to run and is written in place.

mod block;

use std::sync::{Arc, Weak};
use std::{fmt, ptr};

use block::{Block, Layout};
use indexmap::IndexMap;
use kernym_format::Tensor;
use kernym_format::manifest::{CachePorts, CacheWrites, Manifest, Port, Sizes};

use crate::buffer::Buffer;
use crate::cuda::Capture;
use crate::error::{Error, Result};
use crate::input::accept_input;
use crate::session::{Address, Lent, LoadedModel, ModelState, Session};

/// The keys and values of one batch of sequences, for a model that was compiled with a cache.
///
/// It starts empty, and takes its batch size from its first step. It then has memory for its whole
/// capacity, on the model's target. A step that fails leaves its length as it was.
#[derive(Default)]
pub struct KeyValueCache {
    tensors: Option<Block>,
    /// The inputs that it gives to every step, by name.
    held: IndexMap<String, Block>,
    /// Room for the outputs that nobody reads, and its size.
    unread: Option<(u64, Box<dyn Buffer>)>,
    /// The GPU that its memory is on, if it is not the host's.
    gpu: Option<usize>,
    length: usize,
    last_step: Option<LastStep>,
}

struct LastStep {
    model: Weak<ModelState>,
    sizes: Arc<Sizes>,
    /// The sizes that its session has prepared for.
    next: Option<Arc<Sizes>>,
}

impl KeyValueCache {
    /// How many positions it holds. If sequences differ in length, that is the longest with its padding.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Forgets every position and every input that it holds. The next step may have another batch size.
    pub fn reset(&mut self) {
        self.length = 0;
        self.held.clear();
    }

    /// Forgets the positions from `length` on.
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    /// Makes each sequence a copy of the one that `sources` names, as beam search needs. The batch
    /// then has as many sequences as `sources`.
    pub fn reorder(&mut self, sources: &[usize]) -> Result<()> {
        let length = self.length;
        // An empty cache has no batch size of its own, and so follows the inputs that it holds.
        let own = self.tensors.as_mut().filter(|_| length > 0 || self.held.is_empty());
        let mut blocks = Vec::from_iter(own.into_iter().chain(self.held.values_mut()));
        let batch = blocks.iter().map(|block| block.batch()).min().unwrap_or(0);
        if let Some(source) = sources.iter().find(|&&source| source >= batch) {
            return Err(Error::Cache(format!(
                "there is no sequence {source} in a batch of {batch}"
            )));
        }
        if blocks.iter().all(|block| block.batch() == sources.len()) {
            return blocks.iter_mut().try_for_each(|block| block.permute(sources, length));
        }
        // Nothing is replaced until there has been memory for all.
        let gathered = blocks.iter().map(|block| block.gathered(sources, length));
        let gathered = gathered.collect::<Result<Vec<_>>>()?;
        blocks.into_iter().zip(gathered).for_each(|(block, new)| *block = new);
        Ok(())
    }

    /// Keeps `tensor` as the input called `name` for every step until a reset, as an encoder-decoder
    /// needs for its cross-attention. Its first axis must be the batch, since it is reordered too.
    pub fn hold(&mut self, model: &LoadedModel, name: &str, tensor: &Tensor) -> Result<()> {
        let (tensor, _) = accept_input(holdable(model.manifest(), name)?.1, tensor)?;
        // SAFETY: the tensor has the port's type, and that shape.
        unsafe { self.hold_from(model, name, tensor.shape(), host_address(&tensor)) }
    }

    /// As [`hold`](Self::hold), from the caller's own memory.
    ///
    /// # Safety
    ///
    /// `start` must hold a finished tensor of the port's type and of `shape`. It may be on the GPU
    /// only if the model is.
    #[doc(hidden)]
    pub unsafe fn hold_from(
        &mut self,
        model: &LoadedModel,
        name: &str,
        shape: &[usize],
        start: Address,
    ) -> Result<()> {
        let (position, port) = holdable(model.manifest(), name)?;
        model.manifest().check_fixed_axes(position, shape)?;
        if shape.is_empty() {
            return Err(Error::Cache(format!("input {name:?} has no axis for the batch")));
        }
        self.move_to(model)?;
        let (dtype, shape) = (port.dtype, shape.to_vec());
        let layout = Layout { dtype, shape, axis: None };
        let mut block = Block::new(vec![layout], |bytes| model.0.code.allocate(bytes))?;
        let (Address::Host(start) | Address::Gpu(start)) = start;
        // SAFETY: the caller's promise.
        unsafe { block.fill(start) }?;
        self.held.insert(name.into(), block);
        Ok(())
    }

    /// The inputs that a step takes: those that are neither the cache's nor held by it.
    pub fn step_inputs<'m>(&self, manifest: &'m Manifest) -> Vec<&'m Port> {
        let [mut inputs, _] = manifest.callers_ports();
        inputs.retain(|port| !self.held.contains_key(&port.name));
        inputs
    }

    /// Runs the model on the [`step_inputs`](Self::step_inputs), and gives the outputs that are not
    /// its cache.
    pub fn step(
        &mut self,
        session: &mut Session,
        inputs: &IndexMap<String, Tensor>,
    ) -> Result<IndexMap<String, Tensor>> {
        let model = session.model.clone();
        let manifest = model.manifest();
        let (ports, [_, results]) = (self.step_inputs(manifest), manifest.callers_ports());
        if let Some(name) = inputs.keys().find(|name| ports.iter().all(|it| it.name != **name)) {
            return Err(Error::UnknownInput { name: name.clone(), known: names(&ports) });
        }
        let missing =
            Vec::from_iter(ports.iter().copied().filter(|it| !inputs.contains_key(&it.name)));
        if !missing.is_empty() {
            return Err(Error::MissingInputs { names: names(&missing) });
        }
        let given = ports.iter().map(|port| Ok(accept_input(port, &inputs[&port.name])?.0));
        let given = given.collect::<Result<Vec<_>>>()?;
        let shapes = Vec::from_iter(given.iter().map(|tensor| tensor.shape().to_vec()));
        let sizes = self.next_sizes(manifest, &shapes)?;
        let allocate = |(port, shape): (&&Port, Vec<usize>)| {
            (vec![0_u8; port.dtype.bytes_for(&shape).expect("the sizes were checked")], shape)
        };
        let outputs = results.iter().zip(Self::output_shapes(manifest, &sizes));
        let mut outputs: Vec<_> = outputs.map(allocate).collect();
        let host = |start: *mut u8| Address::Host(start.expose_provenance() as u64);
        let read = Vec::from_iter(given.iter().map(host_address));
        let written = Vec::from_iter(outputs.iter_mut().map(|(bytes, _)| host(bytes.as_mut_ptr())));
        let tensors = Lent { inputs: &read, outputs: &written, stream: None };
        // SAFETY: the inputs have their ports' types, and the outputs are new and of the right sizes.
        unsafe { self.step_on(session, &sizes, tensors, &mut || false) }?;
        let tensor = |(port, (bytes, shape)): (&&Port, (Vec<u8>, Vec<usize>))| {
            let tensor = Tensor::from_bytes(port.dtype, &shape, bytes).expect("sized by its shape");
            (port.name.clone(), tensor)
        };
        Ok(results.iter().zip(outputs).map(tensor).collect())
    }

    /// As [`step`](Self::step), but the outputs are left in the target's memory, and never read. It
    /// is for timing. `inputs` are the [`step_inputs`](Self::step_inputs), in their order.
    #[doc(hidden)]
    pub fn step_without_outputs(&mut self, session: &mut Session, inputs: &[Tensor]) -> Result<()> {
        let model = session.model.clone();
        let manifest = model.manifest();
        let ports = self.step_inputs(manifest);
        assert!(ports.iter().map(|it| it.dtype).eq(inputs.iter().map(Tensor::dtype)));
        let shapes = Vec::from_iter(inputs.iter().map(|tensor| tensor.shape().to_vec()));
        let sizes = self.next_sizes(manifest, &shapes)?;
        self.move_to(&model)?;
        let (mut offsets, mut end) = (Vec::new(), 0);
        for (port, shape) in
            manifest.callers_ports()[1].iter().zip(Self::output_shapes(manifest, &sizes))
        {
            offsets.push(end);
            let bytes = port.dtype.bytes_for(&shape).expect("the sizes were checked") as u64;
            end += bytes.next_multiple_of(Address::ALIGNMENT);
        }
        let (room, buffer) = match self.unread.take().filter(|(room, _)| end <= *room) {
            Some(kept) => kept,
            None => (end, model.0.code.allocate(end)?),
        };
        let address = if self.gpu.is_some() { Address::Gpu } else { Address::Host };
        let written = Vec::from_iter(offsets.iter().map(|it| address(buffer.address() + it)));
        self.unread = Some((room, buffer));
        let read = Vec::from_iter(inputs.iter().map(host_address));
        let tensors = Lent { inputs: &read, outputs: &written, stream: None };
        // SAFETY: the inputs have their ports' types, and each output has room of its own.
        unsafe { self.step_on(session, &sizes, tensors, &mut || false) }
    }

    /// The sizes of the next step, if its inputs have these `shapes`.
    #[doc(hidden)]
    pub fn next_sizes(&self, manifest: &Manifest, shapes: &[Vec<usize>]) -> Result<Arc<Sizes>> {
        let (ports, mut given, past) = (ports(manifest)?, shapes.iter(), [self.length, 0]);
        let next = |(at, port): (usize, &Port)| match self.held.get(&port.name) {
            _ if ports.has_input(at) => None,
            Some(block) => Some(&block.layouts[0].shape[..]),
            None => Some(&given.next().expect("a shape for each input")[..]),
        };
        let mut all: Vec<_> = manifest.inputs.iter().enumerate().map(next).collect();
        if ports.writes.is_appended() {
            all[ports.past_length] = Some(&past);
        }
        if let Some(block) = self.tensors.as_ref().filter(|_| self.length > 0) {
            let held = ports.tensors.iter().zip(&block.layouts);
            held.for_each(|(tensor, layout)| all[tensor.input] = Some(&layout.shape));
        }
        let full = || Error::CacheFull { length: self.length, capacity: ports.capacity };
        let overflows = |sizes: &Sizes| {
            ports.writes != CacheWrites::Circular
                && self.length + added(ports, sizes) > ports.capacity
        };
        let fits = |next: &Arc<Sizes>| {
            all.iter().zip(&next.inputs).all(|(given, own)| given.is_none_or(|it| it == own))
        };
        let guessed = self.last_step(manifest).and_then(|it| it.next.clone()).filter(fits);
        let complete = || manifest.complete_sizes(&all, &IndexMap::new()).map(|it| Arc::new(it.0));
        match guessed.map_or_else(complete, Ok) {
            Ok(sizes) if overflows(&sizes) => Err(full()),
            Ok(sizes) => Ok(sizes),
            Err(error) if error.to_string().contains(CachePorts::LIMIT) => Err(full()),
            Err(error) => Err(error.into()),
        }
    }

    /// The step that the next follows, if that was by the model of `manifest`.
    fn last_step(&self, manifest: &Manifest) -> Option<&LastStep> {
        let is_own = |model: Arc<ModelState>| ptr::eq(&model.manifest, manifest);
        self.last_step
            .as_ref()
            .filter(|it| self.length > 0 && it.model.upgrade().is_some_and(is_own))
    }

    /// The shapes of the caller's outputs in a step of these `sizes`.
    #[doc(hidden)]
    pub fn output_shapes(manifest: &Manifest, sizes: &Sizes) -> Vec<Vec<usize>> {
        let is_callers = |at| manifest.cache.as_ref().is_none_or(|ports| !ports.has_output(at));
        let own = sizes.outputs.iter().enumerate().filter(|(at, _)| is_callers(*at));
        own.map(|(_, shape)| shape.clone()).collect()
    }

    /// As [`step`](Self::step), on the caller's own memory. It has finished when it returns, even on
    /// a stream.
    ///
    /// # Safety
    ///
    /// As for [`Session::run_on`], for the caller's ports. `sizes` must be the
    /// [`next_sizes`](Self::next_sizes) for the session's model and for the tensors' shapes.
    #[doc(hidden)]
    pub unsafe fn step_on(
        &mut self,
        session: &mut Session,
        sizes: &Arc<Sizes>,
        tensors: Lent<'_>,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let model = session.model.clone();
        let (manifest, ports) = (model.manifest(), ports(model.manifest())?);
        if let Some(stream) = tensors.stream.filter(|_| session.is_on_gpu()) {
            let _context = session.backend.bind()?;
            // SAFETY: the caller's promise that it is a stream of this context.
            if unsafe { Capture::of(stream) }?.is_some() {
                return Err(Error::Cache(
                    "a step cannot be captured, as its length changes".into(),
                ));
            }
        }
        self.allocate(&model, ports, sizes)?;
        let address = if self.gpu.is_some() { Address::Gpu } else { Address::Host };
        let block = self.tensors.as_ref().expect("it was just allocated");
        let (mut read, mut written) = (tensors.inputs.iter(), tensors.outputs.iter());
        let input = |(at, port): (usize, &Port)| match self.held.get(&port.name) {
            _ if ports.has_input(at) => address(0),
            Some(held) => address(held.address(0)),
            None => *read.next().expect("one address for each input"),
        };
        let mut inputs = Vec::from_iter(manifest.inputs.iter().enumerate().map(input));
        let output = |at| match ports.has_output(at) {
            true => address(0),
            false => *written.next().expect("one address for each output"),
        };
        let mut outputs = Vec::from_iter((0..manifest.outputs.len()).map(output));
        for (number, tensor) in ports.tensors.iter().enumerate() {
            [inputs[tensor.input], outputs[tensor.output]] = [address(block.address(number)); 2];
        }
        session.set_sizes(sizes);
        session.previous_step = self.last_step(manifest).map(|it| Arc::clone(&it.sizes));
        let tensors = Lent { inputs: &inputs, outputs: &outputs, stream: tensors.stream };
        // SAFETY: the caller's promise. Each tensor of the cache has its port's size, and a past may
        // have the address of its present, since the two have one buffer.
        let result = unsafe { session.run_on_until(tensors, is_interrupted) };
        session.previous_step = None;
        result?;
        // The next use of the cache may be on another stream.
        session.backend.wait_for_external_stream()?;
        self.length = (self.length + added(ports, sizes)).min(ports.capacity);
        let (model, sizes) = (Arc::downgrade(&model.0), Arc::clone(sizes));
        self.last_step = Some(LastStep { model, sizes, next: session.sizes_ahead() });
        Ok(())
    }

    /// Refuses a model on another device, unless there is nothing to lose.
    fn move_to(&mut self, model: &LoadedModel) -> Result<()> {
        if model.gpu() != self.gpu {
            if self.length > 0 || !self.held.is_empty() {
                return Err(Error::Cache("it was filled on another device".into()));
            }
            (self.tensors, self.unread, self.gpu) = (None, None, model.gpu());
        }
        Ok(())
    }

    /// Makes the tensors, unless it has them already.
    fn allocate(&mut self, model: &LoadedModel, ports: &CachePorts, sizes: &Sizes) -> Result<()> {
        let manifest = model.manifest();
        self.move_to(model)?;
        let wanted = ports.tensors.iter().map(|tensor| {
            let axis = Some(tensor.axis).filter(|_| ports.writes.is_appended());
            (manifest.inputs[tensor.input].dtype, &sizes.inputs[tensor.input], axis)
        });
        let has_them = self.tensors.as_ref().is_some_and(|block| {
            let mut pairs = block.layouts.iter().zip(wanted.clone());
            block.layouts.len() == wanted.len()
                && pairs.all(|(it, wanted)| (it.dtype, &it.shape, it.axis) == wanted)
        });
        let is_other_type = |port: &Port| {
            self.held.get(&port.name).is_some_and(|block| block.layouts[0].dtype != port.dtype)
        };
        if !has_them && self.length > 0 || manifest.inputs.iter().any(is_other_type) {
            return Err(Error::Cache("it was filled by another model".into()));
        }
        // A model that takes positions sees the whole capacity, so that must start as zeros.
        if !has_them || !ports.writes.is_appended() && self.length == 0 {
            self.tensors = None;
            let layouts =
                wanted.map(|(dtype, shape, axis)| Layout { dtype, shape: shape.clone(), axis });
            self.tensors =
                Some(Block::new(layouts.collect(), |bytes| model.0.code.allocate(bytes))?);
        }
        Ok(())
    }
}

fn ports(manifest: &Manifest) -> Result<&CachePorts> {
    let missing = || Error::Cache("the model was compiled without one".into());
    manifest.cache.as_ref().ok_or_else(missing)
}

/// How many positions a step of these sizes writes.
fn added(ports: &CachePorts, sizes: &Sizes) -> usize {
    sizes.inputs[ports.present_length][0].saturating_sub(sizes.inputs[ports.past_length][0])
}

/// The caller's input called `name`, and its position among all the inputs.
fn holdable<'m>(manifest: &'m Manifest, name: &str) -> Result<(usize, &'m Port)> {
    let (ports, mut inputs) = (ports(manifest)?, manifest.inputs.iter().enumerate());
    let known = || names(&manifest.callers_ports()[0]);
    let found = inputs.find(|(at, port)| port.name == name && !ports.has_input(*at));
    found.ok_or_else(|| Error::UnknownInput { name: name.into(), known: known() })
}

fn host_address(tensor: &Tensor) -> Address {
    Address::Host(tensor.bytes().as_ptr().expose_provenance() as u64)
}

fn names(ports: &[&Port]) -> Vec<String> {
    ports.iter().map(|port| port.name.clone()).collect()
}

impl fmt::Debug for KeyValueCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyValueCache").field("length", &self.length).finish_non_exhaustive()
    }
}
