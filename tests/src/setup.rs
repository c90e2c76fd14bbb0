//! The configuration of a test's cluster.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use lanai_firmware::Model;
use lanai_firmware::device::{DeviceModel, DeviceParams};

/// Creates the device model of each newly opened PCI function.
#[derive(Clone)]
pub(crate) struct ModelConstructor(
    pub(crate) Arc<dyn Fn(DeviceParams) -> lanai_driver::Result<Box<dyn DeviceModel>> + Send + Sync>,
);

impl fmt::Debug for ModelConstructor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ModelConstructor")
    }
}

/// The execution environment of the firmware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// The test's thread, in virtual time. Runs are deterministic.
    InProcess,
    /// A separate process, reached through vfio-user, in real time.
    Process,
}

impl Backend {
    /// All backends.
    pub const ALL: [Backend; 2] = [Backend::InProcess, Backend::Process];
}

/// A builder for a [`Testbed`](crate::Testbed).
///
/// Strict mode, which enables the expensive driver checks, is on by default. The environment variable `LANAI_SEED`
/// overrides the seed.
#[derive(Clone, Debug)]
pub struct Setup {
    cluster_toml: String,
    seed: Option<u64>,
    strict: bool,
    /// Top-level keys that replace those of `cluster_toml`.
    overrides: toml::Table,
    pub(crate) custom_model: Option<ModelConstructor>,
}

impl Setup {
    /// Describes `nodes` NICs on one switch.
    pub fn new(nodes: usize) -> Setup {
        Setup::from_file(&format!("nodes = {nodes}"))
    }

    /// Describes the cluster in `text`, the contents of a cluster file.
    pub fn from_file(text: &str) -> Setup {
        Setup {
            cluster_toml: text.into(),
            seed: None,
            strict: true,
            overrides: toml::Table::new(),
            custom_model: None,
        }
    }

    /// Sets the random seed of the cluster.
    pub fn seed(self, seed: u64) -> Setup {
        Setup { seed: Some(seed), ..self }
    }

    /// Disables strict mode, as `lanai sim` does by default.
    pub fn lenient(self) -> Setup {
        Setup { strict: false, ..self }
    }

    /// Sets the cluster's `direct-path` key. With `false`, every transport packet is sent as an Ethernet frame.
    pub fn direct_path(self, is_enabled: bool) -> Setup {
        self.override_key("direct-path", is_enabled)
    }

    /// Sets the cluster's `model` key, the device model of each NIC that no `[[nic]]` table overrides.
    pub fn model(self, model: Model) -> Setup {
        self.override_key("model", model.to_string())
    }

    /// Sets the cluster's `firmware` key, the image that [`Model::Z8e`] runs.
    pub fn firmware(self, path: impl AsRef<Path>) -> Setup {
        self.override_key("firmware", path.as_ref().display().to_string())
    }

    fn override_key(mut self, key: &str, value: impl Into<toml::Value>) -> Setup {
        self.overrides.insert(key.into(), value.into());
        self
    }

    /// Replaces the top-level model with the device model that `constructor` creates. With [`Backend::Process`], the
    /// vfio-user server then runs on a thread of the test.
    pub fn custom_model(
        self,
        constructor: impl Fn(DeviceParams) -> lanai_driver::Result<Box<dyn DeviceModel>> + Send + Sync + 'static,
    ) -> Setup {
        Setup { custom_model: Some(ModelConstructor(Arc::new(constructor))), ..self }
    }

    /// Returns the cluster file with these settings applied. Invalid TOML is returned unchanged, for the cluster
    /// parser to report.
    #[track_caller]
    pub(crate) fn to_cluster_toml(&self) -> String {
        let Ok(mut table) = self.cluster_toml.parse::<toml::Table>() else {
            return self.cluster_toml.clone();
        };
        table.entry("strict").or_insert(self.strict.into());
        table.extend(self.overrides.clone());
        let seed_variable = std::env::var("LANAI_SEED").ok();
        let seed = seed_variable
            .map(|seed| seed.parse().expect("LANAI_SEED must be an unsigned integer"))
            .or(self.seed);
        // TOML's integers are signed.
        table.extend(seed.map(|seed| ("seed".into(), (seed.cast_signed() & i64::MAX).into())));
        table.to_string()
    }
}
