//! Fuzzes transport and collective packets in transit between conforming adapters. Invariants: link faults change no
//! result, and forged packets neither stop an adapter nor write to a protected region.

use lanai_firmware::cluster::{Clock, Cluster};
use lanai_userlib::{Adapter, MemoryAttributes};

use super::corrupting_device::{Mutation, start_simulation};
use super::input::Input;
use super::workload::Workload;

/// Input length limit for link faults. A longer input can drop every probe until the peer timeout, like an outage.
const MAX_LINK_FAULT_INPUT_LEN: usize = 56;

pub(super) fn run(bytes: &[u8]) {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let clock = if choice.is_multiple_of(4) { Clock::Virtual } else { Clock::Fast };
    let (mutation, bytes) = match choice {
        ..32 => (Mutation::LinkFaults, &bytes[..bytes.len().min(MAX_LINK_FAULT_INPUT_LEN)]),
        _ => (Mutation::ForgedFrames, bytes),
    };
    let mut input = Input::new(bytes);
    let cluster = Cluster { clock, strict: true, ..Cluster::new(Workload::NODE_COUNT) };
    let ((simulation, schedule), workload) =
        (start_simulation(&cluster, mutation), Workload::new(&mut input));
    let adapters = workload.open_adapters(&simulation).unwrap();
    let register_protected_region = |adapter: &Adapter| {
        let attributes =
            MemoryAttributes { tag: adapter.allocate_protection_tag(), ..MemoryAttributes::SHARED };
        adapter.register(adapter.buffer(4096).unwrap(), attributes).unwrap()
    };
    let protected_regions = Vec::from_iter(adapters.iter().map(register_protected_region));
    schedule.lock().unwrap().start(input);
    let result = workload.run(&adapters);
    assert!(mutation == Mutation::ForgedFrames || matches!(result, Ok(true)), "{result:?}");
    adapters.iter().for_each(|adapter| _ = adapter.query_counters().unwrap());
    assert!(protected_regions.into_iter().all(|region| *region.deregister() == [0; 4096]));
    drop(adapters);
    assert_eq!(simulation.status().violations, []);
}
