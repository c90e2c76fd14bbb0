//! Compares the text of random instruction words with that of LLVM's disassembler.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use lanai_z8e::disassemble;

use crate::read_env_number;

const WORD_COUNT: usize = 60_000;

/// Returns whether `word` is an indexed access with an illegal size or shift, on which LLVM 14 can crash.
fn is_illegal_indexed_access(word: u32) -> bool {
    word >> 29 == 5 && (word & 6 == 6 || (word & 0x700 == 0x700 && word & 0xb8 != 0x80))
}

/// Returns whether `text`, which LLVM prints for `word`, is one of the forms that lanai prints differently.
fn differs_on_purpose(word: u32, text: &str) -> bool {
    let (form, base, pq_bits) = (word >> 28, word >> 18 & 31, word >> 16 & 3);
    // LLVM's relative branch is the Z8E's branch to a register.
    (form == 14 && word & 0x100_0002 == 0x100_0002)
        // LLVM has aliases for some additions to r0 and for some jumps to a sum.
        || text.starts_with("log_")
        || (form == 12 && text.starts_with('b') && word >> 11 & 31 != 0)
        // LLVM prints the condition "never" like the flag bit.
        || (form == 12 && word & 0x1_0007 == 0x1_0000)
        // lanai prints an offset from r0 as an address, and omits an index that is not used.
        || (text.contains("[%r0]") && base == 0)
        || (matches!(form, 10 | 11) && pq_bits == 0)
}

/// Returns each of `words` that LLVM decodes, with its text.
fn disassemble_with_llvm(words: &[u32]) -> Vec<(u32, String)> {
    let input = tempfile::NamedTempFile::new().unwrap();
    fs::write(&input, String::from_iter(words.iter().map(|word| format!("{:?}\n", word.to_be_bytes()))))
        .unwrap();
    let mut command = Command::new("llvm-mc");
    command.args(["--triple=lanai", "--disassemble"]).stdin(input.reopen().unwrap());
    let output = command.output().unwrap();
    let [listing, warnings] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let parse_line_number = |line: &str| line.strip_prefix("<stdin>:")?.split(':').next()?.parse().ok();
    let rejected_lines: BTreeSet<usize> = warnings.lines().filter_map(parse_line_number).collect();
    let decoded = Vec::from_iter(words.iter().zip(1..).filter(|(_, line)| !rejected_lines.contains(line)));
    let texts =
        Vec::from_iter(listing.lines().filter(|line| line.trim() != ".text").map(|line| {
            Vec::from_iter(line.split_whitespace().take_while(|operand| *operand != "!")).join(" ")
        }));
    assert_eq!(texts.len(), decoded.len(), "llvm-mc ended with {}", output.status);
    decoded.into_iter().map(|(word, _)| *word).zip(texts).collect()
}

#[test]
#[ignore = "needs llvm-mc"]
fn disassemble_agrees_with_llvm() {
    let mut random = fastrand::Rng::with_seed(read_env_number("LANAI_SEED", 0));
    // Most encodings need some fields to be zero, so each field is cleared in a third of the words.
    let fields: [u32; 8] = [0x0f80_0000, 0x007c_0000, 0x0003_0000, 0xf800, 0x700, 0xc0, 0x38, 0x7];
    let generate_word = |_| {
        fields
            .iter()
            .fold(random.u32(..), |word, field| if random.u8(..3) == 0 { word & !field } else { word })
    };
    let words = (0..).map(generate_word).filter(|word| !is_illegal_indexed_access(*word));
    let mut pairs = disassemble_with_llvm(&Vec::from_iter(words.take(WORD_COUNT)));
    pairs.retain(|(word, text)| !differs_on_purpose(*word, text));
    assert!(pairs.len() > WORD_COUNT * 2 / 3, "only {} words were compared", pairs.len());
    pairs.retain(|(word, text)| disassemble(*word).to_string() != *text);
    let differences =
        pairs.iter().map(|(word, text)| format!("{word:08x}: {}; expected {text}\n", disassemble(*word)));
    assert!(pairs.is_empty(), "{} differences:\n{}", pairs.len(), String::from_iter(differences.take(30)));
}
