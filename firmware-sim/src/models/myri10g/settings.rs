//! The Ethernet settings, and the commands that only change them.

use lanai_protocol::MacAddr;
use lanai_protocol::myri10g::extension::Features;
use lanai_protocol::myri10g::{Command, Completion, MAX_FRAME_LEN, RECEIVE_PAD, Status};

use super::boot::FirmwareVariant;
use super::flow_control::FlowControl;
use super::sram;
use crate::device::LinkState;
use crate::toolkit::ReceiveFilter;

/// The minimum size of big buffers if a frame can span several of them.
const MIN_CHAINED_BUFFER_SIZE: usize = 4096;
/// The approximate capacity of the multicast table of Myricom's firmware.
const MAX_MULTICAST_GROUPS: usize = 1000;
/// A flag in the completion ring's size, which permits fewer slots than there are receive buffers.
const SKIP_SIZE_CHECK: u32 = 1 << 31;

/// Returns the out-of-range status unless `is_valid`.
pub(super) fn check_range(is_valid: bool) -> Result<(), Status> {
    if is_valid { Ok(()) } else { Err(Status::OUT_OF_RANGE) }
}

/// The values that commands have set since the last reset. A size is 0 until it is set.
#[derive(Default)]
pub(super) struct Settings {
    pub(super) is_up: bool,
    pub(super) extension: Option<Features>,
    pub(super) filter: ReceiveFilter,
    has_all_multicast: bool,
    pub(super) flow_control: FlowControl,
    /// The length of the longest frame, which takes effect at Up.
    pub(super) mtu: usize,
    pub(super) big_buffer_size: usize,
    pub(super) completion_slot_count: usize,
    /// The maximum length of a frame for the small ring.
    pub(super) max_small_len: usize,
    /// The number of big buffers that each frame consumes, or 0 for as many as it needs.
    pub(super) buffers_per_frame: usize,
    pub(super) has_queried_slice_limit: bool,
    pub(super) has_send_queue_per_slice: bool,
    /// The mask that reduces a hash to an index in the indirection table.
    pub(super) rss_table_mask: usize,
    /// The sum in a TSO request's checksum field excludes the length.
    pub(super) has_ndis_tso_style: bool,
    /// The RSS hash type, or 0 if RSS is disabled.
    pub(super) rss_hash_type: u32,
}

impl Settings {
    /// Clears all settings except the joined multicast groups, as the Reset command does.
    pub(super) fn reset(&mut self) {
        let multicast = std::mem::take(&mut self.filter.multicast);
        *self = Settings {
            filter: ReceiveFilter { multicast, ..ReceiveFilter::default() },
            ..Settings::default()
        };
    }

    fn fits_longest_frame(&self, buffer_size: usize) -> bool {
        buffer_size >= self.mtu + RECEIVE_PAD
    }

    /// Returns whether Up accepts the big buffer size. The firmware chains only buffers of 4 or 8 KiB, and compares
    /// the size in whole units of its send boundary.
    pub(super) fn is_big_buffer_size_usable(&self, firmware: FirmwareVariant) -> bool {
        let rounded_size = self.big_buffer_size & !(firmware.send_boundary - 1);
        self.fits_longest_frame(self.big_buffer_size) || matches!(rounded_size, 4096 | 8192)
    }

    /// Returns the number of padding bytes before a frame in its first receive buffer.
    #[inline]
    pub(super) fn receive_pad(&self) -> usize {
        let is_unpadded = self.extension.is_some_and(|features| features.contains(Features::UNPADDED));
        if is_unpadded { 0 } else { RECEIVE_PAD }
    }

    pub(super) fn set_rss(&mut self, [enable, hash_type, _]: [u32; 3]) -> Result<(), Status> {
        check_range(enable == 0 || (1..=5).contains(&hash_type))?;
        self.rss_hash_type = if enable == 0 { 0 } else { hash_type };
        Ok(())
    }

    /// Executes a `command` that only changes a setting.
    pub(super) fn apply_command(
        &mut self,
        link: &LinkState,
        firmware: FirmwareVariant,
        command: Command,
        arguments: [u32; 3],
    ) -> Result<(), Status> {
        let value = arguments[0] as usize;
        match command {
            Command::SET_COMPLETION_SIZE => {
                let ring_bytes = (arguments[0] & !SKIP_SIZE_CHECK) as usize;
                let is_checked = arguments[0] & SKIP_SIZE_CHECK == 0;
                let min_bytes =
                    if is_checked { firmware.receive_ring_bytes() } else { size_of::<Completion>() };
                check_range(ring_bytes.is_power_of_two() && ring_bytes >= min_bytes)?;
                self.completion_slot_count = ring_bytes / size_of::<Completion>();
            }
            Command::SET_BIG_SIZE => {
                check_range(self.fits_longest_frame(value) || value >= MIN_CHAINED_BUFFER_SIZE)?;
                self.big_buffer_size = value;
            }
            Command::SET_SMALL_SIZE => self.max_small_len = value,
            Command::SET_MTU => {
                check_range(value <= MAX_FRAME_LEN - RECEIVE_PAD)?;
                self.mtu = value;
            }
            Command::SET_BUFFERS_PER_FRAME => {
                check_range(matches!(value, 0 | 1 | 2 | 4 | 8))?;
                self.buffers_per_frame = value;
            }
            Command::SET_RSS_TABLE_SIZE => {
                check_range(value.count_ones() <= 1 && value <= sram::RSS_TABLE_LEN)?;
                self.rss_table_mask = value.saturating_sub(1);
            }
            Command::SET_TSO_STYLE => {
                check_range(value <= 1)?;
                self.has_ndis_tso_style = value == 1;
            }
            Command::SET_COMPLETION_FORMAT if firmware.supports_slices => check_range(value == 0)?,
            Command::PAUSE_ON | Command::PAUSE_OFF => {
                self.flow_control.set_enabled(command == Command::PAUSE_ON)
            }
            Command::NONE | Command::SET_STATISTICS_INTERVAL => {}
            _ => return self.apply_filter_command(link, command, command.mac_from_arguments(arguments)),
        }
        Ok(())
    }

    fn apply_filter_command(
        &mut self,
        link: &LinkState,
        command: Command,
        mac: MacAddr,
    ) -> Result<(), Status> {
        let groups = &mut self.filter.multicast;
        let group_index = groups.iter().position(|group| *group == mac);
        match command {
            Command::SET_MAC => {
                check_range(link.claim_address(mac))?;
                self.filter.unicast = vec![mac];
                self.filter.accepts_broadcast = true;
            }
            Command::PROMISCUOUS_ON | Command::PROMISCUOUS_OFF => {
                link.set_promiscuous(command == Command::PROMISCUOUS_ON)
            }
            Command::ALL_MULTICAST_ON | Command::ALL_MULTICAST_OFF => {
                self.has_all_multicast = command == Command::ALL_MULTICAST_ON;
            }
            Command::JOIN_GROUP if group_index.is_some() => {}
            Command::JOIN_GROUP if groups.len() == MAX_MULTICAST_GROUPS => return Err(Status::HASH_ERROR),
            Command::JOIN_GROUP => groups.push(mac),
            Command::LEAVE_GROUP => _ = groups.swap_remove(group_index.ok_or(Status::HASH_ERROR)?),
            Command::LEAVE_ALL_GROUPS => groups.clear(),
            _ => return Err(Status::UNKNOWN_COMMAND),
        }
        self.filter.accepts_all_unicast = link.is_promiscuous();
        self.filter.accepts_all_multicast = link.is_promiscuous() || self.has_all_multicast;
        Ok(())
    }
}
