//! The ELF loader, on a compiled fixture and on copies with one field changed.

mod common;

use lanai_z8e::elf::{LinkError, RelocationError, link};
use object::read::elf::ElfFile32;
use object::{BigEndian, Object, ObjectSection, ObjectSymbol};

const OBJECT: &[u8] = include_bytes!("fixtures/sum.o");
const RESULT_REGISTER: usize = 8;

fn parse_fixture() -> ElfFile32<'static, BigEndian> {
    ElfFile32::parse(OBJECT).unwrap()
}

fn find_section_offset(name: &str) -> usize {
    parse_fixture().section_by_name(name).unwrap().file_range().unwrap().0 as usize
}

fn find_section_header_offset(name: &str) -> usize {
    let file = parse_fixture();
    file.elf_header().e_shoff.get(BigEndian) as usize + 40 * file.section_by_name(name).unwrap().index().0
}

fn find_symbol_offset(name: &str) -> usize {
    find_section_offset(".symtab") + 16 * parse_fixture().symbol_by_name(name).unwrap().index().0
}

/// Returns the error for the fixture with `bytes` at `offset`.
fn link_patched(offset: usize, bytes: &[u8]) -> LinkError {
    let mut object = OBJECT.to_vec();
    object[offset..][..bytes.len()].copy_from_slice(bytes);
    link(&object).unwrap_err()
}

#[test]
fn linked_program_computes_its_result() {
    let image = link(OBJECT).unwrap();
    let chip = common::run_to_exit(&image);
    assert_eq!(chip.general_registers()[RESULT_REGISTER], 543);
    assert_eq!(chip.read_word(image.find_symbol("total").unwrap().address), 543);
    let names = Vec::from_iter(image.symbols.iter().map(|symbol| &symbol.name));
    assert_eq!(names, ["take_term", "main", "terms", "next", "total"]);
}

#[test]
fn link_rejects_every_truncation() {
    for len in 0..OBJECT.len() {
        assert!(matches!(link(&OBJECT[..len]), Err(LinkError::Malformed(_))), "{len} bytes");
    }
}

#[test]
fn link_rejects_other_machines_and_file_types() {
    let native_executable = std::fs::read(std::env::current_exe().unwrap()).unwrap();
    assert!(matches!(link(&native_executable), Err(LinkError::WrongMachine(62 | 183))));
    assert_eq!(link_patched(18, &[0, 8]), LinkError::WrongMachine(8));
    assert_eq!(link_patched(16, &[0, 2]), LinkError::NotRelocatable(2));
}

#[test]
fn link_names_undefined_symbols() {
    for name in ["take_term", "main"] {
        assert_eq!(
            link_patched(find_symbol_offset(name) + 14, &[0, 0]),
            LinkError::UndefinedSymbols(vec![name.into()])
        );
    }
}

#[test]
fn link_names_invalid_relocation() {
    let relocation = find_section_offset(".rela.data");
    let new_error = |offset, cause| LinkError::Relocation { section: ".data".into(), offset, cause };
    assert_eq!(link_patched(relocation + 7, &[9]), new_error(12, RelocationError::UnknownType(9)));
    assert_eq!(link_patched(relocation + 3, &[13]), new_error(13, RelocationError::OutsideSection));
    let terms = link(OBJECT).unwrap().find_symbol("terms").unwrap().address;
    let error = link_patched(relocation + 7, &[1, 0, 0x20, 0, 0]);
    assert_eq!(error, new_error(12, RelocationError::OutOfRange(0x20_0000 + terms)));
}

#[test]
fn link_rejects_oversized_and_unsupported_sections() {
    assert_eq!(link_patched(find_symbol_offset("total") + 8, &[0xff; 4]), LinkError::TooLarge);
    assert_eq!(link_patched(find_section_header_offset(".data") + 32, &[0x80]), LinkError::TooLarge);
    for (name, section_type) in [(".data", 14), (".rela.text", 9)] {
        let error = link_patched(find_section_header_offset(name) + 7, &[section_type]);
        assert_eq!(error, LinkError::UnsupportedSection(name.into()));
    }
}
