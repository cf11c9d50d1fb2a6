//! The parts of ONNX's messages that are read or written here. Other fields are skipped.

use prost::bytes::{Buf, BufMut, Bytes};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};
use rustc_hash::FxHashSet;

use crate::types::{DataType, TensorData, TensorInfo};

#[derive(Clone, Message)]
pub struct Model {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(string, tag = "2")]
    pub producer_name: String,
    #[prost(string, tag = "3")]
    pub producer_version: String,
    #[prost(bytes = "vec", tag = "4")]
    pub domain: Vec<u8>,
    #[prost(int64, tag = "5")]
    pub model_version: i64,
    #[prost(bytes = "vec", tag = "6")]
    pub doc_string: Vec<u8>,
    #[prost(message, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub opset_import: Vec<Opset>,
    #[prost(message, repeated, tag = "14")]
    pub metadata_props: Vec<Property>,
    #[prost(message, repeated, tag = "25")]
    pub functions: Vec<Function>,
}

impl Model {
    /// The same, with popart as the program that wrote it.
    pub fn by_popart(self) -> Self {
        Self { producer_name: "popart".into(), producer_version: env!("CARGO_PKG_VERSION").into(), ..self }
    }
}

#[derive(Clone, Message)]
pub struct Opset {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Clone, Message)]
pub struct Function {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub output: Vec<String>,
    #[prost(string, repeated, tag = "6")]
    pub attribute: Vec<String>,
    #[prost(message, repeated, tag = "7")]
    pub node: Vec<Node>,
    #[prost(message, repeated, tag = "9")]
    pub opset_import: Vec<Opset>,
    #[prost(string, tag = "10")]
    pub domain: String,
    #[prost(message, repeated, tag = "11")]
    pub defaults: Vec<Attribute>,
    #[prost(string, tag = "13")]
    pub overload: String,
}

#[derive(Clone, Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub node: Vec<Node>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "5")]
    pub initializer: Vec<Tensor>,
    #[prost(bytes = "vec", tag = "10")]
    pub doc_string: Vec<u8>,
    #[prost(message, repeated, tag = "11")]
    pub input: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "12")]
    pub output: Vec<ValueInfo>,
    /// Each is a [`ValueInfo`], which is only passed on.
    #[prost(bytes = "vec", repeated, tag = "13")]
    pub value_info: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "15")]
    pub sparse_initializer: Vec<SparseTensor>,
}

impl Graph {
    /// Keeps the last of the initializers that share a name, as onnxruntime does. A `Constant` node counts as a later one.
    pub fn drop_repeated_initializers(&mut self) {
        let constants = self.node.iter().filter(|node| node.op_type == "Constant").flat_map(|node| &node.output);
        // Nothing can read one that has no name.
        let mut names: FxHashSet<_> = constants.cloned().chain([String::new()]).collect();
        self.initializer.reverse();
        self.initializer.retain(|tensor| names.insert(tensor.fields.name.clone()));
        self.initializer.reverse();
    }
}

#[derive(Clone, Message)]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attribute: Vec<Attribute>,
    #[prost(string, tag = "7")]
    pub domain: String,
    #[prost(string, tag = "8")]
    pub overload: String,
}

#[derive(Clone, Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, optional, tag = "2")]
    pub float: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    pub int: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "4")]
    pub string: Option<Vec<u8>>,
    #[prost(message, boxed, tag = "5")]
    pub tensor: Option<Box<Tensor>>,
    /// A [`Graph`], left encoded so that the limit on nesting is ours and not the decoder's.
    #[prost(bytes = "bytes", optional, tag = "6")]
    pub graph: Option<Bytes>,
    #[prost(float, repeated, packed = "false", tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, packed = "false", tag = "8")]
    pub ints: Vec<i64>,
    #[prost(bytes = "vec", repeated, tag = "9")]
    pub strings: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "10")]
    pub tensors: Vec<Tensor>,
    /// A [`Type`], which is only passed on.
    #[prost(bytes = "vec", optional, tag = "14")]
    pub value_type: Option<Vec<u8>>,
    #[prost(enumeration = "AttributeKind", tag = "20")]
    pub kind: i32,
    /// The attribute of the enclosing function that stands here.
    #[prost(string, tag = "21")]
    pub reference: String,
    #[prost(message, boxed, tag = "22")]
    pub sparse_tensor: Option<Box<SparseTensor>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum AttributeKind {
    Undefined = 0,
    Float = 1,
    Int = 2,
    String = 3,
    Tensor = 4,
    Graph = 5,
    Floats = 6,
    Ints = 7,
    Strings = 8,
    Tensors = 9,
    SparseTensor = 11,
}

#[derive(Clone, Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, tag = "2")]
    pub kind: Option<Type>,
}

