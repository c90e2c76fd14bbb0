//! The threads that wait on behalf of the `Vip*Notify` functions and call their handlers.

use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};

use lanai_hal::lock_mutex;

use crate::abi::ReturnCode;
use crate::call::{Result, log_failure};

type Job = Box<dyn FnOnce() + Send>;

/// Runs one queue's jobs in order. The thread starts with the first job, and exits after the notifier is dropped.
#[derive(Default)]
pub(crate) struct Notifier(Mutex<Option<Sender<Job>>>);

impl Notifier {
    pub(crate) fn submit_job(&self, job: impl FnOnce() + Send + 'static) -> Result {
        let mut cached_sender = lock_mutex(&self.0);
        let sender = match &*cached_sender {
            Some(sender) => sender,
            None => {
                let (sender, jobs) = channel::<Job>();
                let thread = std::thread::Builder::new().name("vipl-notify".into());
                let run_jobs = move || jobs.into_iter().for_each(|job| job());
                thread.spawn(run_jobs).map_err(|error| log_failure(ReturnCode::Resource, error))?;
                cached_sender.insert(sender)
            }
        };
        sender.send(Box::new(job)).map_err(|_| ReturnCode::Resource)
    }
}
