//! A vfio-user server on a thread of the current process, for custom device models.

use std::path::Path;
use std::thread::{self, JoinHandle};

use lanai_firmware::server::{Server, ServerError, ServerHandle};
use lanai_firmware::{Firmware, Status};
use tempfile::TempDir;

pub(crate) struct FirmwareThread {
    handle: ServerHandle,
    thread: Option<JoinHandle<Status>>,
    socket_directory: TempDir,
}

impl FirmwareThread {
    pub(crate) fn start(firmware: Firmware) -> Result<FirmwareThread, ServerError> {
        let socket_directory = tempfile::Builder::new().prefix("lanai-").tempdir()?;
        let server = Server::bind(firmware, socket_directory.path())?;
        let handle = server.handle();
        let thread = thread::Builder::new().name("firmware".into()).spawn(|| server.run())?;
        Ok(FirmwareThread { handle, thread: Some(thread), socket_directory })
    }

    pub(crate) fn socket_directory(&self) -> &Path {
        self.socket_directory.path()
    }
}

impl Drop for FirmwareThread {
    fn drop(&mut self) {
        self.handle.stop();
        // A panic in the model has already been printed, and its clients have seen `Error::Gone`.
        _ = self.thread.take().map(JoinHandle::join);
    }
}
