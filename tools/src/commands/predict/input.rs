//! Reads the input files of `lanai predict`.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use lanai_fabric::units::Size;

use crate::error::CommandError;

const MAX_FILE_SIZE: Size = Size(32 << 20);

/// Returns an input error that names `path`.
pub(crate) fn file_error(path: &Path, cause: impl Display) -> CommandError {
    CommandError::invalid_input(format!("{}: {cause}", path.display()))
}

/// Reads the file at `path`, or standard input if `path` is `-`.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    let input: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    if input.take(MAX_FILE_SIZE.0 + 1).read_to_end(&mut bytes)? > MAX_FILE_SIZE.bytes() {
        return Err(io::Error::other(format!("the file is larger than the limit of {MAX_FILE_SIZE}")));
    }
    Ok(decode_text(&bytes))
}

/// Decodes `bytes` as UTF-16 if they start with its byte order mark, as spreadsheet exports do, and otherwise as UTF-8.
fn decode_text(bytes: &[u8]) -> String {
    let (units, from_bytes): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xff, 0xfe, units @ ..] => (units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => (units, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => return String::from_utf8_lossy(text).into_owned(),
    };
    let units: Vec<u16> = units.as_chunks().0.iter().copied().map(from_bytes).collect();
    String::from_utf16_lossy(&units)
}

#[cfg(test)]
mod tests {
    use super::decode_text;

    #[test]
    fn decode_text_follows_and_strips_byte_order_mark() {
        for bytes in [&b"\xc2\xb5s"[..], b"\xef\xbb\xbf\xc2\xb5s", b"\xff\xfe\xb5\0s\0", b"\xfe\xff\0\xb5\0s"]
        {
            assert_eq!(decode_text(bytes), "\u{b5}s", "{bytes:x?}");
        }
    }
}
