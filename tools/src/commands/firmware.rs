//! `lanai firmware`: describes or disassembles a firmware image or an ELF object.

use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use lanai_hal::image_file::read_file;
use lanai_protocol::myri10g::{FirmwareHeader, bar0};
use lanai_z8e::elf::{self, LinkedImage};
use lanai_z8e::instruction::{Address, Operand, Register};
use lanai_z8e::{Instruction, SpecialRegister, disassemble};
use serde_json::json;
use strum::VariantArray;
use zerocopy::FromBytes;
use zerocopy::big_endian::U32;

use super::properties::{Property, print_properties};
use super::regs::parse_number;
use crate::error::{CommandError, Result};
use crate::report::Reporter;

const WORD_SIZE: usize = 4;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  lanai firmware info /lib/firmware/myri10ge_eth_z8e.dat
  lanai firmware disassemble example.o --start main")]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print the header of an image, and the symbols of an ELF object
    Info {
        /// Image, or object from `clang --target=lanai -c`. A name that ends in .xz or .zst is decompressed
        file: PathBuf,
    },
    /// Print the instructions of an image, or of an ELF object after linking
    Disassemble {
        /// Image, or object from `clang --target=lanai -c`. A name that ends in .xz or .zst is decompressed
        file: PathBuf,
        /// Start at this address, or print this function of an ELF object
        #[arg(long, value_name = "ADDRESS|SYMBOL")]
        start: Option<String>,
        /// Number of instructions to print
        #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        count: Option<u32>,
    },
}

/// Returns the SRAM contents for the file at `path`, and whether the file is an ELF object.
fn load_program(path: &Path) -> Result<(LinkedImage, bool)> {
    let to_error =
        |cause: &dyn std::fmt::Display| CommandError::invalid_input(format!("{}: {cause}", path.display()));
    let bytes = read_file(path).map_err(|error| to_error(&error))?;
    if elf::is_elf(&bytes) {
        return Ok((elf::link(&bytes).map_err(|error| to_error(&error))?, true));
    } else if bytes.is_empty() || !bytes.len().is_multiple_of(WORD_SIZE) {
        let len = bytes.len();
        return Err(to_error(&format!(
            "the file has {len} bytes; expected an ELF object, or an image of 4-byte words"
        )));
    }
    Ok((LinkedImage { code_len: bytes.len(), bytes, symbols: Vec::new() }, false))
}

/// Returns the offset and the value of the header of `program`, whatever its firmware type.
fn find_header(program: &[u8]) -> Option<(usize, FirmwareHeader)> {
    let offset = U32::read_from_prefix(program.get(bar0::HEADER_POINTER..)?).ok()?.0.get() as usize;
    let (header, _) = FirmwareHeader::read_from_prefix(program.get(offset..)?).ok()?;
    (offset != 0 && offset.is_multiple_of(WORD_SIZE) && header.kind.is_ascii()).then_some((offset, header))
}

