//! Tests of a function that stops responding, as seen through kernel VFIO, which emulates the ids and the INTx-disable
//! bit.

use std::time::Duration;

use super::igb::create_device;
use crate::{Error, Time};

#[test]
fn watchdog_reports_gone_when_only_the_command_register_shows_a_removal() {
    let device = create_device(&[]);
    let mut nic = device.open_nic(1500).unwrap();
    device.state().absent_until = Time::NEVER;
    assert!(matches!(nic.wait(Duration::from_secs(5)), Err(Error::Gone { .. })));
    assert!(matches!(nic.device().read_id(), Err(Error::Gone { .. })));
}

#[test]
fn read_command_retries_when_device_is_rebooting() {
    let device = create_device(&[]);
    let nic = device.open_nic(1500).unwrap();
    let expected = nic.device().read_command().unwrap();
    device.state().absent_until = nic.runtime().now() + Duration::from_millis(99);
    assert_eq!(nic.device().read_command().unwrap(), expected);
}
