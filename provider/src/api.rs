//! Calling ONNX Runtime, and turning our errors and panics into its statuses.

use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use kernym::{Setting, Spelling, TargetKind};
use ort_sys::{OrtApi, OrtApiBase, OrtErrorCode, OrtLogger, OrtLoggingLevel, OrtStatusPtr};

use crate::abi::{PluginApi, VERSION};

/// The provider's name in ONNX Runtime.
pub const NAME: &CStr = c"KernymExecutionProvider";

/// Calls a function of ONNX Runtime's that returns a status. It needs an `unsafe` block.
macro_rules! ort {
    ($function:ident($($argument:expr),*)) => {
        $crate::api::check(($crate::api::api().$function)($($argument),*))
    };
}

/// The same for a function whose last argument is its result.
macro_rules! get {
    ($function:ident($($argument:expr),*)) => {
        $crate::api::result_of(|out| ($crate::api::api().$function)($($argument,)* out))
    };
}

/// The same for a pair of functions that count and list the handles in an object.
macro_rules! list {
    ($count:ident, $items:ident, $object:expr) => {
        $crate::api::get!($count($object)).and_then(|count| {
            let mut items = vec![std::ptr::null(); count];
            if count > 0 {
                $crate::api::ort!($items($object, items.as_mut_ptr(), count))?;
            }
            Ok(items)
        })
    };
}
pub(crate) use {get, list, ort};

static API: AtomicPtr<OrtApi> = AtomicPtr::new(ptr::null_mut());

/// Keeps ONNX Runtime's functions for all later calls. Gives an error if it is too old.
///
/// # Safety
///
/// `base` must be that of an ONNX Runtime which stays loaded while the provider is used.
pub unsafe fn connect(base: &OrtApiBase) -> Result<(), OrtStatusPtr> {
    // SAFETY: the caller's promise. Every version has the first version's functions.
    unsafe {
        let api = (base.GetApi)(VERSION);
        if api.is_null() {
            let found = text((base.GetVersionString)());
            let message = format!("kernym needs ONNX Runtime 1.{VERSION} or later, not {found}");
            let create_status = (*(base.GetApi)(1)).CreateStatus;
            return Err(create_status(OrtErrorCode::ORT_FAIL, c_string(&message).as_ptr()));
        }
        API.store(api.cast_mut(), Ordering::Release);
    }
    Ok(())
}

pub fn api() -> &'static OrtApi {
    // SAFETY: `connect` stored a table that outlives the provider.
    unsafe { API.load(Ordering::Acquire).as_ref() }.expect("a factory is made first")
}

pub fn plugin_api() -> &'static PluginApi {
    // SAFETY: the table is static, and later versions only add to its end.
    unsafe { &*(api().GetEpApi)().cast() }
}

#[derive(Clone, Debug)]
pub struct Failure {
    code: OrtErrorCode,
    pub message: String,
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// The failure for an option or a tensor that is wrong.
pub fn invalid(message: impl Into<String>) -> Failure {
    Failure { code: OrtErrorCode::ORT_INVALID_ARGUMENT, message: message.into() }
}

/// Any other. It is not `ORT_EP_FAIL`, at which Python drops the provider and carries on.
pub fn failure(message: impl Into<String>) -> Failure {
    Failure { code: OrtErrorCode::ORT_FAIL, message: message.into() }
}

/// Spells settings as provider options.
struct OptionNames;

impl Spelling for OptionNames {
    fn setting(&self, setting: Setting) -> String {
        let name = match setting {
            Setting::Dims => "dim",
            Setting::Shapes => "shape",
            other => other.field(),
        };
        format!("the option `{name}`")
    }

    fn target(&self, target: TargetKind) -> String {
        format!("the target {target}")
    }
}

impl From<kernym::Error> for Failure {
    fn from(error: kernym::Error) -> Self {
        let is_fault = matches!(error, kernym::Error::Run(kernym_runtime::Error::Fault { .. }));
        let message = error.message(&OptionNames);
        if is_fault { invalid(message) } else { failure(message) }
    }
}

impl From<kernym_runtime::Error> for Failure {
    fn from(error: kernym_runtime::Error) -> Self {
        kernym::Error::from(error).into()
    }
}

/// Runs the body of a function that ONNX Runtime calls. No panic gets past it.
pub fn guard(body: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
    match kernym::catch_panic(body).map_err(Failure::from).flatten() {
        Ok(()) => OrtStatusPtr::default(),
        // SAFETY: the message is copied.
        Err(Failure { code, message }) => unsafe {
            (api().CreateStatus)(code, c_string(&format!("kernym: {message}")).as_ptr())
        },
    }
}

/// Drops an object that we gave to ONNX Runtime.
///
/// # Safety
///
/// It must be null or have come from `Box::into_raw`, and must not be used again.
pub unsafe fn release<T>(object: *mut T) {
    if !object.is_null() {
        // SAFETY: the caller's promise. After a panic, leaking the rest is all that can be done.
        let _ = kernym::catch_panic(|| drop(unsafe { Box::from_raw(object) }));
    }
}

/// # Safety
///
/// `status` must have just been returned by ONNX Runtime. It is released.
pub unsafe fn check(status: OrtStatusPtr) -> Result<()> {
    if status.0.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe {
        let message = text((api().GetErrorMessage)(status.0));
        (api().ReleaseStatus)(status.0);
        Err(failure(message))
    }
}

/// # Safety
///
/// `call` must return ONNX Runtime's status, and all zeros must be a valid `T`.
pub unsafe fn result_of<T>(call: impl FnOnce(*mut T) -> OrtStatusPtr) -> Result<T> {
    let mut result = MaybeUninit::zeroed();
    // SAFETY: the caller's promise.
    unsafe { check(call(result.as_mut_ptr())).map(|()| result.assume_init()) }
}

/// # Safety
///
/// `start` must be null, which gives an empty text, or point at a C string.
pub unsafe fn text(start: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// # Safety
///
/// `start` must point at `count` items, unless there are none.
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).expect("it has no zero byte")
}

/// A session's log.
#[derive(Clone, Copy)]
pub struct Log(*const OrtLogger);

// SAFETY: ONNX Runtime's loggers may be used on any thread.
unsafe impl Send for Log {}
// SAFETY: as above.
unsafe impl Sync for Log {}

impl Log {
    /// # Safety
    ///
    /// The logger must outlive this value and its copies.
    pub unsafe fn new(logger: *const OrtLogger) -> Self {
        Self(logger)
    }

    pub fn warn(self, message: &str) {
        self.write(OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING, message);
    }

    pub fn inform(self, message: &str) {
        self.write(OrtLoggingLevel::ORT_LOGGING_LEVEL_INFO, message);
    }

    fn write(self, level: OrtLoggingLevel, message: &str) {
        let (message, place) = (c_string(message), c"kernym".as_ptr());
        // SAFETY: `new` was promised the logger. If logging fails, there is nowhere to say so.
        let _ =
            unsafe { ort!(Logger_LogMessage(self.0, level, message.as_ptr(), place, 0, place)) };
    }
}
