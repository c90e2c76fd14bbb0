//! Checks that only one driver at a time can use a device handle.

use std::time::Duration;

use lanai_driver::myri10g::Card;
use lanai_driver::{Config, Error, Nic};
use lanai_harness::{Fault, Setup};
use lanai_userlib::{Adapter, Envelope, Filter};

const TIMEOUT: Duration = Duration::from_secs(30);

#[track_caller]
fn expect_loopback(adapter: &Adapter) {
    let port = adapter.port(1).unwrap();
    port.inject(Envelope::new(port.address(), 0), b"ping").unwrap();
    assert_eq!(port.receive_vec(Filter::ANY, TIMEOUT).unwrap().1, b"ping");
}

#[test]
fn second_driver_is_rejected_and_first_keeps_working() {
    Setup::new(1).on_each_backend(|testbed| {
        for adapter in [Adapter::new(testbed.device(0)).unwrap(), Adapter::on_host(testbed.nic(0)).unwrap()] {
            let device = adapter.device();
            assert!(matches!(Nic::open(device.clone(), &Config::default()), Err(Error::InUse { .. })));
            assert!(matches!(Card::open(device), Err(Error::InUse { .. })));
            assert!(matches!(
                Adapter::new(device.clone()),
                Err(lanai_userlib::Error::Device(Error::InUse { .. }))
            ));
            expect_loopback(&adapter);
        }
    });
}

#[test]
fn failed_adapter_releases_device_and_its_drop_leaves_next_adapter_working() {
    Setup::new(1).on_each_backend(|testbed| {
        let failed = Adapter::new(testbed.device(0)).unwrap();
        testbed.inject(0, Fault::Reboot);
        assert!(failed.query_counters().is_err());
        let next_adapter = Adapter::new(failed.device().clone()).unwrap();
        drop(failed);
        expect_loopback(&next_adapter);
    });
}
