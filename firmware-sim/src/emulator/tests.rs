//! Tests of the emulator core with mock memory, triggers and models.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lanai_hal::{BarLayout, Span};
use lanai_protocol::pci::{self, Access, InterruptKind, Region};
use lanai_protocol::{BusAddr, MacAddr, Time};
use lanai_transport::Packet;

use super::Firmware;
use crate::cluster::Cluster;
use crate::device::dma::address_space::DmaBacking;
use crate::device::dma::remote::mock::MockMemory;
use crate::device::{
    ConfigSpace, DeviceContext, DeviceModel, InterruptTrigger, NetDevice, PacketSink, PciDevice, PeerPath,
    PollResult, ResetCause, TxPort,
};
use crate::fault::CommandFault;
use crate::frame::{Frame, FrameCost};
use crate::id::FunctionId;
use crate::stats::Counter;
use crate::trace::{StreamKind, TraceEvent};

const NOW: Time = Time::ZERO;

/// Connects a function of the default model, and writes `command` to its command register.
fn connect_function(command: u16) -> (Firmware, FunctionId) {
    let mut firmware = Firmware::new(&Cluster::new(1)).unwrap();
    let id = firmware.connect(NOW, 0).unwrap();
    firmware.write(NOW, id, Region::Config, pci::COMMAND, &command.to_le_bytes()).unwrap();
    (firmware, id)
}

fn map_remote_memory(firmware: &mut Firmware, id: FunctionId) -> Arc<MockMemory> {
    let memory = Arc::<MockMemory>::default();
    let backing = DmaBacking::Remote(memory.clone());
    let result = firmware
        .access(NOW, id, |function| function.map_dma(BusAddr(0), 1 << 30, Access::READ_WRITE, backing));
    result.unwrap().unwrap();
    memory
}

fn complete_writes(firmware: &mut Firmware, id: FunctionId, memory: &MockMemory) {
    memory.take_submitted().iter().for_each(|write| write.complete(Ok(Vec::new())));
    firmware.access(NOW, id, |function| function.complete_dma(NOW)).unwrap();
}

/// Connects a trigger to `vector` and to no lower vector, and returns its interrupt count.
fn connect_counter(
    firmware: &mut Firmware,
    id: FunctionId,
    kind: InterruptKind,
    vector: usize,
) -> Arc<AtomicUsize> {
    let counter = Arc::<AtomicUsize>::default();
    let shared_counter = counter.clone();
    let mut triggers: Vec<Option<InterruptTrigger>> = (0..vector).map(|_| None).collect();
    triggers.push(Some(Box::new(move || _ = shared_counter.fetch_add(1, Relaxed))));
    firmware.connect_interrupts(NOW, id, kind, triggers).unwrap();
    counter
}

#[test]
fn frames_are_dropped_and_counted_only_while_dma_backlog_is_full() {
    let (mut firmware, id) = connect_function(pci::BUS_MASTER);
    let memory = map_remote_memory(&mut firmware, id);
    let receive_and_count_drops = |firmware: &mut Firmware| {
        firmware.receive_from_uplink(NOW, Frame::new(&mut [0xff; 64][..]).unwrap());
        firmware.status().total(Counter::DmaBacklog)
    };
    firmware
        .with_function(NOW, id, |_, context| context.dma().write(BusAddr(0), &vec![0; 4 << 20]))
        .unwrap()
        .unwrap();
    assert_eq!(receive_and_count_drops(&mut firmware), 1);
    complete_writes(&mut firmware, id, &memory);
    assert_eq!(receive_and_count_drops(&mut firmware), 1);
}

#[test]
fn remote_read_outside_transaction_stops_function() {
    let (mut firmware, id) = connect_function(pci::BUS_MASTER);
    map_remote_memory(&mut firmware, id);
    firmware
        .with_function(NOW, id, |_, context| context.dma().read(BusAddr(0), &mut [0; 4]))
        .unwrap()
        .unwrap_err();
    assert!(firmware.status().violations[0].detail.contains("uses no ReadTransaction"));
}

