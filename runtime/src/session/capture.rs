//! Recording a run into a CUDA graph of the caller's.
//!
//! The graph has the addresses of the run's memory built in, and may be replayed at any time, on any
//! stream. So it gets a session of its own, which lives as long as it does.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::{Address, Lent, Session};
use crate::cuda::Capture;
use crate::error::{Error, Result};

/// The session of the latest capture. Runs that follow each other on one stream can share it.
pub(super) struct Captured {
    id: u64,
    stream: Option<usize>,
    session: Weak<Mutex<Session>>,
}

impl Session {
    /// # Safety
    ///
    /// As for [`run_on`](Self::run_on), for every replay of the graph.
    pub(super) unsafe fn run_in(&mut self, capture: &Capture, tensors: Lent<'_>) -> Result<()> {
        let manifest = self.manifest();
        let ports = manifest.inputs.iter().chain(&manifest.outputs);
        for (port, address) in ports.zip(tensors.inputs.iter().chain(tensors.outputs)) {
            let name = &port.name;
            if port.fixed_bytes.is_some() {
                return Err(Error::Capture(format!("the values of {name:?} are compiled in")));
            } else if matches!(address, Address::Host(_)) {
                return Err(Error::Capture(format!("{name:?} is in host memory")));
            }
        }
        let (sizes, session) = (self.sizes()?, self.session_for(capture, tensors.stream)?);
        let mut session = session.lock().unwrap_or_else(PoisonError::into_inner);
        session.set_input_shapes(&sizes.inputs)?;
        // SAFETY: the caller's promise.
        unsafe { session.run_lent(tensors, &mut || false) }
    }

    fn session_for(
        &mut self,
        capture: &Capture,
        stream: Option<usize>,
    ) -> Result<Arc<Mutex<Self>>> {
        let latest = self.captured.as_ref().filter(|it| (it.id, it.stream) == (capture.id, stream));
        if let Some(session) = latest.and_then(|it| it.session.upgrade()) {
            return Ok(session);
        }
        let mut session = self.model.session_for_lending()?;
        session.backend.serve_capture();
        session.is_captured = true;
        if session.can_fault && !session.backend.asserts() {
            let reason = "its kernels cannot report a bad index from there; compile it again";
            return Err(Error::Capture(reason.into()));
        }
        session.can_fault = false;
        let session = Arc::new(Mutex::new(session));
        capture.keep(Arc::clone(&session))?;
        self.captured =
            Some(Captured { id: capture.id, stream, session: Arc::downgrade(&session) });
        Ok(session)
    }
}
