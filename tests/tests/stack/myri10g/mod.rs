//! Checks that the model reproduces the behaviour of Myricom's firmware 1.4.57, and that the driver supports it.

mod driver;
mod model;
mod ownership;

use std::any::Any;

use lanai_firmware::Myri10g;
use lanai_harness::{FunctionId, Testbed};

/// Delivers the longest pause frame, about 3.4 ms, to the first function of nic0.
fn deliver_pause_frame(testbed: &Testbed) {
    testbed.simulation().with_firmware(|firmware| {
        firmware
            .with_function(testbed.runtime().now(), FunctionId { nic: 0, function: 0 }, |model, _| {
                (model as &mut dyn Any)
                    .downcast_mut::<Myri10g>()
                    .unwrap()
                    .receive_pause_frame(testbed.runtime().now(), u16::MAX);
            })
            .unwrap();
    });
}
