//! The register tables of both chips. The search is linear, so the registers of the data path come first.
//!
//! A register is *stored* if it tunes something that has no effect in an emulator, such as flow control, buffer
//! thresholds or LEDs. It is *unmodelled* if it controls a feature that the models lack.

use lanai_protocol::intel::{self, i82576, i82599};

use crate::device::Register;

const fn register(name: &'static str, offset: usize) -> Register {
    Register::new(name, offset)
}

const fn table(name: &'static str, offset: usize, count: usize) -> Register {
    Register::new(name, offset).array(count, 4)
}

const fn counter(name: &'static str, offset: usize) -> Register {
    Register::new(name, offset).clear_on_read()
}

/// Expands to a table with the `rows`, the `counters`, the registers of both chips, and for each range of queues the
/// registers of their blocks.
macro_rules! register_table {
    (
        rows: [$($row:expr,)*],
        receive_queues: [$($rx:expr),*], srrctl: $srrctl:expr, dca_rxctrl: $dca_rxctrl:expr,
        send_queues: [$($tx:expr),*], dca_txctrl: $dca_txctrl:expr,
        counters: [$($name:ident = $offset:literal),* $(,)?],
    ) => {&[
        $($row,)*
        $(
            $rx.register("RDT", intel::QUEUE_TAIL),
            $rx.register("RDH", intel::QUEUE_HEAD),
            $rx.register("RDBAL", intel::QUEUE_BASE_LOW),
            $rx.register("RDBAH", intel::QUEUE_BASE_HIGH),
            $rx.register("RDLEN", intel::QUEUE_BYTES),
            $rx.register("RXDCTL", intel::QUEUE_CONTROL),
            $rx.register("SRRCTL", $srrctl.0).reset_to($srrctl.1),
            $rx.register("DCA_RXCTRL", $dca_rxctrl),
        )*
        $(
            $tx.register("TDT", intel::QUEUE_TAIL),
            $tx.register("TDH", intel::QUEUE_HEAD),
            $tx.register("TDBAL", intel::QUEUE_BASE_LOW),
            $tx.register("TDBAH", intel::QUEUE_BASE_HIGH),
            $tx.register("TDLEN", intel::QUEUE_BYTES),
            $tx.register("TXDCTL", intel::QUEUE_CONTROL),
            $tx.register("TDWBAL", 0x38),
            $tx.register("TDWBAH", 0x3c),
            $tx.register("DCA_TXCTRL", $dca_txctrl),
        )*
        register("CTRL", intel::CTRL),
        register("CTRL_EXT", intel::CTRL_EXT),
        register("RFCTL", intel::RFCTL),
        table("MTA", intel::MTA, intel::MTA_WORDS),
        register("RAL", intel::RAL).array(16, 8),
        register("RAH", intel::RAH).array(16, 8),
        register("MRQC", intel::MRQC),
        table("RETA", intel::RETA, 32),
        table("RSSRK", intel::RSSRK, 10),
        register("WUC", 0x5800),
        register("WUFC", 0x5808).unmodelled(),
        register("WUS", 0x5810).write_one_to_clear(),
        register("MANC", 0x5820),
        $(counter(stringify!($name), $offset),)*
        counter("CRCERRS", 0x4000), counter("RLEC", 0x4040), counter("PRC64", 0x405c), counter("PRC127", 0x4060),
        counter("PRC255", 0x4064), counter("PRC511", 0x4068), counter("PRC1023", 0x406c), counter("PRC1522", 0x4070),
        counter("GPRC", 0x4074), counter("BPRC", 0x4078), counter("MPRC", 0x407c), counter("GPTC", 0x4080),
        counter("GORCL", 0x4088), counter("GORCH", 0x408c), counter("GOTCL", 0x4090), counter("GOTCH", 0x4094),
        counter("RUC", 0x40a4), counter("RFC", 0x40a8), counter("ROC", 0x40ac), counter("RJC", 0x40b0),
        counter("MNGPRC", 0x40b4), counter("MNGPDC", 0x40b8), counter("TORL", 0x40c0), counter("TORH", 0x40c4),
        counter("TPR", 0x40d0), counter("TPT", 0x40d4), counter("PTC64", 0x40d8), counter("PTC127", 0x40dc),
        counter("PTC255", 0x40e0), counter("PTC511", 0x40e4), counter("PTC1023", 0x40e8), counter("PTC1522", 0x40ec),
        counter("MPTC", 0x40f0), counter("BPTC", 0x40f4),
    ]};
}

