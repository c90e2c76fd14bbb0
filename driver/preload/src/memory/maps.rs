//! The kernel's list of this process's mappings. Unlike a record of the hooks' calls, it also covers `malloc`, `mremap`
//! and direct system calls.

use std::fs;
use std::ops::Range;

use rustix::fs::makedev;
use rustix::mm::ProtFlags;

use super::file::FileId;
use crate::error::{Result, report_errno, to_errno};

const MAPS_PATH: &str = "/proc/thread-self/maps";

#[derive(Clone)]
pub(crate) struct Mapping {
    pub(crate) range: Range<usize>,
    pub(crate) protection: ProtFlags,
    pub(crate) is_shared: bool,
    pub(crate) file: FileId,
    /// The offset of `range.start` in the file.
    pub(crate) file_offset: u64,
}

impl Mapping {
    fn parse(line: &str) -> Option<Mapping> {
        let mut fields = line.split(' ');
        let ((start, end), permissions) = (fields.next()?.split_once('-')?, fields.next()?);
        let (offset, (major, minor)) = (fields.next()?, fields.next()?.split_once(':')?);
        let parse_hex = |text| u64::from_str_radix(text, 16).ok();
        let protections = [('r', ProtFlags::READ), ('w', ProtFlags::WRITE), ('x', ProtFlags::EXEC)];
        let device = makedev(parse_hex(major)? as u32, parse_hex(minor)? as u32);
        Some(Mapping {
            range: parse_hex(start)? as usize..parse_hex(end)? as usize,
            protection: protections
                .into_iter()
                .filter(|(letter, _)| permissions.contains(*letter))
                .map(|(_, flag)| flag)
                .collect(),
            is_shared: permissions.ends_with('s'),
            file: FileId { device, inode: fields.next()?.parse().ok()? },
            file_offset: parse_hex(offset)?,
        })
    }

    /// Returns the part of the mapping that is within `range`.
    pub(crate) fn clip(&self, range: &Range<usize>) -> Option<Mapping> {
        let range = intersect(&self.range, range)?;
        Some(Mapping {
            file_offset: self.file_offset + (range.start - self.range.start) as u64,
            range,
            ..*self
        })
    }
}

/// Returns the common part of two ranges, unless it is empty.
pub(crate) fn intersect(first: &Range<usize>, second: &Range<usize>) -> Option<Range<usize>> {
    Some(first.start.max(second.start)..first.end.min(second.end)).filter(|range| !range.is_empty())
}

/// Returns the mappings in ascending order of address.
pub(crate) fn list_mappings() -> Result<Vec<Mapping>> {
    let text = fs::read(MAPS_PATH).map_err(|error| {
        let message = format!("cannot read {MAPS_PATH}: {error}");
        report_errno(to_errno(error), message)
    })?;
    Ok(String::from_utf8_lossy(&text).lines().filter_map(Mapping::parse).collect())
}
