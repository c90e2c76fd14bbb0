//! Links one relocatable ELF object from `clang --target=lanai -c`, which no released linker supports.
//!
//! The image starts with a boot block, which sets the stack pointer and calls `main`. The code, the data and the
//! zeroed variables follow it.

use std::collections::BTreeSet;
use std::ops::Range;

use lanai_protocol::myri10g::{FirmwareHeader, bar0};
use object::BigEndian;
use object::elf::{self, FileHeader32, SectionHeader32};
use object::read::elf::{FileHeader, Rela, SectionHeader, SectionTable, Sym, SymbolTable};
use object::read::{SectionIndex, SymbolIndex};

type Elf = FileHeader32<BigEndian>;

const EM_LANAI: u16 = 244;
/// The function that the boot block calls.
const ENTRY_SYMBOL: &str = "main";
/// The variable whose address is stored at [`bar0::HEADER_POINTER`], if it is defined.
const HEADER_SYMBOL: &str = "firmware_header";
/// Longer names are truncated, because many symbols can share the bytes of one name.
const MAX_NAME_LEN: usize = 128;
const MAX_REPORTED_NAMES: usize = 8;

const BOOT_BLOCK_LEN: usize = 64;
const NOP: u32 = 1;
/// The code at address 0. A handoff does not copy the first two words.
const BOOT_CODE: [u32; 8] = [
    NOP,
    NOP,
    0xf202_0000 | (bar0::STAGING as u32) << 2, // mov 0x100000, %sp
    0x0788_0010,                               // add %pc, 0x10, %rca
    0x9793_fffc,                               // st %rca, [--%sp]
    0xe000_0000,                               // bt main
    NOP,
    u32::MAX, // An illegal instruction, which stops the processor if `main` returns.
];
const ENTRY_BRANCH_ADDRESS: usize = 0x14;
/// The address to which `main` returns.
pub const EXIT_ADDRESS: u32 = 0x1c;

/// The reason why an object cannot be linked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// A header, a table or a section is outside the file or is inconsistent.
    #[error("the ELF file is truncated or corrupted: {0}")]
    Malformed(object::Error),
    /// The object is for the machine with this `e_machine` value.
    #[error("the ELF file is for machine {0}; expected {EM_LANAI} (LANai), from `clang --target=lanai -c`")]
    WrongMachine(u16),
    /// The file has this `e_type` value instead of `ET_REL`.
    #[error("the ELF file has type {0}; expected 1 (a relocatable object), from `clang --target=lanai -c`")]
    NotRelocatable(u16),
    /// The section with this name needs support at run time that the boot block lacks.
    #[error("section {0} is not supported: there are no constructors, thread-local data or implicit addends")]
    UnsupportedSection(String),
    /// The object lacks the symbols with these names.
    #[error(
        "undefined symbols: {}. No library is linked, so the object must define `main` and every function that it calls",
        .0.join(", ")
    )]
    UndefinedSymbols(Vec<String>),
    /// A relocation cannot be applied.
    #[error("cannot apply the relocation at {section}+{offset:#x}: {cause}")]
    Relocation {
        /// The name of the section to which the relocation applies.
        section: String,
        /// The offset in that section.
        offset: u32,
        /// The reason.
        cause: RelocationError,
    },
    /// The sections, or their relocations, exceed the space below the stack.
    #[error("the program and its variables exceed the limit of {} bytes", FirmwareHeader::MAX_IMAGE_LEN)]
    TooLarge,
}

impl From<object::Error> for LinkError {
    fn from(error: object::Error) -> LinkError {
        LinkError::Malformed(error)
    }
}

/// The reason why a relocation cannot be applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RelocationError {
    /// The relocation has this type, which LLVM does not define.
    #[error("its type {0} is unknown; expected 0 to 6")]
    UnknownType(u32),
    /// This value is too large or unaligned for the instruction's field.
    #[error("the address {0:#x} does not fit the instruction")]
    OutOfRange(u32),
    /// The relocated word is outside its section.
    #[error("it is outside the section")]
    OutsideSection,
}

/// A function or a variable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// The name, with bytes that are not printable ASCII escaped.
    pub name: String,
    /// The address in SRAM.
    pub address: u32,
    /// The size in bytes.
    pub size: u32,
}

/// A program for SRAM address 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkedImage {
    /// The initial contents of the SRAM, including the zeroed variables.
    pub bytes: Vec<u8>,
    /// The number of bytes before the data: the boot block and the code.
    pub code_len: usize,
    /// The symbols in the order of their addresses, without the compiler's local labels.
    pub symbols: Vec<Symbol>,
}

impl LinkedImage {
    /// Returns the symbol called `name`.
    pub fn find_symbol(&self, name: &str) -> Option<&Symbol> {
        self.symbols.iter().find(|symbol| symbol.name == name)
    }
}

/// Returns whether `file` starts with the magic number of ELF.
pub fn is_elf(file: &[u8]) -> bool {
    file.starts_with(&elf::ELFMAG)
}

