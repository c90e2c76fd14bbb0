//! The cluster file, which specifies the NICs, the network, the clock and the faults.
//!
//! ```
//! use lanai_firmware::cluster::{Clock, Cluster};
//!
//! let cluster: Cluster = r#"
//!     nodes = 4
//!     clock = "virtual"
//!
//!     [[link]]
//!     node = 3
//!     loss = "1%"
//! "#
//! .parse()?;
//! assert_eq!((cluster.clock, cluster.links[0].loss), (Clock::Virtual, 0.01));
//! # Ok::<(), lanai_firmware::cluster::ClusterError>(())
//! ```

mod card;
mod error;
mod model;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use lanai_fabric::units::{Size, TimeSpan, deserialize_ignoring_case};
pub use lanai_fabric::{LinkFaults, Outage};
use lanai_fabric::{Network, NetworkConfig};
use serde::Deserialize;

pub use card::{CardConfig, CardTiming, Profile};
use error::check_value;
pub use error::{ClusterError, ClusterErrorKind};
pub use model::{Model, NicConfig};

use crate::error::check_selector;
pub use crate::fault::MAX_DELAY;
use crate::fault::PlannedFault;

/// The maximum number of NICs in one cluster.
pub const MAX_NODES: usize = lanai_fabric::MAX_NODES;
/// The exclusive upper limit of node numbers, which occupy 20 bits of a MAC address.
pub const NODE_NUMBER_LIMIT: usize = 1 << 20;

const MAX_FILE_SIZE: Size = Size(16 << 20);

/// The configuration of an emulator.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Cluster {
    /// The number of NICs.
    pub nodes: usize,
    /// The node number in the MAC address of `nic0`. Connected emulators need disjoint ranges.
    pub first_node: usize,
    /// The device model of each NIC that `nics` does not override.
    #[serde(deserialize_with = "deserialize_ignoring_case")]
    pub model: Model,
    /// The firmware image of each `z8e` NIC that `nics` does not override, or `None` for the installed one.
    pub firmware: Option<PathBuf>,
    /// The models and images of single NICs. A later entry overrides an earlier one.
    #[serde(rename = "nic")]
    pub nics: Vec<NicConfig>,
    /// The clock. In a file that has timing keys, the default is `paced`.
    #[serde(deserialize_with = "deserialize_ignoring_case")]
    pub clock: Clock,
    /// The seed of every random choice.
    pub seed: u64,
    /// The NIC parameters, and the link parameters unless `network` has its own profile.
    #[serde(deserialize_with = "deserialize_ignoring_case")]
    pub profile: Profile,
    /// Overrides of the profile's NIC parameters.
    pub card: CardConfig,
    /// The topology and links. The `fast` clock uses one switch without delay instead.
    pub network: NetworkConfig,
    /// Intervals during which links are down.
    #[serde(rename = "outage")]
    pub outages: Vec<Outage>,
    /// Impairments of the NICs' links.
    #[serde(rename = "link")]
    pub links: Vec<LinkFaults>,
    /// Faults to inject at given times.
    #[serde(rename = "fault")]
    pub faults: Vec<PlannedFault>,
    /// Enables strict mode, the driver checks that slow the data path.
    pub strict: bool,
    /// Permits transport packets to pass between engines without framing, on the `fast` clock.
    pub direct_path: bool,
}

/// The emulator's timing mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Clock {
    /// No timing: frames move as fast as the host can copy them.
    #[default]
    Fast,
    /// The modelled timing against the wall clock, for real processes.
    Paced,
    /// The modelled timing as discrete events in one process.
    Virtual,
}

impl Default for Cluster {
    fn default() -> Cluster {
        Cluster::new(2)
    }
}

impl Cluster {
    /// Creates a cluster of `nodes` NICs on one switch, with the `fast` clock and no faults.
    pub fn new(nodes: usize) -> Cluster {
        Cluster {
            nodes,
            first_node: 0,
            model: Model::default(),
            firmware: None,
            nics: Vec::new(),
            clock: Clock::Fast,
            seed: 0,
            profile: Profile::default(),
            card: CardConfig::default(),
            network: NetworkConfig::default(),
            outages: Vec::new(),
            links: Vec::new(),
            faults: Vec::new(),
            strict: false,
            direct_path: true,
        }
    }

    /// Creates a cluster on `network` in virtual time. It has two NICs unless `network` determines their number.
    pub fn from_network(network: NetworkConfig) -> Cluster {
        let nodes = network.node_count().unwrap_or(Cluster::default().nodes);
        Cluster { clock: Clock::Virtual, network, ..Cluster::new(nodes) }
    }

    /// Returns the profile's NIC parameters with the overrides in `card` applied.
    pub fn card_timing(&self) -> CardTiming {
        self.card.apply_to(self.profile.card_timing())
    }

    /// Returns the model of each NIC, and its firmware image if one is specified and the model runs one.
    pub(crate) fn list_models(&self) -> Vec<(Model, Option<&Path>)> {
        let mut models = vec![(self.model, self.firmware.as_deref()); self.nodes];
        for nic in &self.nics {
            if let Some((model, firmware)) = models.get_mut(nic.node) {
                (*model, *firmware) = (nic.model.unwrap_or(*model), nic.firmware.as_deref().or(*firmware));
            }
        }
        models
            .into_iter()
            .map(|(model, firmware)| (model, firmware.filter(|_| model == Model::Z8e)))
            .collect()
    }

    /// Builds the topology and its routes.
    ///
    /// # Errors
    ///
    /// Fails if a key of `network` is invalid.
    pub fn build_network(&self) -> Result<Network, ClusterError> {
        let profile = self.network.profile.or(Some(self.profile.network_profile()));
        NetworkConfig { profile, ..self.network.clone() }
            .build(self.nodes)
            .map_err(|error| ClusterError::invalid(&format!("network.{}", error.key), error.reason))
    }

