//! Tests of the vfio-user server with a third-party client and with clients that violate the protocol.

mod pci;
mod proxy;
mod third_party_server;
mod unshared_memory;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::UnixStream;

use lanai_driver::myri10g::Card;
use lanai_driver::seam::{Access, Device, DmaMemory, InterruptKind, MappedRegion};
use lanai_driver::{BusAddr, Error};
use lanai_hal::channel::{Channel, ChannelError, Message};
use lanai_harness::{Rule, Testbed};
use lanai_protocol::myri10g::{self, CommandRequest, bar0};
use lanai_protocol::pci::Region;
use lanai_protocol::vfio_user::{
    Command, DmaMap, DmaUnmap, Header, IrqSet, RegionAccess, RegionInfo, Version, parse,
};
use lanai_test_support::frames::{TIMEOUT, assert_frame_arrives, expect_frame, make_frame};
use lanai_test_support::raw_driver::{BUFFER_OFFSET, RawDriver};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use zerocopy::IntoBytes;

const CONFIG_REGION: u32 = 7;
const DMA_ADDRESS: u64 = 0x10_0000;

/// Creates a memfd of `len` bytes. Unlike the driver's DMA memory, it is not sealed against truncation.
fn create_memfd(len: u64) -> File {
    let file = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len).unwrap();
    file
}

fn make_command_request(command: myri10g::Command, arguments: [u32; 3]) -> CommandRequest {
    CommandRequest::new(command, arguments, BusAddr(DMA_ADDRESS))
}

/// A vfio-user client that sends arbitrary messages.
struct RawClient {
    channel: Channel,
}

impl RawClient {
    fn connect(testbed: &Testbed) -> RawClient {
        let socket = UnixStream::connect(testbed.process().socket_path(0)).unwrap();
        let client = RawClient { channel: Channel::new(socket, TIMEOUT) };
        client.call(Command::Version, &Version::default().emit(), &[]).unwrap();
        client.write(Region::Config, 4, &[6, 0]).unwrap();
        client
    }

    fn call(&self, command: Command, payload: &[u8], fds: &[BorrowedFd]) -> Result<Message, Errno> {
        self.channel.send(Header::request(7, command), [payload, &[]], fds).unwrap();
        let reply = self.channel.receive().unwrap();
        assert_eq!((reply.header.id, reply.header.command), (7, command as u16));
        reply.header.error().map(Errno::from_raw_os_error).map_or(Ok(reply), Err)
    }

    fn write(&self, region: Region, offset: usize, data: &[u8]) -> Result<(), Errno> {
        let payload = [RegionAccess::new(region, offset, data.len()).as_bytes(), data].concat();
        self.call(Command::RegionWrite, &payload, &[]).map(drop)
    }

    fn post_write(&self, region: Region, offset: usize, data: &[u8]) {
        let access = RegionAccess::new(region, offset, data.len());
        self.channel
            .send(Header::request(9, Command::RegionWrite).with_no_reply(), [access.as_bytes(), data], &[])
            .unwrap();
    }

    fn map(&self, file: Option<&File>, offset: u64, address: u64, size: u64) -> Result<(), Errno> {
        let request = DmaMap { argsz: DmaMap::SIZE, flags: 3, offset, address, size };
        self.call(Command::DmaMap, request.as_bytes(), file.map(File::as_fd).as_slice()).map(drop)
    }

    fn unmap(&self, address: u64, size: u64) {
        let request = DmaUnmap { argsz: DmaUnmap::SIZE, flags: 0, address, size };
        assert_eq!(
            self.call(Command::DmaUnmap, request.as_bytes(), &[]).unwrap().payload,
            request.as_bytes()
        );
    }
}

fn assert_other_functions_work(testbed: &Testbed) {
    assert_frame_arrives(&mut testbed.nic(0), &mut testbed.nic(1), 64);
}

fn read_proc_file(testbed: &Testbed, name: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{name}", testbed.process().id())).unwrap()
}

