//! Decoding a message from a file without holding the whole file in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use prost::Message;
use prost::bytes::Buf;

use crate::types::file::{impostor, open, wrong_format};
use crate::types::{Error, Result};

/// What errors call a model's file.
pub const MODEL: &str = "an ONNX model";

/// Works on a file, which any error then names.
pub fn about<T>(path: &Path, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    work(path).map_err(|error| error.reworded(|error| format!("{}: {error}", path.display())))
}

/// Decodes a file that should hold `what`.
pub fn read<M: Message + Default>(path: &Path, what: &str) -> Result<M> {
    let (file, length) = open(path)?;
    let remaining = usize::try_from(length).map_err(Error::other)?;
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
    M::decode(bytes)
        .map_err(|error| Error::other(error).reworded(|it| format!("it is truncated, damaged or not {what} ({it})")))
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
