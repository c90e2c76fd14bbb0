//! The software transport on every device model.

use lanai_harness::{Backend, Setup};

use super::networks::{check_rdma_and_port_delivery, check_vi_delivery};
use super::*;
use crate::table::{Row, on_each_model};

on_each_model! {
    vi_delivers_once_over_faulty_link,
    rdma_and_port_data_arrive_on_each_backend,
    data_arrives_from_offloaded_transport_on_timed_network,
}

fn vi_delivers_once_over_faulty_link(row: Row) {
    let faults = "[[link]]\nloss = 0.1\ncorruption = 0.1\nduplication = 0.1\nreordering = 0.1";
    let testbed = row.start(Setup::from_file(faults), Backend::InProcess);
    check_vi_delivery(testbed.open_adapter(0), testbed.open_adapter(1), testbed.seed());
}

fn rdma_and_port_data_arrive_on_each_backend(row: Row) {
    row.on_each_backend(2, |testbed| {
        check_rdma_and_port_delivery(testbed.open_adapter(0), testbed.open_adapter(1), testbed.seed());
    });
}

fn data_arrives_from_offloaded_transport_on_timed_network(row: Row) {
    let cluster = "clock = 'virtual'\n[[nic]]\nnode = 0\nmodel = 'myri10g'";
    let testbed = row.start(Setup::from_file(cluster), Backend::InProcess);
    let offloaded = Adapter::new(testbed.device(0)).unwrap();
    assert!(offloaded.is_offloaded());
    check_rdma_and_port_delivery(offloaded, testbed.open_adapter(1), testbed.seed());
}
