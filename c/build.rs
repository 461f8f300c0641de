//! Gives the library its soname.

fn main() {
    // The number rises with any change that breaks a program built against an earlier header.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libkernym.so.0");
    // The runtime registers handlers for the exit of threads and of the process.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
