//! Tests of the `smoltcp` TCP/IP stack on lanai's NICs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use lanai_driver::smoltcp::Phy;
use lanai_driver::{Filter, MacAddr};
use lanai_harness::Testbed;
use smoltcp::iface::{Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::wire::IpCidr;

const PORT: u16 = 7;

/// A `smoltcp` interface with one TCP socket.
struct TcpNode {
    phy: Phy,
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
}

impl TcpNode {
    fn new(testbed: &Testbed, nic: usize, address: IpAddr) -> TcpNode {
        let mut phy = Phy::new(testbed.nic(nic));
        let mut interface = phy.interface(nic as u64);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 24)]));
        let mut sockets = SocketSet::new(Vec::new());
        let handle = sockets.add(Socket::new(SocketBuffer::new(vec![0; 64]), SocketBuffer::new(vec![0; 64])));
        TcpNode { phy, interface, sockets, handle }
    }

    fn socket_mut(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    fn connect(&mut self, server_address: IpAddr) {
        let socket = self.sockets.get_mut::<Socket>(self.handle);
        socket.connect(self.interface.context(), (server_address, PORT), 5000).unwrap();
    }

    fn poll(&mut self) {
        self.phy.poll(&mut self.interface, &mut self.sockets, Duration::from_millis(100)).unwrap();
    }
}

fn exchange_packets(client: &mut TcpNode, server: &mut TcpNode) {
    for _ in 0..20 {
        client.poll();
        server.poll();
    }
}

/// Connects from `client_address` to `server_address`, and checks that data arrives.
fn check_transfer([client_address, server_address]: [IpAddr; 2]) {
    let testbed = Testbed::in_process(2);
    let mut client = TcpNode::new(&testbed, 0, client_address);
    let mut server = TcpNode::new(&testbed, 1, server_address);
    server.socket_mut().listen(PORT).unwrap();
    client.connect(server_address);
    exchange_packets(&mut client, &mut server);
    client.socket_mut().send_slice(b"hello").expect("the connection was not established");
    exchange_packets(&mut client, &mut server);
    assert_eq!(server.socket_mut().peek(64).unwrap(), b"hello");
}

#[test]
fn tcp_connects_over_ipv4() {
    check_transfer([1, 2].map(|host| Ipv4Addr::new(192, 0, 2, host).into()));
}

#[test]
fn tcp_connects_over_ipv6() {
    check_transfer([1, 2].map(|host| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host).into()));
}

#[test]
fn phy_enables_all_multicast_and_keeps_other_filter_settings() {
    let testbed = Testbed::in_process(1);
    let (nic, groups) = (testbed.nic(0), vec![MacAddr([1, 0, 0x5e, 0, 0, 1])]);
    let filter = Filter { promiscuous: true, all_multicast: false, groups };
    nic.set_filter(&filter).unwrap();
    assert_eq!(Phy::new(nic).nic().filter(), Filter { all_multicast: true, ..filter });
}