fn describe_header(image: &[u8], offset: usize, header: &FirmwareHeader) -> Vec<Property> {
    let support = FirmwareHeader::from_image(image).and_then(|header| header.check_supported());
    let [msix_table, bss_address, features, _] = header.addresses.map(U32::get);
    let mut rows = vec![
        ("version", header.version().escape_debug().to_string()),
        ("type", header.kind.escape_ascii().to_string().trim_end().into()),
        ("driver", support.map_or_else(|error| format!("not supported: {error}"), |()| "supported".into())),
        ("header", format!("{} bytes at {offset:#x}", header.len)),
    ];
    // In a shorter header, the optional fields are other data.
    if header.len.get() as usize >= std::mem::offset_of!(FirmwareHeader, leds) {
        rows.extend([
            ("handoff", format!("id {}, capabilities {:#x}", header.handoff[0], header.handoff[1])),
            ("features", format!("{features:#x}")),
            ("MSI-X table", format!("{msix_table:#x}")),
            ("BSS", format!("{bss_address:#x}")),
        ]);
        // The vendor's files have a program for another chip in the first program's BSS.
        let second = image.get(bss_address as usize..).filter(|_| bss_address != 0).and_then(find_header);
        rows.extend(second.map(|(_, second)| {
            let version = second.version().escape_debug().to_string();
            (
                "second program",
                format!("at {bss_address:#x}, handoff id {}, version {version}", second.handoff[0]),
            )
        }));
    }
    rows.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

fn describe_file(path: &Path) -> Result<Vec<Property>> {
    let (image, is_elf) = load_program(path)?;
    let (len, code_len) = (image.bytes.len(), image.code_len);
    let mut properties: Vec<Property> = if is_elf {
        let size = format!("{len} bytes after linking, of which {code_len} are code");
        vec![("format".into(), "ELF object".into()), ("size".into(), size)]
    } else {
        vec![("format".into(), "image".into()), ("size".into(), format!("{len} bytes"))]
    };
    match find_header(&image.bytes) {
        Some((offset, header)) => properties.extend(describe_header(&image.bytes, offset, &header)),
        None if is_elf => properties.push(("header".into(), "none; drivers need a `firmware_header`".into())),
        None => {
            return Err(CommandError::invalid_input(format!(
                "{}: the file is no ELF object, and its word at {:#x} does not point to a firmware header",
                path.display(),
                bar0::HEADER_POINTER
            )));
        }
    }
    properties.extend(image.symbols.iter().map(|symbol| {
        let kind = if (symbol.address as usize) < code_len { "function" } else { "variable" };
        (kind.into(), format!("{:#08x} {:7} bytes  {}", symbol.address, symbol.size, symbol.name))
    }));
    Ok(properties)
}

/// Returns the addresses that `--start` and `--count` select.
fn select_range(image: &LinkedImage, start: Option<&str>, count: Option<u32>) -> Result<Range<usize>> {
    let len = image.bytes.len();
    let range = match start.map(|text| (text, image.find_symbol(text))) {
        None => 0..image.code_len,
        Some((_, Some(symbol))) => {
            symbol.address as usize..symbol.address as usize + symbol.size.max(1) as usize
        }
        Some((text, None)) => {
            let expected =
                format!("--start is {text:?}; expected a symbol of the file, or an address such as 0x800");
            let address = parse_number(text).map_err(|_| CommandError::InvalidInput(expected))? as usize;
            address..if address < image.code_len { image.code_len } else { len }
        }
    };
    if range.start >= len || !range.start.is_multiple_of(WORD_SIZE) {
        let start = range.start;
        return Err(CommandError::invalid_input(format!(
            "--start is {start:#x}; expected a multiple of 4 below {len:#x}"
        )));
    }
    Ok(range.start..count.map_or(range.end, |count| range.start + WORD_SIZE * count as usize).min(len))
}

/// Returns the name of the symbol that contains `address`, with the offset in it.
fn name_address(image: &LinkedImage, address: u32) -> Option<String> {
    let symbol = image.symbols[..image.symbols.partition_point(|symbol| symbol.address <= address)].last()?;
    match address - symbol.address {
        0 => Some(symbol.name.clone()),
        offset => (offset < symbol.size).then(|| format!("{}+{offset:#x}", symbol.name)),
    }
}

/// Returns the name of the function, variable or special register at the constant address in the instruction `word`.
fn name_target(image: &LinkedImage, word: u32) -> Option<String> {
    let address = match Instruction::decode(word)? {
        Instruction::Branch { base: Register::ZERO, offset, .. } => offset,
        Instruction::Load { address, .. } | Instruction::Store { address, .. } => match address {
            Address {
                base: Register::ZERO, offset: Operand::Constant(offset), applies_offset: true, ..
            } => offset,
            _ => return None,
        },
        _ => return None,
    };
    let register = SpecialRegister::VARIANTS.iter().find(|register| register.address() == address & !7);
    register.map(ToString::to_string).or_else(|| name_address(image, address))
}

fn print_instructions(image: &LinkedImage, range: Range<usize>, reporter: Reporter) -> io::Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    for address in range.step_by(WORD_SIZE) {
        let word = u32::from_be_bytes(image.bytes.as_chunks().0[address / WORD_SIZE]);
        let (text, target) = (disassemble(word).to_string(), name_target(image, word));
        let symbol = name_address(image, address as u32);
        if reporter.json {
            let row = json!({ "address": address, "word": word, "instruction": text, "symbol": symbol, "target": target });
            writeln!(output, "{row}")?;
            continue;
        }
        if let Some(name) = symbol.filter(|name| !name.contains('+')) {
            writeln!(output, "{name}:")?;
        }
        match target {
            Some(target) => writeln!(output, "{address:06x}  {word:08x}  {text:<32} ! {target}")?,
            None => writeln!(output, "{address:06x}  {word:08x}  {text}")?,
        }
    }
    output.flush()
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    match args.command {
        Command::Info { file } => print_properties(describe_file(&file)?, reporter),
        Command::Disassemble { file, start, count } => {
            let (image, _) = load_program(&file)?;
            Ok(print_instructions(&image, select_range(&image, start.as_deref(), count)?, reporter)?)
        }
    }
}
