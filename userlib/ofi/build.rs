//! Keeps the provider mapped after libfabric unloads it, since a program may exit with endpoints
//! open and their progress thread running.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