/// Links the ELF object `file`.
///
/// # Errors
///
/// Fails if `file` is not a complete relocatable object for LANai, or cannot be linked alone.
pub fn link(file: &[u8]) -> Result<LinkedImage, LinkError> {
    let sections = parse_header(file)?.sections(BigEndian, file)?;
    let mut linker = Linker {
        file,
        sections,
        symbol_table: sections.symbols(BigEndian, file, elf::SHT_SYMTAB)?,
        image: LinkedImage { bytes: vec![0; BOOT_BLOCK_LEN], code_len: 0, symbols: Vec::new() },
        section_ranges: vec![None; sections.len()],
        symbol_addresses: Vec::new(),
        undefined_names: BTreeSet::new(),
    };
    linker.load_sections(true)?;
    linker.image.code_len = linker.image.bytes.len();
    linker.load_sections(false)?;
    linker.resolve_symbols()?;
    linker.apply_relocations()?;
    linker.write_boot_block();
    if !linker.undefined_names.is_empty() {
        return Err(LinkError::UndefinedSymbols(
            linker.undefined_names.into_iter().take(MAX_REPORTED_NAMES).collect(),
        ));
    }
    Ok(linker.image)
}

fn parse_header(file: &[u8]) -> Result<&Elf, LinkError> {
    // The machine is at the same offset in both classes, so that a foreign object is reported as such.
    if let Some(&[.., byte_order, _, _, _, _, _, _, _, _, _, _, _, _, first, second]) =
        file.first_chunk::<20>()
    {
        let is_big_endian = byte_order == elf::ELFDATA2MSB.0;
        let machine = u16::from_be_bytes(if is_big_endian { [first, second] } else { [second, first] });
        if machine != EM_LANAI {
            return Err(LinkError::WrongMachine(machine));
        }
    }
    let header = Elf::parse(file)?;
    match header.e_type(header.endian()?) {
        elf::ET_REL => Ok(header),
        file_type => Err(LinkError::NotRelocatable(file_type.0)),
    }
}

fn escape_name(name: &[u8]) -> String {
    name[..name.len().min(MAX_NAME_LEN)].escape_ascii().to_string()
}

/// Returns the instruction or data `word` with `value` in the field that `relocation_type` selects.
fn relocate_word(word: u32, relocation_type: u32, value: u32) -> Result<u32, RelocationError> {
    let split_21_bits = value << 2 & 0x7c_0000 | value & 0xffff;
    let (field_mask, field, valid_bits) = match relocation_type {
        0 => (0, 0, u32::MAX),                      // R_LANAI_NONE
        1 => (0x7c_ffff, split_21_bits, 0x1f_ffff), // R_LANAI_21
        2 => (0x7c_fffc, split_21_bits, 0x1f_fffc), // R_LANAI_21_F
        3 => (0x1ff_fffc, value, 0x1ff_fffc),       // R_LANAI_25
        4 => (u32::MAX, value, u32::MAX),           // R_LANAI_32
        5 => (0xffff, value >> 16, u32::MAX),       // R_LANAI_HI16
        6 => (0xffff, value, u32::MAX),             // R_LANAI_LO16
        _ => return Err(RelocationError::UnknownType(relocation_type)),
    };
    if value & !valid_bits != 0 {
        return Err(RelocationError::OutOfRange(value));
    }
    Ok(word & !field_mask | field & field_mask)
}

struct Linker<'a> {
    file: &'a [u8],
    sections: SectionTable<'a, Elf>,
    symbol_table: SymbolTable<'a, Elf>,
    image: LinkedImage,
    /// The range in the image of each section, or `None` for one that is not loaded.
    section_ranges: Vec<Option<Range<usize>>>,
    /// The address of each symbol, or `None` for an undefined one.
    symbol_addresses: Vec<Option<u32>>,
    undefined_names: BTreeSet<String>,
}