#[derive(Clone, Message)]
pub struct Type {
    #[prost(message, tag = "1")]
    pub tensor: Option<TensorType>,
    #[prost(message, boxed, tag = "4")]
    pub sequence: Option<Box<ContainerType>>,
    #[prost(message, boxed, tag = "5")]
    pub map: Option<Box<MapType>>,
    #[prost(message, boxed, tag = "9")]
    pub optional: Option<Box<ContainerType>>,
}

/// That of a sequence or an optional.
#[derive(Clone, Message)]
pub struct ContainerType {
    #[prost(message, required, tag = "1")]
    pub element: Type,
}

#[derive(Clone, Message)]
pub struct MapType {
    #[prost(int32, tag = "1")]
    pub key: i32,
    #[prost(message, required, tag = "2")]
    pub value: Type,
}

/// A `SequenceProto` or an `OptionalProto`, which number their fields alike.
#[derive(Clone, Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub name: String,
    /// 1 for tensors, and 3 for sequences.
    #[prost(int32, tag = "2")]
    pub kind: i32,
    #[prost(message, repeated, tag = "3")]
    pub tensors: Vec<Tensor>,
    #[prost(message, repeated, tag = "5")]
    pub sequences: Vec<Container>,
}

#[derive(Clone, Message)]
pub struct TensorType {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, tag = "2")]
    pub shape: Option<Shape>,
}

#[derive(Clone, Message)]
pub struct Shape {
    #[prost(message, repeated, tag = "1")]
    pub dim: Vec<Dimension>,
}

#[derive(Clone, Message)]
pub struct Dimension {
    #[prost(int64, optional, tag = "1")]
    pub value: Option<i64>,
    #[prost(string, tag = "2")]
    pub param: String,
}

#[derive(Clone, Message)]
pub struct SparseTensor {
    #[prost(message, required, tag = "1")]
    pub values: Tensor,
    #[prost(message, required, tag = "2")]
    pub indices: Tensor,
    #[prost(int64, repeated, tag = "3")]
    pub dims: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

/// An [`Entry`] that is only passed on, and so needn't be UTF-8.
#[derive(Clone, Message)]
pub struct Property {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

/// All of a tensor but its raw data.
#[derive(Clone, Message)]
pub struct TensorFields {
    #[prost(int64, repeated, packed = "false", tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(message, tag = "3")]
    pub segment: Option<()>,
    #[prost(float, repeated, tag = "4")]
    pub float_data: Vec<f32>,
    #[prost(int32, repeated, tag = "5")]
    pub int32_data: Vec<i32>,
    #[prost(bytes = "vec", repeated, tag = "6")]
    pub string_data: Vec<Vec<u8>>,
    #[prost(int64, repeated, tag = "7")]
    pub int64_data: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(double, repeated, tag = "10")]
    pub double_data: Vec<f64>,
    #[prost(uint64, repeated, tag = "11")]
    pub uint64_data: Vec<u64>,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<Entry>,
    #[prost(bool, tag = "14")]
    pub is_external: bool,
    #[prost(message, repeated, tag = "16")]
    pub metadata: Vec<Entry>,
}

/// A tensor, whose raw data are decoded straight into the aligned memory that kernels will read.
#[derive(Clone, Debug, Default)]
pub struct Tensor {
    pub fields: TensorFields,
    /// Bytes, or the error of finding no room for them.
    pub raw_data: Option<crate::types::Result<TensorData>>,
    /// Whether those have been read from the external file that the fields name.
    pub is_read_in: bool,
}

impl Tensor {
    const RAW_DATA: u32 = 9;

    fn raw_bytes(&self) -> Option<&[u8]> {
        self.raw_data.iter().flatten().next().map(TensorData::bytes)
    }
}

impl Message for Tensor {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.fields.encode_raw(buffer);
        if let Some(bytes) = self.raw_bytes() {
            encoding::encode_key(Self::RAW_DATA, WireType::LengthDelimited, buffer);
            encoding::encode_varint(bytes.len() as u64, buffer);
            buffer.put_slice(bytes);
        }
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        if tag != Self::RAW_DATA {
            return self.fields.merge_field(tag, wire_type, buffer, context);
        }
        encoding::check_wire_type(WireType::LengthDelimited, wire_type)?;
        let length = prost::decode_length_delimiter(&mut *buffer)?;
        if length > buffer.remaining() {
            // Only prost can make its errors: this gives the one for a message that ends too soon.
            return encoding::skip_field(WireType::SixtyFourBit, tag, &mut &[][..], context);
        }
        let mut data = TensorData::zeros(TensorInfo::new(DataType::U8, [length]));
        match data.as_mut().map(TensorData::bytes_mut) {
            Ok(Ok(bytes)) => buffer.copy_to_slice(bytes),
            _ => buffer.advance(length),
        }
        self.raw_data = Some(data);
        Ok(())
    }

    fn encoded_len(&self) -> usize {
        let field = |bytes: &[u8]| 1 + prost::length_delimiter_len(bytes.len()) + bytes.len();
        self.fields.encoded_len() + self.raw_bytes().map_or(0, field)
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}
