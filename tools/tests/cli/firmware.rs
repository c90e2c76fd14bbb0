//! `lanai firmware`, and `--firmware` with an ELF object.

use std::fs;

use lanai_protocol::myri10g::FirmwareHeader;
use serde_json::json;
use zerocopy::IntoBytes;

use crate::help::capture_stdout;
use crate::sim::{BackgroundProcess, expect_success};
use crate::{expect_usage_error, run_json};

const OBJECT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../firmware-sim/z8e/tests/fixtures/sum.o");
const COMPRESSED_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../driver/hal/tests/firmware");

fn list_property(path: &str, name: &str) -> Vec<String> {
    let rows = run_json(&["firmware", "info", path]).into_iter().filter(|row| row["name"] == name);
    rows.map(|row| row["value"].as_str().unwrap().into()).collect()
}

#[test]
fn info_decodes_compressed_image() {
    for name in ["image.xz", "image.zst"] {
        let path = format!("{COMPRESSED_DIRECTORY}/{name}");
        assert_eq!(["version", "driver"].map(|name| list_property(&path, name)), [["1.4.57"], ["supported"]]);
    }
}

#[test]
fn info_reports_unsupported_version_and_second_program() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut headers = ["1.4.20\x1b", "1.4.21"].map(FirmwareHeader::new);
    (headers[0].addresses[1], headers[1].handoff[0]) = (256.into(), 1.into());
    fs::write(&file, headers.map(|header| [&[0; 63][..], &[64], header.as_bytes()].concat()).concat())
        .unwrap();
    let path = file.path().to_str().unwrap();
    assert_eq!(list_property(path, "version"), ["1.4.20\\u{1b}"]);
    assert!(list_property(path, "driver")[0].contains("needs 1.4.37 or later"));
    assert_eq!(list_property(path, "second program"), ["at 0x100, handoff id 1, version 1.4.21"]);
}

#[test]
fn info_lists_symbols_of_object() {
    assert_eq!(
        list_property(OBJECT_PATH, "function"),
        ["0x000040      48 bytes  take_term", "0x000070     152 bytes  main"]
    );
    assert_eq!(list_property(OBJECT_PATH, "variable").len(), 3);
}

#[test]
fn disassemble_prints_relocated_function() {
    let rows = run_json(&["firmware", "disassemble", OBJECT_PATH, "--start", "main"]);
    let call = json!({
        "address": 0xb4, "word": 0xe000_0040u32, "instruction": "bt 0x40", "symbol": "main+0x44", "target": "take_term"
    });
    assert_eq!((rows.len(), &rows[17]), (152 / 4, &call));
    let listing =
        capture_stdout(&["firmware", "disassemble", OBJECT_PATH, "--start", "0x40", "--count", "1"]);
    assert_eq!(listing, "take_term:\n000040  9293fffc  st %fp, [--%sp]\n");
}

#[test]
fn disassemble_names_special_registers_of_raw_image() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, [0x9502_fea8u32, u32::MAX].map(u32::to_be_bytes).concat()).unwrap();
    assert_eq!(
        capture_stdout(&["firmware", "disassemble", file.path().to_str().unwrap()]),
        "000000  9502fea8  st %rr1, [0xfffffea8]            ! dispatch\n000004  ffffffff  .long 0xffffffff\n"
    );
}

#[test]
fn firmware_rejects_invalid_files_and_ranges() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (path, object) = (file.path().to_str().unwrap(), fs::read(OBJECT_PATH).unwrap());
    let native_prefix = &fs::read(env!("CARGO_BIN_EXE_lanai")).unwrap()[..4096];
    for (content, expected) in [
        (&object[..900], "truncated or corrupted"),
        (native_prefix, "expected 244 (LANai)"),
        (b"int main;", "has 9 bytes"),
        (&[0; 512], "does not point to a firmware header"),
        (&vec![0; 1 << 20], "longer than the limit"),
    ] {
        fs::write(path, content).unwrap();
        let message = expect_usage_error(&["firmware", "info", path]);
        assert!(message.contains(path) && message.contains(expected), "{message}");
    }
    for (start, expected) in
        [("absent", "expected a symbol"), ("2", "multiple of 4"), ("0x1000", "below 0x11c")]
    {
        let message = expect_usage_error(&["firmware", "disassemble", OBJECT_PATH, "--start", start]);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn sim_links_object_and_regs_shows_its_processor() {
    let directory = tempfile::tempdir().unwrap();
    let _sim =
        BackgroundProcess::start(directory.path(), &["sim", "--model", "z8e", "--firmware", OBJECT_PATH]);
    let _device = lanai_driver::open(directory.path().join("nic0.sock").to_str().unwrap()).unwrap();
    let overview = expect_success(directory.path(), &["regs", "nic0.0"]);
    // The fixture's `main` returns 543, which stops the processor.
    for expected in ["processor r8      0x0000021f", "illegal instruction", "00000014  e0000070  bt 0x70"] {
        assert!(overview.contains(expected), "{overview}");
    }
}

#[test]
fn sim_reports_link_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &fs::read(OBJECT_PATH).unwrap()[..100]).unwrap();
    let message = expect_usage_error(&["sim", "--model", "z8e", "--firmware", file.path().to_str().unwrap()]);
    assert!(message.contains("truncated or corrupted"), "{message}");
}
