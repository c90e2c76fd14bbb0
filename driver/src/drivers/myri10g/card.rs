//! Firmware loading and commands, through the NIC's mailboxes.

use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lanai_hal::image_file::{DEFAULT_FIRMWARE_DIRECTORY, find_image};
use lanai_hal::{Bar, Device, DmaMemory, DriverClaim, Lock, PAGE_SIZE, lock_mutex};
use lanai_protocol::myri10g::{
    self, BootRequest, Command, CommandRequest, EepromStrings, FirmwareHeader, ImageError,
    SAFE_SEND_BOUNDARY, Status, bar0,
};
use lanai_protocol::{BusAddr, MacAddr};
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::drivers::express::ExpressSetting;
use crate::{Error, Result, ValidationError};

/// The longest timeout that any public driver applies to a mailbox request.
const MAILBOX_TIMEOUT: Duration = Duration::from_secs(2);

// Offsets in the scratch DMA memory: a reply's value and status, the target of keep-alive reads, and a page for the DMA
// test.
const REPLY_VALUE_OFFSET: usize = 0;
const REPLY_STATUS_OFFSET: usize = 4;
const KEEP_ALIVE_OFFSET: usize = 64;
const TEST_PAGE_OFFSET: usize = PAGE_SIZE;

#[derive(Debug, thiserror::Error)]
#[error(
    "{source}; install the image {image_name} in the firmware directory (Debian's package is firmware-myricom)"
)]
struct UnsupportedFirmware {
    source: ImageError,
    image_name: &'static str,
}

/// The result of the NIC's DMA test, in megabytes per second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DmaRates {
    /// The rate from the host to the NIC.
    pub read: f64,
    /// The rate from the NIC to the host.
    pub write: f64,
    /// The total rate of concurrent transfers in both directions.
    pub both: f64,
}

/// A Myri-10G with running firmware that accepts commands. Dropping it stops the NIC and its DMA.
pub struct Card {
    device: Arc<dyn Device>,
    bar: Bar,
    eeprom_strings: EepromStrings,
    mac: MacAddr,
    /// DMA memory for replies, which is locked for the duration of a request.
    scratch: Lock<DmaMemory>,
    /// `None` once the NIC has been stopped.
    claim: Mutex<Option<DriverClaim>>,
}

impl Card {
    /// Opens `device` and uses (*adopts*) the firmware that is already running. If that version is unsupported, loads
    /// the image from `/lib/firmware`.
    ///
    /// # Errors
    ///
    /// As [`Card::open_with`].
    pub fn open(device: &Arc<dyn Device>) -> Result<Card> {
        let (card, name) = (Card::attach(device)?, image_name(false));
        let needs_image = card.read_header()?.check_supported().is_err();
        let image = needs_image.then(|| find_image(Path::new(DEFAULT_FIRMWARE_DIRECTORY), name)).flatten();
        card.start_firmware(image.as_deref(), name)
    }

    /// Loads the image for one slice or for several from `directory`, which is searched as Linux searches
    /// `/lib/firmware`. Adopts the running firmware if there is no usable image.
    ///
    /// # Errors
    ///
    /// As [`Card::open_with`].
    pub fn open_from(device: &Arc<dyn Device>, directory: &Path, has_multiple_slices: bool) -> Result<Card> {
        let name = image_name(has_multiple_slices);
        Card::attach(device)?.start_firmware(find_image(directory, name).as_deref(), name)
    }

    /// Loads and starts `image`, or adopts the running firmware if `image` is `None`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `image` is not Ethernet firmware 1.4.37 or later. [`Error::Unsupported`] if the
    /// firmware to adopt is unsupported, or `device` is not a Myri-10G. [`Error::InUse`] if `device` has a driver
    /// already. Other errors come from the device.
    pub fn open_with(device: &Arc<dyn Device>, image: Option<&[u8]>) -> Result<Card> {
        Card::attach(device)?.start_firmware(image, image_name(false))
    }