#[test]
fn third_party_client_maps_bar_runs_commands_and_receives_interrupts() {
    let testbed = Testbed::with_process(1);
    let mut client = vfio_user::Client::new(&testbed.process().socket_path(0)).unwrap();
    let mut id = [0; 4];
    client.region_read(CONFIG_REGION, 0, &mut id).unwrap();
    assert_eq!(id, [0xc1, 0x14, 0x08, 0x00]);
    assert_eq!([0, 1, 2, 3].map(|index| client.get_irq_info(index).unwrap().count), [1, 1, 64, 0]);

    let bar = client.region(0).unwrap();
    assert_eq!((bar.size, bar.sparse_areas[0].offset, bar.sparse_areas[0].size), (16 << 20, 0, 2 << 20));
    let (sram, mut strings) = (bar.file_offset.as_ref().unwrap(), [0; 4]);
    sram.file().read_exact_at(&mut strings, sram.start() + bar0::STRINGS as u64).unwrap();
    assert_eq!(&strings, b"MAC=");
    assert!(sram.file().set_len(0).is_err(), "the SRAM file must be sealed");

    let memory = create_memfd(0x4000);
    client.dma_map(0, DMA_ADDRESS, 0x4000, memory.as_raw_fd()).unwrap();
    client.region_write(CONFIG_REGION, 4, &[6, 0]).unwrap();
    let interrupt = eventfd(0, EventfdFlags::NONBLOCK).unwrap();
    client
        .set_irqs(1, IrqSet::DATA_EVENTFD | IrqSet::ACTION_TRIGGER, 0, 1, &[interrupt.as_raw_fd()])
        .unwrap();
    let mut run_command = |number, arguments| {
        memory.write_all_at(&[0xff; 8], 0).unwrap();
        client
            .region_write(0, bar0::COMMAND as u64, make_command_request(number, arguments).as_bytes())
            .unwrap();
        let mut reply = [0; 8];
        memory.read_exact_at(&mut reply, 0).unwrap();
        reply
    };
    assert_eq!(run_command(myri10g::Command::RECEIVE_RING_SIZE, [0; 3]), [0, 0, 0x20, 0, 0, 0, 0, 0]);
    run_command(myri10g::Command::SET_INTERRUPT_BLOCK, [DMA_ADDRESS as u32 + 64, 0, 64]);
    run_command(myri10g::Command::DOWN, [0; 3]);
    assert_eq!(rustix::io::read(&interrupt, &mut [0; 8]), Ok(8));

    client.reset().unwrap();
    client.region_read(CONFIG_REGION, 4, &mut id).unwrap();
    assert_eq!(id[0], 0, "reset must disable bus mastering");
    client.dma_unmap(DMA_ADDRESS, 0x4000).unwrap();
    assert!(
        !read_proc_file(&testbed, "maps").contains("memfd:test"),
        "the server must unmap the file before it replies"
    );
}

#[test]
fn dma_maps_of_one_file_share_one_mmap() {
    let testbed = Testbed::with_process(1);
    let (client, file) = (RawClient::connect(&testbed), create_memfd(2000 << 12));
    (0..2000).for_each(|page| client.map(Some(&file), page << 12, 0xfff0_0000 - (page << 12), 4096).unwrap());
    assert_eq!(read_proc_file(&testbed, "maps").matches("memfd:test").count(), 1);
    // QEMU sends exactly this range, whose end overflows `u64`.
    client.unmap(0xfef0_0000, 0xffff_ffff_0110_0000);
    assert_eq!(read_proc_file(&testbed, "maps").matches("memfd:test").count(), 0);
}

