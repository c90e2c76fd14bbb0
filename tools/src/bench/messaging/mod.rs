//! The messaging and RDMA benchmarks.

pub(crate) mod c_api;
mod endpoint;
mod multi_vi;
pub(crate) mod native;
mod payload;
pub(crate) mod rdma;
mod stream;
mod workload;

pub(crate) use workload::Workload;
