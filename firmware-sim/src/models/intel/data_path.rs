//! All queues of one NIC, and the distribution of work among them.

use std::ops::RangeInclusive;

use arrayvec::ArrayVec;
use lanai_protocol::BusAddr;
use lanai_protocol::intel::RSSRK;

use super::chip::Layout;
use super::interrupts::Interrupts;
use super::ring::Ring;
use super::rx::{RxEnvironment, RxQueue};
use super::settings::Settings;
use super::statistics::{QueueCounts, Statistics};
use super::tx::{TxEnvironment, TxQueue};
use super::write_back::Classifier;
use crate::device::{DeviceContext, TxPort};
use crate::frame::{Frame, MAX_BURST};
use crate::stats::{Counter, QueueDirection};
use crate::toolkit::{Gatherer, RegisterFile, Scatterer};

const RSS_KEY_LEN: usize = 40;

pub(super) struct DataPath {
    layout: &'static Layout,
    settings: Settings,
    rx_queues: Vec<RxQueue>,
    tx_queues: Vec<TxQueue>,
    /// The queues below this index are polled. Drivers enable queues in order, so it includes the first unused one.
    watched_count: usize,
    /// The last queue index that [`DataPath::scan_queues`] checked.
    scan_index: usize,
    /// The send queue that is served first in the next poll.
    next_tx_queue: usize,
    statistics: Statistics,
    classifier: Classifier,
    gatherer: Gatherer,
    scatterer: Scatterer,
}

impl DataPath {
    pub(super) fn new(layout: &'static Layout, statistics: Statistics, in_process: bool) -> DataPath {
        let (indices, locate) = (0..layout.queue_count, layout.locate_queue);
        let create_rx_queue =
            |index| RxQueue::new(index, locate(QueueDirection::Receive, index), layout.rx, in_process);
        DataPath {
            layout,
            settings: Settings::default(),
            rx_queues: indices.clone().map(create_rx_queue).collect(),
            tx_queues: indices
                .map(|index| TxQueue::new(index, locate(QueueDirection::Send, index)))
                .collect(),
            watched_count: 1,
            scan_index: 0,
            next_tx_queue: 0,
            statistics,
            classifier: Classifier::new(layout.rx_errors),
            gatherer: Gatherer::default(),
            scatterer: Scatterer::default(),
        }
    }

    #[inline]
    pub(super) fn is_enabled(&self) -> bool {
        self.settings.is_rx_enabled | self.settings.is_tx_enabled
    }

    pub(super) fn apply_settings(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        settings: Settings,
    ) {
        let old = std::mem::replace(&mut self.settings, settings);
        let settings = &self.settings;
        if let Some(mode) = settings.unmodelled_mode.filter(|mode| old.unmodelled_mode != Some(mode)) {
            context.stats().add(Counter::UnmodelledAccesses, 1);
            log::warn!("{}: the driver has enabled {mode}, which is not modelled", context.id());
        }
        settings.filter.update_link(context.link());
        if !settings.rss.hash_types.is_empty() {
            self.classifier.set_rss_key(&registers.span().at(RSSRK, RSS_KEY_LEN).to_vec());
        }
        if (settings.is_rx_enabled, settings.is_tx_enabled) != (old.is_rx_enabled, old.is_tx_enabled) {
            registers.log_unmodelled_plain_writes(context);
            self.scan_queues(registers, self.layout.queue_count);
        }
    }

    #[inline]
    fn watch_queue(&mut self, index: usize) {
        self.watched_count = self.watched_count.max(index + 2).min(self.layout.queue_count);
    }

    /// Checks whether the next `count` queues, in a cycle through all, are enabled. This finds a queue that the driver
    /// enables out of order, without reading every register block in each poll.
    #[inline]
    pub(super) fn scan_queues(&mut self, registers: &RegisterFile, count: usize) {
        for _ in 0..count.min(self.layout.queue_count) {
            let index = if self.scan_index + 1 < self.layout.queue_count { self.scan_index + 1 } else { 0 };
            self.scan_index = index;
            if self.rx_queues[index].ring().is_enabled(registers)
                | self.tx_queues[index].ring().is_enabled(registers)
            {
                self.watch_queue(index);
            }
        }
    }

    /// Follows the registers of the watched queues, and validates what the driver has published.
    #[inline]
    pub(super) fn observe(&mut self, context: &DeviceContext, registers: &RegisterFile) {
        let mut index = 0;
        while index < self.watched_count {
            let (rx_queue, tx_queue) = (&mut self.rx_queues[index], &mut self.tx_queues[index]);
            rx_queue.observe(context, registers, &self.settings);
            tx_queue.observe(context, registers, &self.settings);
            if rx_queue.ring().is_running() | tx_queue.ring().is_running() {
                self.watch_queue(index);
            }
            index += 1;
        }
    }

