//! One safetensors file. Arrays go straight between it and their own memory, so neither is held twice.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo as Entry};
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::atomic::{StagedFile, keep_from_nan};
use crate::session::Arrays;
use crate::training::names;
use crate::types::file::{open, wrong_format};
use crate::types::{DataType, Error, Result, TensorData, TensorInfo, bail, ensure};

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;
/// The header's length comes first, in this many bytes, and the header is padded to a multiple of it.
const WORD: usize = size_of::<u64>();

const TYPES: [(DataType, Dtype); 18] = [
    (DataType::Bool, Dtype::BOOL),
    (DataType::U8, Dtype::U8),
    (DataType::U16, Dtype::U16),
    (DataType::U32, Dtype::U32),
    (DataType::U64, Dtype::U64),
    (DataType::I8, Dtype::I8),
    (DataType::I16, Dtype::I16),
    (DataType::I32, Dtype::I32),
    (DataType::I64, Dtype::I64),
    (DataType::F16, Dtype::F16),
    (DataType::BF16, Dtype::BF16),
    (DataType::F32, Dtype::F32),
    (DataType::F64, Dtype::F64),
    (DataType::F8E4M3FN, Dtype::F8_E4M3),
    (DataType::F8E4M3FNUZ, Dtype::F8_E4M3FNUZ),
    (DataType::F8E5M2, Dtype::F8_E5M2),
    (DataType::F8E5M2FNUZ, Dtype::F8_E5M2FNUZ),
    (DataType::F8E8M0, Dtype::F8_E8M0),
];

/// Is given each array as soon as that is read.
pub type Receiver<'a> = &'a mut dyn FnMut(String, TensorData) -> Result<()>;

/// Reads the arrays whose names are `wanted`, and gives the file's notes.
pub fn read(path: &Path, wanted: &dyn Fn(&str) -> bool, receive: Receiver<'_>) -> Result<BTreeMap<String, String>> {
    let mut read = || {
        let (file, size) = open(path)?;
        let mut file = BufReader::new(file);
        let header = read_header(&mut file, size)?;
        let start = file.stream_position()?;
        for name in header.offset_keys().into_iter().filter(|name| wanted(name)) {
            let entry = header.info(&name).expect("the header has listed the name");
            file.seek(SeekFrom::Start(start + entry.data_offsets.0 as u64))?;
            let data = read_array(&mut file, entry).map_err(|error| error.context(format_args!("'{name}'")))?;
            receive(name, data)?;
        }
        Ok(header.metadata().clone().into_iter().flatten().collect())
    };
    read().map_err(|error: Error| error.context(path.display()))
}

fn read_header(file: &mut BufReader<File>, size: u64) -> Result<Metadata> {
    let mut opening = Vec::new();
    file.take(32).read_to_end(&mut opening)?;
    let length = match opening.split_first_chunk::<WORD>() {
        _ if (1..=WORD).contains(&opening.len()) => bail!("it is truncated, or not a safetensors file"),
        Some((length, _)) => u64::from_le_bytes(*length),
        None => return Err(wrong_format(&opening, "a safetensors file")),
    };
    if length > LARGEST_HEADER {
        let claim = format_args!("its header claims {length} bytes, and the limit is {LARGEST_HEADER}");
        return Err(wrong_format(&opening, "a safetensors file").note(claim));
    }
    let Some(rest) = size.checked_sub(WORD as u64 + length) else {
        bail!("it is truncated: its header claims {length} bytes, but the file has {size}");
    };
    let mut text = vec![0; length as usize];
    file.seek(SeekFrom::Start(WORD as u64))?;
    file.read_exact(&mut text)?;
    let invalid = |error| Error::other(error).context("its header is invalid");
    serde_json::Deserializer::from_slice(&text).deserialize_map(DistinctNames).map_err(invalid)?;
    let header: Metadata = serde_json::from_slice(&text).map_err(invalid)?;
    let needed = header.data_len() as u64;
    ensure!(needed <= rest, "it is truncated: its arrays take {needed} bytes, but there are {rest}");
    ensure!(needed == rest, "it has {} bytes that belong to no array", rest - needed);
    Ok(header)
}

/// Refuses a header that has a name twice, of which [`Metadata`] would silently keep the last.
struct DistinctNames;

impl<'de> Visitor<'de> for DistinctNames {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("arrays by name")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let mut names = BTreeSet::<String>::new();
        while let Some((name, IgnoredAny)) = entries.next_entry()? {
            if let Some(name) = names.replace(name) {
                return Err(de::Error::custom(format_args!("it lists '{name}' twice")));
            }
        }
        Ok(())
    }
}

fn read_array(file: &mut impl Read, entry: &Entry) -> Result<TensorData> {
    let Some(&(data_type, _)) = TYPES.iter().find(|(_, dtype)| *dtype == entry.dtype) else {
        bail!("the element type {} isn't supported", entry.dtype);
    };
    let mut data = TensorData::zeros(TensorInfo::new(data_type, &entry.shape))?;
    file.read_exact(data.bytes_mut()?)?;
    // Any byte but 0 is true, and must become 1.
    if data_type == DataType::Bool { TensorData::from_bytes(data.info().clone(), data.bytes()) } else { Ok(data) }
}

/// Replaces the file at `path`, whole or not at all. There is one note, since several would come in no fixed order.
pub fn write(path: &Path, arrays: &Arrays, note: (&str, &str)) -> Result<()> {
    let mut ordered: Vec<_> = arrays.iter().collect();
    // With the widest elements first, all are aligned.
    ordered.sort_by_key(|(_, data)| std::cmp::Reverse(data.data_type().size()));
    let write = || {
        let header = header(&ordered, note)?;
        // Under loss scaling, the update that follows skips gradients which have overflowed.
        let accumulated = names::state(names::ACCUMULATED, "");
        let lasting = ordered.iter().filter(|(name, _)| !name.starts_with(&accumulated));
        keep_from_nan(path, lasting.map(|&(name, data)| (name.as_str(), data)))?;
        let staged = StagedFile::new(path, |file| {
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            ordered.iter().try_for_each(|(_, data)| file.write_all(data.bytes()))
        });
        staged?.commit()
    };
    write().map_err(|error: Error| error.context(path.display()))
}

fn header(arrays: &[(&String, &TensorData)], (key, note): (&str, &str)) -> Result<Vec<u8>> {
    let (mut entries, mut end) = (Vec::new(), 0);
    for &(name, data) in arrays {
        ensure!(name != "__metadata__", "safetensors keeps the name '{name}' for itself");
        let Some(&(_, dtype)) = TYPES.iter().find(|(data_type, _)| *data_type == data.data_type()) else {
            bail!("'{name}' is {}, and safetensors has no such element type", data.info());
        };
        let start = end;
        end += data.bytes().len();
        entries.push((name.clone(), Entry { dtype, shape: data.shape().into(), data_offsets: (start, end) }));
    }
    let metadata =
        Metadata::new(Some([(key.into(), note.into())].into_iter().collect()), entries).map_err(Error::other)?;
    let mut header = serde_json::to_vec(&metadata).map_err(Error::other)?;
    header.resize(header.len().next_multiple_of(WORD), b' ');
    ensure!(header.len() as u64 <= LARGEST_HEADER, "the header would exceed {LARGEST_HEADER} bytes");
    Ok(header)
}
