//! What one input is given: an array, the arrays of a sequence, or nothing for an optional.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use popart_core::onnx::{read_tensor, read_value};
use popart_core::session::converted_input;

use super::{npy, npz};
use crate::{DataType, Error, Result, Sequence, TensorData, TensorInfo, TensorSpec};

pub type List = Sequence<TensorData>;

#[derive(PartialEq)]
pub enum Format {
    Npy,
    Npz,
    Protobuf,
}

impl Format {
    /// That which a file's name says, or else its first bytes.
    pub fn of(path: &Path) -> Self {
        let mut start = [0; npy::MAGIC.len()];
        // Anything but a regular file might block. It is refused when it is read.
        if path.is_file() {
            _ = File::open(path).and_then(|mut file| file.read_exact(&mut start));
        }
        match path {
            _ if has_extension(path, "npy") || start == *npy::MAGIC => Self::Npy,
            _ if has_extension(path, "npz") || start.starts_with(npz::MAGIC) => Self::Npz,
            _ => Self::Protobuf,
        }
    }
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// What a file holds for an input.
pub fn read(path: &Path, spec: &TensorSpec) -> Result<Option<List>> {
    const WANTED: &str = "an input is an array, in a .npy or .npz file from NumPy or in a TensorProto .pb file";
    let array = match Format::of(path) {
        Format::Npy => npy::read(path)?,
        Format::Npz => return from_archive(path, spec).map(Some),
        Format::Protobuf => match read_tensor(path) {
            Ok(array) => array,
            Err(_) if spec.is_sequence || (spec.is_optional && !spec.has_default) => {
                return Ok(read_value(path, spec)?.map(Sequence));
            }
            Err(error) if has_extension(path, "pb") || !path.exists() => return Err(error),
            Err(error) => return Err(error.reworded(|error| format!("{error}; {WANTED}"))),
        },
    };
    as_list(array, spec).map(Some)
}

/// The array that has the input's name, or else all.
fn from_archive(path: &Path, spec: &TensorSpec) -> Result<List> {
    let (names, mut arrays): (Vec<_>, Vec<_>) = npz::read(path)?.into_iter().unzip();
    match names.iter().position(|name| *name == spec.name) {
        Some(position) => as_list(arrays.swap_remove(position), spec),
        None if spec.is_sequence || arrays.len() == 1 => Ok(Sequence(arrays)),
        None => Err(Error::new(format!("{}: it has no array '{}', only {names:?}", path.display(), spec.name))),
    }
}

/// An array alone, or for a sequence its rows.
pub fn as_list(array: TensorData, spec: &TensorSpec) -> Result<List> {
    let (rows, row) = match array.shape() {
        _ if !spec.is_sequence => return Ok(Sequence(vec![array])),
        [rows, row @ ..] if *rows == 0 || !array.bytes().is_empty() => (*rows, array.info().with_shape(row)),
        _ => return Err(Error::new(format!("input '{}' must be {spec}, but is {}", spec.name, array.info()))),
    };
    let element = |at: usize| TensorData::from_bytes(row.clone(), &array.bytes()[at * row.bytes()..][..row.bytes()]);
    (0..rows).map(element).collect::<Result<_>>().map(Sequence)
}

/// The inverse of [`as_list`].
pub fn as_array(Sequence(mut arrays): List, spec: &TensorSpec) -> Result<TensorData> {
    let Some(row) = arrays.first().map(|first| first.info().clone()) else {
        return TensorData::zeros(TensorInfo::new(DataType::F32, [0]));
    };
    if !spec.is_sequence {
        return Ok(arrays.swap_remove(0));
    }
    if arrays.iter().any(|array| *array.info() != row) {
        return Err(Error::new(format!("input '{}': only `popart run` takes arrays that differ in shape", spec.name)));
    }
    let bytes = Vec::from_iter(arrays.iter().map(TensorData::bytes)).concat();
    TensorData::from_bytes(row.with_shape([&[arrays.len()], row.shape()].concat()), &bytes)
}

/// Arrays in the input's element type. If it `rounds`, `f32` is rounded as `f64` always is.
pub fn converted(Sequence(arrays): List, spec: &TensorSpec, rounds: bool) -> Result<List> {
    let convert = |array: TensorData| {
        let to = spec.data_type.unwrap_or(array.data_type());
        let from = array.data_type();
        let via = if rounds && from == DataType::F32 { DataType::F64 } else { from };
        let cause = |error: String| error.replacen(via.name(), from.name(), 1);
        converted_input(array, via).and_then(|array| converted_input(array, to)).map_err(|error| {
            error.reworded(|it| format!("input '{}' must be {spec}: {}", spec.name, cause(it.to_string())))
        })
    };
    arrays.into_iter().map(convert).collect::<Result<_>>().map(Sequence)
}
