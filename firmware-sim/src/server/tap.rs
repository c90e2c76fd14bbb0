//! A port of the emulated switch that is a network interface of the host.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use lanai_protocol::ethernet::MIN_FRAME;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::event_loop::ServerHandle;
use crate::frame::{Frame, MAX_BURST};
use crate::network::Uplink;

/// The maximum frame length of a TAP device.
const MAX_FRAME_LEN: usize = 1 << 16;
/// The interval at which an idle reader checks whether the emulator still exists.
const IDLE_CHECK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// The reason why a TAP device cannot be opened.
#[derive(Debug, thiserror::Error)]
pub enum TapError {
    /// The interface name is invalid.
    #[error("{0:?} cannot name an interface; use 1 to 15 letters, digits, dots, dashes or underscores")]
    Name(String),
    /// Creating this device requires `CAP_NET_ADMIN`.
    #[error("no permission to create or open {0}; first run `sudo ip tuntap add {0} mode tap user $USER`")]
    Denied(String),
    /// An interface with this name is in use, or is of another type.
    #[error("{0} is in use by another process, or is not a TAP device")]
    Taken(String),
    /// Opening or configuring `/dev/net/tun` failed.
    #[error("cannot use /dev/net/tun: {0}")]
    System(#[from] io::Error),
}

/// An open TAP device.
pub struct Tap(File);

impl Tap {
    /// Opens the TAP device `name`. If it does not exist, creates one that lasts until the result is dropped.
    ///
    /// # Errors
    ///
    /// Fails if `name` is invalid or in use, if permission is denied, or if the kernel has no TAP support.
    pub fn open(name: &str) -> Result<Tap, TapError> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if !(1..libc::IFNAMSIZ).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return Err(TapError::Name(name.into()));
        }
        let file =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
        // An `ifreq` is the name, then the flags.
        let mut request = [0u8; size_of::<libc::ifreq>()];
        request[..name.len()].copy_from_slice(name.as_bytes());
        let flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
        // SAFETY: the kernel reads and writes one `ifreq`, which is the size of the buffer.
        if unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) } == 0 {
            return Ok(Tap(file));
        }
        let error = io::Error::last_os_error();
        Err(match error.kind() {
            io::ErrorKind::PermissionDenied => TapError::Denied(name.into()),
            io::ErrorKind::ResourceBusy | io::ErrorKind::InvalidInput => TapError::Taken(name.into()),
            _ => error.into(),
        })
    }

    /// Starts a thread that forwards the host's frames to `handle`, and returns the uplink for the other direction.
    pub(super) fn into_uplink(self, handle: ServerHandle) -> io::Result<Uplink> {
        let tap = Arc::new(self);
        let reader = tap.clone();
        std::thread::Builder::new().name("tap".into()).spawn(move || {
            if let Err(error) = forward_from_host(&reader, &handle) {
                log::error!("the TAP port failed: {error}");
            }
        })?;
        let mut buffer = vec![0; MAX_FRAME_LEN];
        // The write fails while the interface is down, and the switch then counts the frame as dropped.
        Ok(Box::new(move |frame| (&tap.0).write(frame.copy_prefix(&mut buffer)).is_ok()))
    }

    /// Returns the frames that the host has sent, padded to Ethernet's minimum. Returns none after an idle interval.
    fn read_burst(&self, buffer: &mut [u8]) -> io::Result<Vec<Vec<u8>>> {
        // The result is not needed, because the non-blocking read reports the state.
        _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&IDLE_CHECK_INTERVAL));
        let mut frames = Vec::new();
        while frames.len() < MAX_BURST {
            let mut frame = match (&self.0).read(buffer) {
                Ok(len) => buffer[..len.min(buffer.len())].to_vec(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            };
            frame.resize(frame.len().max(MIN_FRAME), 0);
            frames.push(frame);
        }
        Ok(frames)
    }
}

/// Forwards frames from the host to the switch until the uplink is dropped. It waits for each burst to be
/// forwarded, so that a flood queues in the kernel instead of in this process.
fn forward_from_host(tap: &Arc<Tap>, handle: &ServerHandle) -> io::Result<()> {
    let mut buffer = vec![0; MAX_FRAME_LEN];
    while Arc::strong_count(tap) > 1 {
        let mut frames = tap.read_burst(&mut buffer)?;
        if !frames.is_empty() {
            handle.with_firmware(move |firmware, now| {
                for frame in frames.iter_mut().filter_map(|bytes| Frame::new(&mut bytes[..])) {
                    firmware.receive_from_uplink(now, frame);
                }
            });
        }
    }
    Ok(())
}
