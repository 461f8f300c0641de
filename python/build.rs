//! Keeps the library loaded once it has been.

fn main() {
    // ONNX Runtime unloads a provider, but the runtime has handlers for the exit of the process.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
