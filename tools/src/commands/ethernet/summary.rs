//! Describes a frame in one line.

use std::net::{IpAddr, SocketAddr};

use etherparse::{LaxLinkExtSlice, LaxNetSlice, LaxSlicedPacket, TransportSlice};
use lanai_driver::ethernet::Header;
use lanai_driver::{Checksum, Packet};
use zerocopy::FromBytes;

use super::test_frame::Tag;

/// Returns the protocol and the IP addresses of `packet`, or `None` if it is not IP or ARP.
fn describe_network_layer(packet: &LaxSlicedPacket<'_>) -> Option<String> {
    let (source, destination, protocol): (IpAddr, IpAddr, _) = match packet.net.as_ref()? {
        LaxNetSlice::Ipv4(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into(), ip.payload().ip_number)
        }
        LaxNetSlice::Ipv6(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into(), ip.payload().ip_number)
        }
        LaxNetSlice::Arp(_) => return Some("ARP".into()),
    };
    let name = protocol.keyword_str().map_or_else(|| format!("IP protocol {}", protocol.0), String::from);
    let (source_port, destination_port) = match &packet.transport {
        Some(TransportSlice::Tcp(tcp)) => (tcp.source_port(), tcp.destination_port()),
        Some(TransportSlice::Udp(udp)) => (udp.source_port(), udp.destination_port()),
        _ => return Some(format!("{name} {source} > {destination}")),
    };
    let (source, destination) =
        (SocketAddr::new(source, source_port), SocketAddr::new(destination, destination_port));
    Some(format!("{name} {source} > {destination}"))
}

/// Returns the addresses, VLAN tags and protocol of `frame`, its sequence number if it is a test frame, and a
/// checksum error that the NIC has detected.
pub(super) fn describe_frame(frame: &Packet) -> String {
    let (Ok((header, _)), Ok(packet)) =
        (Header::ref_from_prefix(frame), LaxSlicedPacket::from_ethernet(frame))
    else {
        return "no Ethernet header".into();
    };
    let mut parts = vec![format!("{} > {}", header.source, header.destination)];
    let mut ether_type = header.ether_type.get();
    for extension in &packet.link_exts {
        if let LaxLinkExtSlice::Vlan(vlan) = extension {
            parts.push(format!("VLAN {}", vlan.vlan_identifier().value()));
            ether_type = vlan.ether_type().0;
        }
    }
    parts.push(describe_network_layer(&packet).unwrap_or_else(|| format!("type {ether_type:#06x}")));
    parts.extend(Tag::parse(frame).map(|tag| format!("sequence {}", tag.sequence())));
    parts.extend((frame.checksum() == Checksum::Bad).then(|| "bad checksum".into()));
    parts.join(", ")
}