#[test]
fn invalid_request_gets_errno_and_connection_stays_open() {
    let testbed = Testbed::with_process(1);
    let (client, file) = (RawClient::connect(&testbed), create_memfd(0x2000));
    client.map(Some(&file), 0, DMA_ADDRESS, 0x2000).unwrap();
    assert_eq!(client.map(Some(&file), 0, DMA_ADDRESS + 0x1000, 0x1000), Err(Errno::EXIST));
    assert_eq!(client.map(Some(&file), 0x1000, 0, 0x2000), Err(Errno::INVAL));
    assert_eq!(client.map(None, 0, u64::MAX - 0xfff, 0x2000), Err(Errno::INVAL));
    assert_eq!(client.map(None, 0, 1, 0x1000), Err(Errno::INVAL));
    assert_eq!(client.write(Region::Bar(0), usize::MAX, &[0; 4]), Err(Errno::INVAL));
    assert_eq!(client.write(Region::Bar(4), 0, &[0; 4]), Err(Errno::INVAL));
    assert_eq!(client.call(Command::DmaRead, &[0; 16], &[]).err(), Some(Errno::OPNOTSUPP));
    let flags = IrqSet::DATA_EVENTFD | IrqSet::ACTION_TRIGGER;
    let request = IrqSet { argsz: IrqSet::SIZE, flags, index: 1, start: 0, count: 1 };
    assert_eq!(
        client.call(Command::DeviceSetIrqs, request.as_bytes(), &[file.as_fd()]).err(),
        Some(Errno::INVAL)
    );
    // A failed posted write must get no reply, which the next call would receive as its own.
    (0..200).for_each(|_| client.post_write(Region::Bar(4), 0, &[0; 4]));
    client.unmap(DMA_ADDRESS, 0x2000);
}

#[test]
fn malformed_message_halts_only_its_function() {
    let testbed = Testbed::with_process(2);
    let client = RawClient::connect(&testbed);
    assert_eq!(client.call(Command::DmaMap, &[0; 5], &[]).err(), Some(Errno::INVAL));
    assert!(
        testbed
            .expect_violation(Rule::MalformedMessage)
            .detail
            .starts_with("DMA_MAP: the payload has 5 bytes")
    );

    for size in [3, u32::MAX] {
        let mut socket = UnixStream::connect(testbed.process().socket_path(0)).unwrap();
        socket.write_all(Header { size, ..Header::request(0, Command::Version) }.as_bytes()).unwrap();
        assert!(testbed.expect_violation(Rule::MalformedMessage).detail.contains(&size.to_string()));
        assert_eq!(socket.read(&mut [0]).unwrap(), 0, "the server must close the connection");
    }
    assert_other_functions_work(&testbed);
}

#[test]
fn random_messages_affect_only_their_function() {
    let testbed = Testbed::with_process(2);
    let (client, mut random) = (RawClient::connect(&testbed), fastrand::Rng::with_seed(5));
    for _ in 0..3000 {
        let word = |_| random.u32(..) >> random.u32(..32).max(if random.bool() { 28 } else { 0 });
        let words = [(); 10].map(word);
        let payload = &words.as_bytes()[..[16, 20, 24, 32, random.usize(..40)][random.usize(..5)]];
        let header = Header { command: random.u16(..16), ..Header::default() };
        client.channel.send(header, [payload, &[]], &[]).unwrap();
        assert!(client.channel.receive().unwrap().header.is_reply());
    }
    assert!(testbed.take_violations().iter().all(|violation| violation.function.to_string() == "nic0.0"));
    assert_other_functions_work(&testbed);
}

#[test]
fn stalled_clients_are_disconnected_and_block_no_other_client() {
    let testbed = Testbed::with_process(2);
    let mut partial_sender = UnixStream::connect(testbed.process().socket_path(0)).unwrap();
    partial_sender.write_all(&Header::request(0, Command::Version).as_bytes()[..7]).unwrap();
    let nonreading_client = RawClient::connect(&testbed);
    let read = RegionAccess::new(Region::Bar(0), 0, 1 << 20);
    (0..16).for_each(|id| {
        nonreading_client
            .channel
            .send(Header::request(id, Command::RegionRead), [read.as_bytes(), &[]], &[])
            .unwrap()
    });
    assert_other_functions_work(&testbed);
    testbed.expect_violation(Rule::StalledClient);
    testbed.expect_violation(Rule::StalledClient);
    testbed.wait_for("the stalled clients' functions to be freed", |status| {
        status.functions.is_empty().then_some(())
    });
}

