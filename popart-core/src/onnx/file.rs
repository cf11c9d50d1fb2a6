//! Decoding a message from a file without holding the whole file in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use prost::Message;
use prost::bytes::Buf;

use crate::types::{Error, Result, ensure};

const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// What other kinds of file have at which offset.
const IMPOSTORS: &[(usize, &[u8], &str)] = &[
    (0, LFS_POINTER, "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint or NumPy's .npz"),
    (0, b"\x1f\x8b", "compressed with gzip"),
    (0, b"\x93NUMPY", "a NumPy array"),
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
    ensure!(
        metadata.is_file(),
        "it is {}",
        if metadata.is_dir() { "a folder, not a file" } else { "not a regular file" }
    );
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

/// Decodes a file that should hold `what`.
pub fn read<M: Message + Default>(path: &Path, what: &str) -> Result<M> {
    let (file, length) = open(path)?;
    let remaining = usize::try_from(length).map_err(Error::new)?;
    let mut stream = Stream { reader: BufReader::with_capacity(1 << 14, file), remaining, error: None };
    stream.refill();
    let message = decode(&mut stream, what);
    stream.error.map_or(message, |error| Err(error.into()))
}

/// Decodes bytes that should hold `what`.
pub fn decode<M: Message + Default>(bytes: impl Buf, what: &str) -> Result<M> {
    if bytes.chunk().is_empty() || impostor(bytes.chunk()).is_some() {
        return Err(wrong_format(bytes.chunk(), what));
    }
    M::decode(bytes).map_err(|error| Error::new(format!("it is truncated, damaged or not {what} ({error})")))
}

/// The error for a file that begins like this, and so isn't `what`.
pub fn wrong_format(start: &[u8], what: &str) -> Error {
    Error::new(match impostor(start) {
        _ if start.is_empty() => format!("it is empty, and should be {what}"),
        Some(kind) => format!("it is not {what}, but {kind}"),
        None => format!("it is not {what}"),
    })
}

fn impostor(start: &[u8]) -> Option<&'static str> {
    let has = |offset: usize, magic| start.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    IMPOSTORS.iter().find(|(offset, magic, _)| has(*offset, magic)).map(|(.., kind)| *kind)
}

/// A file as a buffer. A buffer can't fail, so after an error it gives bytes that end the decoding.
struct Stream {
    reader: BufReader<File>,
    remaining: usize,
    error: Option<io::Error>,
}

impl Stream {
    fn refill(&mut self) {
        if self.remaining > 0 && self.error.is_none() {
            self.error = match self.reader.fill_buf() {
                Ok([]) => Some(io::ErrorKind::UnexpectedEof.into()),
                outcome => outcome.err(),
            };
        }
    }

    fn take_with(&mut self, count: usize, take: impl FnOnce(&mut BufReader<File>) -> io::Result<()>) {
        self.remaining -= count;
        self.error = self.error.take().or_else(|| take(&mut self.reader).err());
        self.refill();
    }
}

impl Buf for Stream {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        let bytes = if self.error.is_some() { &[0; 64] } else { self.reader.buffer() };
        &bytes[..bytes.len().min(self.remaining)]
    }

    fn advance(&mut self, count: usize) {
        self.take_with(count, |reader| reader.seek_relative(count as i64));
    }

    /// A long run goes from the file to its place in one read.
    fn copy_to_slice(&mut self, target: &mut [u8]) {
        self.take_with(target.len(), |reader| reader.read_exact(target));
    }
}
