//! Checks that a forked child cannot affect its parent's devices. These tests are a separate binary, so that a child
//! inherits no threads or locks from other tests.

#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use lanai_driver::seam::Runtime;
use lanai_harness::Testbed;
use lanai_userlib::{
    Adapter, Descriptor, Envelope, Filter, Group, GroupOptions, MemoryAttributes, Port, Queue, ViAttributes,
};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

const TIMEOUT: Duration = Duration::from_secs(30);

fn serialize_tests() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `body` on the child's copy of `state`. The child exits with 1 if `body` panics.
fn fork_child<T>(state: T, body: impl FnOnce(T)) -> (Pid, T) {
    // SAFETY: the child ends in `_exit`, and the only other active threads belong to the library.
    match Pid::from_raw(unsafe { libc::fork() }) {
        Some(child) => (child, state),
        None => {
            let result = panic::catch_unwind(AssertUnwindSafe(|| body(state)));
            // SAFETY: `_exit` has no preconditions.
            unsafe { libc::_exit(result.is_err().into()) }
        }
    }
}

#[track_caller]
fn expect_success(child: Pid) {
    let poll_child = || Ok(waitpid(Some(child), WaitOptions::NOHANG).unwrap());
    let result = Runtime::system().poll_for("the child's exit", TIMEOUT, poll_child);
    let (_, status) = result.inspect_err(|_| kill_process(child, Signal::KILL).unwrap()).unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}

fn open_adapter(testbed: &Testbed, nic: usize, is_offloaded: bool) -> Adapter {
    if is_offloaded { Adapter::new(testbed.device(nic)) } else { Adapter::on_host(testbed.nic(nic)) }.unwrap()
}

#[track_caller]
fn expect_delivery(sender: &Port, receiver: &Port) {
    sender.inject(Envelope::new(receiver.address(), 0), b"ping").unwrap();
    assert_eq!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1, b"ping");
}

#[test]
fn drop_in_child_leaves_parent_adapter_working() {
    let _guard = serialize_tests();
    for is_offloaded in [true, false] {
        let testbed = Testbed::with_process(2);
        let [local, remote] = [0, 1].map(|nic| open_adapter(&testbed, nic, is_offloaded));
        let (port, remote_port) = (local.port(1).unwrap(), remote.port(1).unwrap());
        let queue = local.create_completion_queue();
        let vi = local.create_vi_with_queues(ViAttributes::default(), Some(&queue), None).unwrap();
        let remote_vi = remote.vi(ViAttributes::default()).unwrap();
        vi.connect_local(&remote_vi, TIMEOUT).unwrap();
        let region = local.register(local.buffer(64).unwrap(), MemoryAttributes::SHARED).unwrap();
        let group_port = local.port(2).unwrap();
        let members = [group_port.address()];
        let group = Group::create(group_port, &members, GroupOptions::default()).unwrap();
        let state = (port, vi, group, queue, region, local.listen("name").unwrap(), local);

        let (child, (port, vi, group, ..)) = fork_child(state, drop);
        expect_success(child);

        expect_delivery(&port, &remote_port);
        remote_vi.post_receive(remote.buffer(4).unwrap(), 0).unwrap();
        vi.post_send(Descriptor::send(lanai_userlib::Buffer::from(b"ping".to_vec()))).unwrap();
        assert_eq!(*remote_vi.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap(), *b"ping");
        group.barrier().unwrap();
    }
}

#[test]
fn drop_in_child_succeeds_when_adapter_was_locked_at_fork() {
    let _guard = serialize_tests();
    let testbed = Testbed::with_process(1);
    let adapter = open_adapter(&testbed, 0, true);
    let (port, locking_port) = (adapter.port(1).unwrap(), adapter.port(2).unwrap());
    let batch = locking_port.batch();
    let (child, port) = fork_child(port, drop);
    drop(batch);
    expect_success(child);
    expect_delivery(&port, &locking_port);
}

#[test]
fn drop_in_child_leaves_parent_nic_working() {
    let _guard = serialize_tests();
    let testbed = Testbed::with_process(2);
    let (child, [mut sender, mut receiver]) = fork_child([testbed.nic(0), testbed.nic(1)], drop);
    expect_success(child);
    sender.send_frame(&[0xff; 64]).unwrap();
    assert!(receiver.receive_frame(TIMEOUT).unwrap().is_some());
}

#[test]
fn call_in_child_fails_with_fork_error() {
    let _guard = serialize_tests();
    let testbed = Testbed::with_process(2);
    let state = (open_adapter(&testbed, 0, true).port(1).unwrap(), testbed.nic(1));
    let (child, _state) = fork_child(state, |(port, mut nic)| {
        // The call panics instead if the progress thread held the adapter's lock at the fork.
        let inject = AssertUnwindSafe(|| port.inject(Envelope::new(port.address(), 0), b"ping"));
        let message = match panic::catch_unwind(inject) {
            Ok(result) => result.unwrap_err().to_string(),
            Err(payload) => *payload.downcast::<String>().unwrap(),
        };
        assert!(message.contains("fork"), "{message}");
        assert!(nic.receive_frame(TIMEOUT).unwrap_err().to_string().contains("fork"));
    });
    expect_success(child);
}

#[test]
fn buffer_in_child_is_a_snapshot() {
    let _guard = serialize_tests();
    let testbed = Testbed::with_process(1);
    let adapter = open_adapter(&testbed, 0, true);
    let mut buffer = adapter.buffer(10_000).unwrap();
    buffer.fill(1);
    let (mut reader, mut writer) = io::pipe().unwrap();
    let (child, mut buffer) = fork_child(buffer, |mut buffer| {
        reader.read_exact(&mut [0]).unwrap();
        assert!(buffer.iter().all(|byte| *byte == 1));
        buffer.fill(3);
    });
    buffer.fill(2);
    writer.write_all(&[0]).unwrap();
    expect_success(child);
    assert!(buffer.iter().all(|byte| *byte == 2));
}

#[test]
fn failed_call_in_child_leaves_its_buffers_unchanged() {
    let _guard = serialize_tests();
    let testbed = Testbed::with_process(1);
    let adapter = open_adapter(&testbed, 0, true);
    let mut buffer = adapter.buffer(10_000).unwrap();
    buffer.fill(1);
    let (child, _buffer) = fork_child(buffer, |mut buffer| {
        buffer.fill(2);
        // The call panics instead if the progress thread held the adapter's lock at the fork.
        let result = panic::catch_unwind(AssertUnwindSafe(|| adapter.query_counters()));
        assert!(!matches!(result, Ok(Ok(_))));
        assert!(buffer.iter().all(|byte| *byte == 2));
    });
    expect_success(child);
}

#[test]
fn parent_exit_frees_function_while_child_is_running() {
    let _guard = serialize_tests();
    let testbed = Testbed::with_process(1);
    let (mut reader, writer) = io::pipe().unwrap();
    let (parent, _writer) = fork_child(writer, |writer| {
        drop(writer);
        let (_, adapter) = fork_child(open_adapter(&testbed, 0, true), |_adapter| _ = reader.read(&mut [0]));
        std::mem::forget(adapter);
    });
    expect_success(parent);
    testbed.wait_for("the release of the function", |status| status.functions.is_empty().then_some(()));
}
