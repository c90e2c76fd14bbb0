//! Gives the same commands, descriptors and frames to the behavioural Myri-10G model and to Myricom's firmware on the
//! `z8e` model, and compares everything that the host can observe. `docs/myri10g.md` lists the intended differences.
//!
//! The tests need Myricom's images in the directory `LANAI_TEST_IMAGES`, so they are ignored by default.
//! `tests/run z8e` fetches the images and runs them.

mod commands;
mod host;
mod requests;
mod traffic;

use std::path::PathBuf;

use host::{Host, Observation, Operation};

use lanai_harness::{Backend, Model, Setup};

const IMAGES: [&str; 4] = ["eth", "ethp", "rss_eth", "rss_ethp"];

/// The behavioural model and the vendor's firmware, which have both been given the same image.
struct HostPair {
    image_name: &'static str,
    model: Host,
    vendor: Host,
}

impl HostPair {
    fn start(image_name: &'static str) -> HostPair {
        let directory = std::env::var_os("LANAI_TEST_IMAGES").expect("LANAI_TEST_IMAGES must be set");
        let path = PathBuf::from(directory).join(format!("myri10ge_{image_name}_z8e.dat"));
        let image = std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let [model, vendor] = [Setup::new(1), Setup::new(1).model(Model::Z8e).firmware(path)]
            .map(|setup| Host::open(setup.start(Backend::InProcess), &image));
        HostPair { image_name, model, vendor }
    }

    fn supports_slices(&self) -> bool {
        self.image_name.starts_with("rss")
    }

    /// Applies `operation` to both NICs, asserts that the results are equal, and returns the result.
    fn apply(&mut self, operation: &Operation, handles_interrupts: bool) -> Observation {
        let drop_count = self.model.count_drops();
        let replies = [self.model.execute(operation), self.vendor.execute(operation)];
        let has_dropped = self.model.count_drops() != drop_count;
        let [model, vendor] =
            [(&mut self.model, replies[0]), (&mut self.vendor, replies[1])].map(|(host, reply)| {
                if handles_interrupts {
                    host.handle_interrupts();
                }
                if has_dropped {
                    host.wait_for_drop_report();
                    host.handle_interrupts();
                }
                host.observe(reply)
            });
        let differences = model.describe_differences(&vendor);
        let (image_name, differences) = (self.image_name, differences.join("\n"));
        assert!(differences.is_empty(), "{image_name}:\n{differences}\nafter {operation:x?}");
        vendor
    }
}
