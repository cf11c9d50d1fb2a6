//! Tensors, to and from their messages.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use super::data_types::{bits, code, from_code};
use super::proto;
use crate::ir::VariableKind;
use crate::types::{DataType, Dims, Error, Result, TensorData, TensorInfo, bail, ensure, file};

/// A tensor's value. External data are looked for in `folder`.
pub fn decode(tensor: &proto::Tensor, folder: Option<&Path>) -> Result<TensorData> {
    let fields = &tensor.fields;
    ensure!(fields.segment.is_none(), "tensors in segments are unsupported");
    let info = info(fields.data_type, &fields.dims)?;
    let size = stored_size(&info);
    let stored = match &tensor.raw_data {
        _ if fields.is_external => external(&fields.external_data, size, folder)?,
        Some(bytes) => bytes.clone()?,
        None => listed(fields, info.data_type())?,
    };
    ensure!(stored.bytes().len() == size, "{info} takes {size} bytes, but there are {}", stored.bytes().len());
    match info.data_type() {
        DataType::Bool => TensorData::from_bytes(info, stored.bytes()),
        narrow if bits(narrow) < 8 => unpack(stored.bytes(), info),
        _ => Ok(stored.reinterpreted(info)),
    }
}

/// A sparse tensor's value, with its zeros.
pub fn decode_sparse(tensor: &proto::SparseTensor, folder: Option<&Path>) -> Result<TensorData> {
    let (values, indices) = (decode(&tensor.values, folder)?, decode(&tensor.indices, folder)?);
    let info = info(tensor.values.fields.data_type, &tensor.dims)?;
    let (count, size) = (values.info().elements(), info.data_type().size());
    let lengths = if indices.shape() == [count] { &[info.elements()] } else { info.shape() };
    let indices = indices.as_slice::<i64>()?;
    ensure!(indices.len() == count * lengths.len(), "{count} sparse values have {} indices", indices.len());
    let mut dense = TensorData::zeros(info.clone())?;
    let bytes = dense.bytes_mut()?;
    for (value, index) in values.bytes().chunks(size).zip(indices.chunks(lengths.len().max(1))) {
        let step = |at: usize, (&index, &length): (&i64, &usize)| {
            usize::try_from(index).ok().filter(|index| *index < length).map(|index| at * length + index)
        };
        let Some(at) = index.iter().zip(lengths).try_fold(0, step) else { bail!("index {index:?} is outside {info}") };
        bytes[at * size..][..size].copy_from_slice(value);
    }
    Ok(dense)
}

/// A tensor's message, which shares its bytes.
pub fn encode(name: &str, data: &TensorData) -> proto::Tensor {
    let dims = data.shape().iter().map(|&length| length as i64).collect();
    let fields =
        proto::TensorFields { name: name.into(), dims, data_type: code(data.data_type()), ..Default::default() };
    let raw_data = if bits(data.data_type()) < 8 { pack(data) } else { Ok(data.clone()) };
    proto::Tensor { fields, raw_data: Some(raw_data) }
}

/// The note on an exported initializer that says what kind of variable it was.
pub fn kind_entry(kind: VariableKind) -> proto::Entry {
    proto::Entry { key: "popart.kind".into(), value: kind.to_string() }
}

/// The kind of variable that an initializer says it is.
pub fn kind(tensor: &proto::Tensor) -> Option<VariableKind> {
    let is_noted = |kind: &VariableKind| tensor.fields.metadata.contains(&kind_entry(*kind));
    [VariableKind::Weight, VariableKind::Buffer].into_iter().find(is_noted)
}

fn info(data_type: i32, dims: &[i64]) -> Result<TensorInfo> {
    let data_type = from_code(data_type.into())?;
    let shape = dims.iter().map(|&length| usize::try_from(length)).collect::<Result<Dims, _>>();
    let Ok(shape) = shape else { bail!("the shape {dims:?} has a negative length") };
    let info = TensorInfo::new(data_type, shape);
    info.check().map(|()| info)
}

