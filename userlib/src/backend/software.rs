//! The software backend: the engine runs in this process, and uses the Ethernet frames of any NIC.

use std::time::Duration;

use lanai_driver::{BusAddr, Error, FailureCause, Nic, Packet, Result, Time};
use lanai_hal::{MappedRegion, Span};
use lanai_protocol::ethernet::HEADER_LEN;
use lanai_transport::{Engine, EngineConfig, FRAME_OVERHEAD, is_transport_frame, ring};

use super::traits::{Backend, StartedBackend};
use crate::buffer::extent::ProcessMemory;

const FRAMES_PER_BURST: usize = 32;
/// Maximum number of bursts in one direction in one poll, so that neither direction starves the other.
const MAX_BURSTS_PER_POLL: usize = 8;
/// Minimum payload length that the NIC's MTU must allow.
const MIN_PAYLOAD_LEN: usize = 64;
/// Delay before a full send ring is tried again, since the NIC may raise no interrupt when it has capacity.
const SEND_RETRY_INTERVAL: Duration = Duration::from_micros(200);

/// Holds `None` once the engine has been stopped.
struct SoftwareBackend(Option<EngineRunner>);

/// Moves frames between an engine and a NIC.
struct EngineRunner {
    nic: Nic,
    engine: Engine,
    memory: ProcessMemory,
    max_payload_len: usize,
    /// Frames that the NIC's send ring has not accepted yet.
    unsent_frames: Vec<Packet>,
    received_frames: Vec<Packet>,
    /// Buffers for frames of the maximum length.
    free_frames: Vec<Packet>,
    /// The deadline of the thread that sleeps on the interrupt. Zero if no thread sleeps.
    wakeup_time: Time,
}

/// Starts an engine on `nic`, whose sends may stall for `device_timeout`.
pub(crate) fn start_backend(mut nic: Nic, device_timeout: Duration) -> Result<StartedBackend> {
    nic.set_stall_timeout(device_timeout);
    let (mac, device, interrupt) = (nic.mac(), nic.device().clone(), nic.interrupt().clone());
    let mtu = nic.config().mtu;
    let min_mtu = MIN_PAYLOAD_LEN + FRAME_OVERHEAD - HEADER_LEN;
    if mtu < min_mtu {
        return Err(Error::invalid_argument("the MTU", mtu, format!("at least {min_mtu} for messaging")));
    }
    let max_payload_len = mtu + HEADER_LEN - FRAME_OVERHEAD;
    let rings = MappedRegion::new_anonymous(ring::SHARED_BYTES)?;
    let rings_address = BusAddr(rings.span().as_ptr().as_ptr().expose_provenance() as u64);
    // A larger window would overflow the receive ring of a peer with the same configuration.
    let initial_window = (nic.config().receive_buffers * max_payload_len / 4) as u32;
    // SAFETY: `CommandChannel` keeps `rings` mapped until it has dropped this backend, and posts only the addresses of
    // extents.
    #[allow(unsafe_code)]
    let memory = unsafe { ProcessMemory::new() };
    let runner = EngineRunner {
        nic,
        engine: Engine::new(mac, rings_address, EngineConfig { initial_window, ..EngineConfig::default() }),
        memory,
        max_payload_len,
        unsent_frames: Vec::new(),
        received_frames: Vec::new(),
        free_frames: Vec::new(),
        wakeup_time: Time::ZERO,
    };
    let backend = Box::new(SoftwareBackend(Some(runner)));
    Ok(StartedBackend { backend, device, mac, rings, interrupt, is_offloaded: false })
}

impl EngineRunner {
    /// Passes received frames to the engine, and returns whether there were any.
    fn receive_frames(&mut self) -> Result<bool> {
        let mut has_received = false;
        for _ in 0..MAX_BURSTS_PER_POLL {
            let frame_count = self.nic.receive(&mut self.received_frames, FRAMES_PER_BURST)?;
            if frame_count == 0 {
                break;
            }
            let now = self.nic.runtime().now();
            for index in 0..frame_count {
                if let Some(next_frame) = self.received_frames.get_mut(index + 1) {
                    let next_frame = Span::from(&mut next_frame[..]);
                    next_frame.cache_line_offsets().for_each(|offset| next_frame.prefetch(offset));
                }
                if is_transport_frame(&self.received_frames[index]) {
                    self.engine.handle_frame(now, self.memory, &self.received_frames[index]);
                }
            }
            self.received_frames.clear();
            has_received = true;
            if frame_count < FRAMES_PER_BURST {
                break;
            }
        }
        Ok(has_received)
    }

