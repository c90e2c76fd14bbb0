//! A TCP/IP host in user space, which replies to pings and runs an echo server on port 7.
//!
//! `cargo run -p lanai-driver --features smoltcp --example tcp_echo -- nic0 10.0.0.2/24`

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use lanai_driver::smoltcp::Phy;
use lanai_driver::{Config, Nic};
use smoltcp::iface::SocketSet;
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::IpCidr;

const PORT: u16 = 7;
const MAX_CONNECTIONS: usize = 8;
const SOCKET_BUFFER_LEN: usize = 256 * 1024;

fn main() -> ExitCode {
    let Err(error) = run_server();
    eprintln!("tcp_echo: {error}");
    ExitCode::FAILURE
}

fn run_server() -> Result<std::convert::Infallible, Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [device, address] = &arguments[..] else {
        return Err("usage: tcp_echo DEVICE ADDRESS/PREFIX".into());
    };
    let address: IpCidr =
        address.parse().map_err(|()| format!("{address:?} is not an address such as 10.0.0.2/24"))?;

    let mut phy = Phy::new(Nic::open(lanai_driver::open(device)?, &Config::default())?);
    let mut interface = phy.interface(phy.now().total_micros() as u64);
    interface.update_ip_addrs(|addresses| addresses.extend([address]));
    let mut sockets = SocketSet::new(Vec::new());
    let buffer = || SocketBuffer::new(vec![0; SOCKET_BUFFER_LEN]);
    let handles = [(); MAX_CONNECTIONS].map(|()| sockets.add(Socket::new(buffer(), buffer())));
    println!("listening on {} port {PORT}", address.address());

    let mut chunk = vec![0; SOCKET_BUFFER_LEN];
    loop {
        for handle in handles {
            echo_data(sockets.get_mut(handle), &mut chunk)?;
        }
        phy.poll(&mut interface, &mut sockets, Duration::from_secs(1))?;
    }
}

fn echo_data(socket: &mut Socket<'_>, chunk: &mut [u8]) -> Result<(), Box<dyn Error>> {
    if !socket.is_open() {
        socket.listen(PORT)?;
        socket.set_nagle_enabled(false);
    }
    if socket.can_recv() && socket.can_send() {
        let free_len = socket.send_capacity() - socket.send_queue();
        let len = socket.recv_slice(&mut chunk[..free_len])?;
        socket.send_slice(&chunk[..len])?;
    }
    if socket.state() == State::CloseWait && !socket.can_recv() {
        socket.close();
    }
    Ok(())
}