#[test]
fn client_is_disconnected_when_it_ignores_dma_requests() {
    let testbed = Testbed::with_process(2);
    let client = RawClient::connect(&testbed);
    client.map(None, 0, DMA_ADDRESS, 0x1000).unwrap();
    client.post_write(
        Region::Bar(0),
        bar0::COMMAND,
        make_command_request(myri10g::Command::RESET, [0; 3]).as_bytes(),
    );
    assert_eq!(client.channel.receive().unwrap().header.command, Command::DmaWrite as u16);
    assert!(
        testbed
            .expect_violation(Rule::StalledClient)
            .detail
            .contains("did not answer a DMA write of 4 bytes")
    );
    assert!(matches!(
        std::iter::repeat_with(|| client.channel.receive()).find_map(Result::err),
        Some(ChannelError::Closed)
    ));
    assert_other_functions_work(&testbed);
}

#[test]
fn truncated_dma_file_halts_only_its_function() {
    let testbed = Testbed::with_process(2);
    let (client, file) = (RawClient::connect(&testbed), create_memfd(0x1000));
    for _ in 0..2 {
        file.write_all_at(&[0xff; 0x1000], 0).unwrap();
        client.map(Some(&file), 0, DMA_ADDRESS, 0x1000).unwrap();
        file.set_len(0).unwrap();
        client.post_write(
            Region::Bar(0),
            bar0::COMMAND,
            make_command_request(myri10g::Command::RESET, [0; 3]).as_bytes(),
        );
        assert_eq!(testbed.expect_violation(Rule::ShrunkenMemory).function.to_string(), "nic0.0");
        assert_other_functions_work(&testbed);
    }
}

#[test]
fn interrupt_does_not_block_on_a_full_blocking_eventfd() {
    let testbed = Testbed::with_process(2);
    let (client, full_eventfd) = (RawClient::connect(&testbed), eventfd(0, EventfdFlags::CLOEXEC).unwrap());
    rustix::io::write(&full_eventfd, &(u64::MAX - 1).to_ne_bytes()).unwrap();
    let flags = IrqSet::DATA_EVENTFD | IrqSet::ACTION_TRIGGER;
    let request = IrqSet { argsz: IrqSet::SIZE, flags, index: 1, start: 0, count: 1 };
    client.call(Command::DeviceSetIrqs, request.as_bytes(), &[full_eventfd.as_fd()]).unwrap();
    testbed.inject(0, lanai_harness::Fault::SpuriousInterrupt);
    assert_other_functions_work(&testbed);
    // The counter saturates only if the kernel signals the eventfd. A `write` would block, and checking the counter
    // before writing would race with the client.
    let mut counter = [0; 8];
    rustix::io::read(&full_eventfd, &mut counter).unwrap();
    assert_eq!(counter, [0xff; 8]);
}

#[test]
fn region_reply_has_file_descriptor_only_when_complete() {
    let testbed = Testbed::with_process(1);
    let client = RawClient::connect(&testbed);
    let query_bar0 = |argsz| {
        let reply = client
            .call(Command::DeviceGetRegionInfo, RegionInfo { argsz, ..<_>::default() }.as_bytes(), &[])
            .unwrap();
        (parse::<RegionInfo>(&reply.payload).unwrap().0.argsz, reply.fds.len())
    };
    let (full_size, fd_count) = query_bar0(RegionInfo::SIZE);
    assert_eq!(fd_count, 0);
    assert_eq!(query_bar0(full_size), (full_size, 1));
}

