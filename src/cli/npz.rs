//! NumPy's `.npz` files: zip archives of `.npy` files, compressed or not.

use std::io::{BufReader, Cursor, Write};
use std::path::Path;

use popart_core::types::file::open;
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::npy;
use super::outputs::in_file;
use crate::{Error, Result, TensorData};

pub const MAGIC: &[u8; 4] = b"PK\x03\x04";

/// The name that `numpy.savez` gives an array which is passed without one.
pub fn unnamed(index: usize) -> String {
    format!("arr_{index}")
}

/// Each name and array, in the file's order.
pub fn read(path: &Path) -> Result<Vec<(String, TensorData)>> {
    decode(path).map_err(in_file(path))
}

fn decode(path: &Path) -> Result<Vec<(String, TensorData)>> {
    let damaged = |error: ZipError| {
        Error::other(error).reworded(|it| format!("it is truncated, damaged or not a NumPy archive ({it})"))
    };
    let mut archive = ZipArchive::new(BufReader::new(open(path)?.0)).map_err(damaged)?;
    let count = archive.len();
    let member = |index| {
        let file = archive.by_index(index).map_err(damaged)?;
        let (name, length) = (String::from_utf8_lossy(file.name_raw()).into_owned(), file.size());
        let array = npy::decode(file, length).map_err(|error| error.reworded(|it| format!("'{name}': {it}")))?;
        Ok((name.strip_suffix(".npy").unwrap_or(&name).into(), array))
    };
    (0..count).map(member).collect()
}

/// The content of a file as `numpy.savez` writes it, with no compression.
pub fn encode<'a>(arrays: impl IntoIterator<Item = (String, &'a TensorData)>) -> Result<Vec<u8>> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, array) in arrays {
        archive.start_file(format!("{name}.npy"), options).map_err(Error::other)?;
        archive.write_all(&npy::preamble(array)?)?;
        archive.write_all(array.bytes())?;
    }
    Ok(archive.finish().map_err(Error::other)?.into_inner())
}