/// The bytes of elements that are kept in one of the lists of numbers.
fn listed(fields: &proto::TensorFields, data_type: DataType) -> Result<TensorData> {
    fn whole<T: crate::types::Element>(list: &[T]) -> Result<TensorData> {
        TensorData::from_slice([list.len()], list)
    }
    let narrowed = |words: &mut dyn Iterator<Item = i128>| {
        let (size, mut bytes) = (data_type.size(), Vec::<u8>::new());
        for word in words {
            ensure!(matches!(word >> (8 * size), 0 | -1), "the stored number {word} doesn't fit {data_type}");
            bytes.extend(&word.to_le_bytes()[..size]);
        }
        whole(&bytes)
    };
    match data_type {
        DataType::F32 => whole(&fields.float_data),
        DataType::F64 => whole(&fields.double_data),
        DataType::I64 => whole(&fields.int64_data),
        DataType::U32 | DataType::U64 => narrowed(&mut fields.uint64_data.iter().map(|&word| word.into())),
        // Unlike the narrower types, these are listed one by one.
        DataType::F6E2M3 | DataType::F6E3M2 => {
            let codes = narrowed(&mut fields.int32_data.iter().map(|&word| word.into()))?;
            pack(&codes.reinterpreted(codes.info().with_data_type(data_type)))
        }
        _ => narrowed(&mut fields.int32_data.iter().map(|&word| word.into())),
    }
}

fn external(entries: &[proto::Entry], size: usize, folder: Option<&Path>) -> Result<TensorData> {
    let entry = |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
    let number = |key: &str| {
        let parse =
            |text: &str| text.parse::<u64>().map_err(|_| Error::new(format!("its {key} '{text}' isn't a count")));
        entry(key).map(parse).transpose()
    };
    let Some(location) = entry("location") else { bail!("its external data have no location") };
    let read = || {
        ensure!(
            file::stays_inside(location),
            "the path is absolute or has '..', and must stay inside the model's folder"
        );
        let Some(folder) = folder else { bail!("only a model that is loaded from a file can have any") };
        let (offset, length) = (number("offset")?.unwrap_or(0), number("length")?.unwrap_or(size as u64));
        ensure!(length == size as u64, "the tensor takes {size} bytes, but its length is {length}");
        let (mut file, available) = file::open_raw(&folder.join(location))?;
        let is_there = offset.checked_add(length).is_some_and(|end| end <= available);
        ensure!(is_there, "the file has {available} bytes, too few for {length} at offset {offset}");
        let mut data = TensorData::zeros(TensorInfo::new(DataType::U8, [size]))?;
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(data.bytes_mut()?)?;
        Ok(data)
    };
    read().map_err(|error: Error| error.context(format_args!("external data '{location}'")))
}

fn stored_size(info: &TensorInfo) -> usize {
    (info.elements() as u128 * bits(info.data_type()) as u128).div_ceil(8) as usize
}

/// Narrow elements lie in a stream of bits, the lowest first.
fn unpack(packed: &[u8], info: TensorInfo) -> Result<TensorData> {
    let (bits, mut data) = (bits(info.data_type()), TensorData::zeros(info)?);
    for (element, at) in data.bytes_mut()?.iter_mut().zip((0..).step_by(bits)) {
        let pair = u16::from_le_bytes([packed[at / 8], packed[(at + bits - 1) / 8]]);
        *element = (pair >> (at % 8)) as u8 % (1 << bits);
    }
    Ok(data)
}

fn pack(data: &TensorData) -> Result<TensorData> {
    let (bits, mut packed) = (bits(data.data_type()), vec![0u8; stored_size(data.info())]);
    for (element, at) in data.bytes().iter().zip((0..).step_by(bits)) {
        let [low, high] = (u16::from(element % (1 << bits)) << (at % 8)).to_le_bytes();
        packed[at / 8] |= low;
        packed[(at + bits - 1) / 8] |= high;
    }
    TensorData::from_slice([packed.len()], &packed)
}
