//! A proxy that makes lanai's vfio-user client behave like QEMU with unshared memory.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;

use lanai_driver::seam::Device;
use lanai_driver::vfio_user::Client;
use lanai_hal::channel::{Channel, Message};
use lanai_harness::Testbed;
use lanai_protocol::vfio_user::Command;
use lanai_test_support::frames::TIMEOUT;

#[derive(Default)]
struct DmaGate {
    queued_requests: Vec<Message>,
    is_paused: bool,
    /// Number of commands that await a reply. QEMU serves no DMA request while this is nonzero.
    awaited_reply_count: usize,
}

/// Removes the file descriptor from each `DMA_MAP`, and queues DMA requests while the client would not serve them.
pub(super) struct UnsharingProxy {
    client: Channel,
    server: Channel,
    gate: Mutex<DmaGate>,
}

fn forward(message: &Message, to: &Channel) {
    let fds: Vec<_> = message.fds.iter().map(AsFd::as_fd).collect();
    // A closed channel ends the receive loops.
    _ = to.send(message.header, [&message.payload, &[]], &fds);
}

impl UnsharingProxy {
    /// Connects to `nic` of `testbed` through a new proxy. The proxy's threads exit when the device is dropped.
    pub(super) fn connect(testbed: &Testbed, nic: usize) -> (Arc<dyn Device>, Arc<UnsharingProxy>) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("proxy.sock");
        let listener = UnixListener::bind(&path).unwrap();
        let connecting = thread::spawn(move || Client::connect(&path, "unshared").unwrap());
        let proxy = Arc::new(UnsharingProxy {
            client: Channel::new(listener.accept().unwrap().0, TIMEOUT),
            server: Channel::new(
                UnixStream::connect(testbed.folder().join(format!("nic{nic}.sock"))).unwrap(),
                TIMEOUT,
            ),
            gate: Mutex::default(),
        });
        for forward_all in [UnsharingProxy::forward_to_server, UnsharingProxy::forward_to_client] {
            let proxy = proxy.clone();
            thread::spawn(move || {
                forward_all(&proxy);
                proxy.client.close();
                proxy.server.close();
            });
        }
        (Arc::new(connecting.join().unwrap()), proxy)
    }

    /// Stops or resumes serving DMA.
    pub(super) fn set_paused(&self, is_paused: bool) {
        self.update_gate(|gate| gate.is_paused = is_paused);
    }

    /// Returns whether a DMA request of type `command` is queued.
    pub(super) fn has_queued_request(&self, command: Command) -> bool {
        self.gate
            .lock()
            .unwrap()
            .queued_requests
            .iter()
            .any(|message| message.header.command == command as u16)
    }

    fn update_gate(&self, update: impl FnOnce(&mut DmaGate)) {
        let mut gate = self.gate.lock().unwrap();
        update(&mut gate);
        if !gate.is_paused && gate.awaited_reply_count == 0 {
            gate.queued_requests.drain(..).for_each(|message| forward(&message, &self.client));
        }
    }

    fn forward_to_server(&self) {
        while let Ok(mut message) = self.client.receive() {
            if message.header.command == Command::DmaMap as u16 {
                message.fds.clear();
            }
            if !message.header.is_reply() && message.header.expects_reply() {
                self.update_gate(|gate| gate.awaited_reply_count += 1);
            }
            forward(&message, &self.server);
        }
    }

    fn forward_to_client(&self) {
        while let Ok(message) = self.server.receive() {
            if message.header.is_reply() {
                forward(&message, &self.client);
                self.update_gate(|gate| gate.awaited_reply_count -= 1);
            } else {
                self.update_gate(|gate| gate.queued_requests.push(message));
            }
        }
    }
}
