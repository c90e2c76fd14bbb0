//! `lanai send`, `receive` and `forward`.

use std::fs;
use std::path::Path;
use std::time::Duration;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use lanai_driver::{MacAddr, Nic};
use lanai_firmware::Model;
use lanai_harness::{Backend, Counter, Fault, Setup, Testbed};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use pcap_file::{DataLink, Endianness};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::sim::{BackgroundProcess, capture_failure, expect_success};
use crate::{expect_usage_error, get_row_value};

const TIMEOUT: Duration = Duration::from_secs(20);

/// The JSON rows that a command has printed.
struct Rows(Vec<Value>);

impl Rows {
    fn parse(output: &[u8]) -> Rows {
        Rows(serde_json::Deserializer::from_slice(output).into_iter().map(Result::unwrap).collect())
    }

    fn from_success((code, stdout, stderr): (i32, Vec<u8>, String)) -> Rows {
        assert_eq!(code, 0, "{stderr}");
        Rows::parse(&stdout)
    }

    fn list_values(&self, name: &str) -> Vec<u64> {
        self.0.iter().filter(|row| row["name"] == name).map(|row| get_row_value(row) as u64).collect()
    }

    fn get_value(&self, name: &str) -> u64 {
        self.list_values(name)[0]
    }
}

fn split_arguments(line: &str) -> Vec<&str> {
    ["--json"].into_iter().chain(line.split(' ')).collect()
}

fn run_line(testbed: &Testbed, line: &str) -> Rows {
    Rows::parse(expect_success(testbed.folder(), &split_arguments(line)).as_bytes())
}

fn start_line(testbed: &Testbed, line: &str) -> BackgroundProcess {
    BackgroundProcess::start(testbed.folder(), &split_arguments(line))
}

fn receive_frames(nic: &mut Nic, count: usize) -> Vec<Vec<u8>> {
    (0..count).map(|_| nic.receive_frame(TIMEOUT).unwrap().unwrap().to_vec()).collect()
}

fn build_frame(destination: MacAddr, source: MacAddr, len: usize) -> Vec<u8> {
    let header = [&destination.0[..], &source.0, b"\x88\xb6"].concat();
    header.into_iter().chain((len..).map(|index| index as u8)).take(len).collect()
}

/// Writes a pcap file with the captured bytes and the original length of each of `frames`.
fn write_pcap(path: &Path, header: PcapHeader, frames: &[(&[u8], u32)]) {
    let mut writer = PcapWriter::with_header(fs::File::create(path).unwrap(), header).unwrap();
    for (index, &(data, len)) in frames.iter().enumerate() {
        writer
            .write_packet(&PcapPacket::new(Duration::from_millis(index as u64), len, data).unwrap())
            .unwrap();
    }
}

#[test]
fn send_generates_requested_addresses_sizes_and_flows() {
    let testbed = Testbed::with_process(2);
    let mut nic = testbed.nic(1);
    let addresses = format!("-d {} --source-ip 10.0.0.1 --destination-ip 10.0.0.2 --port 4791", nic.mac());
    let rows = run_line(&testbed, &format!("send nic0 --count 7 --size 1KiB --flows 3 {addresses}"));
    assert_eq!((rows.get_value("frames"), &rows.0[2]["bytes"]), (7, &Value::from(7 * 1024)));
    for (index, frame) in receive_frames(&mut nic, 7).iter().enumerate() {
        let packet = SlicedPacket::from_ethernet(frame).unwrap();
        let (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Udp(udp))) = (packet.net, packet.transport)
        else {
            panic!("{frame:02x?} is not UDP over IPv4");
        };
        let header = ip.header().to_header();
        assert_eq!((header.source, header.destination), ([10, 0, 0, 1], [10, 0, 0, 2]));
        assert_eq!(header.header_checksum, header.calc_header_checksum());
        assert_eq!((udp.source_port(), udp.destination_port()), (49152 + index as u16 % 3, 4791));
        assert_eq!(frame[..12], [nic.mac().0, MacAddr::emulated(0, 0).0].concat());
        assert_eq!((frame.len(), udp.payload().len()), (1024, 1024 - 42));
        assert_eq!(udp.payload()[10..18], (index as u64 / 3).to_be_bytes());
    }
    assert_eq!(testbed.total(Counter::SentFrames), 7);
}

#[test]
fn send_never_exceeds_requested_rate() {
    let testbed = Testbed::with_process(1);
    let rows = run_line(&testbed, "send nic0 --rate 0.1 --seconds 0.2 --queues 2");
    assert!(rows.get_value("frames") <= 1, "{:?}", rows.0);
}

#[test]
fn receive_counts_frames_of_each_queue() {
    let testbed = Testbed::with_process(2);
    let receiver = start_line(&testbed, "receive nic1 --queues 4 --count 400 --seconds 20 --mtu 9000");
    let sent =
        run_line(&testbed, "send nic0 --queues 2 --flows 8 --count 400 --size 3000 -d 00:60:dd:00:00:10");
    assert_eq!(sent.list_values("queue-frames"), [200, 200]);
    let received = Rows::from_success(receiver.wait_for_exit());
    assert_eq!(received.list_values("queue-frames"), [100; 4]);
    assert_eq!(
        ["frames", "lost", "reordered", "duplicated"].map(|name| received.get_value(name)),
        [400, 0, 0, 0]
    );
}