#[test]
fn msix_vector_stays_pending_until_trigger_is_connected() {
    let (mut firmware, id) = connect_function(pci::BUS_MASTER);
    connect_counter(&mut firmware, id, InterruptKind::MsiX, 0);
    firmware.with_function(NOW, id, |_, context| context.raise_interrupt(1)).unwrap();
    let counts =
        [1, 2].map(|vector| connect_counter(&mut firmware, id, InterruptKind::MsiX, vector).load(Relaxed));
    assert_eq!(counts, [1, 0]);
}

#[test]
fn deferred_intx_obeys_disable_bit_after_pin_is_deasserted() {
    for (disable_bit, expected_count) in [(0, 1), (pci::INTX_DISABLE, 0)] {
        let (mut firmware, id) = connect_function(pci::BUS_MASTER | disable_bit);
        let counter = connect_counter(&mut firmware, id, InterruptKind::Intx, 0);
        let memory = map_remote_memory(&mut firmware, id);
        let write_and_interrupt = |context: &DeviceContext| {
            context.dma().write(BusAddr(0), &[1]).unwrap();
            context.raise_interrupt(0);
            context.interrupts().deassert();
        };
        firmware.with_function(NOW, id, |_, context| write_and_interrupt(context)).unwrap();
        complete_writes(&mut firmware, id, &memory);
        assert_eq!(counter.load(Relaxed), expected_count);
    }
}

/// A model that looks up the path to the first function of `nic1` in each poll.
struct PathProbe {
    has_sink: bool,
    path: Option<PeerPath>,
    /// A transmission to perform in the next poll.
    pending_send: Option<fn(&mut dyn TxPort)>,
}

impl PciDevice for PathProbe {
    fn config_space(&self) -> ConfigSpace {
        ConfigSpace::ethernet(pci::PciId { vendor: 0x1234, device: 1 })
    }

    fn bar_layout(&self, _index: u8) -> BarLayout {
        BarLayout::default()
    }

    fn vector_count(&self, _kind: InterruptKind) -> usize {
        0
    }

    fn read_bar(&mut self, _: &DeviceContext, _: Time, _: u8, _: usize, _: &mut [u8]) {}

    fn write_bar(&mut self, _: &DeviceContext, _: Time, _: u8, _: usize, _: &[u8]) {}

    fn reset(&mut self, _: &DeviceContext, _: Time, _: ResetCause) {}
}

impl NetDevice for PathProbe {
    fn poll(&mut self, _: &DeviceContext, _: Time, tx: &mut dyn TxPort) -> PollResult {
        self.path = Some(tx.find_peer(MacAddr::emulated(1, 0)));
        if let Some(send) = self.pending_send.take() {
            send(tx);
        }
        PollResult::IDLE
    }

