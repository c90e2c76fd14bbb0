//! The benchmarks. Those that transfer data between NICs use the public API, and count only data that was received
//! and verified. Their firmware runs in a separate process, except in `all-to-all`.

mod all_reduce;
mod all_to_all;
mod baseline;
mod benchmark;
mod ethernet;
mod frames;
mod idle;
mod messaging;
mod mode;
pub(crate) mod options;
mod scheduler;
mod subprocess;
mod table;
mod testbed;

pub(crate) use benchmark::Benchmark;
use messaging::c_api::{self, LibfabricEndpoint, ViplEndpoint};
use messaging::{Workload, native, rdma};
pub(crate) use options::Options;
pub(crate) use table::STANDARD_SET;
pub(crate) use testbed::Testbed;

use crate::error::Result;
use crate::report::Row;

impl Benchmark {
    /// Runs the benchmark and returns its rows, the primary result first, each labelled with the mode that it measured.
    pub(crate) fn run(self, options: &Options) -> Result<Vec<Row>> {
        mode::check_flags(self, options)?;
        mode::label_rows(self, options, self.measure(options)?)
    }

    fn measure(self, options: &Options) -> Result<Vec<Row>> {
        let run_c_api = |run: fn(&Options, Workload) -> Result<Vec<Row>>, workload| {
            subprocess::run_with_transport_variable(self, options, &|| run(options, workload))
        };
        match self {
            Benchmark::EthRate => ethernet::measure_rate(options),
            Benchmark::AllReduce => all_reduce::run(options),
            Benchmark::AllToAll => all_to_all::run(options),
            Benchmark::CacheLine => baseline::measure_cache_line(options),
            Benchmark::Copy => baseline::measure_copy(options),
            Benchmark::EthLatency => ethernet::measure_latency(options),
            Benchmark::Idle => idle::run(options),
            Benchmark::MsgRate => native::run(self, options, Workload::Rate),
            Benchmark::MsgLatency => native::run(self, options, Workload::Latency),
            Benchmark::MsgBandwidth => native::run(self, options, Workload::Bandwidth),
            Benchmark::RdmaWrite | Benchmark::RdmaRead => rdma::measure_bandwidth(self, options),
            Benchmark::RdmaLatency => rdma::measure_latency(options),
            Benchmark::ViplRate => run_c_api(c_api::run::<ViplEndpoint>, Workload::Rate),
            Benchmark::ViplLatency => run_c_api(c_api::run::<ViplEndpoint>, Workload::Latency),
            Benchmark::ViplBandwidth => run_c_api(c_api::run::<ViplEndpoint>, Workload::Bandwidth),
            Benchmark::FabricRate => run_c_api(c_api::run::<LibfabricEndpoint>, Workload::Rate),
            Benchmark::FabricLatency => run_c_api(c_api::run::<LibfabricEndpoint>, Workload::Latency),
            Benchmark::FabricBandwidth => run_c_api(c_api::run::<LibfabricEndpoint>, Workload::Bandwidth),
            Benchmark::Scheduler => scheduler::run(options),
        }
    }
}
