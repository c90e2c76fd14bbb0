//! The preload library of `lanai exec --vfio`, which presents vfio-user devices to a program as kernel VFIO devices.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `hooks` | The exported functions that replace the C library's |
//! | `paths` | Redirects sysfs and `/dev/vfio` to the tree that `lanai exec` has written |
//! | `state` | The process's open VFIO files and mappings, their lock, and `fork` |
//! | `vfio` | The ioctls of containers, groups and devices |
//! | `memory` | Finds or creates the file behind DMA memory, and maps BARs |
//! | `trap` | Emulates the instructions that access a BAR's trapped pages |
//! | `link` | One vfio-user connection, which forked processes share |
//!
//! The library starts no thread. Its own calls of the C library reach the hooks too, which pass them on because the
//! calling thread holds the state's lock.

#![warn(unreachable_pub)]

mod allocator;
mod error;
mod hooks;
mod link;
mod memory;
mod paths;
mod state;
mod trap;
mod vfio;
