//! NumPy's `.npy` files, in either order and byte order.

use std::io::Read;
use std::path::Path;

use ndarray::ArrayViewD;
use popart_core::types::file::{open, wrong_format};
use py_literal::Value;

use super::outputs::in_file;
use crate::DataType::{self, *};
use crate::{Error, Result, TensorData, TensorInfo};

pub const MAGIC: &[u8; 6] = b"\x93NUMPY";
const MAX_HEADER: usize = 10_000;

#[rustfmt::skip]
const TYPES: [(DataType, &str); 12] = [
    (Bool, "b1"), (U8, "u1"), (U16, "u2"), (U32, "u4"), (U64, "u8"), (I8, "i1"), (I16, "i2"), (I32, "i4"), (I64, "i8"),
    (F16, "f2"), (F32, "f4"), (F64, "f8"),
];

struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl Header {
    /// From a Python dictionary.
    fn parse(text: &str) -> Result<Self> {
        // A list is the type of a record, and the parser's time grows exponentially with the depth of brackets.
        if text.contains('[') {
            return Err(Error::new("its element type, a record, is unsupported"));
        }
        let damaged =
            || Error::new("its header is damaged: it must be a dictionary of 'descr', 'fortran_order' and 'shape'");
        // Python 2 wrote an L after a long integer.
        let text =
            Some(text.trim().replace("L,", ",").replace("L)", ")")).filter(|it| it.matches(['{', '(']).count() <= 2);
        let entries = text.and_then(|text| text.parse::<Value>().ok()).ok_or_else(damaged)?;
        let entry = |name: &str| {
            entries.as_dict()?.iter().find(|(key, _)| key.as_string().is_some_and(|it| it == name)).map(|it| &it.1)
        };
        let length = |length: &Value| length.as_integer()?.try_into().ok();
        let header = || {
            let shape = entry("shape")?.as_tuple()?.iter().map(length).collect::<Option<_>>()?;
            let descr = entry("descr")?.as_string()?.clone();
            Some(Self { descr, fortran_order: entry("fortran_order")?.as_boolean()?, shape })
        };
        header().ok_or_else(damaged)
    }
}

pub fn read(path: &Path) -> Result<TensorData> {
    open(path).and_then(|(file, length)| decode(file, length)).map_err(in_file(path))
}

/// The array in a file that has this `length`.
pub fn decode(mut file: impl Read, length: u64) -> Result<TensorData> {
    let mut start = Vec::new();
    (&mut file).take(MAX_HEADER as u64).read_to_end(&mut start)?;
    let (header, offset) = header(&start)?;
    let descr = &header.descr;
    let Some(&(data_type, _)) = TYPES.iter().find(|(_, code)| descr.trim_start_matches(['<', '>', '|', '=']) == *code)
    else {
        return Err(Error::new(format!("its element type, '{descr}', is unsupported")));
    };
    let (info, available) = (TensorInfo::new(data_type, &header.shape), length.saturating_sub(offset as u64));
    if info.bytes() as u64 != available {
        return Err(Error::new(format!(
            "it is truncated or damaged: {info} doesn't take the {available} bytes that it has"
        )));
    }
    let mut bytes = room_for(&info)?;
    // An archive's member may be longer than it says, and has its checksum tested only when a read finds its end.
    start[offset..].chain(file).take(available.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() != info.bytes() {
        return Err(Error::new("it is truncated or damaged: its length isn't what it says"));
    }
    if descr.starts_with('>') {
        bytes.chunks_mut(data_type.size()).for_each(<[u8]>::reverse);
    }
    if header.fortran_order && !bytes.is_empty() {
        // The last axis is that of the bytes of an element.
        let stored: Vec<_> = header.shape.iter().rev().copied().chain([data_type.size()]).collect();
        let order: Vec<_> = (0..info.rank()).rev().chain([info.rank()]).collect();
        let mut ordered = room_for(&info)?;
        ordered.extend(ArrayViewD::from_shape(stored, &bytes)?.permuted_axes(order));
        bytes = ordered;
    }
    TensorData::from_bytes(info, &bytes)
}

fn room_for(info: &TensorInfo) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(info.bytes()).map_err(|_| Error::new(format!("there is no room for {info}")))?;
    Ok(bytes)
}

/// The header, and where the elements begin.
fn header(start: &[u8]) -> Result<(Header, usize)> {
    let (length, rest) = match start.strip_prefix(MAGIC) {
        Some(&[1, _, a, b, ref rest @ ..]) => (u32::from_le_bytes([a, b, 0, 0]), rest),
        Some(&[2 | 3, _, a, b, c, d, ref rest @ ..]) => (u32::from_le_bytes([a, b, c, d]), rest),
        Some(_) => return Err(Error::new("it is truncated, or of an unknown version")),
        None => return Err(wrong_format(start, "a NumPy array")),
    };
    let text = rest.get(..length as usize).ok_or_else(|| Error::new("its header is truncated, or too long"))?;
    let header = Header::parse(&String::from_utf8_lossy(text))?;
    Ok((header, start.len() - rest.len() + text.len()))
}

/// What comes before an array's elements in its file.
pub fn preamble(data: &TensorData) -> Result<Vec<u8>> {
    let Some((_, code)) = TYPES.iter().find(|(data_type, _)| *data_type == data.data_type()) else {
        return Err(Error::new(format!("NumPy has no {}: use --output-format pb", data.data_type())));
    };
    let shape = Vec::from_iter(data.shape().iter().map(usize::to_string)).join(", ");
    let shape = if data.shape().len() == 1 { shape + "," } else { shape };
    let order = if data.data_type().size() == 1 { '|' } else { '<' };
    let header = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    // The elements start at a multiple of 64 bytes, after 10 before the header and a line break.
    let width = (header.len() + 11).next_multiple_of(64) - 11;
    Ok([MAGIC, &[1, 0][..], &(width as u16 + 1).to_le_bytes(), format!("{header:width$}\n").as_bytes()].concat())
}
