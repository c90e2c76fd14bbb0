//! The control queue (5.1.6.5).

use lanai_protocol::MacAddr;
use lanai_protocol::virtio::Features;
use lanai_protocol::virtio::control::{
    ACK_ERROR, ACK_OK, Coalescing, Command, QueueStats, RECEIVE_STATS, RSS_KEY_LEN, RSS_TABLE_LEN, RssHeader,
    RssTrailer, SEND_STATS, StatsRequest,
};
use lanai_protocol::virtio::ring::WRITE;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::chain::{Chain, MAX_REQUEST_LEN};
use super::features::check_negotiated;
use super::queue::{Role, Virtqueue};
use super::ring::{Ring, RingError, UsedChain};
use super::rules;
use super::settings::Settings;
use crate::device::DeviceContext;
use crate::fault::CommandFault;
use crate::stats::Counter;
use crate::toolkit::{Gatherer, HashTypes};
use crate::trace::TraceCategory;
use crate::violation::Rule;

const MAX_VLAN_ID: u16 = 4095;

/// The reason why a command is not acknowledged.
#[derive(Debug, thiserror::Error)]
enum CommandError {
    #[error("the device has no such command")]
    Unknown,
    #[error("the data is truncated")]
    Truncated,
    #[error("{name} is {value:#x}; expected {expected}")]
    InvalidValue { name: &'static str, value: u64, expected: &'static str },
    /// This is not an error of the driver.
    #[error("another function has the address")]
    AddressInUse,
    /// This is not an error of the driver.
    #[error("injected fault")]
    Injected,
}

fn check_value(
    is_valid: bool,
    name: &'static str,
    value: impl Into<u64>,
    expected: &'static str,
) -> Result<(), CommandError> {
    if is_valid { Ok(()) } else { Err(CommandError::InvalidValue { name, value: value.into(), expected }) }
}

/// Executes the command at the head of the control queue `queues[index]`. Returns `false` if an injected fault makes
/// the device ignore it.
pub(super) fn process_command(
    context: &DeviceContext,
    ring: &Ring<'_>,
    settings: &mut Settings,
    queues: &mut [Virtqueue],
    index: usize,
) -> Result<bool, RingError> {
    let (queue, mut chain, mut gatherer) = (&mut queues[index], Chain::default(), Gatherer::default());
    if !(queue.read_chain(context, ring, queue.position(), &mut chain)? && queue.consume(context, ring, 1)) {
        return Ok(true);
    }
    read_request(context, &chain, &mut gatherer)?;
    let Some((number, data)) = gatherer.bytes().split_first_chunk() else {
        return Err((rules::BUFFER_TOO_SHORT, format!("the request has no class and command ({chain})")));
    };
    let number = u16::from_be_bytes(*number);
    let command = Command::from_repr(number);
    let name =
        command.map_or_else(|| format!("{}.{}", number >> 8, number & 0xff), |command| command.to_string());
    context.stats().add(Counter::Commands, 1);
    let result = match (context.faults().take_command_fault(number.into()), command) {
        (Some(CommandFault::Ignore), _) => {
            context.tracer().trace(TraceCategory::Command, format_args!("{name}: ignored"));
            return Ok(false);
        }
        (Some(CommandFault::Fail), _) => Err(CommandError::Injected),
        (None, None) => Err(CommandError::Unknown),
        (None, Some(command)) => {
            check_negotiated(
                context,
                settings.features,
                command.required_feature(),
                format_args!("command {name}"),
            );
            Request { data, settings, queues }.execute(context, command)
        }
    };
    let shown_data = hex::encode(&data[..data.len().min(16)]);
    let status = result.as_ref().map_or_else(CommandError::to_string, |_| "ok".into());
    context.tracer().trace(TraceCategory::Command, format_args!("{name} {shown_data}: {status}"));
    let reply = match result {
        Ok(result) => [&[ACK_OK], &result[..]].concat(),
        Err(error) => {
            if !matches!(error, CommandError::AddressInUse | CommandError::Injected) {
                context.fail_if_strict(rules::BAD_COMMAND, format_args!("command {name}: {error}"));
            }
            context.stats().add(Counter::RefusedCommands, 1);
            vec![ACK_ERROR]
        }
    };
    let mut remainder = &reply[..];
    for buffer in chain.buffers().filter(|buffer| buffer.has_flag(WRITE)) {
        let part;
        (part, remainder) = remainder.split_at(remainder.len().min(buffer.len));
        context
            .dma()
            .write(buffer.address, part)
            .map_err(|error| (error.rule, format!("{error} ({buffer})")))?;
    }
    let written_len = (reply.len() - remainder.len()) as u32;
    queues[index].complete(ring, &[UsedChain { id: chain.id, slot_count: chain.slot_count, written_len }], 1);
    Ok(true)
}

