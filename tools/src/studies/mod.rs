//! Reproductions of published experiments. Each study is a module whose `run` writes its results to a [`Study`].

mod collective_trial;
mod collectives;
mod delay;
mod output;
mod point_to_point;
mod qos;
mod rate;
mod two_layer;
mod via;

pub(crate) use output::{Study, create_output_directory, write_csv};

use crate::error::Result;

/// The studies of `lanai study`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum StudyName {
    /// Latency and bandwidth of ports and VIs, and the NIC profiles compared with published figures
    Via,
    /// Predicted and simulated delays, with and without link contention
    Delay,
    /// Eight traffic classes on eight virtual channels, and on two
    Qos,
    /// Bandwidth shares of 1:2:4, with and without rate control in the NIC
    Rate,
    /// Collectives with separate sends, host trees, NIC trees and multicast
    Collectives,
    /// Six programs, with and without topology awareness, over a range of WAN latency and bandwidth
    TwoLayer,
}

impl StudyName {
    pub(crate) fn run(self, study: &mut Study) -> Result<()> {
        match self {
            StudyName::Via => via::run(study),
            StudyName::Delay => delay::run(study),
            StudyName::Qos => qos::run(study),
            StudyName::Rate => rate::run(study),
            StudyName::Collectives => collectives::run(study),
            StudyName::TwoLayer => two_layer::run(study),
        }
    }
}
