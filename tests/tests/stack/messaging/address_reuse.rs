//! Checks that requests and handles for a closed adapter or port do not affect a new one with the same address.

use lanai_userlib::vi::State;
use lanai_userlib::{Envelope, Filter, MemoryAttributes, Priority, ViAddr};

use super::*;

const RENDEZVOUS_BYTES: usize = 20_000;

#[test]
fn stale_rendezvous_request_does_not_receive_data_of_reopened_port() {
    for (restarts_adapter, direct_path) in [(false, true), (true, true), (false, false), (true, false)] {
        let simulation = start_simulation(&make_cluster(direct_path));
        let mut local = open_adapter(&simulation, 0, Transport::Offload);
        let remote_port = open_adapter(&simulation, 1, Transport::Offload).port(1).unwrap();
        let start_rendezvous = |local: &Adapter, tag| {
            let port = local.port(1).unwrap();
            port.send(
                Envelope::new(remote_port.address(), tag),
                random_bytes(RENDEZVOUS_BYTES, tag).into(),
                0,
            )
            .unwrap();
            wait_until(local, || remote_port.peek(Filter::tag(tag)).is_some());
            port
        };
        drop(start_rendezvous(&local, 1));
        if restarts_adapter {
            drop(local);
            local = open_adapter(&simulation, 0, Transport::Offload);
        }
        let _reopened_port = start_rendezvous(&local, 2);
        assert!(remote_port.receive_vec(Filter::tag(1), TIMEOUT).is_err());
        assert!(
            remote_port.receive_vec(Filter::tag(2), TIMEOUT).unwrap().1 == random_bytes(RENDEZVOUS_BYTES, 2)
        );
    }
}

#[test]
fn stale_memory_handle_is_rejected_by_reopened_adapter() {
    with_and_without_direct_path(|simulation| {
        let open_target = || {
            let remote = open_adapter(simulation, 1, Transport::Offload);
            (remote.port(1).unwrap(), remote.register(vec![0; 8], MemoryAttributes::SHARED).unwrap())
        };
        let stale_address = open_target().1.remote();
        let ((remote_port, region), local_port) =
            (open_target(), open_adapter(simulation, 0, Transport::Offload).port(1).unwrap());
        local_port.put(remote_port.address(), Priority::Low, vec![1; 8].into(), stale_address, 0).unwrap();
        assert_eq!(local_port.wait(TIMEOUT).unwrap().result.unwrap_err().cause, Cause::RemoteProtection);
        assert_eq!(*region.deregister(), [0; 8]);
    });
}

#[test]
fn accepting_stale_request_does_not_connect_reopened_adapter() {
    with_and_without_direct_path(|simulation| {
        let server = open_adapter(simulation, 1, Transport::Offload);
        let listener = server.listen("server").unwrap();
        let create_client_vi =
            || open_adapter(simulation, 0, Transport::Offload).vi(ViAttributes::default()).unwrap();
        create_client_vi().connect("first", &listener.address(), Duration::from_millis(1)).unwrap_err();
        let reopened_vi = create_client_vi();
        reopened_vi.start_peer_connect("second", &ViAddr::new(server.mac(), "another"), TIMEOUT).unwrap();
        let vi = server.vi(ViAttributes::default()).unwrap();
        listener.wait(TIMEOUT).unwrap().accept(&vi).unwrap();
        wait_until(&server, || vi.state() != State::Connected);
        assert_eq!(reopened_vi.state(), State::Pending);
    });
}