    /// Processes the work ring and sends as many frames as the NIC accepts. Returns whether either made progress.
    fn transmit_frames(&mut self) -> Result<bool> {
        let now = self.nic.runtime().now();
        let mut has_progressed = self.engine.process_work(now, self.memory);
        for _ in 0..MAX_BURSTS_PER_POLL {
            has_progressed |= self.build_frames(now)?;
            if self.unsent_frames.is_empty() || self.nic.send(&mut self.unsent_frames)? == 0 {
                break;
            }
            has_progressed = true;
        }
        if self.engine.take_interrupt() || self.next_poll_time() < self.wakeup_time {
            self.wakeup_time = Time::ZERO;
            self.nic.interrupt().raise();
        }
        match self.engine.error() {
            None => Ok(has_progressed),
            Some(error) => Err(Error::failed(FailureCause::Violation { report: error.to_string() })),
        }
    }

    /// Fills `unsent_frames` up to one burst, and returns whether the engine made progress.
    #[inline]
    fn build_frames(&mut self, now: Time) -> Result<bool> {
        let max_payload_len = self.max_payload_len;
        let mut has_progressed = false;
        while self.unsent_frames.len() < FRAMES_PER_BURST && self.engine.next_transmit_time() <= now {
            let max_frame_len = FRAME_OVERHEAD + max_payload_len;
            if self.free_frames.is_empty()
                && self.nic.alloc_burst(&mut self.free_frames, FRAMES_PER_BURST, max_frame_len)? == 0
            {
                break;
            }
            // The engine delivers loopback packets internally, so it can make progress without returning a packet.
            has_progressed = true;
            let Some(packet) = self.engine.poll_transmit(now, self.memory, |_| max_payload_len) else {
                break;
            };
            let Some(buffer) = self.free_frames.pop() else { break };
            if let Some(next_buffer) = self.free_frames.last_mut() {
                // The next frame is likely to be as long as this one.
                let next_frame = Span::from(&mut next_buffer[..packet.frame_len()]);
                next_frame.cache_line_offsets().for_each(|offset| next_frame.prefetch_for_write(offset));
            }
            self.unsent_frames.push(encode_frame(&packet, buffer)?);
        }
        Ok(has_progressed)
    }

    /// Returns the time by which the engine must run again, even without an interrupt.
    fn next_poll_time(&self) -> Time {
        let transmit_time = self.engine.next_transmit_time();
        let lacks_buffers = transmit_time != Time::NEVER && self.free_frames.is_empty();
        let is_blocked = !self.unsent_frames.is_empty() || lacks_buffers;
        let send_time =
            if is_blocked { self.nic.runtime().now() + SEND_RETRY_INTERVAL } else { transmit_time };
        self.engine.next_timeout().min(send_time)
    }

    /// Sends the unsent frames, and then the packets that tell the peers that this engine has stopped.
    fn send_shutdown_packets(self) -> Result<()> {
        let EngineRunner { mut nic, engine, mut unsent_frames, .. } = self;
        nic.send_all(&mut unsent_frames)?;
        for packet in engine.into_shutdown_packets() {
            unsent_frames.push(encode_frame(&packet, nic.alloc(FRAME_OVERHEAD)?)?);
            nic.send_all(&mut unsent_frames)?;
        }
        Ok(())
    }
}

fn encode_frame(packet: &lanai_transport::Packet<'_, Span<'_>>, mut buffer: Packet) -> Result<Packet> {
    buffer.resize(packet.frame_len())?;
    packet.emit(&mut buffer);
    Ok(buffer)
}

impl Backend for SoftwareBackend {
    fn ring_doorbell(&mut self) -> Result<()> {
        if let Some(runner) = &mut self.0 {
            runner.transmit_frames()?;
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<bool> {
        let Some(runner) = &mut self.0 else { return Ok(false) };
        let has_received = runner.receive_frames()?;
        Ok(runner.transmit_frames()? || has_received)
    }

    fn prepare_to_sleep(&mut self) -> Result<Time> {
        let Some(runner) = &mut self.0 else { return Ok(Time::ZERO) };
        runner.wakeup_time = Time::ZERO;
        // Arming clears a pending interrupt, so it must precede any interrupt that the engine raises.
        let is_nic_idle = runner.nic.arm()?;
        if !runner.transmit_frames()? && is_nic_idle {
            runner.wakeup_time = runner.next_poll_time();
        }
        Ok(runner.wakeup_time)
    }

    fn stop(&mut self) -> Result<()> {
        let Some(runner) = self.0.take() else { return Ok(()) };
        let device = runner.nic.device().clone();
        if let Err(error) = runner.send_shutdown_packets() {
            log::debug!("{}: cannot send shutdown packets: {error}", device.name());
        }
        Ok(())
    }
}
