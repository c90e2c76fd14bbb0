//! The kinds of fault, and their text form.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use arrayvec::ArrayString;
use lanai_fabric::units::{Probability, TimeSpan, UnitError};
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use crate::id::{FunctionId, FunctionSelector};

/// The maximum delay that a link fault can add.
pub const MAX_DELAY: Duration = Duration::from_secs(60);

/// The maximum length of a command's name in bytes.
const MAX_COMMAND_NAME_LEN: usize = 32;

/// The firmware command that a fault selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum CommandId {
    /// The command with this number.
    #[strum(to_string = "{0}")]
    Number(u32),
    /// The command that [`PciDevice::find_command`](crate::device::PciDevice::find_command) returns for this name.
    #[strum(to_string = "{0}")]
    Name(ArrayString<MAX_COMMAND_NAME_LEN>),
}

impl From<u32> for CommandId {
    fn from(number: u32) -> CommandId {
        CommandId::Number(number)
    }
}

/// A link or device fault. Probabilities are per packet, from 0 to 1.
#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(try_from = "String", into = "String")]
#[strum(serialize_all = "kebab-case")]
pub enum Fault {
    /// `loss 1%`: the link drops packets with this probability.
    Loss(f64),
    /// `corruption 1%`: the link corrupts packets with this probability.
    Corruption(f64),
    /// `duplication 1%`: the link duplicates packets with this probability.
    Duplication(f64),
    /// `reordering 1%`: the link delays packets behind later ones with this probability.
    Reordering(f64),
    /// `delay 2ms`: the link adds this delay to every packet.
    Delay(Duration),
    /// The link goes down.
    LinkDown,
    /// The link comes up.
    LinkUp,
    /// `fail-command up`: the next instance of this command, or of any if `None`, returns an error.
    FailCommand(Option<CommandId>),
    /// `ignore-command up`: the next instance of this command, or of any if `None`, gets no reply.
    IgnoreCommand(Option<CommandId>),
    /// Transmit hang: the device does not process its send queues until the driver resets it.
    StuckSend,
    /// The next interrupt is not delivered.
    LostInterrupt,
    /// Every connected interrupt vector is signalled without a cause.
    SpuriousInterrupt,
    /// The next DMA is aborted, which stops the function until the driver resets it.
    DmaFault,
    /// The device reboots after an internal error, and its configuration space returns to the power-on state.
    Reboot,
    /// Surprise removal: every read returns all ones.
    Remove,
    /// Restores the link, and cancels the faults that have not been triggered.
    Clear,
}

/// The reason why a fault specification is invalid.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidFault {
    /// The first word is not in [`Fault::KINDS`].
    #[error("unknown fault {kind:?}; expected one of {}", Fault::KINDS.join(", "))]
    UnknownKind {
        /// The first word.
        kind: String,
    },
    /// A probability or delay cannot be parsed.
    #[error("{kind}: {error}")]
    InvalidValue {
        /// The kind of fault.
        kind: String,
        /// The parse error.
        error: UnitError,
    },
    /// A fault without parameters has a value.
    #[error("fault `{kind}` takes no value, but got {value:?}")]
    UnexpectedValue {
        /// The kind of fault.
        kind: String,
        /// The text after the kind.
        value: String,
    },
    /// A command is neither a number nor a name that the device model knows.
    #[error("unknown command {name:?}; expected a number, or a name as `lanai trace` shows it")]
    UnknownCommand {
        /// The command as written.
        name: String,
    },
    /// A probability is out of range.
    #[error("the probability {probability} is not from 0 to 1")]
    ProbabilityOutOfRange {
        /// The probability.
        probability: f64,
    },
    /// A delay exceeds [`MAX_DELAY`].
    #[error("the delay {} exceeds the limit of {}", TimeSpan(*delay), TimeSpan(MAX_DELAY))]
    DelayTooLong {
        /// The delay.
        delay: Duration,
    },
}

/// The scope to which an injected fault was applied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum InjectionResult {
    /// The NIC's link, which all of its functions share.
    Link,
    /// These connected functions.
    Functions(Vec<FunctionId>),
    /// No selected function is connected, so the fault is deferred until a driver connects.
    Waiting,
}

/// A fault that is in effect, or that is pending and has not been triggered.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActiveFault {
    /// The affected NIC or function.
    pub target: FunctionSelector,
    /// The fault.
    pub fault: Fault,
}

impl Fault {
    /// The keyword of each kind of fault.
    pub const KINDS: &[&str] = Fault::VARIANTS;

    fn probability(self) -> Option<f64> {
        match self {
            Fault::Loss(probability)
            | Fault::Corruption(probability)
            | Fault::Duplication(probability)
            | Fault::Reordering(probability) => Some(probability),
            _ => None,
        }
    }

