//! The libfabric provider `lanai`: reliable datagram endpoints as a face on [ports](lanai_userlib::Port).
//!
//! ```sh
//! lanai exec -- mpirun -np 4 ./app
//! ```
//!
//! A domain is an adapter with a protection tag, an endpoint is a port, and a memory region is a
//! region. Matching, ordering and reliability are the userlib's.
//!
//! Pointers from C arrive as references wherever their type is the whole story. The rest are
//! followed in `object`, `library` and `raw`, or in the call that hands them to those.

#![expect(unsafe_code, reason = "every call comes from C with raw pointers")]
#![allow(missing_docs, reason = "only `lanai bench` uses it from Rust")]

mod abi;
mod av;
mod calls;
mod cq;
mod devices;
mod domain;
mod endpoint;
mod entries;
mod eq;
mod error;
mod info;
mod library;
mod object;
mod operations;
mod parameters;
mod progress;
mod raw;
mod signals;
mod transfer;

use std::cell::UnsafeCell;
use std::ptr::null_mut;

use abi::{Provider, version};

/// What `lanai bench` needs to make the calls of a C program, with no libfabric to load the provider.
#[doc(hidden)]
pub mod c {
    pub use crate::abi::*;
    pub use crate::domain::open_fabric;
    pub use crate::error::AGAIN;
    pub use crate::info::NAME;
    use crate::object::Object;
    pub use crate::raw::BytesMut;

    pub type AvObject = Object<crate::av::Av>;
    pub type CqObject = Object<crate::cq::Cq>;
    pub type EpObject = Object<crate::endpoint::Endpoint>;
}

/// libfabric keeps notes of its own in the structure.
struct Registration(UnsafeCell<Provider>);

// SAFETY: only libfabric ever reads or writes it.
unsafe impl Sync for Registration {}

static PROVIDER: Registration = Registration(UnsafeCell::new(Provider {
    version: version(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR"))),
    // libfabric passes over a provider that is older than the caller. Within a major version its
    // structures only grow, it allocates them itself, and what is new is asked for by bits that we refuse.
    fi_version: version(2, 255),
    context: [null_mut(); 4],
    name: info::NAME.as_ptr(),
    getinfo: info::getinfo,
    fabric: domain::open_fabric,
    cleanup: Some(devices::release_reserved_adapter),
}));

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is made of numbers"),
    }
}

#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut Provider {
    if library::attach() { PROVIDER.0.get() } else { null_mut() }
}
