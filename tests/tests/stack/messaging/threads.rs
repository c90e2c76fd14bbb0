//! Behaviour visible to other threads: the adapter lock, and the store order of an RDMA write.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use lanai_harness::FirmwareProcess;
use lanai_userlib::{Descriptor, MemoryAttributes, Queue};

use super::*;

fn assert_panics_about_batch(call: impl FnOnce()) {
    let payload = catch_unwind(AssertUnwindSafe(call)).unwrap_err();
    assert!(payload.downcast_ref::<String>().unwrap().contains("Batch"));
}

fn assert_reentry_panics(adapter: Adapter) {
    let (port, vi) = (adapter.port(1).unwrap(), adapter.vi(ViAttributes::default()).unwrap());
    let memory = Arc::new(());
    let region = adapter
        .register(Buffer::from_owner(TrackedBytes(vec![0; 8], memory.clone())), MemoryAttributes::SHARED);
    let batch = port.batch();
    assert_panics_about_batch(|| _ = vi.state());
    assert_panics_about_batch(|| drop(region));
    assert_eq!(Arc::strong_count(&memory), 2, "memory that is still registered must not be freed");

    let other_adapter = adapter.clone();
    let other_thread = adapter.runtime().spawn("other", move || other_adapter.check_device()).unwrap();
    adapter.runtime().sleep(Duration::from_millis(10));
    drop(batch);
    other_thread.join(TIMEOUT).unwrap().unwrap();
    adapter.query_counters().unwrap();
}

/// A byte buffer whose drop is observable through a reference count.
struct TrackedBytes(Vec<u8>, #[expect(dead_code)] Arc<()>);

impl AsMut<[u8]> for TrackedBytes {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[test]
fn second_call_panics_while_thread_holds_batch_and_other_threads_wait() {
    run_offloaded(|local, _| assert_reentry_panics(local));
    let firmware = FirmwareProcess::start(1).unwrap();
    assert_reentry_panics(open_adapter_on(firmware.open_device(0).unwrap(), Transport::Offload));
}

/// Counts the rounds in which the last of `words` held a later round's number than an earlier word.
fn count_reordered_rounds(words: &[AtomicU64], is_done: &AtomicBool) -> usize {
    let mut reordered_count = 0;
    while !is_done.load(Ordering::Relaxed) {
        let round = words[words.len() - 1].load(Ordering::Acquire);
        let sampled_words = [0, 1, words.len() / 2, words.len() - 2].map(|index| &words[index]);
        reordered_count += usize::from(sampled_words.iter().any(|word| word.load(Ordering::Relaxed) < round));
    }
    reordered_count
}

#[test]
#[allow(unsafe_code)]
fn rdma_write_stores_last_word_after_the_others() {
    let firmware = FirmwareProcess::start(2).unwrap();
    for (transport, is_mapped) in
        [(Transport::Offload, true), (Transport::Offload, false), (Transport::Software, false)]
    {
        let (local, remote) = (
            open_adapter_on(firmware.open_device(0).unwrap(), Transport::Offload),
            open_adapter_on(firmware.open_device(1).unwrap(), transport),
        );
        let (vi, _peer) = connect_vis(&local, &remote, ViAttributes::default());
        for word_count in [40, 1000] {
            let mut target = make_buffer(&remote, is_mapped, &vec![0; 8 * word_count]);
            let start = target.as_mut_ptr().cast::<AtomicU64>();
            assert!(start.is_aligned());
            let region = remote.register(target, MemoryAttributes::SHARED).unwrap();
            // SAFETY: the region keeps the aligned memory alive, and this test only loads from it.
            let words = unsafe { std::slice::from_raw_parts(start, word_count) };
            let is_done = AtomicBool::new(false);
            std::thread::scope(|scope| {
                let observer = scope.spawn(|| count_reordered_rounds(words, &is_done));
                let write = |round: u64| {
                    let source = make_buffer(&local, true, &round.to_ne_bytes().repeat(word_count));
                    vi.post_send(Descriptor::write(source, region.remote())).is_ok()
                };
                let posted_count = (1..=2000).take_while(|round| write(*round)).count();
                let completed_count =
                    (0..posted_count).take_while(|_| vi.wait(Queue::Send, TIMEOUT).is_ok()).count();
                is_done.store(true, Ordering::Relaxed);
                assert_eq!(
                    (completed_count, observer.join().unwrap()),
                    (2000, 0),
                    "{transport:?}, {word_count} words"
                );
            });
            wait_until(&remote, || words[word_count - 1].load(Ordering::Acquire) == 2000);
        }
    }
}