#[test]
fn receive_reports_injected_loss() {
    let testbed = Testbed::with_process(2);
    testbed.inject(1, Fault::Loss(0.25));
    let receiver = start_line(&testbed, "receive nic1 --print --count 100 --seconds 20");
    run_line(&testbed, "send nic0 --count 300 -d 00:60:dd:00:00:10");
    let rows = Rows::from_success(receiver.wait_for_exit());
    let summaries = Vec::from_iter(rows.0.iter().filter_map(|row| row["summary"].as_str()));
    let prefix = "00:60:dd:00:00:00 > 00:60:dd:00:00:10, UDP 198.18.0.1:49152 > 198.19.0.1:9, sequence ";
    let [first, last] =
        [0, 99].map(|index| summaries[index].strip_prefix(prefix).unwrap().parse::<u64>().unwrap());
    assert!(last - first > 99);
    assert_eq!((summaries.len(), rows.get_value("lost")), (100, last - first - 99));
}

#[test]
fn receive_fails_when_count_is_not_reached_in_time() {
    let testbed = Testbed::with_process(1);
    let (code, message) =
        capture_failure(testbed.folder(), &["receive", "nic0", "-c", "3", "--seconds", "0.01"]);
    assert!(code == 1 && message.contains("received 0 frames in 10ms; expected 3"), "{message}");
}

#[test]
fn send_replays_capture_of_receive() {
    let testbed = Testbed::with_process(3);
    let path = testbed.folder().join("frames.pcapng");
    let receiver =
        start_line(&testbed, &format!("receive nic1 --promiscuous -c 3 --seconds 20 -w {}", path.display()));
    let (mut sender, other_address) = (testbed.nic(0), MacAddr([2, 0, 0, 0, 0, 1]));
    let frames = [60, 1514, 333].map(|len| build_frame(other_address, sender.mac(), len));
    frames.iter().for_each(|frame| sender.send_frame(frame).unwrap());
    Rows::from_success(receiver.wait_for_exit());

    let mut nic = testbed.nic(2);
    let line = format!("send nic0 -r {} -d {} --source 00:60:dd:00:00:01", path.display(), nic.mac());
    assert_eq!(run_line(&testbed, &format!("{line} --loop --count 7 --rate max")).get_value("frames"), 7);
    let expected = [60, 1514, 333].map(|len| build_frame(nic.mac(), MacAddr::emulated(0, 1), len));
    assert!(receive_frames(&mut nic, 7).iter().eq(expected.iter().cycle().take(7)));
}

#[test]
fn send_pads_short_and_truncated_frames_of_pcap_file() {
    let testbed = Testbed::with_process(2);
    let (mut nic, path) = (testbed.nic(1), testbed.folder().join("frames.pcap"));
    let frame = build_frame(nic.mac(), MacAddr([2, 0, 0, 0, 0, 1]), 42);
    for endianness in [Endianness::Big, Endianness::Little] {
        write_pcap(&path, PcapHeader { endianness, ..PcapHeader::default() }, &[(&frame, 42), (&frame, 200)]);
        assert_eq!(
            run_line(&testbed, &format!("send nic0 -q 2 -c 9 -r {}", path.display())).get_value("frames"),
            2
        );
        assert_eq!(
            receive_frames(&mut nic, 2),
            [60, 200].map(|len| [frame.clone(), vec![0; len - 42]].concat())
        );
    }
}

#[test]
fn send_rejects_invalid_capture_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let expect_error = |expected: &str| {
        let message = expect_usage_error(&["send", "./absent.sock", "--file", file.path().to_str().unwrap()]);
        assert!(message.contains(expected), "{message}");
    };
    let (header, frame) = (PcapHeader::default(), [0xff; 64]);
    expect_error("has no frames");
    write_pcap(file.path(), header, &[]);
    expect_error("has no frames");
    write_pcap(file.path(), header, &[(&frame, 64), (&frame, 30_000)]);
    expect_error("frame 2 has 30000 bytes; expected 14 to 9018");
    write_pcap(file.path(), header, &[(&frame[..4], 64)]);
    expect_error("only 4 bytes of frame 1");
    write_pcap(file.path(), PcapHeader { datalink: DataLink::LINUX_SLL, ..header }, &[(&frame, 64)]);
    expect_error("link type of frame 1 is LINUX_SLL");
    file.as_file().set_len(50).unwrap();
    expect_error("is truncated");
    file.as_file().set_len(2 << 30).unwrap();
    expect_error("limit of 1 GiB");
    fs::write(file.path(), "0000 ff ff").unwrap();
    expect_error("not the magic number");
}

