//! Predicted delays on shared links.

use lanai_fabric::predict::{DelayModel, DelayPercentiles, ModelWarning, PacketFormat, Stream};

use crate::fit::{compute_synthetic_delay_us, generate_samples};

#[test]
fn predict_warns_when_assumption_violated() {
    let model = DelayModel::fit(&generate_samples([0, 1000].into_iter(), compute_synthetic_delay_us), 1)
        .unwrap()
        .model;
    let format = PacketFormat { max_payload_bytes: 4096.try_into().unwrap(), header_bytes: 0 };
    let get_warnings = |network: &str, ends: &[(usize, usize)]| {
        let network = toml::from_str::<lanai_fabric::NetworkConfig>(network).unwrap().build(0).unwrap();
        let streams = Vec::from_iter(ends.iter().map(|&(from, to)| Stream { from, to, size_bytes: 64 }));
        let predictions = model.predict_simultaneous(&network, format, &streams).unwrap();
        Vec::from_iter(predictions.iter().map(|prediction| prediction.warning))
    };
    let chain = "topology = 'chain:3x3'";
    assert_eq!(get_warnings(chain, &[(0, 6), (1, 7), (2, 3), (8, 4)]), [None; 4]);
    assert_eq!(get_warnings(chain, &[(0, 6), (1, 7), (3, 8)]), [Some(ModelWarning::MultiStageContention); 3]);
    assert_eq!(get_warnings(chain, &[(0, 2), (1, 2), (3, 4), (3, 5)]), [Some(ModelWarning::SharedNic); 4]);
    let sites = "topology = 'crossbar:2'\nwide-area = { clusters = 2, delay = '10 ms' }";
    assert_eq!(get_warnings(sites, &[(0, 2), (1, 0)]), [Some(ModelWarning::StoreAndForwardLink), None]);
}

#[test]
fn scattered_percentiles_move_from_discrete_values_to_idle_delay_as_spread_grows() {
    let model = DelayModel::fit(&generate_samples([0, 1000].into_iter(), |_| 13.0), 1).unwrap().model;
    let network = lanai_fabric::NetworkConfig::with_topology("chain:2x3".parse().unwrap()).build(0).unwrap();
    // With its route, CRC and gap, each packet is 1,000 bytes and occupies the link for 4 us.
    let format = PacketFormat { max_payload_bytes: 4096.try_into().unwrap(), header_bytes: 0 };
    let streams = [0, 1, 2].map(|from| Stream { from, to: from + 3, size_bytes: 997 });
    let predict = |spread_us| {
        let spread = std::time::Duration::from_micros(spread_us);
        let DelayPercentiles { p5, median, p95 } =
            model.predict_scattered(&network, format, &streams, spread).unwrap()[0];
        [p5, median, p95].map(|delay_us| (delay_us * 1e3).round() / 1e3)
    };
    assert_eq!(predict(0), [13.0, 17.0, 21.0]);
    let [p5, median, p95] = predict(8);
    assert!(p5 == 13.0 && (13.1..17.0).contains(&median) && (17.0..21.0).contains(&p95), "{median} {p95}");
    assert_eq!(predict(10_000), [13.0; 3]);
}
