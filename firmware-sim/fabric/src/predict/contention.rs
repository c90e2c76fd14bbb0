//! The delays of messages that contend for a link.
//!
//! A packet occupies a link until its tail has passed, and switches serve their inputs round-robin. With simultaneous
//! starts, each contending stream therefore sends either `m - 1` or `m` packets before the last of a message's `m`
//! packets, which gives a few discrete delays. Streams that send again when they are acknowledged become synchronized,
//! and see one more value: the link time of one message of each stream.
//!
//! With scattered start times, messages overlap only partly. Their delays are continuous, between the delay without
//! contention and the largest discrete value.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::model::DelayModel;
use super::packet_format::PacketFormat;
use super::round_robin::{Demand, sample_waits};
use crate::link::LinkParams;
use crate::network::Network;
use crate::wiring::LinkId;

/// Messages of one size between two nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    /// The sending node.
    pub from: usize,
    /// The receiving node.
    pub to: usize,
    /// The message size.
    pub size_bytes: u64,
}

/// The predicted delays of one stream.
#[derive(Clone, Debug, PartialEq)]
pub struct DelayPrediction {
    /// The number of other streams that share a link with this one.
    pub contender_count: usize,
    /// The possible delays in ascending order. There are at most `contender_count + 2`.
    pub delays_us: Vec<f64>,
    /// The bounds of the delay for any start times.
    pub range_us: RangeInclusive<f64>,
    /// The baseline in which each of n streams on a link gets 1/n of its bandwidth. The rest of the delay, such
    /// as the host overhead, is unchanged.
    pub divide_by_n_us: f64,
    /// The assumption of the model that the stream violates, if any.
    pub warning: Option<ModelWarning>,
}

/// Percentiles of a message's delay with scattered start times, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DelayPercentiles {
    /// The 5th percentile.
    pub p5: f64,
    /// The 50th percentile.
    pub median: f64,
    /// The 95th percentile.
    pub p95: f64,
}

/// An assumption of the model that a stream violates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum ModelWarning {
    /// The route has a store-and-forward link.
    #[strum(
        to_string = "it crosses a store-and-forward link, whose delay is included only if the measurements crossed it"
    )]
    StoreAndForwardLink,
    /// A contending stream has the same sender or receiver.
    #[strum(to_string = "it shares a NIC with a contending stream, and queueing in a NIC is not modelled")]
    SharedNic,
    /// Contending streams join the route at several switches, or several of them through one input port.
    #[strum(
        to_string = "contending streams join it in several stages, so round-robin arbitration gives unequal shares"
    )]
    MultiStageContention,
}

/// A stream between nodes that the network does not connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no route from node {from} to node {to}; the nodes are 0 to {}", node_count - 1)]
pub struct UnroutableStream {
    from: usize,
    to: usize,
    node_count: usize,
}

/// A set of streams with their routes. Methods identify a stream by its index.
struct RoutedStreams<'a> {
    network: &'a Network,
    format: PacketFormat,
    streams: &'a [Stream],
    routes: Vec<Vec<LinkId>>,
    streams_by_link: BTreeMap<LinkId, Vec<usize>>,
}

/// The indices of the streams that contend with one stream, each with the slowest link that the two share.
type Contenders = BTreeMap<usize, LinkParams>;

fn find_slowest_link(contenders: &Contenders) -> Option<LinkParams> {
    contenders.values().copied().min_by_key(|link| link.rate)
}

impl<'a> RoutedStreams<'a> {
    fn new(
        network: &'a Network,
        format: PacketFormat,
        streams: &'a [Stream],
    ) -> Result<Self, UnroutableStream> {
        let node_count = network.node_count();
        let mut routes = Vec::new();
        let mut streams_by_link: BTreeMap<LinkId, Vec<usize>> = BTreeMap::new();
        for (index, &Stream { from, to, .. }) in streams.iter().enumerate() {
            let route =
                network.routes().find_links(from, to).ok_or(UnroutableStream { from, to, node_count })?;
            for &link in &route {
                streams_by_link.entry(link).or_default().push(index);
            }
            routes.push(route);
        }
        Ok(RoutedStreams { network, format, streams, routes, streams_by_link })
    }

    /// Returns each link on the route of stream `index`, with all the streams that use it.
    fn links(&self, index: usize) -> impl Iterator<Item = (LinkParams, &[usize])> {
        let wiring = self.network.wiring();
        self.routes[index].iter().map(|link| (wiring.cable(*link).params, &self.streams_by_link[link][..]))
    }

    fn find_contenders(&self, index: usize) -> Contenders {
        let mut contenders = Contenders::new();
        for (link, stream_indices) in self.links(index) {
            for &other in stream_indices.iter().filter(|&&other| other != index) {
                let slowest = contenders.entry(other).or_insert(link);
                if link.rate < slowest.rate {
                    *slowest = link;
                }
            }
        }
        contenders
    }

    fn packet_count(&self, index: usize) -> u64 {
        self.format.packet_count(self.streams[index].size_bytes)
    }

