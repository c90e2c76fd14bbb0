//! The program's memory and the files behind it.

pub(crate) mod bars;
pub(crate) mod file;
pub(crate) mod maps;
pub(crate) mod mmap;
pub(crate) mod private;
pub(crate) mod shared;
pub(crate) mod user;
