use std::time::Duration;

use super::*;

fn parse_error(text: &str) -> String {
    text.parse::<Cluster>().unwrap_err().to_string()
}

#[test]
fn empty_file_parses_as_default_cluster() {
    assert_eq!("\u{feff}# nothing\r\n".parse::<Cluster>().unwrap(), Cluster::default());
}

#[test]
fn link_faults_parse_with_units() {
    let cluster: Cluster = "[[link]]\nloss = 1\nreordering = \"25%\"\ndelay = \"1.5 ms\"".parse().unwrap();
    let delay = Duration::from_micros(1500);
    assert_eq!(cluster.links, [LinkFaults { loss: 1.0, reordering: 0.25, delay, ..LinkFaults::default() }]);
}

#[test]
fn parse_error_reports_line_and_cause() {
    for (text, expected_prefix) in [
        ("seed = 1\nnode = 4", "line 2: unknown key `node`; did you mean `nodes`?"),
        ("[[link]]\n\nLos = 0.1", "line 3: unknown key `Los`; did you mean `loss`?"),
        ("\nnodes = 1000000000", "line 2: nodes: 1000000000 is not from 1 to 8192"),
        ("nodes = -1", "line 1: invalid value: integer `-1`, expected a whole number"),
        ("clock = \"slow\"", "line 1: unknown choice `slow`, expected one of `fast`"),
        ("[[link]]\n[[link]]\nnode = 2", "line 3: link.1.node: there is no node 2"),
        ("[[link]]\ndelay = 5", "line 2: \"5\" is not a time"),
        ("[link]\nloss = 0.5", "line 1: invalid type: one [table]"),
        ("[network]\ntopolgy = 'mesh:2x2'", "line 2: unknown key `topolgy`; did you mean `topology`?"),
        ("nodes = 3\nnetwork.topology = 'mesh:2x2'", "line 1: nodes: the network has 4, not 3"),
        ("[network]\ntopology = 'mesh:99999x99999'", "line 2: \"mesh:99999x99999\" is not a topology"),
        ("[[network.cable]]\nends = ['nic0', 'nic99999']", "line 2: network.cable.0.ends: nic99999 exceeds"),
        ("[card]\n\npacket = '1 MiB'", "line 3: card.packet: 1 MiB is not from 256 B"),
        ("[[outage]]\ncable = 'switch1.0'", "line 2: outage.0.cable: there is no cable at switch1.0"),
        ("model = 'e1000'", "line 1: unknown choice `e1000`, expected one of `myri10g`, `z8e`, `ixgbe`"),
        ("model = 'igb'\nfirmware = 'a.dat'", "line 2: firmware: only the z8e model runs a firmware image"),
        ("[[nic]]\nnode = 2\nmodel = 'igb'", "line 2: nic.0.node: there is no node 2"),
        ("[[nic]]\nnode = 1\nfirmware = 'a.dat'", "line 3: nic.0.firmware: only the z8e model"),
        ("nodes = 2\nnodes = 3", "line 2: duplicate key"),
    ] {
        assert!(parse_error(text).starts_with(expected_prefix), "{}", parse_error(text));
    }
}

#[test]
fn load_fails_with_path_when_file_exceeds_limit() {
    let error = Cluster::load("/dev/zero").unwrap_err();
    assert_eq!(error.to_string(), "/dev/zero: the file is larger than the limit of 16 MiB");
}

#[test]
fn node_count_defaults_to_that_of_topology() {
    assert_eq!("network.topology = 'clos:128'".parse::<Cluster>().unwrap().nodes, 128);
}

#[test]
fn card_key_overrides_one_profile_value() {
    let cluster: Cluster =
        "profile = 'Myri-10G'\ncard.send-cycles = 7\nnetwork.channels = 'ONE'".parse().unwrap();
    assert_eq!(cluster.card_timing(), CardTiming { send_cycles: 7, ..Profile::Myri10g.card_timing() });
    assert_eq!(cluster.build_network().unwrap().default_link_params().rate.to_string(), "10 Gb/s");
}

#[test]
fn nic_tables_override_model_and_firmware_relative_to_file() {
    let directory = tempfile::tempdir().unwrap();
    let nics = "[[nic]]\nnode = 1\nmodel = 'Virtio-Net'\n[[nic]]\nnode = 2\nfirmware = '/b.dat'";
    let path = directory.path().join("cluster.toml");
    std::fs::write(&path, format!("nodes = 3\nmodel = 'z8e'\nfirmware = 'images/a.dat'\n{nics}")).unwrap();
    let image = directory.path().join("images/a.dat");
    let expected =
        [(Model::Z8e, Some(&*image)), (Model::VirtioNet, None), (Model::Z8e, Some("/b.dat".as_ref()))];
    assert_eq!(Cluster::load(path).unwrap().list_models(), expected);
}

#[test]
fn model_has_same_name_in_file_and_on_command_line() {
    for model in Model::ALL {
        assert_eq!(format!("model = '{model}'").parse::<Cluster>().unwrap().model, model);
        assert_eq!(clap::ValueEnum::from_str(&model.to_string(), false), Ok(model));
    }
}
