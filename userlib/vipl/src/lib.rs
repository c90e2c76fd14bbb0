//! `libvipl`: the VI Provider Library 1.0, a C binding of [`lanai_userlib`].
//!
//! ```sh
//! cc examples/pingpong.c $(pkg-config --cflags --libs vipl) -o pingpong
//! lanai exec -- ./pingpong
//! ```
//!
//! `include/vipl.h` declares and documents the functions, and the `api` module defines them. Rust programs use the
//! userlib directly. A pointer to a fixed-size structure is received as an optional reference. The modules `pointers`
//! and `descriptor` handle strings, addresses and descriptors, which extend past their C types.

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]
#![expect(unsafe_code, reason = "exporting a symbol is unsafe")]

#[doc(hidden)]
#[allow(missing_docs, reason = "`vipl.h` documents the types; only `lanai bench` uses them from Rust")]
pub mod abi;
mod api;
mod call;
mod descriptor;
mod error_queue;
mod handle;
mod hosts;
mod notify;
mod objects;
mod pointers;
mod ptag;
mod regions;