impl Linker<'_> {
    fn read_section_name(&self, section: &SectionHeader32<BigEndian>) -> Result<String, LinkError> {
        Ok(escape_name(self.sections.section_name(BigEndian, section)?))
    }

    /// Appends `len` zero bytes to the image at a multiple of `alignment`, and returns their range.
    fn allocate_range(&mut self, len: u32, alignment: u32) -> Result<Range<usize>, LinkError> {
        // A word load drops the low address bits, and the compiler uses such loads on any variable.
        let start = self.image.bytes.len().next_multiple_of(alignment.max(4) as usize);
        let range = start..start + len as usize;
        if range.end.next_multiple_of(4) > FirmwareHeader::MAX_IMAGE_LEN {
            return Err(LinkError::TooLarge);
        }
        self.image.bytes.resize(range.end.next_multiple_of(4), 0);
        Ok(range)
    }

    /// Appends the sections with code if `is_code`, and otherwise those with data.
    fn load_sections(&mut self, is_code: bool) -> Result<(), LinkError> {
        for (index, section) in self.sections.enumerate() {
            let has_flag = |flag: elf::SectionFlags| section.sh_flags(BigEndian).0 & flag.0 != 0;
            let section_type = section.sh_type(BigEndian);
            let is_loaded = has_flag(elf::SHF_ALLOC) && has_flag(elf::SHF_EXECINSTR) == is_code;
            if !is_loaded && section_type != elf::SHT_REL {
                continue;
            }
            let name = self.read_section_name(section)?;
            let is_plain = [elf::SHT_PROGBITS, elf::SHT_NOBITS, elf::SHT_NOTE].contains(&section_type);
            if !is_plain || has_flag(elf::SHF_TLS) || name.starts_with(".ctors") {
                return Err(LinkError::UnsupportedSection(name));
            }
            let data = section.data(BigEndian, self.file)?;
            let range = self.allocate_range(section.sh_size(BigEndian), section.sh_addralign(BigEndian))?;
            self.image.bytes[range.start..][..data.len()].copy_from_slice(data);
            self.section_ranges[index.0] = Some(range);
        }
        Ok(())
    }

    fn find_section_range(&self, index: SectionIndex) -> Option<Range<usize>> {
        self.section_ranges.get(index.0).cloned().flatten()
    }

    fn resolve_symbols(&mut self) -> Result<(), LinkError> {
        for (index, symbol) in self.symbol_table.enumerate() {
            let (value, size) = (symbol.st_value(BigEndian), symbol.st_size(BigEndian));
            let image_address = match self.symbol_table.symbol_section(BigEndian, symbol, index)? {
                Some(section) => {
                    self.find_section_range(section).map(|range| value.wrapping_add(range.start as u32))
                }
                // The value of a common symbol is its alignment.
                None if symbol.is_common(BigEndian) => Some(self.allocate_range(size, value)?.start as u32),
                None => None,
            };
            let is_constant = symbol.is_absolute(BigEndian) || symbol.is_weak() || index == SymbolIndex(0);
            self.symbol_addresses.push(image_address.or(is_constant.then_some(value)));
            let name = escape_name(self.symbol_table.symbol_name(BigEndian, symbol)?);
            if let Some(address) = image_address.filter(|_| !name.is_empty() && !name.starts_with(".L")) {
                self.image.symbols.push(Symbol { name, address, size });
            }
        }
        self.image.symbols.sort_by_key(|symbol| symbol.address);
        Ok(())
    }

    fn apply_relocations(&mut self) -> Result<(), LinkError> {
        // Many sections can share one table in the file, so its length does not bound the work.
        let mut remaining_count = FirmwareHeader::MAX_IMAGE_LEN / 4;
        for section in self.sections.iter() {
            let Some((relocations, _)) = section.rela(BigEndian, self.file)? else { continue };
            let target = self.sections.section(section.info_link(BigEndian))?;
            let Some(range) = self.find_section_range(section.info_link(BigEndian)) else { continue };
            remaining_count = remaining_count.checked_sub(relocations.len()).ok_or(LinkError::TooLarge)?;
            for relocation in relocations {
                let Some(address) = self.find_symbol_address(relocation.r_sym(BigEndian))? else { continue };
                let value = address.wrapping_add_signed(relocation.r_addend(BigEndian));
                let offset = relocation.r_offset(BigEndian);
                let bytes = self.image.bytes[range.clone()]
                    .get_mut(offset as usize..)
                    .and_then(<[u8]>::first_chunk_mut);
                let result = bytes.ok_or(RelocationError::OutsideSection).and_then(|bytes| {
                    *bytes =
                        relocate_word(u32::from_be_bytes(*bytes), relocation.r_type(BigEndian).0, value)?
                            .to_be_bytes();
                    Ok(())
                });
                if let Err(cause) = result {
                    return Err(LinkError::Relocation {
                        section: self.read_section_name(target)?,
                        offset,
                        cause,
                    });
                }
            }
        }
        Ok(())
    }

    /// Returns the address of the symbol at `index`, or records that it is undefined.
    fn find_symbol_address(&mut self, index: u32) -> Result<Option<u32>, LinkError> {
        let address = self.symbol_addresses.get(index as usize).copied().flatten();
        if address.is_none() {
            let symbol = self.symbol_table.symbol(SymbolIndex(index as usize))?;
            self.undefined_names.insert(escape_name(self.symbol_table.symbol_name(BigEndian, symbol)?));
        }
        Ok(address)
    }

    fn write_boot_block(&mut self) {
        let mut words = [0; BOOT_BLOCK_LEN / 4];
        words[..BOOT_CODE.len()].copy_from_slice(&BOOT_CODE);
        words[bar0::HEADER_POINTER / 4] =
            self.image.find_symbol(HEADER_SYMBOL).map_or(0, |symbol| symbol.address);
        let code_range = BOOT_BLOCK_LEN..self.image.code_len;
        match self
            .image
            .find_symbol(ENTRY_SYMBOL)
            .filter(|entry| code_range.contains(&(entry.address as usize)))
        {
            Some(entry) => words[ENTRY_BRANCH_ADDRESS / 4] |= entry.address & !3,
            None => _ = self.undefined_names.insert(ENTRY_SYMBOL.into()),
        }
        self.image.bytes[..BOOT_BLOCK_LEN].copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
    }
}
