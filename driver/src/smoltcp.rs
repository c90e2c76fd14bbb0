//! A [`Nic`] as a device of the `smoltcp` TCP/IP stack. See `examples/tcp_echo.rs`.

use std::time::Duration;

use lanai_protocol::ethernet::HEADER_LEN;
use smoltcp::iface::{self, Interface, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::EthernetAddress;

use crate::{Error, Filter, Nic, Packet, Result};

const BURST_SIZE: usize = 32;

/// A smoltcp device that passes the NIC's DMA buffers to the stack without copying, and offloads TCP checksums.
pub struct Phy {
    nic: Nic,
    /// Received packets, newest first.
    received: Vec<Packet>,
    free_packets: Vec<Packet>,
    outgoing: Vec<Packet>,
    /// Whether outgoing frames may wait for a full burst, because [`Phy::poll`] will send the remainder.
    is_batching: bool,
    /// The first error since the last [`Phy::poll`]. The smoltcp device interface cannot return errors.
    first_error: Option<Error>,
}

impl Phy {
    /// Wraps `nic`, and enables all multicast in its filter. IPv6 neighbour discovery needs that, because the stack
    /// does not report its groups to the device. If that fails, the first [`Phy::poll`] returns the error.
    pub fn new(nic: Nic) -> Phy {
        let first_error = nic.set_filter(&Filter { all_multicast: true, ..nic.filter() }).err();
        Phy {
            nic,
            received: Vec::new(),
            free_packets: Vec::new(),
            outgoing: Vec::new(),
            is_batching: false,
            first_error,
        }
    }

    /// Returns the NIC, for access to its filter and counters.
    pub fn nic(&mut self) -> &mut Nic {
        &mut self.nic
    }

    /// Returns the time on the NIC's clock, which may be virtual.
    pub fn now(&self) -> Instant {
        Instant::from_micros((self.nic.runtime().now().as_nanos() / 1000) as i64)
    }

    /// Creates an interface with the NIC's MAC address and no IP address. `seed` determines the initial TCP sequence
    /// numbers, and should differ between runs.
    pub fn interface(&mut self, seed: u64) -> Interface {
        let (mut config, now) = (iface::Config::new(EthernetAddress(self.nic.mac().0).into()), self.now());
        config.random_seed = seed;
        Interface::new(config, self, now)
    }

    /// Waits for a frame, for the stack's next timer or for `timeout`, and then runs the stack. Unlike
    /// [`Interface::poll`], it sends in bursts.
    ///
    /// # Errors
    /// The first error that the NIC has returned since the last call.
    pub fn poll(
        &mut self,
        interface: &mut Interface,
        sockets: &mut SocketSet<'_>,
        timeout: Duration,
    ) -> Result<()> {
        let wait_time =
            interface.poll_delay(self.now(), sockets).map_or(timeout, |delay| timeout.min(delay.into()));
        if self.received.is_empty() && !wait_time.is_zero() {
            self.nic.wait(wait_time)?;
        }
        self.is_batching = true;
        interface.poll(self.now(), self, sockets);
        self.is_batching = false;
        self.flush_outgoing();
        self.first_error.take().map_or(Ok(()), Err)
    }

    fn record_error<T>(&mut self, result: Result<T>) {
        self.first_error = self.first_error.take().or(result.err());
    }

    /// Sends the outgoing packets. After an error the remaining ones are dropped.
    fn flush_outgoing(&mut self) {
        let result = self.nic.send_all(&mut self.outgoing);
        self.record_error(result);
        self.outgoing.clear();
    }

    fn max_frame_len(&self) -> usize {
        HEADER_LEN + self.nic.config().mtu
    }

    fn allocate_packet(&mut self) -> Option<Packet> {
        if self.free_packets.is_empty() {
            let len = self.max_frame_len();
            let result = self.nic.alloc_burst(&mut self.free_packets, BURST_SIZE, len);
            self.record_error(result);
        }
        self.free_packets.pop()
    }
}

/// A received frame.
pub struct RxToken(Packet);

/// A buffer in which the stack builds one frame to send.
pub struct TxToken<'a> {
    phy: &'a mut Phy,
    packet: Packet,
}

impl phy::Device for Phy {
    type RxToken<'a> = RxToken;
    type TxToken<'a> = TxToken<'a>;

    fn receive(&mut self, _: Instant) -> Option<(RxToken, TxToken<'_>)> {
        if self.received.is_empty() {
            let result = self.nic.receive(&mut self.received, BURST_SIZE);
            self.record_error(result);
            self.received.reverse();
        }
        self.received.last()?;
        let packet = self.allocate_packet()?;
        Some((RxToken(self.received.pop()?), TxToken { phy: self, packet }))
    }

    fn transmit(&mut self, _: Instant) -> Option<TxToken<'_>> {
        Some(TxToken { packet: self.allocate_packet()?, phy: self })
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = self.max_frame_len();
        capabilities.checksum.tcp = phy::Checksum::Rx;
        capabilities
    }
}

impl phy::RxToken for RxToken {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for TxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let TxToken { phy, mut packet } = self;
        if let Err(error) = packet.resize(len) {
            phy.first_error.get_or_insert(error);
            return fill(&mut vec![0; len]);
        }
        let value = fill(&mut packet);
        // This fails for protocols other than TCP and UDP, which need no offload.
        _ = packet.offload_checksum();
        phy.outgoing.push(packet);
        if !phy.is_batching || phy.outgoing.len() >= BURST_SIZE {
            phy.flush_outgoing();
        }
        value
    }
}