    /// Claims the device, maps BAR0 and enables DMA.
    fn attach(device: &Arc<dyn Device>) -> Result<Card> {
        let id = device.read_id()?;
        if !myri10g::IDS.contains(&id) {
            return Err(Error::unsupported("the PCI id", id, "that of a Myri-10G"));
        }
        let claim = Mutex::new(Some(DriverClaim::acquire(device)?));
        // The previous driver may have left DMA running.
        device.set_bus_master(false)?;
        let bar = Bar::map(device, 0)?;
        let offset = Card::read_running_header(&bar)?.strings_offset.get() as usize;
        let eeprom_strings = EepromStrings::parse(&read_sram::<[u8; bar0::STRINGS_LEN]>(&bar, offset)?);
        let mac = eeprom_strings.mac().ok_or_else(|| {
            Error::DeviceProtocol(ValidationError::Missing { name: "the MAC address in the EEPROM" })
        })?;
        let scratch = Lock::new(device.runtime(), DmaMemory::new(device, 2 * PAGE_SIZE)?);
        let card = Card { device: device.clone(), bar, eeprom_strings, mac, scratch, claim };
        ExpressSetting::MAX_READ_REQUEST_4096.apply(&**device)?;
        device.set_bus_master(true)?;
        Ok(card)
    }

    /// Loads and starts `image`, or adopts the running firmware. The error for unsupported firmware recommends the file
    /// `image_name`.
    fn start_firmware(self, image: Option<&[u8]>, image_name: &'static str) -> Result<Card> {
        if let Some(image) = image {
            self.load_image(image)?;
        }
        let header = self.read_header()?;
        header.check_supported().map_err(|error| {
            Error::Unsupported(ValidationError::Source(
                UnsupportedFirmware { source: error, image_name }.into(),
            ))
        })?;
        if image.is_none() {
            log::info!("{}: adopting the running firmware {}", self.device.name(), header.version());
        }
        self.set_keep_alive(true)?;
        Ok(self)
    }

    /// Reads the header of the running firmware from `bar`, which is BAR0. This does not affect a driver that is using
    /// the NIC.
    ///
    /// # Errors
    /// [`Error::DeviceProtocol`] if the header pointer is invalid, and those of [`Bar::read_all`].
    pub fn read_running_header(bar: &Bar) -> Result<FirmwareHeader> {
        match read_sram::<U32>(bar, bar0::HEADER_POINTER)?.get() as usize {
            offset if offset < bar0::STAGING && offset.is_multiple_of(4) => read_sram(bar, offset),
            offset => Err(Error::device_protocol(
                "the firmware header offset",
                format_args!("{offset:#x}"),
                "a multiple of 4 below the staging area",
            )),
        }
    }

    fn load_image(&self, image: &[u8]) -> Result<()> {
        /// A read after each chunk flushes the posted writes.
        const WORDS_PER_CHUNK: usize = 256 / size_of::<u32>();
        FirmwareHeader::from_image(image)
            .and_then(|header| header.check_supported())
            .map_err(Error::invalid_input)?;
        let mut words = vec![0u32; image.len().div_ceil(4)];
        words.as_mut_bytes()[..image.len()].copy_from_slice(image);
        for (index, chunk) in words.chunks(WORDS_PER_CHUNK).enumerate() {
            self.bar.write_all(bar0::STAGING + index * WORDS_PER_CHUNK * 4, chunk)?;
            self.bar.read::<u32>(0)?;
        }
        let mut staged = vec![0u32; words.len()];
        self.bar.read_all(bar0::STAGING, &mut staged)?;
        if let Some(index) = staged.iter().zip(&words).position(|(actual, expected)| actual != expected) {
            let (actual, expected) = (u32::from_be(staged[index]), u32::from_be(words[index]));
            let expected = format_args!("{expected:#x}, as written at image offset {:#x}", 4 * index);
            return Err(Error::device_protocol(
                "a word of the staged firmware",
                format_args!("{actual:#x}"),
                expected,
            ));
        }
        let skip = BootRequest::IMAGE_SKIP;
        let arguments = [bar0::STAGING + skip, image.len() - skip, skip, 0].map(|word| word as u32);
        self.send_boot_request("the firmware handoff", bar0::HANDOFF, |_| arguments)
    }

