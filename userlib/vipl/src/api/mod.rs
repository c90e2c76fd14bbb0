//! The exported functions, grouped as in `vipl.h`.

mod completion_queue;
mod connect;
mod error_handler;
mod memory;
mod name_service;
mod nic;
mod transfer;
mod vi;