#[test]
fn commands_reject_invalid_options() {
    for (line, expected) in [
        ("send ./absent.sock --size 59", "--size is 59; expected 60 to 9014"),
        ("send ./absent.sock --queues 4 --flows 2", "--flows is 2"),
        ("send ./absent.sock --rate 10M", "1.5Mpps"),
        ("receive ./absent.sock --print -w -", "cannot share standard output"),
    ] {
        let message = expect_usage_error(&split_arguments(line));
        assert!(message.contains(expected), "{line}: {message}");
    }
}

#[test]
fn forward_rewrites_addresses_in_both_directions() {
    let testbed = Testbed::with_process(4);
    let mut hosts = [testbed.nic(2), testbed.nic(3)];
    let forwarder = start_line(
        &testbed,
        &format!("forward nic0 nic1 -q 2 --peers {} {}", hosts[0].mac(), hosts[1].mac()),
    );
    for (input, output) in [(0, 1), (1, 0)] {
        for len in [60, 1514] {
            let frame = build_frame(MacAddr::emulated(input, 0), hosts[input].mac(), len);
            hosts[input].send_frame(&frame).unwrap();
            let expected = build_frame(hosts[output].mac(), MacAddr::emulated(output, 0), len);
            assert_eq!(receive_frames(&mut hosts[output], 1), [expected]);
        }
    }
    let rows = Rows::from_success(forwarder.interrupt());
    assert_eq!((rows.get_value("frames"), rows.get_value("dropped")), (4, 0));
    assert_eq!(rows.0[2]["bytes"], 2 * (60 + 1514));
}

#[test]
fn forward_bridges_two_networks_without_changing_frames() {
    let networks = [Testbed::with_process(2), Testbed::with_process(2)];
    let [first, second] = networks.each_ref().map(|testbed| testbed.folder().join("nic0.sock"));
    let _forwarder = start_line(&networks[0], &format!("forward {} {}", first.display(), second.display()));
    let mut hosts = networks.each_ref().map(|testbed| testbed.nic(1));
    for (input, output) in [(0, 1), (1, 0)] {
        let frame = build_frame(MacAddr([3, 0, 0, 0, 0, 1]), MacAddr([2, 0, 0, 0, 0, input as u8]), 700);
        hosts[output]
            .set_filter(&lanai_driver::Filter { all_multicast: true, ..Default::default() })
            .unwrap();
        hosts[input].send_frame(&frame).unwrap();
        assert_eq!(receive_frames(&mut hosts[output], 1), [frame]);
    }
}

#[test]
fn forward_counts_equal_those_of_the_nics_when_frames_circulate() {
    let testbed = Testbed::with_process(2);
    let rows = run_line(&testbed, "forward nic0 nic1 --queues 2 --tx-first 16 --count 2000 --seconds 20");
    let (total, queue_counts) = (rows.get_value("frames"), rows.list_values("queue-frames"));
    assert!(total >= 2000 && queue_counts.iter().sum::<u64>() == total, "{:?}", rows.0);
    assert_eq!(testbed.total(Counter::SentFrames), total + 2 * 2 * 16);
}

#[test]
fn commands_print_totals_after_each_stop_signal() {
    let testbed = Testbed::with_process(2);
    for (line, signal) in
        [("send nic0", Signal::TERM), ("receive nic0", Signal::HUP), ("send nic0 --rate 0.01", Signal::INT)]
    {
        let process = start_line(&testbed, line);
        kill_process(Pid::from_child(&process.0), signal).unwrap();
        assert_eq!(Rows::from_success(process.wait_for_exit()).0[0]["unit"], "Mpps");
    }
}

#[test]
fn commands_fail_when_nic_is_removed() {
    for line in ["send nic0", "receive nic0 --queues 2", "forward nic1 nic0"] {
        let testbed = Testbed::with_process(2);
        let process = start_line(&testbed, line);
        testbed.inject(0, "remove".parse().unwrap());
        let (code, _, message) = process.wait_for_exit();
        assert!(code == 1 && message.contains("lanai: nic0"), "{line}: {message}");
    }
}

#[test]
fn frames_pass_through_all_three_commands_on_each_model() {
    for model in [Model::Myri10g, Model::Ixgbe, Model::Igb, Model::VirtioNet] {
        let testbed = Setup::new(4).model(model).start(Backend::Process);
        let [sender, input, _, sink] = [0, 1, 2, 3].map(|node| MacAddr::emulated(node, 0));
        let receiver = start_line(&testbed, "receive nic3 --queues 2 --count 256 --seconds 20");
        let forwarder =
            start_line(&testbed, &format!("forward nic1 nic2 --queues 2 --peers {sender} {sink}"));
        run_line(&testbed, &format!("send nic0 --queues 2 --flows 32 --count 256 --destination {input}"));
        for rows in [receiver.wait_for_exit(), forwarder.interrupt()].map(Rows::from_success) {
            assert_eq!(rows.get_value("frames"), 256, "{model}");
            assert!(!rows.list_values("queue-frames").contains(&0), "{model}: {:?}", rows.0);
        }
    }
}
