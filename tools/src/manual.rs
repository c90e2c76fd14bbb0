//! Runs the Rust code blocks of the README, the manual and the last release as doctests.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(#[doc = include_str!(concat!("../", $path))] mod $name {})*

        #[cfg(test)]
        const PAGES: &[&str] = &[$($path),*];
    };
}

pages! {
    released: "tests/released/manual.md",
    readme: "README.md",
    collectives: "docs/collectives.md",
    ethernet: "docs/ethernet.md",
    hardware: "docs/hardware.md",
    messaging: "docs/messaging.md",
    models: "docs/models.md",
    qos: "docs/qos.md",
    studies: "docs/studies.md",
    testing: "docs/testing.md",
    timing: "docs/timing.md",
    virtio: "docs/virtio.md",
}

#[test]
fn each_page_with_rust_code_is_listed() {
    let docs_directory = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    for entry in std::fs::read_dir(docs_directory).unwrap().map(Result::unwrap) {
        let page = format!("docs/{}", entry.file_name().display());
        if page.ends_with(".md") && std::fs::read_to_string(entry.path()).unwrap().contains("```rust") {
            assert!(PAGES.contains(&page.as_str()), "add {page} to the `pages!` list");
        }
    }
}
