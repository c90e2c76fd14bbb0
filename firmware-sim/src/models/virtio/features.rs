//! The features that the device offers, and the checks of those that a driver accepts.

use std::fmt::{self, Display};

use lanai_protocol::virtio::Features;

use super::rules;
use crate::device::DeviceContext;

/// Each set of features, and the features of which each member of the set requires one (5.1.3.1).
const DEPENDENCIES: [(Features, Features); 3] = [
    (Features::HOST_TSO4.union(Features::HOST_TSO6).union(Features::HOST_USO), Features::CSUM),
    (Features::HOST_ECN, Features::HOST_TSO4.union(Features::HOST_TSO6)),
    (
        Features::CTRL_RX
            .union(Features::CTRL_VLAN)
            .union(Features::CTRL_MAC_ADDR)
            .union(Features::MQ)
            .union(Features::RSS)
            .union(Features::NOTF_COAL)
            .union(Features::VQ_NOTF_COAL),
        Features::CTRL_VQ,
    ),
];

/// The features that the device can offer. `MTU` is not one, because Linux would make the maximum its default MTU.
pub(super) const SUPPORTED: Features =
    Features::all().difference(Features::MTU.union(Features::ORDER_PLATFORM));

/// Formats the names of the bits in `flags`, and any bits without a name in hexadecimal.
pub(super) fn format_flags(flags: impl bitflags::Flags<Bits: bitflags::parser::WriteHex>) -> impl Display {
    fmt::from_fn(
        move |f| if flags.is_empty() { f.write_str("0") } else { bitflags::parser::to_writer(&flags, f) },
    )
}

/// Returns whether the device works with the features `accepted`. In strict mode, also reports any violation.
pub(super) fn validate_accepted(context: &DeviceContext, offered: Features, accepted: Features) -> bool {
    let (unknown, has_version_1) = (accepted - offered, accepted.contains(Features::VERSION_1));
    if context.is_strict() {
        if !unknown.is_empty() {
            let detail = format_args!("the driver accepted {}, which is not offered", format_flags(unknown));
            context.fail(rules::FEATURE_NOT_OFFERED, detail);
        }
        if !has_version_1 {
            context.fail(rules::MISSING_FEATURE, "the driver did not accept VERSION_1");
        }
        for (dependents, required) in DEPENDENCIES {
            if accepted.intersects(dependents) && !accepted.intersects(required) {
                let (dependents, required) = (format_flags(accepted & dependents), format_flags(required));
                context.fail(
                    rules::MISSING_FEATURE,
                    format_args!("the driver accepted {dependents} without {required}"),
                );
            }
        }
    }
    unknown.is_empty() && has_version_1
}

/// In strict mode, reports a violation unless `negotiated` has the features `required` for `operation`.
pub(super) fn check_negotiated(
    context: &DeviceContext,
    negotiated: Features,
    required: Features,
    operation: impl Display,
) {
    if context.is_strict() && !negotiated.contains(required) {
        let detail = format_args!("{operation} requires the feature {}", format_flags(required - negotiated));
        context.fail(rules::FEATURE_NOT_NEGOTIATED, detail);
    }
}
