//! Fuzzes the ELF loader with mutations of a compiled object. Invariant: it returns an error, or an image that fits
//! the SRAM and starts at `main`.

use lanai_protocol::myri10g::FirmwareHeader;
use lanai_z8e::elf::link;
use lanai_z8e::instruction::Instruction;

use super::input::Input;

const OBJECT: &[u8] = include_bytes!("../../../../firmware-sim/z8e/tests/fixtures/sum.o");

pub(super) fn run(bytes: &[u8]) {
    let (mut input, mut object) = (Input::new(bytes), OBJECT.to_vec());
    for _ in 0..=input.next_len(16) {
        let offset = 4 * input.next_below(OBJECT.len() / 4);
        input.mutate_field(&mut object[offset..offset + 4]);
    }
    let image = match link(&input.maybe_mutate_message(object)) {
        Ok(image) => image,
        Err(error) => return assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    };
    let (words, remainder) = image.bytes.as_chunks();
    assert!(
        remainder.is_empty() && (image.code_len..=FirmwareHeader::MAX_IMAGE_LEN).contains(&image.bytes.len())
    );
    assert!(image.symbols.is_sorted_by_key(|symbol| symbol.address));
    let entry = words.iter().find_map(|word| match Instruction::decode(u32::from_be_bytes(*word)) {
        Some(Instruction::Branch { offset, .. }) => Some(offset),
        _ => None,
    });
    assert_eq!(entry, Some(image.find_symbol("main").unwrap().address & !3));
    assert!((entry.unwrap() as usize) < image.code_len);
}
