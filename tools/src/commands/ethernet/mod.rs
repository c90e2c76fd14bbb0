//! `lanai send`, `receive` and `forward`, which move Ethernet frames through any supported NIC.

mod capture_file;
pub(super) mod forward;
mod loss;
pub(super) mod receive;
mod run;
mod schedule;
pub(super) mod send;
mod summary;
mod test_frame;