/// The register blocks of consecutive queues.
struct Queues {
    offset: usize,
    stride: usize,
    indices: std::ops::Range<usize>,
}

const fn queues(offset: usize, stride: usize, indices: std::ops::Range<usize>) -> Queues {
    Queues { offset, stride, indices }
}

impl Queues {
    const fn register(&self, name: &'static str, offset_in_block: usize) -> Register {
        Register::new(name, self.offset + offset_in_block)
            .array(self.indices.end - self.indices.start, self.stride)
            .first_index(self.indices.start)
    }
}

/// The 82599's registers.
pub(crate) const I82599_REGISTERS: &[Register] = register_table! {
    rows: [
        table("EIMS_EX", 0xaa0, 2),
        register("EIMS", i82599::EIMS),
        table("EITR", i82599::EITR, 24),
        register("STATUS", intel::STATUS).read_only(),
        register("I2CCTL", i82599::I2CCTL).reset_to(0xf),
        register("SWSM", i82599::SWSM),
        register("SW_FW_SYNC", i82599::SW_FW_SYNC),
        register("EICR", i82599::EICR),
        register("EICS", 0x808),
        register("EIAC", i82599::EIAC),
        register("EIMC", i82599::EIMC),
        register("EIAM", i82599::EIAM),
        register("GPIE", i82599::GPIE),
        table("IVAR", i82599::IVAR, 64),
        register("IVAR_MISC", 0xa00),
        table("EICS_EX", 0xa90, 2),
        table("EIMC_EX", 0xab0, 2),
        table("EIAM_EX", 0xad0, 2),
        table("EITR", 0x12300, 104).first_index(24),

        register("ESDP", i82599::ESDP).reset_to(4).writable(!4),
        register("EEC", i82599::EEC).reset_to(0x2f00).writable(0x47),
        register("EERD", i82599::EERD),
        // The management firmware is valid, and disabled.
        register("FWSM", i82599::FWSM).read_only().reset_to(1 << 15),
        register("FWSTS", 0x15f0c).read_only(),
        register("FACTPS", 0x10150).read_only(),
        register("HICR", 0x15f00).read_only(),
        register("MMNGC", i82599::MMNGC).read_only(),
        // No PHY responds at any MDIO address.
        register("MSCA", 0x425c).writable(!(1 << 30)),
        register("MSRWD", 0x4260).reset_to(0xffff_0000).writable(0xffff),
        register("AUTOC", i82599::AUTOC).reset_to(3 << 13).writable(!(1 << 12)),
        register("AUTOC2", i82599::AUTOC2).reset_to(2 << 16),
        register("LINKS", i82599::LINKS).read_only(),
        register("ANLP1", i82599::ANLP1).read_only().reset_to(1 << 16),

        register("HLREG0", i82599::HLREG0).reset_to(0x0801_2ffb),
        register("MAXFRS", i82599::MAXFRS).reset_to(1518 << 16),
        register("RXCTRL", i82599::RXCTRL),
        register("RDRXCTL", i82599::RDRXCTL).reset_to(8).writable(!8),
        register("RTTBCNRC", 0x4984),
        register("DMATXCTL", i82599::DMATXCTL).reset_to(0x8100_0004),
        register("RXCSUM", intel::RXCSUM),
        register("FCTRL", i82599::FCTRL),
        register("VLNCTRL", 0x5088).reset_to(0x8100),
        register("MCSTCTRL", i82599::MCSTCTRL),
        table("VFTA", 0xa000, 128),
        register("RAL", 0xa200).array(128, 8),
        register("RAH", 0xa204).array(128, 8),
        table("SRRCTL", 0x2100, 16),
        table("DCA_RXCTRL", 0x2200, 16),
        // The security blocks are ready, and report that their offloads are disabled.
        register("SECTXSTAT", 0x8804).read_only().reset_to(3),
        register("SECRXSTAT", i82599::SECRXSTAT).read_only().reset_to(3),

        table("RQSMR", 0x2300, 32),
        table("TQSM", 0x8600, 32),
        counter("QPRC", 0x1030).array(16, 0x40),
        counter("QBRC_L", 0x1034).array(16, 0x40),
        counter("QBRC_H", 0x1038).array(16, 0x40),
        counter("QPRDC", i82599::QPRDC).array(16, 0x40),
        counter("QPTC", 0x6030).array(16, 0x40),
        counter("QBTC_L", 0x8700).array(16, 8),
        counter("QBTC_H", 0x8704).array(16, 8),
        counter("MPC", i82599::MPC).array(8, 4),
        counter("PXON2OFFCNT", 0x3240).array(8, 4),
        counter("PXONTXC", 0x3f00).array(8, 4),
        counter("PXOFFTXC", 0x3f20).array(8, 4),
        counter("PXONRXCNT", 0x4140).array(8, 4),
        counter("PXOFFRXCNT", 0x4160).array(8, 4),
        counter("LSECTX_STATISTICS", 0x8a3c).array(5, 4),
        counter("LSECRX_STATISTICS", 0x8f40).array(17, 4),

        // Stored. The pool tables have an effect only with VMDq, which is logged when MRQC enables it.
        register("LEDCTL", 0x200),
        register("EITRSEL", 0x894),
        register("RTRPCS", 0x2430),
        register("RTRUP2TC", 0x3020),
        register("RSCDBU", 0x3028),
        table("FCTTV", 0x3200, 4),
        table("FCRTL", 0x3220, 8),
        table("FCRTH", 0x3260, 8),
        register("FCRTV", 0x32a0),
        table("RXPBSIZE", 0x3c00, 8).reset_to(512 << 10),
        register("FCCFG", 0x3d00),
        register("PCS1GLCTL", 0x4208),
        register("PCS1GANA", 0x4218),
        register("MFLCN", i82599::MFLCN),
        register("RTTDCS", 0x4900),
        register("RTTDQSEL", 0x4904),
        table("TXPBTHRESH", 0x4950, 8),
        register("EXVET", 0x5078),
        table("PSRTYPE", 0x5480, 16),
        register("DTXMXSZRQ", i82599::DTXMXSZRQ),
        register("MTQC", 0x8120),
        register("PFDTXGSWC", 0x8220),
        register("SECTXMINIFG", 0x8810),
        register("SECRXCTRL", i82599::SECRXCTRL),
        table("MPSAR", 0xa600, 256),
        table("TXPBSIZE", 0xcc00, 8),
        table("PFVML2FLT", 0xf000, 64),
        table("PFVLVF", 0xf100, 64),
        table("PFVLVFB", 0xf200, 128),
        table("PFUTA", 0xf400, 128),
        register("GCR", i82599::GCR).reset_to(1 << 18),
        register("GCR_EXT", i82599::GCR_EXT),
        register("DCA_CTRL", 0x11074),
        register("CORECTL", i82599::CORECTL),

        register("RSCCTL", 0x102c).array(64, 0x40).unmodelled(),
        register("FCRXCTRL", 0x5100).unmodelled(),
        register("RXMTRL", 0x5120).unmodelled(),
        table("ETQF", 0x5128, 8).unmodelled(),
        register("TSYNCRXCTL", 0x5188).unmodelled(),
        register("RXSTMPH", 0x51a4).unmodelled(),
        register("PFVTCTL", 0x51b0).unmodelled(),
        register("TXDGPC", 0x87a0).unmodelled(),
        register("SECTXCTRL", 0x8800).unmodelled(),
        register("TSYNCTXCTL", 0x8c00).unmodelled(),
        register("TXSTMPH", 0x8c08).unmodelled(),
        register("SYSTIML", 0x8c0c).unmodelled(),
        register("SYSTIMH", 0x8c10).unmodelled(),
        register("TIMINCA", 0x8c14).unmodelled(),
        register("TSAUXC", 0x8c20).unmodelled(),
        table("FTQF", 0xe600, 128).unmodelled(),
        table("ETQS", 0xec00, 8).unmodelled(),
        register("SYNQF", 0xec30).unmodelled(),
        register("FDIRCTRL", 0xee00).unmodelled(),
        register("FDIRHASH", 0xee28).unmodelled(),
        register("FDIRCMD", 0xee2c).unmodelled(),
        register("FDIRHKEY", 0xee68).unmodelled(),
        register("FDIRSKEY", 0xee6c).unmodelled(),
    ],
    receive_queues: [queues(0x1000, 0x40, 0..64), queues(0xd000, 0x40, 64..128)], srrctl: (0x14, 0x402), dca_rxctrl: 0x0c,
    send_queues: [queues(0x6000, 0x40, 0..128)], dca_txctrl: 0x0c,
    counters: [
        FCOERPDC = 0x241c, FCLAST = 0x2424, FCOEPRC = 0x2428, FCOEDWRC = 0x242c, LXONTXC = 0x3f60, LXOFFTXC = 0x3f68,
        ILLERRC = 0x4004, ERRBC = 0x4008, MSPDC = 0x4010, MLFC = 0x4034, MRFC = 0x4038, XEC = 0x4120,
        LXONRXCNT = 0x41a4, LXOFFRXCNT = 0x41a8, FCCRC = 0x5118, SSVPC = 0x8780, FCOEPTC = 0x8784, FCOEDWTC = 0x8788,
        MNGPTC = 0xcf90, FDIRUSTAT = 0xee50, FDIRFSTAT = 0xee54, FDIRMATCH = 0xee58, FDIRMISS = 0xee5c,
    ],
};