/// Checks the layout of `chain`, and appends its readable part to `gatherer`.
fn read_request(context: &DeviceContext, chain: &Chain, gatherer: &mut Gatherer) -> Result<(), RingError> {
    if !chain.buffers().is_sorted_by_key(|buffer| buffer.has_flag(WRITE)) {
        return Err((Rule::BadFlags, format!("a readable descriptor follows a writable one ({chain})")));
    }
    if !chain.buffers().any(|buffer| buffer.has_flag(WRITE) && buffer.len > 0) {
        return Err((
            rules::BUFFER_TOO_SHORT,
            format!("no byte is writable for the acknowledgement ({chain})"),
        ));
    }
    if chain.total_len() > MAX_REQUEST_LEN {
        return Err((rules::BAD_COMMAND, format!("the command exceeds {MAX_REQUEST_LEN} bytes ({chain})")));
    }
    chain.buffers().filter(|buffer| !buffer.has_flag(WRITE)).try_for_each(|buffer| {
        gatherer
            .append(context, buffer.address, buffer.len)
            .map_err(|error| (error.rule, format!("{error} ({buffer})")))
    })
}

/// The unread data of one command, and the state that it can change. Drivers may pad the data.
struct Request<'a> {
    data: &'a [u8],
    settings: &'a mut Settings,
    queues: &'a mut [Virtqueue],
}