    fn predict_stream(&self, model: &DelayModel, index: usize) -> DelayPrediction {
        let contenders = self.find_contenders(index);
        let uncontended_us = model.delay_us(self.streams[index].size_bytes);
        let packet_count = self.packet_count(index);
        let [min_wait_us, max_wait_us] = [packet_count - 1, packet_count].map(|round_count| {
            let times = contenders.iter().map(|(&other, &link)| {
                self.format.prefix_time_us(link, self.streams[other].size_bytes, round_count)
            });
            times.sum::<f64>()
        });
        // The stream can take any position among those that still have a packet in its last round.
        let last_round_count =
            contenders.keys().filter(|&&other| self.packet_count(other) >= packet_count).count();
        let mut delays_us = Vec::from_iter((0..=last_round_count).map(|position| {
            let last_round_us =
                (max_wait_us - min_wait_us) * position as f64 / last_round_count.max(1) as f64;
            uncontended_us + min_wait_us + last_round_us
        }));
        let back_to_back_us = self.compute_period_us(index, &contenders) - self.compute_ack_delay_us(index);
        if back_to_back_us > uncontended_us {
            delays_us.push(back_to_back_us);
        }
        delays_us.sort_by(f64::total_cmp);
        DelayPrediction {
            contender_count: contenders.len(),
            range_us: uncontended_us..=delays_us[delays_us.len() - 1],
            delays_us,
            divide_by_n_us: uncontended_us + self.compute_divide_by_n_wait_us(index),
            warning: self.check_assumptions(index, &contenders),
        }
    }

    /// Returns the time between the messages of stream `index` while it and `contenders` saturate their shared links.
    fn compute_period_us(&self, index: usize, contenders: &Contenders) -> f64 {
        let own_entry = find_slowest_link(contenders).map(|link| (index, link));
        let entries = own_entry.into_iter().chain(contenders.iter().map(|(&other, &link)| (other, link)));
        let mean_packet_times = entries.map(|(index, link)| {
            self.format.message_time_us(link, self.streams[index].size_bytes)
                / self.packet_count(index) as f64
        });
        mean_packet_times.sum::<f64>() * self.packet_count(index) as f64
    }

    /// Returns the delay of a packet without payload on the route of stream `index`.
    fn compute_ack_delay_us(&self, index: usize) -> f64 {
        let cable_delay: Duration = self.links(index).map(|(link, _)| link.delay).sum();
        let switch_delay = self.network.switch_params().delay * (self.routes[index].len() as u32 - 1);
        let header_time = self.network.default_link_params().transmission_time(self.format.header_bytes, 1);
        (cable_delay + switch_delay + header_time).as_secs_f64() * 1e6
    }

    /// Returns the additional transfer time if the streams on each link divided its bandwidth equally.
    fn compute_divide_by_n_wait_us(&self, index: usize) -> f64 {
        let payload_bytes = self.format.max_payload_bytes.get();
        let waits = self.links(index).map(|(link, stream_indices)| {
            let us_per_byte = self.format.message_time_us(link, payload_bytes) / payload_bytes as f64;
            (stream_indices.len() - 1) as f64 * self.streams[index].size_bytes as f64 * us_per_byte
        });
        waits.fold(0.0, f64::max)
    }

    fn check_assumptions(&self, index: usize, contenders: &Contenders) -> Option<ModelWarning> {
        let route = &self.routes[index];
        if route.iter().any(|&link| self.network.wiring().cable(link).is_store_and_forward) {
            return Some(ModelWarning::StoreAndForwardLink);
        }
        let other_routes = contenders.keys().map(|&other| &self.routes[other]);
        if other_routes.clone().any(|other| other.first() == route.first() || other.last() == route.last()) {
            return Some(ModelWarning::SharedNic);
        }
        // The input and output link at the switch where each contender first joins `route`.
        let joins = other_routes.filter_map(|other| other.windows(2).find(|pair| route.contains(&pair[1])));
        let (inputs, outputs): (BTreeSet<_>, BTreeSet<_>) = joins.map(|pair| (pair[0], pair[1])).unzip();
        (inputs.len() < contenders.len() || outputs.len() > 1).then_some(ModelWarning::MultiStageContention)
    }
}

impl DelayModel {
    /// Predicts the delays of each of `streams` when they start simultaneously on `network`.
    ///
    /// # Errors
    ///
    /// Fails if `network` has no route for a stream.
    pub fn predict_simultaneous(
        &self,
        network: &Network,
        format: PacketFormat,
        streams: &[Stream],
    ) -> Result<Vec<DelayPrediction>, UnroutableStream> {
        let routed_streams = RoutedStreams::new(network, format, streams)?;
        Ok((0..streams.len()).map(|index| routed_streams.predict_stream(self, index)).collect())
    }

    /// Predicts the delay percentiles of each of `streams` when each sends one message, at a time that is uniformly
    /// distributed within `spread`.
    ///
    /// # Errors
    ///
    /// Fails if `network` has no route for a stream.
    pub fn predict_scattered(
        &self,
        network: &Network,
        format: PacketFormat,
        streams: &[Stream],
        spread: Duration,
    ) -> Result<Vec<DelayPercentiles>, UnroutableStream> {
        let routed_streams = RoutedStreams::new(network, format, streams)?;
        let to_demand = |(index, link): (usize, LinkParams)| {
            let size_bytes = streams[index].size_bytes;
            Demand::new(format.prefix_time_us(link, size_bytes, 1), format.message_time_us(link, size_bytes))
        };
        // Streams on the same link share one set of samples.
        let mut waits_by_demands = BTreeMap::new();
        let predict_stream = |index: usize| {
            let contenders = routed_streams.find_contenders(index);
            let own_link = find_slowest_link(&contenders).unwrap_or(network.default_link_params());
            let own_demand = to_demand((index, own_link));
            let mut demands = Vec::from_iter(contenders.into_iter().map(to_demand).chain([own_demand]));
            demands.sort_unstable();
            let waits_by_demand = waits_by_demands
                .entry(demands)
                .or_insert_with_key(|demands| sample_waits(demands, spread.as_nanos()));
            let waits_us = &waits_by_demand[&own_demand];
            let uncontended_us = self.delay_us(streams[index].size_bytes);
            let [p5, median, p95] =
                [5, 50, 95].map(|percent| uncontended_us + waits_us[waits_us.len() * percent / 100]);
            DelayPercentiles { p5, median, p95 }
        };
        Ok((0..streams.len()).map(predict_stream).collect())
    }
}
