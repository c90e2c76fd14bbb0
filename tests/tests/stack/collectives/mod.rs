//! End-to-end tests of groups and collectives.

mod failures;
mod isolation;
mod membership;
mod offload;
mod reference;
mod threads;

use std::sync::Arc;
use std::time::Duration;

use lanai_harness::{Backend, Setup, Testbed};
use lanai_userlib::group::{Algorithm, Site};
use lanai_userlib::{Adapter, Group, GroupOptions};

const TIMEOUT: Duration = Duration::from_secs(200);

fn start_cluster(file: &str) -> Testbed {
    Setup::from_file(file).start(Backend::InProcess)
}

/// Creates a group with one member per adapter, calls `run_member` on each member's thread, and returns the results in
/// rank order.
fn run_on_adapters<T: Send + 'static>(
    adapters: Vec<Adapter>,
    run_member: impl Fn(Group) -> T + Send + Sync + 'static,
) -> Vec<T> {
    let ports: Vec<_> =
        adapters.iter().map(|adapter| adapter.open_port(None, Default::default()).unwrap()).collect();
    let members: Arc<[_]> = ports.iter().map(|port| port.address()).collect();
    let run_member = Arc::new(run_member);
    let spawn = |port| {
        let (members, run_member) = (members.clone(), run_member.clone());
        let body = move || run_member(Group::create(port, &members, GroupOptions::default()).unwrap());
        adapters[0].runtime().spawn("member", body).unwrap()
    };
    let threads: Vec<_> = ports.into_iter().map(spawn).collect();
    threads.into_iter().map(|thread| thread.join(TIMEOUT).unwrap()).collect()
}

/// Calls [`run_on_adapters`] with one adapter on each of the first `member_count` NICs.
fn run_on_nics<T: Send + 'static>(
    testbed: &Testbed,
    member_count: usize,
    run_member: impl Fn(Group) -> T + Send + Sync + 'static,
) -> Vec<T> {
    run_on_adapters(
        (0..member_count).map(|nic| Adapter::new(testbed.device(nic)).unwrap()).collect(),
        run_member,
    )
}

fn forced_options(algorithm: Algorithm, site: Site) -> GroupOptions {
    GroupOptions { algorithm: Some(algorithm), site: Some(site), ..GroupOptions::default() }
}

/// Returns the default options, followed by each valid forced combination of algorithm and execution site.
fn option_variants() -> impl Iterator<Item = GroupOptions> {
    use Algorithm::*;
    let host_options =
        [Direct, Tree, Ring, Doubling, TwoLayer].map(|algorithm| forced_options(algorithm, Site::Host));
    let offload_options = [Direct, Tree, Ring, Doubling, TwoLayer, Multicast]
        .map(|algorithm| forced_options(algorithm, Site::Card));
    std::iter::once(GroupOptions::default()).chain(host_options).chain(offload_options)
}