    /// Reads and validates the cluster file at `path`. Firmware paths in it are relative to its directory.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, exceeds 16 MiB, or is not a valid cluster file.
    pub fn load(path: impl AsRef<Path>) -> Result<Cluster, ClusterError> {
        let read = || {
            let text = io::read_to_string(File::open(&path)?.take(MAX_FILE_SIZE.0 + 1))?;
            if text.len() > MAX_FILE_SIZE.bytes() {
                return Err(ClusterErrorKind::FileTooLarge(MAX_FILE_SIZE).into());
            }
            text.parse()
        };
        let mut cluster: Cluster = read().map_err(|error: ClusterError| error.in_file(path.as_ref()))?;
        let nic_images = cluster.nics.iter_mut().flat_map(|nic| &mut nic.firmware);
        for image in nic_images.chain(&mut cluster.firmware) {
            *image = path.as_ref().with_file_name(&image);
        }
        Ok(cluster)
    }

    /// Checks limits and cross-references. Parsing includes this check.
    ///
    /// # Errors
    ///
    /// Returns the key of the first invalid value, and the reason.
    pub fn validate(&self) -> Result<(), ClusterError> {
        let nodes = self.nodes;
        check_value((1..=MAX_NODES).contains(&nodes), "nodes", || {
            format!("{nodes} is not from 1 to {MAX_NODES}")
        })?;
        check_value(self.first_node <= NODE_NUMBER_LIMIT - nodes, "first-node", || {
            format!("node numbers must be below {NODE_NUMBER_LIMIT}")
        })?;
        self.card_timing().validate()?;
        self.validate_models()?;
        self.validate_network()?;
        for (index, fault) in self.faults.iter().enumerate() {
            let key = format!("fault.{index}.{}", if fault.node < nodes { "function" } else { "node" });
            check_selector(fault.target(), nodes)
                .map_err(|error| ClusterError::invalid(&key, error.to_string()))?;
        }
        self.links.iter().enumerate().try_for_each(|(index, link)| validate_link(link, index, nodes))
    }

    fn validate_models(&self) -> Result<(), ClusterError> {
        let models = self.list_models();
        let explain = || "only the z8e model runs a firmware image; select that model".to_owned();
        for (index, nic) in self.nics.iter().enumerate() {
            check_node(nic.node, self.nodes, &format!("nic.{index}.node"))?;
            let is_used = nic.firmware.is_none() || models[nic.node].0 == Model::Z8e;
            check_value(is_used, &format!("nic.{index}.firmware"), explain)?;
        }
        let is_used = self.firmware.is_none() || models.iter().any(|(model, _)| *model == Model::Z8e);
        check_value(is_used, "firmware", explain)
    }

    fn validate_network(&self) -> Result<(), ClusterError> {
        let network = self.build_network()?;
        check_value(network.node_count() == self.nodes, "nodes", || {
            format!("the network has {}, not {}; omit this key", network.node_count(), self.nodes)
        })?;
        for (index, outage) in self.outages.iter().enumerate() {
            let key = |name: &str| format!("outage.{index}.{name}");
            check_value(self.clock != Clock::Fast, &key("cable"), || {
                "the fast clock has no cables; choose a timed one".into()
            })?;
            let exists = network.wiring().link_from(outage.cable).is_some();
            check_value(exists, &key("cable"), || format!("there is no cable at {}", outage.cable))?;
            check_value(outage.until.is_none_or(|until| until > outage.from), &key("until"), || {
                format!("the time must be later than `from`, which is {}", outage.from)
            })?;
        }
        Ok(())
    }
}

fn check_node(node: usize, nodes: usize, key: &str) -> Result<(), ClusterError> {
    check_value(node < nodes, key, || format!("there is no node {node}; the nodes are 0 to {}", nodes - 1))
}

fn validate_link(link: &LinkFaults, index: usize, nodes: usize) -> Result<(), ClusterError> {
    let key = |name: &str| format!("link.{index}.{name}");
    link.node.map_or(Ok(()), |node| check_node(node, nodes, &key("node")))?;
    for (name, probability) in [
        ("loss", link.loss),
        ("corruption", link.corruption),
        ("duplication", link.duplication),
        ("reordering", link.reordering),
    ] {
        check_value((0.0..=1.0).contains(&probability), &key(name), || {
            format!("{probability} is not from 0 to 1")
        })?;
    }
    check_value(link.delay <= MAX_DELAY, &key("delay"), || format!("the limit is {}", TimeSpan(MAX_DELAY)))
}

impl FromStr for Cluster {
    type Err = ClusterError;

    fn from_str(text: &str) -> Result<Cluster, ClusterError> {
        let mut cluster: Cluster =
            toml::from_str(text).map_err(|error| ClusterError::from_toml(&error, text))?;
        let keys = toml::de::DeTable::parse(text).map(toml::Spanned::into_inner).unwrap_or_default();
        let is_specified = |key: &str| keys.contains_key(key);
        if !is_specified("nodes") {
            // The clamp makes an oversized network fail under its own key, instead of under the absent `nodes`.
            cluster.nodes =
                cluster.network.node_count().unwrap_or(Cluster::default().nodes).clamp(1, MAX_NODES);
        }
        let describes_timing = ["profile", "card", "network", "outage"].into_iter().any(is_specified);
        if describes_timing && !is_specified("clock") {
            cluster.clock = Clock::Paced;
        }
        cluster.validate().map_err(|error| error.located_in(text))?;
        Ok(cluster)
    }
}
