//! The choice of a device model for each NIC.

use std::path::PathBuf;

use lanai_fabric::units::deserialize_ignoring_case;
use serde::{Deserialize, Deserializer};

/// A built-in device model. It displays as its name in the cluster file.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, strum::Display, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Model {
    /// Myricom Myri-10G, a behavioural model with lanai's firmware extension
    #[default]
    #[strum(to_string = "myri10g")]
    Myri10g,
    /// Myricom Myri-10G, a LANai processor that runs a firmware image
    #[strum(to_string = "z8e")]
    Z8e,
    /// Intel 82599
    Ixgbe,
    /// Intel 82576
    Igb,
    /// virtio-net 1.x, which offers split and packed rings
    VirtioNet,
    /// virtio-net 1.x, which offers only split rings
    VirtioNetSplit,
}

impl Model {
    /// All built-in models.
    pub const ALL: [Model; 6] =
        [Model::Myri10g, Model::Z8e, Model::Ixgbe, Model::Igb, Model::VirtioNet, Model::VirtioNetSplit];
}

/// A `[[nic]]` table, which overrides the cluster's `model` and `firmware` for one node.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NicConfig {
    /// The index of the NIC.
    pub node: usize,
    /// The device model, or `None` for the cluster's.
    #[serde(default, deserialize_with = "deserialize_model")]
    pub model: Option<Model>,
    /// The firmware image, or `None` for the cluster's.
    pub firmware: Option<PathBuf>,
}

fn deserialize_model<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Model>, D::Error> {
    deserialize_ignoring_case(deserializer).map(Some)
}
