//! The driver's side of lanai's firmware extension: the wake-up doorbell and the failure report.

use std::ffi::CStr;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use lanai_hal::{Device, MappedRegion};
use lanai_protocol::myri10g::extension::{self, Features, StatusArea};
use lanai_protocol::myri10g::{Command, doorbell};
use lanai_protocol::pci::Region;

use super::card::Card;
use crate::{Error, FailureCause, Result};

/// A handle on the enabled extension, which is valid until the next reset command.
#[derive(Clone)]
pub struct Extension {
    device: Arc<dyn Device>,
    status: MappedRegion,
}

impl Card {
    /// Enables the extension with `features`. Returns `None` if the NIC does not announce it, or has another version.
    ///
    /// # Errors
    /// Those of [`Card::command`] and [`Card::aligned_region`].
    pub fn enable_extension(&self, features: Features) -> Result<Option<Extension>> {
        if self.eeprom_strings().get(extension::EEPROM_KEY).is_none()
            || self.try_command(Command::EXTEND, [features.bits(), 0, 0])? != Ok(extension::MAGIC)
        {
            return Ok(None);
        }
        let status = self.aligned_region(self.ask(Command::STATUS_OFFSET, 0)?, size_of::<StatusArea>())?;
        Ok(Some(Extension { device: self.device().clone(), status }))
    }

    /// Returns the mapping of `len` bytes of BAR0 at `offset`, which the firmware supplied.
    ///
    /// # Errors
    /// [`Error::DeviceProtocol`] if `offset` is not a multiple of 4, or the range is not mapped.
    pub fn aligned_region(&self, offset: usize, len: usize) -> Result<MappedRegion> {
        if !offset.is_multiple_of(4) {
            return Err(Error::device_protocol(
                "an SRAM offset",
                format_args!("{offset:#x}"),
                "a multiple of 4",
            ));
        }
        self.bar().mapped_region(offset, len)
    }
}

impl Extension {
    /// Rings the doorbell if the firmware has stopped polling. Call it once after each burst of published work. It
    /// makes a system call only if it rings.
    ///
    /// # Errors
    /// Those of [`Device::write_posted`].
    #[inline]
    pub fn wake_firmware(&self) -> Result<()> {
        if doorbell::take_wakeup_request(self.status_word(offset_of!(StatusArea, need_wakeup))) {
            self.ring_doorbell()
        } else {
            Ok(())
        }
    }

    #[cold]
    fn ring_doorbell(&self) -> Result<()> {
        self.device.write_posted(Region::Bar(0), extension::WAKEUP_DOORBELL, &[0; 4])
    }

    /// Checks that the firmware has not stopped this function.
    ///
    /// # Errors
    /// [`Error::Failed`] with the firmware's report, or [`Error::Gone`].
    #[inline]
    pub fn check_failure(&self) -> Result<()> {
        if self.status_word(offset_of!(StatusArea, failed)).load(Ordering::Acquire) == 0 {
            Ok(())
        } else {
            Err(self.read_failure())
        }
    }

    #[cold]
    fn read_failure(&self) -> Error {
        // A removed NIC reads as all ones, so its `failed` word is set too.
        if let Err(error) = self.device.read_id() {
            return error;
        }
        let text = self.status.span().slice_from(offset_of!(StatusArea, reason)).to_vec();
        Error::failed(FailureCause::Violation {
            report: CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into(),
        })
    }

    #[inline]
    fn status_word(&self, offset: usize) -> &AtomicU32 {
        self.status.span().atomic(offset)
    }
}