/// The 82576's registers.
pub(crate) const I82576_REGISTERS: &[Register] = register_table! {
    rows: [
        register("EIMS", i82576::EIMS),
        table("EITR", i82576::EITR, 25),
        register("STATUS", intel::STATUS).read_only(),
        register("SWSM", i82576::SWSM),
        register("SW_FW_SYNC", i82576::SW_FW_SYNC),
        register("ICR", 0x1500),
        register("ICS", 0x1504),
        register("IMS", 0x1508),
        register("IMC", i82576::IMC),
        register("IAM", 0x1510),
        register("ICR", 0xc0),
        register("ICS", 0xc8),
        register("IMS", 0xd0),
        register("IMC", 0xd8),
        register("IAM", 0xe0),
        register("GPIE", i82576::GPIE),
        register("EICS", 0x1520),
        register("EIMC", i82576::EIMC),
        register("EIAC", i82576::EIAC),
        register("EIAM", i82576::EIAM),
        register("EICR", 0x1580),
        table("IVAR", i82576::IVAR, 8),
        register("IVAR_MISC", 0x1740),

        register("EEC", 0x10).reset_to(0x2700).writable(0x47),
        register("EERD", i82576::EERD),
        register("MDIC", i82576::MDIC),
        register("EEMNGCTL", 0x1010).read_only().reset_to(3 << 18),
        register("RXPBS", 0x2404).reset_to(64),
        register("FACTPS", 0x5b30).read_only(),
        register("FWSM", 0x5b54).read_only(),

        register("RCTL", i82576::RCTL),
        register("TCTL", i82576::TCTL).reset_to(8),
        register("RXCSUM", intel::RXCSUM).reset_to(0x300),
        register("RLPML", i82576::RLPML).reset_to(0x2600).writable(0x3fff),
        register("RAL", 0x54e0).array(8, 8).first_index(16),
        register("RAH", 0x54e4).array(8, 8).first_index(16),
        table("VFTA", 0x5600, 128),
        counter("RQDPC", 0xc030).array(16, 0x40),
        counter("RQDPC", 0x2830).array(4, 0x100),

        // Stored. The pool tables have an effect only with VMDq, which is logged when MRQC enables it.
        register("FCAL", 0x28),
        register("FCAH", 0x2c),
        register("FCT", 0x30),
        register("CONNSW", 0x34),
        register("VET", 0x38).reset_to(0x8100_8100),
        register("FCTTV", 0x170),
        register("TCTL_EXT", 0x404),
        register("VFRE", 0xc8c),
        register("VFTE", 0xc90),
        register("LEDCTL", 0xe00),
        register("FCRTL", 0x2160),
        register("FCRTH", 0x2168),
        register("DTXSWC", 0x3500),
        register("DTXCTL", 0x3590),
        register("MANC2H", 0x5860),
        table("VMOLR", 0x5ad0, 8),
        register("RPLOLR", 0x5af0),
        register("GCR", i82576::GCR).reset_to(1 << 18),
        register("DCA_CTRL", 0x5b74),
        table("VLVF", 0x5d00, 32),
        table("UTA", 0xa000, 128),

        register("SYNQF", 0x55fc).unmodelled(),
        register("VT_CTL", 0x581c).unmodelled(),
        table("SPQF", 0x59c0, 8).unmodelled(),
        table("FTQF", 0x59e0, 8).unmodelled(),
        table("IMIR", 0x5a80, 8).unmodelled(),
        table("IMIREXT", 0x5aa0, 8).unmodelled(),
        table("ETQF", 0x5cb0, 8).unmodelled(),
        register("TSYNCRXCFG", 0x5f50).unmodelled(),
        register("SYSTIML", 0xb600).unmodelled(),
        register("SYSTIMH", 0xb604).unmodelled(),
        register("TIMINCA", 0xb608).unmodelled(),
        register("TSYNCTXCTL", 0xb614).unmodelled(),
        register("TXSTMPL", 0xb618).unmodelled(),
        register("TXSTMPH", 0xb61c).unmodelled(),
        register("TSYNCRXCTL", 0xb620).unmodelled(),
        register("RXSTMPL", 0xb624).unmodelled(),
        register("RXSTMPH", 0xb628).unmodelled(),
        register("TSICR", 0xb66c).unmodelled(),
    ],
    receive_queues: [queues(0xc000, 0x40, 0..16), queues(0x2800, 0x100, 0..4)], srrctl: (0x0c, 0x400), dca_rxctrl: 0x14,
    send_queues: [queues(0xe000, 0x40, 0..16), queues(0x3800, 0x100, 0..4)], dca_txctrl: 0x14,
    counters: [
        ALGNERRC = 0x4004, SYMERRS = 0x4008, RXERRC = 0x400c, MPC = 0x4010, SCC = 0x4014, ECOL = 0x4018, MCC = 0x401c,
        LATECOL = 0x4020, COLC = 0x4028, CBTMPC = 0x402c, DC = 0x4030, TNCRS = 0x4034, SEC = 0x4038, HTDPMC = 0x403c,
        CBRDPC = 0x4044, XONRXC = 0x4048, XONTXC = 0x404c, XOFFRXC = 0x4050, XOFFTXC = 0x4054, FCRUC = 0x4058,
        RNBC = 0x40a0, MNGPTC = 0x40bc, TOTL = 0x40c8, TOTH = 0x40cc, TSCTC = 0x40f8, CBRMPC = 0x40fc, IAC = 0x4100,
        RPTHC = 0x4104, DBGC1 = 0x4108, DBGC2 = 0x410c, DBGC3 = 0x4110, HGPTC = 0x4118, DBGC4 = 0x411c,
        RXDMTC = 0x4120, HTCBDPC = 0x4124, HGORCL = 0x4128, HGORCH = 0x412c, HGOTCL = 0x4130, HGOTCH = 0x4134,
        LENERRS = 0x4138, SCVPC = 0x4228,
    ],
};
