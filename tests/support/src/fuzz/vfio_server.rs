//! Fuzzes the messages that the vfio-user server receives. Invariants: each command gets a matching reply unless the
//! server reports a violation and disconnects, and the next client gets a working function.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use lanai_driver::myri10g::Card;
use lanai_driver::seam::{Device, PAGE_SIZE, Region};
use lanai_driver::vfio_user::Client;
use lanai_firmware::Firmware;
use lanai_firmware::cluster::Cluster;
use lanai_firmware::server::Server;
use lanai_hal::channel::{self, Channel, Message};
use lanai_hal::socket_directory::nic_socket_name;
use lanai_protocol::myri10g::{self, CommandRequest, bar0};
use lanai_protocol::vfio_user::{
    Capabilities, Command, DmaAccess, DmaMap, DmaUnmap, Header, IrqSet, RegionAccess, RegionInfo, Version,
    parse,
};
use lanai_protocol::{BusAddr, MacAddr, pci};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use zerocopy::IntoBytes;

use super::input::Input;

pub(super) const TIMEOUT: Duration = Duration::from_secs(60);
const PAGE: u64 = PAGE_SIZE as u64;
const DMA_BASE: u64 = 1 << 32;

/// Returns the next message, or `None` if the peer has closed the connection.
pub(super) fn receive_message(channel: &Channel) -> Option<Message> {
    let timeout = Timespec::try_from(TIMEOUT).unwrap();
    let ready =
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&timeout)));
    assert_eq!(ready, Ok(1), "no message arrived within {TIMEOUT:?}");
    channel.receive().ok()
}

struct FuzzedClient<'a> {
    channel: Channel,
    memory: BorrowedFd<'a>,
    event: BorrowedFd<'a>,
}

