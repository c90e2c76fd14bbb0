//! A server lends out ordinary memory, and a client writes into it. Start `lanai sim` first.

use std::thread;
use std::time::Duration;

use lanai_userlib::{
    Adapter, Descriptor, Listener, MemoryAttributes, Queue, RemoteAddr, Result, ViAddr, ViAttributes,
};

const PATIENCE: Duration = Duration::from_secs(5);

fn serve(adapter: &Adapter, listener: &Listener) -> Result<String> {
    let region =
        adapter.register(vec![0; 64], MemoryAttributes { rdma_write: true, ..Default::default() })?;
    let vi = adapter.vi(ViAttributes::default())?;
    vi.post_receive(adapter.buffer(0)?, 0)?;
    listener.wait(PATIENCE)?.accept(&vi)?;
    vi.send_copy(&region.remote().to_bytes(), None, 0)?;

    // A write with immediate data completes a receive, which tells the server how much came.
    let written = vi.wait(Queue::Receive, PATIENCE)?;
    written.result?;
    Ok(String::from_utf8_lossy(&region.deregister()[..written.len as usize]).into())
}

fn write_to(adapter: &Adapter, server: &ViAddr, text: &str) -> Result<()> {
    let vi = adapter.vi(ViAttributes::default())?;
    vi.post_receive(adapter.buffer(12)?, 0)?;
    vi.connect("client", server, PATIENCE)?;
    let mut target = [0; 12];
    target.copy_from_slice(&vi.wait(Queue::Receive, PATIENCE)?.into_buffer()?);

    let mut buffer = adapter.buffer(text.len())?;
    buffer.copy_from_slice(text.as_bytes());
    vi.post_send(Descriptor::write(buffer, RemoteAddr::from_bytes(target)).immediate(0))?;
    Ok(vi.wait(Queue::Send, PATIENCE)?.result?)
}

/// Runs both ends.
pub fn main() -> Result<()> {
    let (server, client) = (Adapter::open("nic0")?, Adapter::open("nic1")?);
    let listener = server.listen("notice board")?;
    let address = listener.address();
    let serving = thread::spawn(move || serve(&server, &listener));
    write_to(&client, &address, "written from afar")?;
    println!("{}", serving.join().expect("the server does not panic")?);
    Ok(())
}
