//! The provider's parameters, which are environment variables named `FI_LANAI_*`.

use std::env;
use std::ffi::CStr;
use std::time::Duration;

use crate::error::{Result, reject_argument};

/// Close to Linux's TCP retransmission limit, so that a rank at a breakpoint does not fail its job.
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The name and help text of each parameter, for `fi_info --env`.
pub(crate) const PARAMETERS: [(&CStr, &CStr); 2] = [
    (c"device", c"The NICs to use, separated by commas (default: the emulated NICs in LANAI_DIR)"),
    (c"peer_timeout", c"Seconds until operations with a peer that does not respond fail (default: 900)"),
];

/// Returns the names in `FI_LANAI_DEVICE`.
pub(crate) fn read_device_names() -> Vec<String> {
    let list = env::var("FI_LANAI_DEVICE").unwrap_or_default();
    list.split([',', ' ']).filter(|name| !name.is_empty()).map(String::from).collect()
}

/// Returns the value of `FI_LANAI_PEER_TIMEOUT`, or the default.
pub(crate) fn read_peer_timeout() -> Result<Duration> {
    let Some(text) = env::var_os("FI_LANAI_PEER_TIMEOUT").filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_PEER_TIMEOUT);
    };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok());
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        reject_argument(format_args!("FI_LANAI_PEER_TIMEOUT is {text:?}; expected a number of seconds"))
    })
}
