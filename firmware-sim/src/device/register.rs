//! The declaration of a device's registers.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The effect of reads and writes on a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum RegisterKind {
    /// A write stores the writable bits.
    ReadWrite,
    /// A write has no effect.
    ReadOnly,
    /// A write is passed to the model, and not stored.
    WriteOnly,
    /// A read zeroes the register, and a write is not stored.
    ClearOnRead,
    /// A write clears the writable bits that are set in the written value.
    WriteOneToClear,
    /// The device has this register, but the model only stores it. Accesses are logged.
    Unmodelled,
}

/// One row of a register table: a little-endian register, or an array of them.
///
/// ```
/// use lanai_firmware::device::Register;
///
/// const REGISTERS: &[Register] = &[
///     Register::new("STATUS", 0x8).read_only().reset_to(0x83),
///     Register::new("TAIL", 0x1018).array(64, 0x40).writable(0xffff),
/// ];
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    pub(crate) name: &'static str,
    pub(crate) bar: u8,
    pub(crate) offset: usize,
    pub(crate) width: usize,
    count: usize,
    stride: usize,
    first_index: usize,
    pub(crate) kind: RegisterKind,
    pub(crate) reset_value: u64,
    pub(crate) write_mask: u64,
}

impl Register {
    /// Declares a 32-bit read-write register at `offset` in BAR 0, which resets to 0.
    pub const fn new(name: &'static str, offset: usize) -> Register {
        Register {
            name,
            bar: 0,
            offset,
            width: 4,
            count: 1,
            stride: usize::MAX,
            first_index: 0,
            kind: RegisterKind::ReadWrite,
            reset_value: 0,
            write_mask: u64::MAX,
        }
    }

    /// Moves the register to BAR `bar`.
    pub const fn in_bar(self, bar: u8) -> Register {
        Register { bar, ..self }
    }

    /// Sets the width in bytes.
    ///
    /// # Panics
    ///
    /// Panics unless `width` is 1, 2, 4 or 8. In a constant, that is a compile error.
    pub const fn width(self, width: usize) -> Register {
        assert!(matches!(width, 1 | 2 | 4 | 8), "a register's width must be 1, 2, 4 or 8 bytes");
        Register { width, ..self }
    }

    /// Makes this an array of `count` registers that are `stride` bytes apart.
    ///
    /// # Panics
    ///
    /// Panics if `stride` is 0. In a constant, that is a compile error.
    pub const fn array(self, count: usize, stride: usize) -> Register {
        assert!(stride > 0, "a register array's stride must not be 0");
        Register { count, stride, ..self }
    }

    /// Numbers the array's elements from `first_index`, for an array that continues another.
    pub const fn first_index(self, first_index: usize) -> Register {
        Register { first_index, ..self }
    }

    /// Sets the value after a reset.
    pub const fn reset_to(self, reset_value: u64) -> Register {
        Register { reset_value, ..self }
    }

    /// Limits the effect of writes to the bits in `write_mask`.
    pub const fn writable(self, write_mask: u64) -> Register {
        Register { write_mask, ..self }
    }

    /// Selects [`RegisterKind::ReadOnly`].
    pub const fn read_only(self) -> Register {
        Register { kind: RegisterKind::ReadOnly, ..self }
    }

    /// Selects [`RegisterKind::WriteOnly`].
    pub const fn write_only(self) -> Register {
        Register { kind: RegisterKind::WriteOnly, ..self }
    }

    /// Selects [`RegisterKind::ClearOnRead`].
    pub const fn clear_on_read(self) -> Register {
        Register { kind: RegisterKind::ClearOnRead, ..self }
    }

    /// Selects [`RegisterKind::WriteOneToClear`].
    pub const fn write_one_to_clear(self) -> Register {
        Register { kind: RegisterKind::WriteOneToClear, ..self }
    }

    /// Selects [`RegisterKind::Unmodelled`].
    pub const fn unmodelled(self) -> Register {
        Register { kind: RegisterKind::Unmodelled, ..self }
    }

    /// Returns the register itself, or each element of an array.
    pub fn elements(&'static self) -> impl Iterator<Item = RegisterRef> {
        (0..self.count).map(|position| self.element(position))
    }

    fn element(&'static self, position: usize) -> RegisterRef {
        let offset = self.offset + position * self.stride;
        RegisterRef { register: self, base: self.offset, index: self.first_index + position, offset }
    }
}

/// One register of a table. It displays as its name, such as `TAIL[3]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegisterRef {
    pub(crate) register: &'static Register,
    /// The offset that was passed to [`Register::new`], which identifies the table's row.
    pub base: usize,
    /// The index in an array, and otherwise 0.
    pub index: usize,
    /// The offset of this register in its BAR.
    pub offset: usize,
}

impl RegisterRef {
    /// Returns the first register of `table` that contains the byte at `offset` in `bar`.
    pub fn find(table: &'static [Register], bar: u8, offset: usize) -> Option<RegisterRef> {
        table.iter().find_map(|register| {
            let distance = offset.checked_sub(register.offset).filter(|_| register.bar == bar)?;
            let (position, byte_index) = (distance / register.stride, distance % register.stride);
            (position < register.count && byte_index < register.width).then(|| register.element(position))
        })
    }
}

impl fmt::Display for RegisterRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.register {
            Register { name, count: 1, first_index: 0, .. } => f.write_str(name),
            Register { name, .. } => write!(f, "{name}[{}]", self.index),
        }
    }
}

/// The description of one register for tools.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegisterInfo {
    /// The name, such as `TAIL[3]`.
    pub name: String,
    /// The index of the BAR.
    pub bar: u8,
    /// The offset in the BAR.
    pub offset: usize,
    /// The width in bytes.
    pub width: usize,
    /// The effect of reads and writes.
    pub kind: RegisterKind,
}

impl RegisterInfo {
    /// Describes every register of `table`, in the order of their addresses.
    pub fn list(table: &'static [Register]) -> Vec<RegisterInfo> {
        let describe = |element: RegisterRef| {
            let Register { bar, width, kind, .. } = *element.register;
            RegisterInfo { name: element.to_string(), bar, offset: element.offset, width, kind }
        };
        let mut registers: Vec<_> = table.iter().flat_map(Register::elements).map(describe).collect();
        registers.sort_by_key(|register| (register.bar, register.offset));
        registers
    }
}

/// Formats an access to `data` at `offset` in `bar`, with the name of its register if `table` has one.
pub(crate) fn format_access(
    table: &'static [Register],
    bar: u8,
    offset: usize,
    data: &[u8],
) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        if let Some(register) = RegisterRef::find(table, bar, offset) {
            write!(f, "{register} at ")?;
        }
        write!(f, "BAR{bar}+{offset:#x}: ")?;
        if data.len() > 8 {
            return write!(f, "{} bytes", data.len());
        }
        f.write_str("0x")?;
        data.iter().rev().try_for_each(|byte| write!(f, "{byte:02x}"))
    })
}
