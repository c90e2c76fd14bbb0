//! Reads single key presses from the terminal, and restores the terminal mode on exit or suspension.

use std::io::{self, IsTerminal};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use lanai_hal::lock_mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::getpgrp;
use rustix::termios::{
    LocalModes, OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp, tcsetattr,
};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::thread::spawn_thread;

/// Maximum delay before a job that returns to the foreground reads keys again.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The terminal's original mode, while it is in cbreak mode.
#[derive(Default)]
struct SavedMode(Option<Termios>);

impl SavedMode {
    fn enter_cbreak(&mut self) -> io::Result<()> {
        if self.0.is_none() {
            let mut mode = self.0.insert(tcgetattr(io::stdin())?).clone();
            mode.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            mode.special_codes[SpecialCodeIndex::VMIN] = 0;
            mode.special_codes[SpecialCodeIndex::VTIME] = 0;
            tcsetattr(io::stdin(), OptionalActions::Now, &mode)?;
        }
        Ok(())
    }

    fn restore(&mut self) {
        if let Some(mode) = self.0.take().filter(|_| !is_background_job()) {
            // This fails only after a hangup.
            _ = tcsetattr(io::stdin(), OptionalActions::Now, &mode);
        }
    }
}

/// Returns true in a background job, which the kernel stops if it reads the terminal or changes its mode.
fn is_background_job() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

pub(crate) struct Keyboard {
    saved_mode: Arc<Mutex<SavedMode>>,
}

impl Keyboard {
    /// Returns `None` unless standard input and output are terminals, because a pager may be reading the keys.
    pub(crate) fn open() -> io::Result<Option<Keyboard>> {
        if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
            return Ok(None);
        }
        let keyboard = Keyboard { saved_mode: Arc::default() };
        let saved_mode = keyboard.saved_mode.clone();
        let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP])?;
        spawn_thread("signals", move || {
            for signal in signals.forever() {
                // The lock keeps the main thread from changing the mode before the process exits or stops.
                let mut saved_mode = lock_mutex(&saved_mode);
                saved_mode.restore();
                _ = emulate_default_handler(signal);
            }
        })?;
        Ok(Some(keyboard))
    }

    /// Returns true as soon as the user presses `q`, and false after `timeout`.
    pub(crate) fn wait_for_quit(&self, timeout: Duration) -> io::Result<bool> {
        let start = Instant::now();
        while let Some(remaining) = timeout.checked_sub(start.elapsed()) {
            let interval = remaining.min(POLL_INTERVAL);
            if is_background_job() {
                thread::sleep(interval);
            } else if self.read_key(interval)?.is_some_and(|key| key.eq_ignore_ascii_case(&b'q')) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn read_key(&self, timeout: Duration) -> io::Result<Option<u8>> {
        lock_mutex(&self.saved_mode).enter_cbreak()?;
        let (input, mut key) = (io::stdin(), [0]);
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(Errno::INTR) => return Ok(None),
            result => result?,
        };
        // After a suspension during the poll, the terminal is in its original mode and a read could block.
        let saved_mode = lock_mutex(&self.saved_mode);
        if saved_mode.0.is_none() {
            return Ok(None);
        }
        match rustix::io::read(&input, &mut key)? {
            // After a hangup every read returns 0 bytes; `tcgetattr` then fails, which ends the command.
            0 => Ok(tcgetattr(&input).map(|_| None)?),
            _ => Ok(Some(key[0])),
        }
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        lock_mutex(&self.saved_mode).restore();
    }
}
