//! A compiled part, and the variants of it that unforeseen sizes need.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use kernym::client::{CompileError, on_new_threads};
use kernym::{Event, LoadedModel, Purpose, Request, Session, Symbol};
use kernym_runtime::trace::SharedTracer;

use crate::api::{Failure, Log, Result, invalid};
use crate::options::Options;
use crate::part::{Constants, Part};

/// Variants share their weights, but each has its own activations. One that is unloaded is loaded
/// again from the cache.
const LOADED_VARIANTS: usize = 16;

static TRACER: Mutex<Weak<SharedTracer>> = Mutex::new(Weak::new());

/// Has `tracer` record the runs of every session in the process, for as long as it exists.
pub fn set_tracer(tracer: Weak<SharedTracer>) {
    *lock(&TRACER) = tracer;
}

pub fn tracer() -> Option<Arc<SharedTracer>> {
    lock(&TRACER).upgrade()
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Program {
    recipe: Recipe,
    /// The first was compiled with the session, and is never unloaded.
    variants: Mutex<Vec<Arc<Variant>>>,
    /// It is locked while a variant is compiled, so that concurrent runs compile that once.
    part: Mutex<Part>,
    /// Whether the variants are known to have the session's constants.
    is_confirmed: AtomicBool,
}

/// How to compile a part.
struct Recipe {
    options: Options,
    /// The symbols of the earlier parts.
    reserved: Vec<Symbol>,
    log: Log,
}

pub struct Variant {
    pub model: LoadedModel,
    idle: Mutex<Vec<Session>>,
}

impl Program {
    /// Compiles `part` for every size, as far as the compiler can without knowing any.
    pub fn new(
        part: Part,
        options: &Options,
        reserved: &[Symbol],
        log: Log,
    ) -> Result<Self, kernym::Error> {
        let recipe = Recipe { options: options.clone(), reserved: reserved.into(), log };
        let variants = Mutex::new(vec![recipe.compile(&part, &[], &|| false)?]);
        Ok(Self { recipe, variants, part: Mutex::new(part), is_confirmed: false.into() })
    }

    pub fn part(&self) -> MutexGuard<'_, Part> {
        lock(&self.part)
    }

    pub fn symbols(&self) -> Vec<Symbol> {
        let variants = lock(&self.variants);
        variants[0].model.manifest().kernels.iter().map(|kernel| kernel.symbol.clone()).collect()
    }

    /// An idle session whose shapes are set to `shapes`, and the variant to give it back to.
    pub fn session_for(
        &self,
        shapes: &[&[usize]],
        constants: Constants,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<(Arc<Variant>, Session)> {
        if !self.is_confirmed.load(Ordering::Acquire) {
            self.confirm(constants, is_cancelled)?;
        }
        if let Ok(found) = self.search(shapes)? {
            return Ok(found);
        }
        let part = self.part();
        let refusal = match self.search(shapes)? {
            Ok(found) => return Ok(found),
            Err(refusal) => refusal,
        };
        let whole = part.with_constants(constants)?;
        let variant = self.recipe.compile_for(&whole, shapes, is_cancelled).map_err(|error| {
            let error = Failure::from(error).message;
            invalid(format!("{refusal}\nCompiling the model for these sizes failed too: {error}"))
        })?;
        let session = variant.session_for(shapes)?.map_err(invalid)?;
        let mut variants = lock(&self.variants);
        match variants.len() {
            1 => self.recipe.log.warn(&format!(
                "kernym compiled the model again, because {refusal}. It will do so for other such \
                 sizes too, with the same weights."
            )),
            LOADED_VARIANTS => drop(variants.remove(1)),
            _ => {}
        }
        variants.push(Arc::clone(&variant));
        Ok((variant, session))
    }

    /// A graph is offered with the file's constants, even if `AddInitializer` has replaced some. Only
    /// a run shows the real ones.
    fn confirm(&self, constants: Constants, is_cancelled: &dyn Fn() -> bool) -> Result<()> {
        let mut part = self.part();
        if !self.is_confirmed.load(Ordering::Acquire) {
            if !part.has_constants(constants)? {
                let first =
                    self.recipe.compile(&part.with_constants(constants)?, &[], is_cancelled)?;
                *lock(&self.variants) = vec![first];
            }
            part.forget_constants(constants)?;
            self.is_confirmed.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// The inner error is why the first variant cannot run at these shapes.
    fn search(&self, shapes: &[&[usize]]) -> Result<Result<(Arc<Variant>, Session), String>> {
        let (variants, mut first_refusal) = (lock(&self.variants).clone(), None);
        for variant in variants {
            match variant.session_for(shapes)? {
                Ok(session) => return Ok(Ok((variant, session))),
                Err(refusal) => _ = first_refusal.get_or_insert(refusal),
            }
        }
        Ok(Err(first_refusal.unwrap_or_default()))
    }
}

impl Recipe {
    fn compile_for(
        &self,
        part: &Part,
        shapes: &[&[usize]],
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Arc<Variant>, kernym::Error> {
        let given = part.dimensions(&self.options.settings.dimensions);
        let is_free = given.named.is_empty() && given.ranges.is_empty() && given.shapes.is_empty();
        match self.compile(part, shapes, is_cancelled) {
            // ONNX Runtime does not hold a run to the shapes that the model declares: two axes with
            // one name may differ, for example.
            Err(kernym::Error::Compile(CompileError::Invalid(_))) if is_free => {
                self.compile(&part.without_shapes(), shapes, is_cancelled)
            }
            result => result,
        }
    }

    /// The result works at the `shapes` of the inputs, if there are any.
    fn compile(
        &self,
        part: &Part,
        shapes: &[&[usize]],
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Arc<Variant>, kernym::Error> {
        let (mut request, log) = (Request::new(part.source()), self.log);
        request.cache = self.options.cache.clone();
        request.reserved_symbols.clone_from(&self.reserved);
        request.settings = self.options.settings.clone();
        request.settings.dimensions = part.dimensions(&request.settings.dimensions);
        let inputs = part.graph().input.iter().zip(shapes);
        let examples = inputs.map(|(input, shape)| (input.name.clone(), shape.to_vec()));
        request.settings.dimensions.examples.extend(examples);
        request.on_event = Arc::new(move |event| {
            if let Event::Note(note) = event {
                log.inform(&note.to_string());
            }
        });
        let model = on_new_threads(&Arc::clone(&request.interrupt), is_cancelled, || {
            // Tuning runs outside any node, and so needs threads of its own.
            let artifact = request.open(Purpose::Run)?.into_artifact(&request.cache)?;
            request.settings.session.borrows_threads = true;
            request.load_artifact(&artifact)
        })?;
        let idle = Mutex::new(vec![model.session_for_lending()?]);
        Ok(Arc::new(Variant { model, idle }))
    }
}

impl Variant {
    /// The inner error is why it cannot run at these shapes.
    fn session_for(&self, shapes: &[&[usize]]) -> Result<Result<Session, String>> {
        let idle = lock(&self.idle).pop();
        let mut session = idle.map_or_else(|| self.model.session_for_lending(), Ok)?;
        match session.set_input_shapes(shapes).err() {
            None => Ok(Ok(session)),
            Some(error) => {
                self.give_back(session);
                Ok(Err(error.to_string()))
            }
        }
    }

    pub fn give_back(&self, session: Session) {
        lock(&self.idle).push(session);
    }
}
