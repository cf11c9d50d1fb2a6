//! Tensors, to and from their messages.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use super::data_types::{bits, code, from_code};
use super::proto;
use crate::ir::{Variable, VariableKind};
use crate::types::{DataType, Dims, Error, Result, Stored, TensorData, TensorInfo, bail, ensure, file};

/// A tensor's value. External data are looked for in `folder`.
pub fn decode(tensor: &proto::Tensor, folder: Option<&Path>) -> Result<TensorData> {
    at_rest(tensor, folder)?.get()
}

/// The same, but elements that share bytes go on doing so until they are wanted.
pub fn at_rest(tensor: &proto::Tensor, folder: Option<&Path>) -> Result<Stored> {
    let fields = &tensor.fields;
    ensure!(fields.segment.is_none(), "tensors in segments are unsupported");
    let info = info(fields.data_type, &fields.dims)?;
    let size = stored_size(&info);
    let stored = match &tensor.raw_data {
        _ if fields.is_external && !tensor.is_read_in => external(&fields.external_data, size, folder)?,
        Some(bytes) => bytes.clone()?,
        None => listed(fields, &info)?,
    };
    ensure!(stored.bytes().len() == size, "{info} takes {size} bytes, but there are {}", stored.bytes().len());
    match info.data_type() {
        DataType::Bool => TensorData::from_bytes(info, stored.bytes()).map(Stored::from),
        narrow if bits(narrow) < 8 => Ok(Stored::computed(info.clone(), move || unpack(stored.bytes(), info.clone()))),
        _ => Ok(stored.reinterpreted(info).into()),
    }
}

/// Makes a tensor's data its raw data, wherever they were. If they are broken, [`decode`] will say so.
pub fn read_in(tensor: &mut proto::Tensor, folder: Option<&Path>) {
    if (tensor.fields.is_external || tensor.raw_data.is_none())
        && let Ok(data) = decode(tensor, folder)
    {
        let fields = &mut tensor.fields;
        (fields.float_data, fields.double_data, fields.int32_data, fields.int64_data, fields.uint64_data) =
            Default::default();
        (tensor.raw_data, tensor.is_read_in) = (encode("", &data).raw_data, true);
    }
}

/// The file that holds a tensor's data, if they are external.
pub fn location(tensor: &proto::Tensor) -> Option<&str> {
    let entry = tensor.fields.external_data.iter().find(|entry| entry.key == "location");
    entry.filter(|_| tensor.fields.is_external).map(|entry| entry.value.as_str())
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
        let add_axis = |at: usize, (&index, &length): (&i64, &usize)| {
            usize::try_from(index).ok().filter(|index| *index < length).map(|index| at * length + index)
        };
        let Some(at) = index.iter().zip(lengths).try_fold(0, add_axis) else {
            bail!("index {index:?} is outside {info}")
        };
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
    proto::Tensor { fields, raw_data: Some(raw_data), is_read_in: false }
}

/// What an initializer becomes in a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A weight that is trained.
    Weight,
    /// A weight that is trained only on request, such as a mask.
    Table,
    /// A running statistic, or what an op assigns.
    Buffer,
    Constant,
}

impl Class {
    /// The class of a variable that is saved with the weights.
    fn of(variable: &Variable) -> Self {
        match variable.kind {
            VariableKind::Weight if variable.init.is_frozen => Self::Table,
            VariableKind::Weight => Self::Weight,
            _ => Self::Buffer,
        }
    }

    /// The class that an exported initializer says it has.
    pub fn noted(tensor: &proto::Tensor) -> Option<Self> {
        let all = [Self::Weight, Self::Table, Self::Buffer, Self::Constant];
        all.into_iter().find(|class| tensor.fields.metadata.contains(&class.note()))
    }

    /// What says so.
    pub fn note(self) -> proto::Entry {
        let value = match self {
            Self::Weight => "var",
            Self::Table => "table",
            Self::Buffer => "buffer",
            Self::Constant => "constant",
        };
        proto::Entry { key: "popart.kind".into(), value: value.into() }
    }
}