impl FuzzedClient<'_> {
    /// Sends `command`, and serves DMA requests until its reply arrives. Returns `None` if the server disconnected.
    fn call(&self, input: &mut Input, command: u16, payload: &[u8], files: &[BorrowedFd]) -> Option<()> {
        let header = Header { id: input.next_byte().into(), command, ..Header::default() };
        let header = if header.id > 240 { input.maybe_mutate_value(header.with_no_reply()) } else { header };
        self.channel.send(header, [&input.maybe_mutate_message(payload), &[]], files).ok()?;
        while header.expects_reply() && !header.is_reply() {
            let message = receive_message(&self.channel)?;
            if message.header.is_reply() {
                assert_eq!((message.header.id, message.header.command), (header.id, header.command));
                break;
            }
            let (access, _) = parse::<DmaAccess>(&message.payload).unwrap();
            let len =
                if message.header.command == Command::DmaRead as u16 { access.count as usize } else { 0 };
            let reply =
                if input.next_byte() > 240 { message.header.error_reply(14) } else { message.header.reply() };
            self.channel
                .send(reply, [&input.maybe_mutate_message(access.as_bytes()), &vec![0xff; len]], &[])
                .ok()?;
        }
        Some(())
    }

    fn write_region(&self, input: &mut Input, region: Region, offset: usize, data: &[u8]) -> Option<()> {
        let access = RegionAccess::new(region, offset, data.len());
        self.call(input, Command::RegionWrite as u16, &[access.as_bytes(), data].concat(), &[])
    }

    fn map_dma(&self, input: &mut Input) -> Option<()> {
        let (first, size) = (input.next_below(8) as u64 * PAGE, (4 - input.next_below(4) as u64) * PAGE);
        let flags = 3 - input.next_below(4) as u32;
        let map = DmaMap { argsz: DmaMap::SIZE, flags, offset: first, address: DMA_BASE + first, size };
        let files = &[self.memory, self.event][input.choose(&[0..1, 0..0, 0..1, 1..2, 0..2])];
        self.call(input, Command::DmaMap as u16, map.as_bytes(), files)
    }

    fn run_action(&self, input: &mut Input) -> Option<()> {
        let address = BusAddr(DMA_BASE + input.next_below(8) as u64 * PAGE);
        match input.next_below(16) {
            0..3 => self.map_dma(input),
            3 => {
                let unmap = DmaUnmap { argsz: 24, flags: 0, address: address.0, size: input.next_number() };
                self.call(input, Command::DmaUnmap as u16, unmap.as_bytes(), &[])
            }
            4..7 => {
                let [index, start, count] = [4, 2, 3].map(|limit| input.next_below(limit) as u32);
                let flags = 1 << input.next_below(3) | 8 << input.next_below(3);
                let files = vec![input.choose(&[self.event, self.event, self.memory]); input.next_below(3)];
                let set =
                    [IrqSet { argsz: IrqSet::SIZE, flags, index, start, count }.as_bytes(), &[1; 2]].concat();
                self.call(input, Command::DeviceSetIrqs as u16, &set, &files)
            }
            7..10 => {
                let command = myri10g::Command(input.choose(&[25, 1, 14, 31, 15, 0x5649_0000, 0x5649_0010]));
                let request = CommandRequest::new(
                    command,
                    [address.low(), address.high(), 0x100_0100],
                    BusAddr(DMA_BASE),
                );
                self.write_region(input, Region::Bar(0), bar0::COMMAND, request.as_bytes())
            }
            10 => {
                let (region, offset) =
                    (input.choose(&[Region::Bar(0), Region::Bar(2), Region::Config]), input.next_number());
                let data = input.next_bytes(64);
                self.write_region(input, region, offset as usize, &data)
            }
            11 => {
                let [offset, region, count] = [(); 3].map(|()| input.next_number());
                let access = RegionAccess { offset, region: region as u32, count: count as u32 };
                self.call(input, Command::RegionRead as u16, access.as_bytes(), &[])
            }
            12 => ftruncate(self.memory, address.0 - DMA_BASE).ok(),
            _ => {
                let (command, argsz, index) =
                    (input.next_below(16) as u16, input.next_number() as u32, input.next_below(10) as u32);
                self.call(input, command, RegionInfo { argsz, index, ..Default::default() }.as_bytes(), &[])
            }
        }
    }

    fn run_session(&self, input: &mut Input) -> Option<()> {
        let max_data_xfer_size = input.next_bool().then(|| input.next_number());
        let capabilities = Capabilities { max_data_xfer_size, ..Capabilities::LOCAL };
        self.call(input, Command::Version as u16, &Version { major: 0, minor: 1, capabilities }.emit(), &[])?;
        self.write_region(
            input,
            Region::Config,
            pci::COMMAND,
            &(pci::BUS_MASTER | pci::MEMORY_SPACE).to_le_bytes(),
        )?;
        self.map_dma(input)?;
        while !input.is_empty() && input.next_byte() < 250 {
            self.run_action(input)?;
        }
        Some(())
    }
}

pub(super) fn run(bytes: &[u8]) {
    let (input, directory) = (&mut Input::new(bytes), tempfile::tempdir().unwrap());
    let firmware = Firmware::new(&Cluster { strict: input.next_bool(), ..Cluster::new(1) }).unwrap();
    let server = Server::bind(firmware, directory.path()).unwrap();
    let (handle, path) = (server.handle(), directory.path().join(nic_socket_name(0)));
    let server_thread = std::thread::spawn(|| server.run());

    let (memory, event) =
        (memfd_create("dma", MemfdFlags::CLOEXEC).unwrap(), eventfd(0, EventfdFlags::CLOEXEC).unwrap());
    ftruncate(&memory, 10 * PAGE).unwrap();
    let mut socket = channel::connect(&path, TIMEOUT).unwrap();
    let channel = Channel::new(socket.try_clone().unwrap(), TIMEOUT);
    let client = FuzzedClient { channel, memory: memory.as_fd(), event: event.as_fd() };
    if client.run_session(input).is_none() {
        assert_ne!(handle.with_firmware(|firmware, _| firmware.status().violations), Some(Vec::new()));
    }
    _ = socket.write_all(&input.next_bytes(256)).and(socket.shutdown(Shutdown::Write));
    while receive_message(&client.channel).is_some() {}

    let device: std::sync::Arc<dyn Device> = std::sync::Arc::new(Client::connect(&path, "nic0").unwrap());
    assert_eq!(Card::open(&device).unwrap().mac(), MacAddr::emulated(0, 0));
    handle.stop();
    server_thread.join().unwrap();
}
