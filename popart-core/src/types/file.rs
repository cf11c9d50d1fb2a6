//! Opening a file, and saying what it is when it isn't what it should be.

use std::fs::File;
use std::io::Read;
use std::path::{Component, Path};

use super::{Error, Result, ensure};

const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// What other kinds of file have at which offset.
const IMPOSTORS: &[(usize, &[u8], &str)] = &[
    (0, LFS_POINTER, "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint or NumPy's .npz"),
    (0, b"\x80\x02\x8a", "a pickle, such as a PyTorch checkpoint"),
    (0, b"\x80\x04\x95", "a pickle"),
    (0, b"\x80\x05\x95", "a pickle"),
    (0, b"\x1f\x8b", "compressed with gzip"),
    (0, b"\x93NUMPY", "a NumPy array"),
    (0, b"\x89PNG", "a PNG image"),
    (0, b"\xff\xd8\xff", "a JPEG image"),
    (0, b"GIF8", "a GIF image"),
    (0, b"RIFF", "a WAV, WebP or AVI file"),
    (0, b"GGUF", "a GGUF file"),
    (0, b"\x89HDF", "an HDF5 file"),
    (0, b"<!DOCTYPE", "a web page"),
    (0, b"<!doctype", "a web page"),
    (0, b"<html", "a web page"),
    (4, b"\0\0\0\0{\"", "a safetensors file"),
    (4, b"ORTM", "in onnxruntime's own format"),
    (4, b"TFL3", "a TensorFlow Lite model"),
];

/// Opens a regular file, and gives its length. Anything else might block or never end.
pub fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = path.metadata()?;
    ensure!(!metadata.is_dir(), "it is a folder, not a file");
    ensure!(metadata.is_file(), "it is not a regular file");
    Ok((File::open(path)?, metadata.len()))
}

/// As [`open`], for a file of raw bytes, which only Git LFS's stand-in is known not to be.
pub fn open_raw(path: &Path) -> Result<(File, u64)> {
    let ((mut file, length), mut start) = (open(path)?, [0; LFS_POINTER.len()]);
    match file.read_exact(&mut start) {
        Ok(()) if start == LFS_POINTER => Err(wrong_format(&start, "the data")),
        _ => Ok((file, length)),
    }
}

/// Whether a path that a file gives stays inside that file's folder. It is judged as written, because Hugging Face's cache
/// is made of links that lead elsewhere.
pub fn stays_inside(path: &str) -> bool {
    Path::new(path).components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
}

/// The error for a file that begins like this, and so isn't `what`.
pub fn wrong_format(start: &[u8], what: &str) -> Error {
    Error::new(match impostor(start) {
        _ if start.is_empty() => format!("it is empty, and should be {what}"),
        Some(kind) => format!("it is not {what}, but {kind}"),
        None => format!("it is not {what}"),
    })
}

/// The kind of file that begins like this, if it is a well-known one.
pub fn impostor(start: &[u8]) -> Option<&'static str> {
    let has = |offset: usize, magic| start.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    IMPOSTORS.iter().find(|(offset, magic, _)| has(*offset, magic)).map(|(.., kind)| *kind)
}
