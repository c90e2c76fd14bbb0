//! The conditions of a measurement. Results are comparable only within one mode.

use lanai_firmware::Model;
use lanai_userlib::Adapter;

use super::benchmark::Benchmark::{self, *};
use super::options::Options;
use crate::error::{CommandError, Result};
use crate::report::Row;

/// The API that a benchmark calls.
#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
enum Interface {
    Ethernet,
    Vi,
    Port,
    Vipl,
    Libfabric,
    Group,
}

impl Interface {
    /// Returns `None` if `benchmark` does not measure a transfer between two endpoints.
    fn for_benchmark(benchmark: Benchmark, options: &Options) -> Option<Interface> {
        Some(match benchmark {
            EthRate | EthLatency => Interface::Ethernet,
            MsgRate | MsgLatency | MsgBandwidth if options.ports => Interface::Port,
            MsgRate | MsgLatency | MsgBandwidth => Interface::Vi,
            RdmaWrite | RdmaRead | RdmaLatency => Interface::Vi,
            ViplRate | ViplLatency | ViplBandwidth => Interface::Vipl,
            FabricRate | FabricLatency | FabricBandwidth => Interface::Libfabric,
            AllReduce => Interface::Group,
            Idle | AllToAll | Scheduler | CacheLine | Copy => return None,
        })
    }
}

/// Adds the fields that describe the mode to each of `rows`. Call this after the measurement: it opens the first of
/// `options.devices` to query its transport backend.
pub(super) fn label_rows(benchmark: Benchmark, options: &Options, rows: Vec<Row>) -> Result<Vec<Row>> {
    let Some(interface) = Interface::for_benchmark(benchmark, options) else { return Ok(rows) };
    let is_batched = match benchmark {
        EthRate => true,
        MsgRate | MsgBandwidth => !options.unbatched && options.vis.is_none(),
        _ => false,
    };
    let process_count = if options.processes || interface == Interface::Group { 2 } else { 1 };
    let uses_heap = options.heap_memory || interface == Interface::Libfabric;
    let mut fields: Vec<(_, serde_json::Value)> = vec![
        ("interface", <&str>::from(interface).into()),
        ("process-count", process_count.into()),
        ("calls", if is_batched { "batched" } else { "single" }.into()),
        ("memory", if uses_heap { "heap" } else { "library" }.into()),
    ];
    if interface != Interface::Ethernet {
        fields.push(("transport", if is_offloaded(options)? { "firmware" } else { "software" }.into()));
    }
    fields.extend(options.model.map(|model| ("model", model.to_string().into())));
    let label_row = |row: Row| fields.iter().fold(row, |row, (key, value)| row.with(key, value.clone()));
    Ok(rows.into_iter().map(label_row).collect())
}

fn is_offloaded(options: &Options) -> Result<bool> {
    Ok(match options.devices.first() {
        _ if options.on_host || options.no_extension => false,
        Some(device) => Adapter::new(device.open()?)?.is_offloaded(),
        None => options.model.unwrap_or_default() == Model::Myri10g,
    })
}

/// Rejects a flag or count that `benchmark` would ignore, since its rows would report a mode that was not measured.
pub(super) fn check_flags(benchmark: Benchmark, options: &Options) -> Result<()> {
    let supported: &[&str] = match benchmark {
        EthRate => &["mixed", "read-all", "processes", "stock", "nics"],
        EthLatency => &["asleep", "mixed", "read-all", "processes", "stock"],
        MsgRate => &["read-all", "processes", "stock", "ports", "ordinary", "on-host", "unbatched", "vis"],
        MsgBandwidth => &["read-all", "processes", "stock", "ports", "ordinary", "on-host", "unbatched"],
        MsgLatency => {
            &["asleep", "read-all", "processes", "stock", "ports", "ordinary", "on-host", "unbatched"]
        }
        RdmaWrite | RdmaRead => &["read-all", "stock", "ordinary", "on-host", "unbatched", "regions"],
        RdmaLatency => &["asleep", "read-all", "stock", "ordinary", "on-host", "unbatched", "regions"],
        ViplRate | ViplBandwidth | FabricRate | FabricBandwidth => &["read-all", "ordinary", "on-host"],
        ViplLatency | FabricLatency => &["asleep", "read-all", "ordinary", "on-host"],
        AllReduce => &["read-all", "processes", "stock", "ordinary", "on-host"],
        Idle => &["stock", "nics"],
        AllToAll => &["nics"],
        Scheduler | CacheLine | Copy => &[],
    };
    match options.specified_options().find(|flag| !supported.contains(flag)) {
        Some(flag) => Err(CommandError::invalid_input(format!("{benchmark} does not take --{flag}"))),
        None => Ok(()),
    }
}
