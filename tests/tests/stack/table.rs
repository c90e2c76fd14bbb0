//! The table of device models on which the Ethernet, offload, fault and software-transport tests run.
//!
//! `on_each_model!` makes one test of each function for each row, such as `ethernet::igb::drop_waits_for_pending_sends`.
//! The `z8e` row needs a firmware image, so its tests are ignored: `tests/suites/z8e.sh` runs them with
//! `LANAI_TEST_FIRMWARE` set to each image.

use std::ops::Deref;

use lanai_driver::{Config, Nic};
use lanai_harness::{Backend, Model, Setup, Testbed};
use lanai_userlib::Adapter;

macro_rules! on_each_model {
    ($($test:ident),* $(,)?) => {
        on_each_model!(@row myri10g: Myri10g, true, {}, $($test)*);
        on_each_model!(@row myri10g_stock: Myri10g, false, {}, $($test)*);
        on_each_model!(@row z8e: Z8e, false, { #[ignore = "needs LANAI_TEST_FIRMWARE"] }, $($test)*);
        on_each_model!(@row ixgbe: Ixgbe, false, {}, $($test)*);
        on_each_model!(@row igb: Igb, false, {}, $($test)*);
        on_each_model!(@row virtio_net: VirtioNet, false, {}, $($test)*);
        on_each_model!(@row virtio_net_split: VirtioNetSplit, false, {}, $($test)*);
    };
    (@row $name:ident: $model:ident, $extension:literal, $attributes:tt, $($test:ident)*) => {
        mod $name {
            $(crate::table::on_each_model!(@test $test: $model, $extension, $attributes);)*
        }
    };
    (@test $test:ident: $model:ident, $extension:literal, { $(#[$attribute:meta])* }) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            super::$test(crate::table::Row::new(lanai_harness::Model::$model, $extension));
        }
    };
}
pub(crate) use on_each_model;

/// A device model, and the configuration of its driver.
#[derive(Clone)]
pub struct Row {
    pub model: Model,
    pub config: Config,
}

impl Row {
    pub fn new(model: Model, extension: bool) -> Row {
        Row { model, config: Config { extension, firmware_folder: None, ..Config::default() } }
    }

    /// Returns the behavioural Myri-10G with and without lanai's firmware extension.
    pub fn list_myri10g() -> [Row; 2] {
        [true, false].map(|extension| Row::new(Model::Myri10g, extension))
    }

    pub fn is_myri10g(&self) -> bool {
        matches!(self.model, Model::Myri10g | Model::Z8e)
    }

    pub fn configure(mut self, change: impl FnOnce(&mut Config)) -> Row {
        change(&mut self.config);
        self
    }

    /// Starts the cluster of `setup` with this row's model.
    pub fn start(&self, setup: Setup, backend: Backend) -> RowTestbed {
        let mut setup = setup.model(self.model);
        if self.model == Model::Z8e {
            setup = setup
                .firmware(std::env::var_os("LANAI_TEST_FIRMWARE").expect("LANAI_TEST_FIRMWARE is not set"));
        }
        RowTestbed { testbed: setup.start(backend), config: self.config.clone() }
    }

    pub fn start_in_process(&self, node_count: usize) -> RowTestbed {
        self.start(Setup::new(node_count), Backend::InProcess)
    }

    pub fn on_each_backend(&self, node_count: usize, test: impl Fn(&RowTestbed)) {
        Backend::ALL.into_iter().for_each(|backend| test(&self.start(Setup::new(node_count), backend)));
    }
}

/// A testbed that opens NICs with its row's configuration.
pub struct RowTestbed {
    pub testbed: Testbed,
    pub config: Config,
}

impl RowTestbed {
    #[track_caller]
    pub fn nic(&self, nic: usize) -> Nic {
        self.testbed.nic_with(nic, &self.config)
    }

    /// Opens an adapter with the software transport.
    pub fn open_adapter(&self, nic: usize) -> Adapter {
        Adapter::on_host(self.nic(nic)).unwrap()
    }

    /// Returns the number of dropped frames of all connected functions.
    pub fn count_drops(&self) -> u64 {
        self.status().functions.iter().flat_map(|function| function.drops.values()).sum()
    }
}

impl Deref for RowTestbed {
    type Target = Testbed;

    fn deref(&self) -> &Testbed {
        &self.testbed
    }
}
