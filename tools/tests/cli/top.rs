//! Traffic classes in `lanai top`.

use std::time::Duration;

use lanai_harness::Testbed;
use lanai_userlib::{Adapter, Class, Queue, ViAttributes};

use crate::run_json;

#[test]
fn top_shows_class_reservation_and_rtt() {
    let (testbed, timeout) = (Testbed::with_process(2), Duration::from_secs(20));
    let attributes = ViAttributes { service: Class::Video.into(), ..ViAttributes::default() };
    let [sender, receiver] =
        [0, 1].map(|nic| Adapter::new(testbed.device(nic)).unwrap().vi(attributes).unwrap());
    receiver.post_receive(receiver.adapter().buffer(8).unwrap(), 0).unwrap();
    sender.connect_local(&receiver, timeout).unwrap();
    sender.reserve(1_000_000).unwrap();
    sender.send_copy(b"frame", None, 0).unwrap();
    sender.wait(Queue::Send, timeout).unwrap().result.unwrap();

    let functions = run_json(&["top", "--dir", testbed.folder().to_str().unwrap(), "-c1", "--interval=10ms"]);
    let video = functions[0]["classes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|class_row| class_row["class"] == "video")
        .unwrap();
    assert_eq!((&video["flows"], &video["reserved-bits"]), (&1.into(), &8e6.into()));
    assert!(video["round-trip-us"].as_u64().unwrap() > 0);
}
