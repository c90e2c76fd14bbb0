//! The list of benchmarks.

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Benchmark {
    /// Ethernet frames per second from one NIC to another
    EthRate,
    /// One-way latency of an Ethernet frame
    EthLatency,
    /// CPU time and memory of --nics idle NICs, for firmware and driver together
    Idle,
    /// Wall-clock time to simulate one message between each pair of --nics nodes on the timed network
    AllToAll,
    /// Messages per second in a reliable stream
    MsgRate,
    /// One-way latency of a message
    MsgLatency,
    /// Bytes per second in a reliable stream
    MsgBandwidth,
    /// Bytes per second of RDMA writes
    RdmaWrite,
    /// Bytes per second of RDMA reads
    RdmaRead,
    /// Half the round-trip time of an RDMA read
    RdmaLatency,
    /// msg-rate through VIPL, with one call for each descriptor
    ViplRate,
    /// msg-latency through VIPL
    ViplLatency,
    /// msg-bandwidth through VIPL
    ViplBandwidth,
    /// msg-rate through the libfabric provider, with one call for each tagged message
    FabricRate,
    /// msg-latency through the libfabric provider
    FabricLatency,
    /// msg-bandwidth through the libfabric provider, which always uses heap memory
    FabricBandwidth,
    /// Time per packet of the transmit scheduler, with 10 and with 10,000 flows
    Scheduler,
    /// Latency of an all-reduce (sum of doubles) between two processes
    AllReduce,
    /// Latency baseline: transfer time of one cache line between two threads
    CacheLine,
    /// Bandwidth baseline: memory copy rate of one thread
    Copy,
}