#[test]
fn server_reports_file_descriptor_exhaustion() {
    let testbed = Testbed::with_process(1);
    let pid = testbed.process().id();
    let device = testbed.device(0);
    let open_count = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64;
    let limit = Rlimit { current: Some(open_count + 8), maximum: Some(open_count + 8) };
    prlimit(Pid::from_raw(pid as i32), Resource::Nofile, limit).unwrap();

    // The server keeps each vector's eventfd. The errors come from receiving one, and then from accepting a client.
    let errors = [device.set_interrupts(InterruptKind::MsiX, 64).err(), fill_fd_table(&testbed, &*device)];
    for message in errors.map(|error| error.unwrap().to_string()) {
        assert!(message.contains("the server process has too many open files"), "{message}");
    }
    device.set_interrupts(InterruptKind::MsiX, 0).unwrap();
    assert_eq!(testbed.take_violations(), []);
}

/// Fills the server's file descriptor table with the eventfds of `device`, and returns the error of a further
/// connection attempt.
fn fill_fd_table(testbed: &Testbed, device: &dyn Device) -> Option<Error> {
    (1..=16).rev().find_map(|count| device.set_interrupts(InterruptKind::MsiX, count).ok()).unwrap();
    testbed.try_device(0).err()
}

#[test]
fn frames_arrive_through_memory_without_file_descriptor() {
    let testbed = Testbed::with_process(2);
    let (device, mut peer) = (testbed.device(0), testbed.nic(1));
    let private =
        DmaMemory::map(&device, MappedRegion::new_anonymous(0x2000).unwrap(), Access::READ_WRITE).unwrap();
    let mut driver = RawDriver::start(&device);
    let outgoing = make_frame(peer.mac(), driver.card.mac(), 1000, 1);
    private.span().write_bytes(0, &outgoing);
    let address = private.address().0.into();
    driver.send(&[myri10g::SendDescriptor { address, ..driver.make_descriptor(BUFFER_OFFSET, 1000, 0x13) }]);
    assert_eq!(*expect_frame(&mut peer), outgoing);

    let incoming = make_frame(driver.card.mac(), peer.mac(), 1400, 2);
    driver.post_receive(true, private.address() + 0x1000);
    peer.send_frame(&incoming).unwrap();
    assert_eq!(private.span().at(0x1002, driver.wait_for_completion().len.get().into()).to_vec(), incoming);
}

#[test]
fn nic_has_16_functions_and_closed_function_is_reusable_immediately() {
    let testbed = Testbed::with_process(1);
    let mut devices: Vec<_> = (0..16).map(|_| testbed.device(0)).collect();
    assert!(
        matches!(testbed.try_device(0), Err(error @ Error::Refused { .. }) if error.to_string().contains("in use"))
    );
    for _ in 0..50 {
        drop(devices.remove(5));
        devices.insert(5, testbed.device(0));
        assert_eq!(Card::open(&devices[5]).unwrap().mac().0[5], 5);
    }
}

#[test]
fn firmware_exit_wakes_blocked_driver_with_typed_error() {
    let mut testbed = Testbed::with_process(1);
    let mut nic = testbed.nic(0);
    assert!(nic.arm().unwrap());
    testbed.kill_firmware();
    assert!(nic.interrupt().wait(testbed.runtime().now() + TIMEOUT));
    assert!(matches!(nic.receive(&mut Vec::new(), 1), Err(Error::Gone { .. })));
    assert!(matches!(nic.set_filter(&Default::default()), Err(Error::Gone { .. })));
}

#[test]
fn sockets_are_owner_only_and_removed_on_exit() {
    let testbed = Testbed::with_process(2);
    let directory = testbed.process().socket_directory().to_owned();
    let modes = fs::read_dir(&directory)
        .unwrap()
        .map(|entry| entry.unwrap().metadata().unwrap().permissions().mode());
    assert_eq!(modes.map(|mode| mode & 0o777).collect::<Vec<_>>(), [0o600; 3]);
    let process = format!("/proc/{}", testbed.process().id());
    drop(testbed);
    assert!(!directory.exists() && !fs::exists(process).unwrap());
}
