//! The provider's registration with libfabric.

use std::cell::UnsafeCell;
use std::ptr::null_mut;

use super::fabric::open_fabric;
use super::getinfo::getinfo;
use crate::devices::release_reserved_adapter;
use crate::library::attach_library;
use crate::limits::{PROVIDER_NAME, encode_version};
use crate::sys::{fi_context, fi_provider};

/// libfabric writes to the structure's `context` field.
struct Registration(UnsafeCell<fi_provider>);

// SAFETY: only libfabric writes to the structure, and the provider never reads the field that it writes.
unsafe impl Sync for Registration {}

static PROVIDER: Registration = Registration(UnsafeCell::new(fi_provider {
    version: encode_version(
        parse_number(env!("CARGO_PKG_VERSION_MAJOR")),
        parse_number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    // libfabric skips a provider whose API version is below the application's. Newer versions are compatible: they
    // only append fields, libfabric allocates the structures, and new features need flags that the provider rejects.
    fi_version: encode_version(2, 255),
    context: fi_context { internal: [null_mut(); 4] },
    name: PROVIDER_NAME.as_ptr(),
    getinfo: Some(getinfo),
    fabric: Some(open_fabric),
    cleanup: Some(cleanup),
}));

const fn parse_number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("a component of the package version is not a number"),
    }
}

/// Returns the provider's description. `lanai bench` uses it to call the provider without libfabric.
pub fn get_provider() -> *mut fi_provider {
    PROVIDER.0.get()
}

#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    // SAFETY: the argument points to `PROVIDER`.
    if unsafe { attach_library(get_provider()) } { get_provider() } else { null_mut() }
}

extern "C" fn cleanup() {
    release_reserved_adapter();
}
