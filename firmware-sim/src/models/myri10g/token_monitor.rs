//! Strict mode's check that a driver returns its interrupt tokens.

use std::time::Duration;

use lanai_protocol::Time;

use super::rules;
use super::sram::Token;
use crate::device::{DeviceContext, PollResult};

/// The timeout in virtual time, which is below the usual timeouts of drivers.
const VIRTUAL_TIMEOUT: Duration = Duration::from_millis(500);
/// The timeout in real time, in which a correct driver can be descheduled inside its interrupt handler.
const REAL_TIMEOUT: Duration = Duration::from_secs(5);

/// A token that the driver holds although it has handled the interrupt, while another interrupt is due.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct OverdueToken {
    pub(super) token: Token,
    /// A count of the driver's progress. The timeout restarts when it changes.
    pub(super) progress: usize,
}

pub(super) struct TokenMonitor {
    is_in_process: bool,
    overdue_since: Option<(OverdueToken, Time)>,
}

impl TokenMonitor {
    pub(super) fn new(is_in_process: bool) -> TokenMonitor {
        TokenMonitor { is_in_process, overdue_since: None }
    }

    /// Returns whether the driver runs in this process, so that it never races with an interrupt.
    pub(super) fn is_in_process(&self) -> bool {
        self.is_in_process
    }

    /// Records the currently `overdue` token of `slice`, and stops the function if it has been overdue for too long.
    pub(super) fn update(
        &mut self,
        context: &DeviceContext,
        now: Time,
        slice: usize,
        overdue: Option<OverdueToken>,
    ) -> PollResult {
        if self.overdue_since.map(|(previous, _)| previous) != overdue {
            self.overdue_since = overdue.map(|overdue| (overdue, now));
        }
        let Some((OverdueToken { token, .. }, start_time)) = self.overdue_since else {
            return PollResult::IDLE;
        };
        let timeout = if self.is_in_process { VIRTUAL_TIMEOUT } else { REAL_TIMEOUT };
        if now < start_time + timeout {
            return PollResult::Idle { until: start_time + timeout };
        }
        context.fail(
            rules::TOKEN_NOT_RETURNED,
            format_args!(
                "slice {slice}: an interrupt has waited {timeout:?} for the driver to return {token}"
            ),
        );
        PollResult::IDLE
    }
}