    /// Returns the command that a command fault selects.
    pub(crate) fn command(self) -> Option<CommandId> {
        match self {
            Fault::FailCommand(command) | Fault::IgnoreCommand(command) => command,
            _ => None,
        }
    }

    /// Checks the range of the fault's parameter.
    pub(crate) fn validate(self) -> Result<(), InvalidFault> {
        match (self, self.probability()) {
            (_, Some(probability)) if !(0.0..=1.0).contains(&probability) => {
                Err(InvalidFault::ProbabilityOutOfRange { probability })
            }
            (Fault::Delay(delay), _) if delay > MAX_DELAY => Err(InvalidFault::DelayTooLong { delay }),
            _ => Ok(()),
        }
    }
}

/// Parses a command's name or number. An empty `text` selects any command.
fn parse_command(text: &str) -> Result<Option<CommandId>, InvalidFault> {
    let command = if text.is_empty() {
        return Ok(None);
    } else if let Some(digits) = text.strip_prefix("0x") {
        u32::from_str_radix(digits, 16).ok().map(CommandId::Number)
    } else if text.starts_with(char::is_alphabetic) {
        text.parse().ok().map(CommandId::Name)
    } else {
        text.parse().ok().map(CommandId::Number)
    };
    command.map(Some).ok_or_else(|| InvalidFault::UnknownCommand { name: text.into() })
}

impl FromStr for Fault {
    type Err = InvalidFault;

    fn from_str(text: &str) -> Result<Fault, InvalidFault> {
        let text = text.trim().to_lowercase().replace('_', "-");
        let (kind, value) = text.split_once([' ', '=']).unwrap_or((&text, ""));
        let value = value.trim();
        let invalid_value = |error| InvalidFault::InvalidValue { kind: kind.into(), error };
        let parse_probability = || value.parse().map(|Probability(fraction)| fraction).map_err(invalid_value);
        let without_value = |fault| match value {
            "" => Ok(fault),
            _ => Err(InvalidFault::UnexpectedValue { kind: kind.into(), value: value.into() }),
        };
        let fault = match kind {
            "loss" => Fault::Loss(parse_probability()?),
            "corruption" => Fault::Corruption(parse_probability()?),
            "duplication" => Fault::Duplication(parse_probability()?),
            "reordering" => Fault::Reordering(parse_probability()?),
            "delay" => Fault::Delay(value.parse::<TimeSpan>().map_err(invalid_value)?.0),
            "fail-command" => Fault::FailCommand(parse_command(value)?),
            "ignore-command" => Fault::IgnoreCommand(parse_command(value)?),
            "link-down" => without_value(Fault::LinkDown)?,
            "link-up" => without_value(Fault::LinkUp)?,
            "stuck-send" => without_value(Fault::StuckSend)?,
            "lost-interrupt" => without_value(Fault::LostInterrupt)?,
            "spurious-interrupt" => without_value(Fault::SpuriousInterrupt)?,
            "dma-fault" => without_value(Fault::DmaFault)?,
            "reboot" => without_value(Fault::Reboot)?,
            "remove" => without_value(Fault::Remove)?,
            "clear" => without_value(Fault::Clear)?,
            _ => return Err(InvalidFault::UnknownKind { kind: kind.into() }),
        };
        fault.validate()?;
        Ok(fault)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.into())?;
        match (*self, self.probability()) {
            (_, Some(probability)) => write!(f, " {probability}"),
            (Fault::Delay(delay), _) => write!(f, " {}", TimeSpan(delay)),
            _ => self.command().map_or(Ok(()), |command| write!(f, " {command}")),
        }
    }
}

impl TryFrom<String> for Fault {
    type Error = InvalidFault;

    fn try_from(text: String) -> Result<Fault, InvalidFault> {
        text.parse()
    }
}

impl From<Fault> for String {
    fn from(fault: Fault) -> String {
        fault.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn display_round_trips_for_every_kind() {
        for kind in Fault::KINDS {
            let texts = ["", " 0.25", " 1500 ns", " SET_MTU", " 0x77"].map(|value| format!("{kind}{value}"));
            let faults: Vec<Fault> = texts.iter().filter_map(|text| text.parse().ok()).collect();
            assert!(!faults.is_empty(), "no text parses as {kind}");
            for fault in faults {
                assert_eq!(fault.to_string().parse(), Ok(fault));
            }
        }
    }

    #[test]
    fn parse_error_names_the_cause() {
        let parse_error = |text: &str| text.parse::<Fault>().unwrap_err().to_string();
        assert!(parse_error("explode").contains("expected one of loss, corruption"));
        assert!(parse_error("reboot now").contains("takes no value"));
        assert!(parse_error("fail-command 0xq").contains("\"0xq\""));
        assert!(parse_error("delay 120s").contains("exceeds the limit"));
        assert!(parse_error("loss 150%").starts_with("loss: "));
    }
}
