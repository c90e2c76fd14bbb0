//! A server registers heap memory, and a client writes to it by RDMA. Start `lanai sim` first.

use std::thread;
use std::time::Duration;

use lanai_userlib::{
    Adapter, Descriptor, Listener, MemoryAttributes, Queue, RemoteAddr, Result, ViAddr, ViAttributes,
};

const TIMEOUT: Duration = Duration::from_secs(5);
const REGION_LEN: usize = 64;
/// Length of a serialized [`RemoteAddr`].
const ADDRESS_LEN: usize = 12;

/// Accepts one client, sends it the address of a region, and returns the text that it writes there.
fn run_server(adapter: &Adapter, listener: &Listener) -> Result<String> {
    let attributes = MemoryAttributes { rdma_write: true, ..Default::default() };
    let region = adapter.register(vec![0; REGION_LEN], attributes)?;
    let vi = adapter.vi(ViAttributes::default())?;
    vi.post_receive(adapter.buffer(0)?, 0)?;
    listener.wait(TIMEOUT)?.accept(&vi)?;
    vi.send_copy(&region.remote().to_bytes(), None, 0)?;

    // A write with immediate data completes a receive, whose completion has the length of the write.
    let completion = vi.wait(Queue::Receive, TIMEOUT)?;
    completion.result?;
    let buffer = region.deregister();
    Ok(String::from_utf8_lossy(&buffer[..completion.len as usize]).into())
}

/// Connects to `server`, receives the address of its region, and writes `text` there.
fn run_client(adapter: &Adapter, server: &ViAddr, text: &str) -> Result<()> {
    let vi = adapter.vi(ViAttributes::default())?;
    vi.post_receive(adapter.buffer(ADDRESS_LEN)?, 0)?;
    vi.connect("client", server, TIMEOUT)?;
    let mut address_bytes = [0; ADDRESS_LEN];
    address_bytes.copy_from_slice(&vi.wait(Queue::Receive, TIMEOUT)?.into_buffer()?);

    let mut buffer = adapter.buffer(text.len())?;
    buffer.copy_from_slice(text.as_bytes());
    vi.post_send(Descriptor::write(buffer, RemoteAddr::from_bytes(address_bytes)).immediate(0))?;
    Ok(vi.wait(Queue::Send, TIMEOUT)?.result?)
}

fn main() -> Result<()> {
    let (server, client) = (Adapter::open("nic0")?, Adapter::open("nic1")?);
    let listener = server.listen("rdma-example")?;
    let server_address = listener.address();
    let server_thread = thread::spawn(move || run_server(&server, &listener));
    run_client(&client, &server_address, "written by RDMA")?;
    println!("{}", server_thread.join().expect("the server thread panicked")?);
    Ok(())
}
