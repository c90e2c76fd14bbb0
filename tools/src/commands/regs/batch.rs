//! Executes the commands of `lanai regs --batch`, one for each line.

use std::io::{self, BufRead, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use lanai_fabric::units::{Size, TimeSpan};

use super::location::parse_number;
use super::session::Session;
use crate::error::{CommandError, Result};

pub(super) const MAX_READ_COUNT: u16 = 16384;
const MAX_LINE_LEN: usize = 1 << 16;
const MAX_BUFFER_LEN: u64 = 1 << 30;
const DEFAULT_WAIT_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The syntax of each command, whose first word is its name.
const COMMANDS: [&str; 9] = [
    "read LOCATION [COUNT]",
    "write LOCATION VALUE...",
    "set LOCATION MASK",
    "clear LOCATION MASK",
    "wait LOCATION MASK VALUE [TIMEOUT]",
    "list [PATTERN]",
    "dma NAME SIZE",
    "sleep TIME",
    "reset",
];

/// Parses a number, or the bus address of a location in a buffer. `low(…)` and `high(…)` select 32 bits of it.
fn parse_value(session: &Session, text: &str) -> Result<u64> {
    let parse_operand = |operand: &str| {
        if operand.starts_with(|first: char| first.is_ascii_alphabetic()) {
            session.get_bus_address(&session.parse_location(&format!("{operand}/8"))?)
        } else {
            parse_number(operand)
        }
    };
    match text.strip_suffix(')').and_then(|call| call.split_once('(')) {
        Some(("low", operand)) => Ok(parse_operand(operand)? & u64::from(u32::MAX)),
        Some(("high", operand)) => Ok(parse_operand(operand)? >> 32),
        _ => parse_operand(text),
    }
}

/// Parses a time, which may have a space before its unit.
fn parse_time(words: &[&str]) -> Result<Duration> {
    Ok(words.join(" ").parse::<TimeSpan>().map_err(CommandError::invalid_input)?.0)
}

/// Polls `location` until its bits in `mask` equal `expected`.
fn wait_until_equal(
    session: &mut Session,
    location: &str,
    mask: u64,
    expected: u64,
    timeout: Duration,
) -> Result<()> {
    if expected & !mask != 0 {
        return Err(CommandError::invalid_input(format!(
            "the value {expected:#x} has bits outside the mask {mask:#x}"
        )));
    }
    let (parsed_location, start_time) = (session.parse_location(location)?, Instant::now());
    loop {
        // The clock is read first, so that being descheduled cannot cause a timeout.
        let has_expired = start_time.elapsed() >= timeout;
        match session.read_value(&parsed_location)? {
            value if value & mask == expected => return Ok(()),
            value if has_expired => {
                return Err(CommandError::Failed(format!(
                    "{location} is {value:#x} after {timeout:?}; expected {expected:#x} in the bits {mask:#x}"
                )));
            }
            _ => thread::sleep(POLL_INTERVAL),
        }
    }
}

fn execute_line(session: &mut Session, line: &str) -> Result<()> {
    let line = line.trim_start_matches('\u{feff}').split('#').next().unwrap_or_default().to_lowercase();
    match *Vec::from_iter(line.split_whitespace()) {
        [] => Ok(()),
        ["read", location] => session.print_values(&session.parse_location(location)?, 1),
        ["read", location, count] => match u16::try_from(parse_number(count)?) {
            Ok(count @ 1..=MAX_READ_COUNT) => {
                session.print_values(&session.parse_location(location)?, count.into())
            }
            _ => Err(CommandError::invalid_input(format!(
                "the count is {count}; expected 1 to {MAX_READ_COUNT}"
            ))),
        },
        ["write", location, ref values @ ..] if !values.is_empty() => {
            let values =
                values.iter().map(|value| parse_value(session, value)).collect::<Result<Vec<_>>>()?;
            session.write_values(&session.parse_location(location)?, &values)
        }
        [command @ ("set" | "clear"), location, mask] => {
            let (location, mask) = (session.parse_location(location)?, parse_number(mask)?);
            let value = session.read_value(&location)?;
            session.write_values(&location, &[if command == "set" { value | mask } else { value & !mask }])
        }
        ["wait", location, mask, expected, ref timeout @ ..] => {
            let timeout = if timeout.is_empty() { DEFAULT_WAIT_TIMEOUT } else { parse_time(timeout)? };
            wait_until_equal(session, location, parse_number(mask)?, parse_value(session, expected)?, timeout)
        }
        ["list"] => session.list_registers(""),
        ["list", pattern] => session.list_registers(pattern),
        ["dma", name, ref size @ ..] if !size.is_empty() => match size.join(" ").parse() {
            Ok(size @ Size(1..=MAX_BUFFER_LEN)) => session.allocate_buffer(name, size.bytes()),
            Ok(size) => {
                Err(CommandError::invalid_input(format!("the size is {size}; expected 1 B to 1 GiB")))
            }
            Err(error) => Err(CommandError::invalid_input(error)),
        },
        ["sleep", ref time @ ..] if !time.is_empty() => parse_time(time).map(thread::sleep),
        ["reset"] => Ok(session.opened_device()?.reset()?),
        [name, ..] => Err(CommandError::InvalidInput(
            match COMMANDS.iter().find(|syntax| syntax.split(' ').next() == Some(name)) {
                Some(syntax) => format!("wrong number of operands; expected `{syntax}`"),
                None => format!("there is no command {name:?}; expected one of: {}", COMMANDS.join(", ")),
            },
        )),
    }
}

/// Executes the lines of `input` as they arrive. An error ends the run, unless `is_interactive` is set.
pub(super) fn execute_lines(
    session: &mut Session,
    input: &mut dyn BufRead,
    is_interactive: bool,
) -> Result<()> {
    for line_number in 1u64.. {
        if is_interactive {
            io::stderr().write_all(b"regs> ")?;
        }
        let mut line = String::new();
        let result = match input.take(MAX_LINE_LEN as u64 + 1).read_line(&mut line) {
            Ok(0) => break,
            Ok(..=MAX_LINE_LEN) => line.split('\r').try_for_each(|line| execute_line(session, line)),
            Ok(_) => {
                return Err(CommandError::invalid_input(format!(
                    "line {line_number} exceeds {MAX_LINE_LEN} bytes"
                )));
            }
            Err(error) => {
                return Err(CommandError::invalid_input(format!("cannot read line {line_number}: {error}")));
            }
        };
        let add_line_number = |message| format!("line {line_number}: {message}");
        match result {
            Err(error) if is_interactive => eprintln!("{error}"),
            Err(CommandError::Failed(message)) => return Err(CommandError::Failed(add_line_number(message))),
            Err(CommandError::InvalidInput(message)) => {
                return Err(CommandError::InvalidInput(add_line_number(message)));
            }
            result => result?,
        }
    }
    Ok(())
}