    fn set_keep_alive(&self, is_enabled: bool) -> Result<()> {
        self.send_boot_request("the keep-alive request", bar0::KEEP_ALIVE, |scratch| {
            let target = scratch + KEEP_ALIVE_OFFSET;
            [target.high(), target.low(), is_enabled.into(), 0]
        })
    }

    fn send_boot_request(
        &self,
        operation: &str,
        mailbox: usize,
        arguments: impl FnOnce(BusAddr) -> [u32; 4],
    ) -> Result<()> {
        let scratch = self.scratch.lock();
        let request = BootRequest::new(scratch.address() + REPLY_STATUS_OFFSET, arguments(scratch.address()));
        self.execute_mailbox_request(&scratch, operation, mailbox, transmute!(request), 0).map(drop)
    }

    /// Writes `request` to `mailbox`, waits until the NIC overwrites `pending_status` in the status word, and returns
    /// the new status.
    fn execute_mailbox_request(
        &self,
        scratch: &DmaMemory,
        operation: impl fmt::Display,
        mailbox: usize,
        request: [u64; 8],
        pending_status: u32,
    ) -> Result<u32> {
        let status = scratch.span().atomic::<AtomicU32>(REPLY_STATUS_OFFSET);
        status.store(pending_status.to_be(), Ordering::Relaxed);
        self.bar.write_all(mailbox, &request)?;
        let reply = self.device.runtime().poll_for(operation, MAILBOX_TIMEOUT, || {
            let reply = u32::from_be(status.load(Ordering::Acquire));
            if reply == pending_status { self.device.check_present().map(|()| None) } else { Ok(Some(reply)) }
        });
        self.bar.barrier().order_loads();
        // A removal is visible only in configuration space.
        reply.map_err(|error| self.device.read_id().err().unwrap_or(error))
    }

    /// Runs `command`, and returns its result or its error status. The result of a command that has none is 0.
    ///
    /// # Errors
    /// [`Error::Timeout`] if the firmware does not reply within 2 s, or [`Error::Gone`].
    pub fn try_command(
        &self,
        command: Command,
        arguments: [u32; 3],
    ) -> Result<std::result::Result<u32, Status>> {
        let scratch = self.scratch.lock();
        let request = CommandRequest::new(command, arguments, scratch.address() + REPLY_VALUE_OFFSET);
        // The firmware writes this word only for a command that has a value.
        scratch.span().write(REPLY_VALUE_OFFSET, &0u32);
        let operation = format_args!("command {command}");
        let request = transmute!(request);
        let status =
            self.execute_mailbox_request(&scratch, operation, bar0::COMMAND, request, Status::PENDING.0)?;
        Ok(match Status(status) {
            Status::OK => Ok(scratch.span().read::<U32>(REPLY_VALUE_OFFSET).get()),
            status => Err(status),
        })
    }

    /// Runs `command`, and returns its result.
    ///
    /// # Errors
    /// [`Error::Refused`] for an error status, and those of [`Card::try_command`].
    pub fn command(&self, command: Command, arguments: [u32; 3]) -> Result<u32> {
        self.try_command(command, arguments)?.map_err(|status| rejection_error(command, status))
    }

    /// Runs [`Command::RESET`], and repeats it while the firmware is busy with a DMA read.
    ///
    /// # Errors
    ///
    /// [`Error::Timeout`] if the firmware stays busy or does not reply, and [`Error::Refused`] for another status.
    pub fn reset(&self) -> Result<()> {
        let command = Command::RESET;
        self.device.runtime().poll_for(format_args!("command {command}"), MAILBOX_TIMEOUT, || {
            match self.try_command(command, [0; 3])? {
                Ok(_) => Ok(Some(())),
                Err(Status::BUSY) => Ok(None),
                Err(status) => Err(rejection_error(command, status)),
            }
        })
    }

