//! Checks of the kernel VFIO backend that no `lanai` subcommand can make. The `bring-up` guest runs them.
//!
//! - `vfio_probe remove-idle ADDRESS` removes the function while it is open and idle.
//! - `vfio_probe remove-waiting ADDRESS` removes it while the program waits for a frame.
//! - `vfio_probe remove-sibling ADDRESS SIBLING` removes another open function of the IOMMU group.
//! - `vfio_probe enable-msi ADDRESS COUNT` enables `COUNT` MSI vectors.

use std::process::{Child, Command};
use std::time::Duration;

use lanai_driver::seam::{InterruptKind, Runtime};
use lanai_driver::{Config, Error, Filter, Nic, Result};

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(60);

/// Removes the PCI function at `address` after `delay_seconds`. The sysfs write runs in a child process, because a
/// blocked removal would prevent this process from exiting.
fn start_removal(address: &str, delay_seconds: u32) -> Child {
    let script = format!("sleep {delay_seconds}; echo 1 >/sys/bus/pci/devices/{address}/remove");
    Command::new("sh").args(["-c", &script]).spawn().unwrap()
}

fn wait_for_removal(mut child: Child) -> Result<()> {
    let status =
        Runtime::system().poll_for("the removal", REMOVAL_TIMEOUT, || Ok(child.try_wait().unwrap()))?;
    assert!(status.success());
    Ok(())
}

#[track_caller]
fn assert_gone<T>(result: Result<T>) {
    let error = result.err();
    assert!(matches!(error, Some(Error::Gone { .. })), "expected Error::Gone, got {error:?}");
}

fn remove_while_idle(address: &str) -> Result<()> {
    let mut nic = Nic::open(lanai_driver::open(address)?, &Config::default())?;
    // Without `arm`, only the removal can leave an interrupt pending.
    nic.interrupt().wait(nic.runtime().now() + Duration::from_millis(200));
    wait_for_removal(start_removal(address, 0))?;
    assert!(nic.interrupt().take_pending(), "the file descriptor did not become readable");
    assert_gone(nic.receive(&mut Vec::new(), 1));
    assert_gone(nic.link_up());
    assert_gone(nic.send_frame(&[0xff; 64]).and_then(|()| nic.flush(REMOVAL_TIMEOUT)));
    assert_gone(nic.recover());
    assert_gone(nic.close());
    Ok(())
}

fn remove_while_waiting(address: &str) -> Result<()> {
    let mut nic = Nic::open(lanai_driver::open(address)?, &Config::default())?;
    let removal = start_removal(address, 1);
    assert_gone(nic.wait(REMOVAL_TIMEOUT));
    wait_for_removal(removal)
}

fn remove_sibling(address: &str, sibling_address: &str) -> Result<()> {
    let sibling = lanai_driver::open(sibling_address)?;
    let nic = Nic::open(lanai_driver::open(address)?, &Config::default())?;
    wait_for_removal(start_removal(sibling_address, 0))?;
    assert_gone(sibling.read_id());
    // The control queue needs DMA in both directions.
    nic.set_filter(&Filter { promiscuous: true, ..Filter::default() })?;
    nic.close()
}

fn enable_msi(address: &str, vector_count: usize) -> Result<()> {
    lanai_driver::open(address)?.set_interrupts(InterruptKind::Msi, vector_count).map(drop)
}

fn main() -> std::result::Result<(), String> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["remove-idle", address] => remove_while_idle(address),
        ["remove-waiting", address] => remove_while_waiting(address),
        ["remove-sibling", address, sibling] => remove_sibling(address, sibling),
        ["enable-msi", address, count] => enable_msi(address, count.parse().unwrap()),
        _ => return Err(format!("unknown arguments {arguments:?}")),
    }
    .map_err(|error| error.to_string())
}