    /// Sends one burst from each queue, and returns whether any has sent.
    #[inline]
    pub(super) fn poll(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        interrupts: &mut Interrupts,
        port: &mut dyn TxPort,
    ) -> bool {
        self.scan_queues(registers, 1);
        self.observe(context, registers);
        if self.settings.is_rx_enabled {
            self.rx_queues[..self.watched_count].iter_mut().for_each(|queue| queue.read_ahead(context));
        }
        if !self.settings.is_tx_enabled || context.faults().is_send_stuck() {
            return false;
        }
        let DataPath { settings, statistics, gatherer, layout: Layout { max_frame_len, .. }, .. } = self;
        let max_frame_len = *max_frame_len;
        let mut environment =
            TxEnvironment { context, registers, settings, max_frame_len, statistics, gatherer, port };
        let mut has_sent = false;
        for index in (self.next_tx_queue..self.watched_count).chain(0..self.next_tx_queue) {
            let queue = &mut self.tx_queues[index];
            if queue.ring().owned_count() == 0 {
                continue;
            }
            let progress = queue.poll(&mut environment);
            if progress.has_sent {
                (has_sent, self.next_tx_queue) = (true, index + 1);
            }
            if progress.has_reported {
                interrupts.signal_queue(registers, QueueDirection::Send, index);
            }
        }
        has_sent
    }

    #[inline]
    pub(super) fn receive(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        interrupts: &mut Interrupts,
        frames: &[Frame<'_>],
    ) {
        let DataPath { settings, statistics, classifier, scatterer, rx_queues, .. } = self;
        if !settings.is_rx_enabled {
            return context.stats().add(Counter::NotUp, frames.len());
        }
        let (mut runt_count, mut oversize_count) = (0, 0);
        let count_drop = |reason| {
            context.stats().add(reason, 1);
            runt_count += u64::from(reason == Counter::Runt);
            oversize_count += u64::from(reason == Counter::TooLong);
        };
        let mut environment =
            RxEnvironment { context, registers, settings, statistics, classifier, scatterer };
        let mut store = |environment: &mut RxEnvironment<'_>, index: usize, frames: &[Frame<'_>]| {
            if rx_queues[index].store(environment, frames) {
                interrupts.signal_queue(registers, QueueDirection::Receive, index);
            }
        };
        settings.filter.split_accepted(frames, count_drop, |accepted| {
            if settings.rss.table.is_empty() {
                store(&mut environment, 0, accepted);
            } else {
                distribute_frames(&mut environment, accepted, &mut store);
            }
        });
        statistics.runt_count += runt_count;
        statistics.oversize_count += oversize_count;
    }

    /// Adds the counts since the last call to the statistics registers.
    pub(super) fn flush_statistics(&mut self, context: &DeviceContext, registers: &RegisterFile) {
        self.statistics.flush(context, registers, self.layout.mpc, self.layout.tsctc);
    }

    /// Returns and resets the counts of the receive and the send queues.
    pub(super) fn take_queue_counts(&mut self) -> [Vec<QueueCounts>; 2] {
        let received = self.rx_queues.iter_mut().map(RxQueue::take_counts).collect();
        [received, self.tx_queues.iter_mut().map(TxQueue::take_counts).collect()]
    }

    pub(super) fn running_rings(&self) -> impl Iterator<Item = &Ring> {
        let pairs = self.tx_queues.iter().zip(&self.rx_queues);
        pairs
            .flat_map(|(tx_queue, rx_queue)| [tx_queue.ring(), rx_queue.ring()])
            .filter(|ring| ring.is_running())
    }

    pub(super) fn find_memory_user(
        &self,
        registers: &RegisterFile,
        range: &RangeInclusive<BusAddr>,
    ) -> Option<String> {
        let rx_rings = self.rx_queues.iter().map(RxQueue::ring).filter(|_| self.settings.is_rx_enabled);
        let tx_rings = self.tx_queues.iter().map(TxQueue::ring).filter(|_| self.settings.is_tx_enabled);
        let mut enabled_rings =
            rx_rings.chain(tx_rings).filter(|ring| ring.is_running() && ring.block().is_enabled(registers));
        enabled_rings.find_map(|ring| ring.find_memory_user(range))
    }
}

/// Calls `store` once for each queue that RSS selects, with its part of `frames` in order.
#[inline(never)]
fn distribute_frames(
    environment: &mut RxEnvironment<'_>,
    frames: &[Frame<'_>],
    store: &mut impl FnMut(&mut RxEnvironment<'_>, usize, &[Frame<'_>]),
) {
    let select_queue = |frame| environment.classifier.select_queue(environment.settings, frame);
    let queues: ArrayVec<u8, MAX_BURST> = frames.iter().map(select_queue).collect();
    let mut remaining_queues = queues.iter().fold(0u32, |set, queue| set | 1 << queue);
    while remaining_queues != 0 {
        let index = remaining_queues.trailing_zeros() as u8;
        let selected = frames.iter().zip(&queues).filter(|(_, queue)| **queue == index);
        let selected: ArrayVec<Frame<'_>, MAX_BURST> = selected.map(|(frame, _)| *frame).collect();
        store(environment, index.into(), &selected);
        remaining_queues &= remaining_queues - 1;
    }
}
