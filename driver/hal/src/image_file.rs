//! Finds and reads a Myri-10G firmware image, in the directories and formats that Linux's firmware loader uses.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use lanai_protocol::myri10g::{FirmwareHeader, ImageError};
use lzma_rust2::XzReader;
use ruzstd::decoding::StreamingDecoder;

/// The directory in which Linux distributions install firmware.
pub const DEFAULT_FIRMWARE_DIRECTORY: &str = "/lib/firmware";
/// The kernel parameter with a directory that is searched before the default one.
const KERNEL_PATH_PARAMETER: &str = "/sys/module/firmware_class/parameters/path";
/// Enough for the dictionary of `xz -9`. The Zstandard decoder has the same limit by default.
const MAX_DECODER_MEMORY_KIB: u32 = 128 * 1024;
/// Bounds the work for a compressed file that produces no output.
const MAX_FILE_LEN: u64 = 2 * FirmwareHeader::MAX_IMAGE_LEN as u64;

/// The reason why an image file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ImageFileError {
    /// The file cannot be read or decompressed.
    #[error(transparent)]
    Read(#[from] io::Error),
    /// The content does not fit the staging area of the NIC.
    #[error("the image is longer than the limit of {} bytes", FirmwareHeader::MAX_IMAGE_LEN)]
    TooLong,
    /// The compressed file is corrupt.
    #[error("the Zstandard checksum does not match the content")]
    Checksum,
    /// The content is not supported firmware.
    #[error(transparent)]
    Image(#[from] ImageError),
}

/// The suffixes of an image's file name, in search order.
const SUFFIXES: [&str; 3] = ["", ".zst", ".xz"];

/// Returns the first usable image called `name` under `root`. Each unusable file is logged and skipped.
pub fn find_image(root: &Path, name: &str) -> Option<Vec<u8>> {
    let directories = list_directories(root);
    let candidates = SUFFIXES.iter().flat_map(|suffix| {
        directories.iter().map(move |directory| directory.join(format!("{name}{suffix}")))
    });
    candidates.filter(|path| path.is_file()).find_map(|path| {
        read_image(&path)
            .inspect(|_| log::info!("loading the firmware image {}", path.display()))
            .inspect_err(|error| log::warn!("skipping the firmware image {}: {error}", path.display()))
            .ok()
    })
}

/// Returns the directories to search for `root`, in order.
fn list_directories(root: &Path) -> Vec<PathBuf> {
    let system = rustix::system::uname();
    let (release, updates) = (OsStr::from_bytes(system.release().to_bytes()), root.join("updates"));
    let parameter =
        (root == Path::new(DEFAULT_FIRMWARE_DIRECTORY)).then(|| fs::read_to_string(KERNEL_PATH_PARAMETER));
    let custom = parameter.and_then(Result::ok).map(|text| PathBuf::from(text.trim_end()));
    let standard = [updates.join(release), updates, root.join(release), root.into()];
    custom.into_iter().filter(|path| path.is_absolute()).chain(standard).collect()
}

/// Returns the content of the file at `path`, which is decompressed if its name ends with `.zst` or `.xz`.
///
/// # Errors
///
/// Fails if the file cannot be read or decompressed, or is longer than [`FirmwareHeader::MAX_IMAGE_LEN`].
pub fn read_file(path: &Path) -> Result<Vec<u8>, ImageFileError> {
    let file = BufReader::new(File::open(path)?.take(MAX_FILE_LEN));
    match path.extension().and_then(OsStr::to_str) {
        Some("zst") => decompress_zstandard(file),
        Some("xz") => read_bounded(XzReader::new_mem_limit(file, false, MAX_DECODER_MEMORY_KIB)),
        _ => read_bounded(file),
    }
}

fn read_image(path: &Path) -> Result<Vec<u8>, ImageFileError> {
    let image = read_file(path)?;
    FirmwareHeader::from_image(&image)?.check_supported()?;
    Ok(image)
}

fn read_bounded(reader: impl Read) -> Result<Vec<u8>, ImageFileError> {
    let mut image = Vec::new();
    let len = reader.take(FirmwareHeader::MAX_IMAGE_LEN as u64 + 1).read_to_end(&mut image)?;
    if len > FirmwareHeader::MAX_IMAGE_LEN { Err(ImageFileError::TooLong) } else { Ok(image) }
}

fn decompress_zstandard(file: impl Read) -> Result<Vec<u8>, ImageFileError> {
    let mut reader = StreamingDecoder::new(file).map_err(io::Error::other)?;
    let image = read_bounded(&mut reader)?;
    // The decoder computes the checksum, but leaves the comparison to its caller.
    let decoder = reader.into_frame_decoder();
    match decoder.get_checksum_from_data() {
        Some(stored) if Some(stored) != decoder.get_calculated_checksum() => Err(ImageFileError::Checksum),
        _ => Ok(image),
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    /// The fixtures are the output of `zstd` and `xz`: `image` of `build_image("1.4.57")`, and `oversize` of 4 MiB
    /// of zeros.
    fn fixture_path(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/firmware").join(name)
    }

    fn build_image(version: &str) -> Vec<u8> {
        [&[0; 60][..], &64u32.to_be_bytes(), FirmwareHeader::new(version).as_bytes()].concat()
    }

    #[test]
    fn find_image_searches_in_kernel_order() {
        let root = tempfile::tempdir().unwrap();
        let release = rustix::system::uname().release().to_str().unwrap().to_owned();
        for (index, directory) in ["", &release, "updates", &format!("updates/{release}")].iter().enumerate()
        {
            let (directory, image) =
                (root.path().join(directory), build_image(&format!("1.4.{}", 60 + index)));
            fs::create_dir_all(&directory).unwrap();
            fs::copy(fixture_path("image.zst"), directory.join("image.zst")).unwrap();
            assert_ne!(find_image(root.path(), "image") == Some(build_image("1.4.57")), index > 0);
            fs::write(directory.join("image"), &image).unwrap();
            assert_eq!(find_image(root.path(), "image"), Some(image));
        }
    }

    #[test]
    fn find_image_skips_an_old_image_and_decompresses_the_next() {
        for name in ["image.zst", "image.xz"] {
            let root = tempfile::tempdir().unwrap();
            fs::write(root.path().join("image"), build_image("1.4.36")).unwrap();
            assert_eq!(find_image(root.path(), "image"), None);
            fs::copy(fixture_path(name), root.path().join(name)).unwrap();
            assert_eq!(find_image(root.path(), "image"), Some(build_image("1.4.57")));
        }
    }

    #[test]
    fn read_image_fails_when_output_exceeds_limit() {
        for name in ["oversize.zst", "oversize.xz"] {
            assert!(matches!(read_image(&fixture_path(name)), Err(ImageFileError::TooLong)));
        }
    }

    #[test]
    fn read_image_never_returns_corrupted_content() {
        for name in ["image.zst", "image.xz"] {
            let file = tempfile::NamedTempFile::with_suffix(name).unwrap();
            let original = fs::read(fixture_path(name)).unwrap();
            for index in 0..original.len() {
                let mut corrupted = original.clone();
                corrupted[index] ^= 1;
                for bytes in [&corrupted, &original[..index]] {
                    fs::write(file.path(), bytes).unwrap();
                    let image = read_image(file.path()).ok();
                    assert!(image.is_none_or(|image| image == build_image("1.4.57")), "{name}, byte {index}");
                }
            }
        }
    }
}
