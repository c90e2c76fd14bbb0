//! Fuzzes the messages that the vfio-user client receives. Invariants: every call returns, mapped BAR ranges are
//! accessible, and DMA stays within the mapped memory.

use std::os::unix::net::UnixListener;
use std::path::Path;

use lanai_driver::seam::{Access, Bar, Device, InterruptKind, MappedRegion, PAGE_SIZE, Region};
use lanai_driver::vfio_user::Client;
use lanai_hal::channel::{Channel, Message};
use lanai_protocol::vfio_user::{
    Capabilities, Command, DeviceInfo, DmaAccess, DmaMap, Header, IrqInfo, RegionAccess, RegionInfo, Version,
    parse,
};
use zerocopy::IntoBytes;

use super::input::Input;
use super::vfio_server::{TIMEOUT, receive_message};

const PAGE: u64 = PAGE_SIZE as u64;

struct FuzzedServer {
    input: Input,
    channel: Channel,
    bar: MappedRegion,
    mappings: Vec<DmaMap>,
}

impl FuzzedServer {
    fn make_valid_reply(&mut self, request: &Message) -> Vec<u8> {
        let (input, payload) = (&mut self.input, &request.payload[..]);
        match Command::from_repr(request.header.command).unwrap() {
            Command::Version => {
                let [max_msg_fds, max_data_xfer_size] =
                    [(); 2].map(|()| input.next_bool().then(|| input.next_number()));
                Version {
                    major: 0,
                    minor: 0,
                    capabilities: Capabilities { max_msg_fds, max_data_xfer_size, ..Capabilities::LOCAL },
                }
                .emit()
            }
            Command::DeviceGetInfo => {
                DeviceInfo { flags: DeviceInfo::PCI, ..<_>::default() }.as_bytes().into()
            }
            Command::DeviceGetIrqInfo => IrqInfo { count: 4, ..<_>::default() }.as_bytes().into(),
            Command::DeviceGetRegionInfo => {
                let info = RegionInfo { size: 4 * PAGE, flags: RegionInfo::MMAP, ..<_>::default() };
                let mut reply = info.emit(&[0..PAGE, 2 * PAGE..4 * PAGE][input.next_below(3)..], u32::MAX);
                input.maybe_mutate_fields(&mut reply);
                reply
            }
            Command::RegionRead => {
                [payload, &vec![0; parse::<RegionAccess>(payload).unwrap().0.count as usize]].concat()
            }
            Command::DmaMap => {
                self.mappings.push(parse(payload).unwrap().0);
                Vec::new()
            }
            _ => payload.into(),
        }
    }

    /// Requests DMA near a mapping. The client is blocked in a call, so its next message is the reply.
    fn request_dma(&mut self) -> Option<()> {
        let input = &mut self.input;
        let address = input.choose(&self.mappings).address.wrapping_add(input.next_number());
        let access = DmaAccess { address, count: input.next_len(PAGE_SIZE + 1) as u64 };
        let (command, required_access, len) = input
            .choose(&[(Command::DmaWrite, Access::WRITE, access.count), (Command::DmaRead, Access::READ, 0)]);
        let payload = input.maybe_mutate_message([access.as_bytes(), &vec![0xee; len as usize]].concat());
        self.channel.send(Header::request(0, command), [&payload, &[]], &[]).ok()?;
        if receive_message(&self.channel)?.header.error().is_none() {
            let (access, _) = parse::<DmaAccess>(&payload).unwrap();
            let permits_access = |map: &DmaMap| {
                let is_in_range =
                    map.address <= access.address && access.address + access.count <= map.address + map.size;
                is_in_range && map.flags & required_access.bits() != 0
            };
            assert!(self.mappings.iter().any(permits_access), "{command} of {access:?}");
        }
        Some(())
    }

    fn handle_requests(&mut self) -> Option<()> {
        loop {
            let request = receive_message(&self.channel)?;
            let reply = self.make_valid_reply(&request);
            if !self.mappings.is_empty() && self.input.next_bool() {
                self.request_dma()?;
            }
            let (input, valid_header) = (&mut self.input, request.header.reply());
            let header =
                if input.next_byte() > 240 { input.maybe_mutate_value(valid_header) } else { valid_header };
            let files = vec![self.bar.file().unwrap().0; input.choose(&[1, 1, 1, 0, 3])];
            self.channel.send(header, [&input.maybe_mutate_message(reply), &[]], &files).ok()?;
            // Close the connection if the header no longer matches, since the client would wait until its timeout.
            (header.id == valid_header.id && header.is_reply()).then_some(())?;
        }
    }
}

/// Calls every `Device` method, ignoring the errors of earlier calls.
fn exercise_client(path: &Path, memory: &MappedRegion) -> lanai_driver::Result<()> {
    let device: std::sync::Arc<dyn Device> = std::sync::Arc::new(Client::connect(path, "fuzzed")?);
    for (_, window) in device.map_bar(0).unwrap_or_default().mapped {
        [0, window.len() - 1].into_iter().for_each(|offset| window.span().write(offset, &1u8));
    }
    let page = |index| memory.get(index * PAGE_SIZE, PAGE_SIZE).unwrap();
    let mapped = [(1, Access::READ_WRITE), (2, Access::READ)]
        .map(|(index, access)| device.map_dma(&page(index), access));
    if let Ok(bar) = Bar::map(&device, 0) {
        for offset in [0, PAGE_SIZE, 4 * PAGE_SIZE - 8, bar.size().saturating_sub(8) & !7] {
            _ = bar.read::<u64>(offset).and(bar.write(offset, 1u32));
        }
    }
    _ = device.read_id().and(device.write(Region::Config, 4, &[6, 0]));
    _ = device.set_interrupts(InterruptKind::MsiX, 3).and(device.set_interrupts(InterruptKind::Msi, 0));
    mapped.into_iter().flatten().for_each(|address| _ = device.unmap_dma(address, PAGE_SIZE));
    device.reset()
}

pub(super) fn run(bytes: &[u8]) {
    let (directory, memory) =
        (tempfile::tempdir().unwrap(), MappedRegion::new_anonymous(4 * PAGE_SIZE).unwrap());
    let path = directory.path().join("fuzzed.sock");
    let listener = UnixListener::bind(&path).unwrap();
    let result = std::thread::scope(|scope| {
        scope.spawn(|| {
            let channel = Channel::new(listener.accept().unwrap().0, TIMEOUT);
            let bar = MappedRegion::new_shared("bar", 4 * PAGE_SIZE).unwrap();
            FuzzedServer { input: Input::new(bytes), channel, bar, mappings: Vec::new() }.handle_requests()
        });
        exercise_client(&path, &memory)
    });
    assert!(!bytes.is_empty() || result.is_ok());
    assert!(
        [0, 2, 3].iter().all(|page| memory.span().at(page * PAGE_SIZE, PAGE_SIZE).to_vec() == [0; PAGE_SIZE])
    );
}
