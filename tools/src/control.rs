//! Connects to the control socket of the firmware process that serves a device.

use lanai_driver::DeviceName;
use lanai_firmware::FunctionSelector;
use lanai_firmware::control::Control;

use crate::error::{CommandError, Result};

/// Returns a control connection for `device`, and the selector of its NIC or function.
pub(crate) fn connect_control(device: &DeviceName) -> Result<(Control, FunctionSelector)> {
    let location = device.resolve_emulated()?.ok_or_else(|| {
        CommandError::invalid_input(format!(
            "{device} is not a NIC of `lanai sim`; expected a name such as nic0, nic0.2 or DIR/nic0.sock"
        ))
    })?;
    Ok((
        Control::connect(&location.directory)?,
        FunctionSelector { nic: location.nic, function: location.function },
    ))
}