    fn receive(&mut self, _: &DeviceContext, _: Time, _: &[Frame<'_>]) {}

    fn packet_sink(&mut self) -> Option<&mut dyn PacketSink> {
        if self.has_sink { Some(self) } else { None }
    }
}

impl PacketSink for PathProbe {
    fn receive_packet(&mut self, _: &DeviceContext, _: Time, _: &Packet<'_, Span<'_>>, _: bool) {}
}

/// Returns the path to `nic1.0` as seen from `nic0.0`, `nic1.0` and `nic2.0`, after `prepare` has run.
fn probe_paths(cluster_toml: &str, has_sink: bool, prepare: fn(&mut Firmware)) -> [PeerPath; 3] {
    let cluster = format!("nodes = 3\n{cluster_toml}").parse().unwrap();
    let mut firmware = Firmware::with_model(&cluster, move |_| {
        Ok(Box::new(PathProbe { has_sink, path: None, pending_send: None }))
    })
    .unwrap();
    let ids = [0, 1, 2].map(|nic| firmware.connect(NOW, nic).unwrap());
    prepare(&mut firmware);
    firmware.step(NOW);
    ids.map(|id| {
        let path = firmware.with_function(NOW, id, |model, _| {
            (model as &mut dyn std::any::Any).downcast_mut::<PathProbe>().unwrap().path
        });
        path.unwrap().unwrap()
    })
}

#[test]
fn direct_path_needs_packet_sink_on_another_function() {
    let direct = PeerPath::Direct(FunctionId { nic: 1, function: 0 });
    assert_eq!(probe_paths("", true, |_| ()), [direct, PeerPath::Ethernet, direct]);
    assert_eq!(probe_paths("", false, |_| ()), [PeerPath::Ethernet; 3]);
}

#[test]
fn direct_path_is_disabled_by_key_timed_clock_link_fault_and_capture() {
    let framed = [PeerPath::Framed, PeerPath::Ethernet, PeerPath::Framed];
    for cluster_toml in ["direct-path = false", "clock = 'virtual'", "link = [{ node = 1, loss = 0.1 }]"] {
        assert_eq!(probe_paths(cluster_toml, true, |_| ()), framed, "{cluster_toml}");
    }
    let start_capture =
        |firmware: &mut Firmware| drop(firmware.start_recording(1, StreamKind::Frames).unwrap());
    assert_eq!(probe_paths("", true, start_capture), framed);
}

/// Creates two NICs on `clock`, and connects a function of `nic0` that calls `send` in its first poll.
fn connect_sender(clock: &str, send: fn(&mut dyn TxPort)) -> Firmware {
    let cluster: Cluster = format!("nodes = 2\nclock = '{clock}'").parse().unwrap();
    let mut firmware = Firmware::with_model(&cluster, move |_| {
        Ok(Box::new(PathProbe { has_sink: false, path: None, pending_send: Some(send) }))
    })
    .unwrap();
    firmware.connect(NOW, 0).unwrap();
    firmware
}

#[test]
fn unknown_unicast_counts_as_no_route_only_without_uplink() {
    for (clock, has_uplink) in [("fast", false), ("fast", true), ("virtual", false), ("virtual", true)] {
        let mut firmware = connect_sender(clock, |tx| tx.send(&[Frame::new(&mut [2u8; 64][..]).unwrap()]));
        if has_uplink {
            firmware.set_uplink(Box::new(|_| true));
        }
        firmware.step(NOW);
        assert_eq!(firmware.status().total(Counter::NoRoute), u64::from(!has_uplink), "{clock}");
    }
}

#[test]
fn multicast_frame_appears_in_capture_of_sender() {
    let mut firmware = connect_sender("fast", |tx| {
        let members: Arc<[MacAddr]> = Arc::new([MacAddr::emulated(1, 0)]);
        tx.send_multicast(&members, &|_| (vec![0xff; 64], FrameCost::from_ethernet_frame(&[0xff; 64])));
    });
    let recorder = firmware.start_recording(0, StreamKind::Frames).unwrap();
    firmware.step(NOW);
    assert_eq!(recorder.pop().unwrap().event, TraceEvent::Sent(vec![0xff; 64]));
}

#[test]
fn command_name_must_belong_to_the_device_model() {
    let (mut myri10g, id) = connect_function(0);
    myri10g.inject_fault(NOW, id, "fail-command set-mtu".parse().unwrap()).unwrap();
    let take_faults = |_: &mut dyn DeviceModel, context: &DeviceContext| {
        [14, 16].map(|number| context.faults().take_command_fault(number))
    };
    assert_eq!(myri10g.with_function(NOW, id, take_faults).unwrap(), [None, Some(CommandFault::Fail)]);

    let mut other_model = connect_sender("fast", |_| ());
    let error = other_model.inject_fault(NOW, 1, "fail-command set-mtu".parse().unwrap()).unwrap_err();
    assert!(error.to_string().starts_with(r#"unknown command "set-mtu""#), "{error}");

    let cluster = "fault = [{ node = 0, what = 'ignore-command launch' }]".parse().unwrap();
    let error = Firmware::new(&cluster).err().unwrap();
    assert!(error.to_string().starts_with(r#"fault.0.what: unknown command "launch""#), "{error}");
}