/// What says that an initializer is marked `#[remote]`.
pub fn remote_note() -> proto::Entry {
    proto::Entry { key: "popart.memory".into(), value: "remote".into() }
}

/// What an initializer says of the variable that it stands for.
pub fn notes(variable: &Variable) -> impl Iterator<Item = proto::Entry> {
    let class = (variable.kind != VariableKind::State).then(|| Class::of(variable).note());
    class.into_iter().chain(variable.origin.marks.remote.then(remote_note))
}

fn info(data_type: i32, dims: &[i64]) -> Result<TensorInfo> {
    let data_type = from_code(data_type.into())?;
    let shape = dims.iter().map(|&length| usize::try_from(length)).collect::<Result<Dims, _>>();
    let Ok(shape) = shape else { bail!("the shape {dims:?} has a negative length") };
    let info = TensorInfo::new(data_type, shape);
    info.check().map(|()| info)
}

/// The bytes of elements that are kept in one of the lists of numbers.
fn listed(fields: &proto::TensorFields, info: &TensorInfo) -> Result<TensorData> {
    let data_type = info.data_type();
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
        DataType::U32 if let Some(bytes) = packed_by_popart(&fields.uint64_data, info) => whole(bytes),
        DataType::U32 | DataType::U64 => narrowed(&mut fields.uint64_data.iter().map(|&word| word.into())),
        // Unlike the narrower types, these are listed one by one.
        DataType::F6E2M3 | DataType::F6E3M2 => {
            let codes = narrowed(&mut fields.int32_data.iter().map(|&word| word.into()))?;
            pack(&codes.reinterpreted(codes.info().with_data_type(data_type)))
        }
        _ if let Some(bytes) = packed_by_popart(&fields.int32_data, info) => whole(bytes),
        _ => narrowed(&mut fields.int32_data.iter().map(|&word| word.into())),
    }
}

/// The elements of a list that can't have one in each word, as ONNX's do, and is laid out as Graphcore's PopART writes
/// it: bytes side by side, in half as many words for `f16`, and otherwise in as many words with zeros at the end.
fn packed_by_popart<'a, T: bytemuck::Pod + Into<i128>>(words: &'a [T], info: &TensorInfo) -> Option<&'a [u8]> {
    let (data_type, count) = (info.data_type(), info.elements());
    let (elements, rest) = bytemuck::cast_slice::<T, u8>(words).split_at_checked(info.bytes())?;
    let overflows = |&word: &T| !matches!(word.into() >> (8 * data_type.size()), 0 | -1);
    let is_packed = match data_type {
        DataType::F16 => words.len() == count.div_ceil(2),
        _ if data_type.is_float() || bits(data_type) < 8 => false,
        _ => words.len() == count && words.iter().any(overflows) && rest.iter().all(|&byte| byte == 0),
    };
    is_packed.then_some(elements)
}

fn external(entries: &[proto::Entry], size: usize, folder: Option<&Path>) -> Result<TensorData> {
    let entry = |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
    let number = |key: &str| {
        let invalid = |text, error| Error::other(error).reworded(|_| format!("its {key} '{text}' isn't a count"));
        entry(key).map(|text| text.parse::<u64>().map_err(|error| invalid(text, error))).transpose()
    };
    let Some(location) = entry("location") else { bail!("its external data have no location") };
    let read = || {
        let is_inside = file::stays_inside(location);
        ensure!(is_inside, "the path is absolute or has '..', and must stay inside the model's folder");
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
    let elements = data.bytes_mut()?;
    // Weights come in nibbles by the billion, so those have a loop that is vectorised.
    let pairs = if bits == 4 { elements.as_chunks_mut().0 } else { &mut [] };
    pairs.iter_mut().zip(packed).for_each(|(pair, byte)| *pair = [byte & 0xf, byte >> 4]);
    let done = 2 * pairs.len();
    for (element, at) in elements[done..].iter_mut().zip((done * bits..).step_by(bits)) {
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