impl Request<'_> {
    fn take<T: FromBytes>(&mut self) -> Result<T, CommandError> {
        let value;
        (value, self.data) = T::read_from_prefix(self.data).map_err(|_| CommandError::Truncated)?;
        Ok(value)
    }

    fn take_list<T: FromBytes>(&mut self, count: usize) -> Result<Vec<T>, CommandError> {
        (0..count).map(|_| self.take()).collect()
    }

    fn take_bool(&mut self) -> Result<bool, CommandError> {
        let value: u8 = self.take()?;
        check_value(value <= 1, "the mode", value, "0 or 1").map(|()| value == 1)
    }

    fn take_mac_table(&mut self) -> Result<Vec<MacAddr>, CommandError> {
        let count: U32 = self.take()?;
        self.take_list(count.get() as usize)
    }

    /// Returns the running receive or send queue with `index`.
    fn find_data_queue(&mut self, index: u16) -> Result<&mut Virtqueue, CommandError> {
        let is_selected =
            |queue: &&mut Virtqueue| queue.index() == usize::from(index) && queue.role() != Role::Control;
        let expected = "an enabled receive or send queue";
        let error = CommandError::InvalidValue { name: "the queue index", value: index.into(), expected };
        self.queues.iter_mut().find(is_selected).ok_or(error)
    }

    fn has_queue(&self, role: Role) -> bool {
        self.queues.iter().any(|queue| queue.role() == role)
    }

    /// Executes `command`, and returns its result.
    fn execute(mut self, context: &DeviceContext, command: Command) -> Result<Vec<u8>, CommandError> {
        match command {
            Command::Promiscuous => self.settings.is_promiscuous = self.take_bool()?,
            Command::AllMulticast => self.settings.accepts_all_multicast = self.take_bool()?,
            Command::SetMacTables => {
                let tables = (self.take_mac_table()?, self.take_mac_table()?);
                (self.settings.unicast_table, self.settings.multicast_table) = tables;
            }
            Command::SetMac => {
                let mac: MacAddr = self.take()?;
                check_value(
                    !mac.is_multicast(),
                    "the first byte of the address",
                    mac.0[0],
                    "a unicast address",
                )?;
                if !context.link().claim_address(mac) {
                    return Err(CommandError::AddressInUse);
                }
                self.settings.mac = mac;
            }
            Command::AddVlan | Command::RemoveVlan => {
                let id = self.take::<U16>()?.get();
                check_value(id <= MAX_VLAN_ID, "the VLAN ID", id, "at most 0xfff")?;
                self.settings.vlans.set(id, command == Command::AddVlan);
            }
            Command::SetQueuePairs => {
                let count = self.take::<U16>()?.get();
                self.enable_send_queues(count)?;
                self.settings.steering.select_automatic(count.into());
            }
            Command::SetRss | Command::SetHash => self.set_hash(command == Command::SetRss)?,
            Command::SetOffloads => {
                let offloads = Features::from_bits_retain(self.take::<U64>()?.get());
                let is_valid = (self.settings.features & Features::GUEST_CSUM).contains(offloads);
                check_value(
                    is_valid,
                    "the set of offloads",
                    offloads.bits(),
                    "only negotiated receive offloads",
                )?;
                self.settings.verifies_checksums = !offloads.is_empty();
            }
            Command::SetSendCoalescing => {
                self.settings.send_coalescing = self.set_coalescing(|role| matches!(role, Role::Send(_)))?;
            }
            Command::SetReceiveCoalescing => {
                self.settings.receive_coalescing = self.set_coalescing(Role::is_receive)?
            }
            Command::SetQueueCoalescing => {
                let ([index, _], coalescing) = (self.take::<[U16; 2]>()?, self.take()?);
                *self.find_data_queue(index.get())?.coalescing_mut() = coalescing;
            }
            Command::GetQueueCoalescing => {
                let [index, _] = self.take::<[U16; 2]>()?;
                return Ok(self.find_data_queue(index.get())?.coalescing_mut().as_bytes().into());
            }
            Command::QueryStats => return Ok((1u64 << RECEIVE_STATS | 1 << SEND_STATS).to_le_bytes().into()),
            Command::GetStats => return self.read_stats(),
        }
        Ok(Vec::new())
    }

    fn enable_send_queues(&mut self, count: u16) -> Result<(), CommandError> {
        let is_valid = count > 0 && (0..count.into()).all(|pair| self.has_queue(Role::Send(pair)));
        check_value(is_valid, "the number of queue pairs", count, "1 up to the number of enabled pairs")?;
        self.settings.send_queue_limit = self.settings.send_queue_limit.max(count.into());
        Ok(())
    }

    fn set_hash(&mut self, is_rss: bool) -> Result<(), CommandError> {
        let RssHeader { hash_types, table_mask, unclassified_pair } = self.take()?;
        let hash_types = HashTypes::from_bits_retain(hash_types.get());
        let is_supported = HashTypes::all().contains(hash_types);
        check_value(is_supported, "the set of hash types", hash_types.bits(), "only SUPPORTED_HASH_TYPES")?;
        let table_len = if is_rss { usize::from(table_mask) + 1 } else { 1 };
        let is_valid_len = table_len.is_power_of_two() && table_len <= RSS_TABLE_LEN;
        check_value(is_valid_len, "the table's length", table_len as u64, "a power of two, at most 0x80")?;
        let table: Vec<U16> = self.take_list(table_len)?;
        let RssTrailer { send_queue_count, key_len } = self.take()?;
        check_value(usize::from(key_len) <= RSS_KEY_LEN, "the key's length", key_len, "at most 0x28")?;
        let key: Vec<u8> = self.take_list(key_len.into())?;
        if is_rss {
            for pair in table.iter().chain([&unclassified_pair]).map(|pair| pair.get()) {
                let is_enabled = self.has_queue(Role::Receive(pair.into()));
                check_value(
                    is_enabled,
                    "an entry of the table",
                    pair,
                    "the pair of an enabled receive queue",
                )?;
            }
            self.enable_send_queues(send_queue_count.get())?;
            self.settings
                .steering
                .select_rss(table.into_iter().map(usize::from).collect(), unclassified_pair.into());
        }
        self.settings.steering.set_hash(hash_types, &key);
        Ok(())
    }

    /// Applies the command's coalescing to the queues whose role `is_selected`, and returns it.
    fn set_coalescing(&mut self, is_selected: impl Fn(Role) -> bool) -> Result<Coalescing, CommandError> {
        let coalescing = self.take()?;
        for queue in self.queues.iter_mut().filter(|queue| is_selected(queue.role())) {
            *queue.coalescing_mut() = coalescing;
        }
        Ok(coalescing)
    }

    fn read_stats(&mut self) -> Result<Vec<u8>, CommandError> {
        let mut result = Vec::new();
        while !self.data.is_empty() {
            let StatsRequest { queue_index, types, .. } = self.take()?;
            let queue = self.find_data_queue(queue_index.get())?;
            let stats_type = if queue.role().is_receive() { RECEIVE_STATS } else { SEND_STATS };
            let expected = "the basic statistics of the queue's direction";
            check_value(types.get() == 1 << stats_type, "the set of statistics", types.get(), expected)?;
            let size = U16::new(size_of::<QueueStats>() as u16);
            result.extend(QueueStats { stats_type, queue_index, size, ..*queue.stats_mut() }.as_bytes());
        }
        Ok(result)
    }
}