    /// Runs `command` with one `argument`, and returns its result as an offset or size.
    ///
    /// # Errors
    /// As [`Card::command`].
    pub fn ask(&self, command: Command, argument: usize) -> Result<usize> {
        Ok(self.command(command, [argument as u32, 0, 0])? as usize)
    }

    /// Runs `command` with the arguments `address` and `word`, and returns its result.
    ///
    /// # Errors
    /// As [`Card::command`].
    pub fn tell(&self, command: Command, address: BusAddr, word: u32) -> Result<u32> {
        self.command(command, [address.low(), address.high(), word])
    }

    /// Runs the firmware's DMA test in each direction and in both.
    ///
    /// # Errors
    /// [`Error::DeviceProtocol`] if the firmware reports a duration of 0, and those of [`Card::command`].
    pub fn test_dma(&self) -> Result<DmaRates> {
        let page = self.scratch.lock().address() + TEST_PAGE_OFFSET;
        let len = SAFE_SEND_BOUNDARY as u32;
        let measure_rate = |lengths: u32, direction_count: f64| {
            let result = self.tell(Command::DMA_TEST, page, lengths)?;
            let (transfer_count, half_microseconds) = (result >> 16, result & 0xffff);
            if half_microseconds == 0 {
                return Err(Error::device_protocol("the duration of the DMA test", 0, "at least 0.5 µs"));
            }
            Ok(direction_count * f64::from(transfer_count * len * 2) / f64::from(half_microseconds))
        };
        Ok(DmaRates {
            read: measure_rate(len << 16, 1.0)?,
            write: measure_rate(len, 1.0)?,
            both: measure_rate(len << 16 | len, 2.0)?,
        })
    }

    /// Returns the PCI function.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Returns BAR0.
    pub fn bar(&self) -> &Bar {
        &self.bar
    }

    /// Reads the header of the running firmware.
    ///
    /// # Errors
    /// As [`Card::read_running_header`].
    pub fn read_header(&self) -> Result<FirmwareHeader> {
        Card::read_running_header(&self.bar)
    }

    /// Returns the EEPROM strings.
    pub fn eeprom_strings(&self) -> &EepromStrings {
        &self.eeprom_strings
    }

    /// Returns the factory MAC address.
    pub fn mac(&self) -> MacAddr {
        self.mac
    }

    /// Stops traffic and DMA, so that memory can be unmapped. Commands fail afterwards. Even after an error, another
    /// driver may open the device, and dropping this value no longer accesses it.
    ///
    /// # Errors
    /// The first error of the reset, the keep-alive request or the write that disables bus mastering.
    pub fn stop(&self) -> Result<()> {
        let Some(_claim) = lock_mutex(&self.claim).take() else { return Ok(()) };
        if self.device.read_command()? & lanai_protocol::pci::BUS_MASTER == 0 {
            return Ok(());
        }
        // Each step runs even if the one before it failed.
        let reset_result = self.reset().and(self.set_keep_alive(false));
        self.device.set_bus_master(false).and(reset_result)
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            log::debug!("{}: {error}", self.device.name());
        }
    }
}

/// Returns the file name of the image for one slice or for several. Both images work with unaligned PCIe completions.
fn image_name(has_multiple_slices: bool) -> &'static str {
    if has_multiple_slices { "myri10ge_rss_ethp_z8e.dat" } else { "myri10ge_ethp_z8e.dat" }
}

fn rejection_error(command: Command, status: Status) -> Error {
    Error::refused(format_args!("command {command}"), status)
}

/// Reads a `T` at `offset` in SRAM, with 32-bit accesses.
fn read_sram<T: FromBytes + IntoBytes + Immutable>(bar: &Bar, offset: usize) -> Result<T> {
    let mut words = vec![0u32; size_of::<T>() / 4];
    bar.read_all(offset, &mut words)?;
    let mut value = T::new_zeroed();
    value.as_mut_bytes().copy_from_slice(words.as_bytes());
    Ok(value)
}
