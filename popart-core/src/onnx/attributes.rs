//! Attributes, to and from their messages.

use std::path::Path;

use super::proto::{self, AttributeKind as Kind};
use super::tensors;
use crate::ir::Attribute;
use crate::types::{Error, Result, TensorData, bail};

/// The value of any attribute but a graph.
pub fn decode(attribute: &proto::Attribute, folder: Option<&Path>) -> Result<Attribute> {
    let text = |bytes: &[u8]| Ok(Attribute::String(str::from_utf8(bytes).map_err(Error::other)?.into()));
    let tensor = |tensor| tensors::decode(tensor, folder).map(Attribute::Tensor);
    let list = |items: &mut dyn Iterator<Item = Result<Attribute>>| items.collect::<Result<_>>().map(Attribute::List);
    let proto::Attribute { float, int, string, floats, ints, strings, .. } = attribute;
    match (attribute.kind(), &attribute.tensor, &attribute.sparse_tensor) {
        (_, Some(dense), _) => tensor(dense),
        (_, _, Some(sparse)) => tensors::decode_sparse(sparse, folder).map(Attribute::Tensor),
        (Kind::Float, ..) => Ok(Attribute::Float(float.unwrap_or(0.0).into())),
        (Kind::Int, ..) => Ok(Attribute::Int(int.unwrap_or(0))),
        (Kind::String, ..) => text(string.as_deref().unwrap_or_default()),
        (Kind::Floats, ..) => list(&mut floats.iter().map(|&float| Ok(Attribute::Float(float.into())))),
        (Kind::Ints, ..) => list(&mut ints.iter().map(|&int| Ok(Attribute::Int(int)))),
        (Kind::Strings, ..) => list(&mut strings.iter().map(|string| text(string))),
        (Kind::Tensors, ..) => list(&mut attribute.tensors.iter().map(tensor)),
        _ => bail!("its kind, {}, is unsupported or doesn't match its value", attribute.kind),
    }
}

/// The same, but a list of numbers is a tensor. A forest has millions, which take a tenth of the room so.
pub fn decode_compactly(attribute: &proto::Attribute, folder: Option<&Path>) -> Result<Attribute> {
    let proto::Attribute { floats, ints, .. } = attribute;
    match attribute.kind() {
        Kind::Floats => TensorData::from_slice([floats.len()], floats).map(Attribute::Tensor),
        Kind::Ints => TensorData::from_slice([ints.len()], ints).map(Attribute::Tensor),
        _ => decode(attribute, folder),
    }
}

/// An attribute's message, in which floats are rounded to `f32`.
pub fn encode(name: &str, value: &Attribute) -> Result<proto::Attribute> {
    let kind;
    let mut message = proto::Attribute { name: name.into(), ..Default::default() };
    match value {
        Attribute::Int(int) => (kind, message.int) = (Kind::Int, Some(*int)),
        Attribute::Float(float) => (kind, message.float) = (Kind::Float, Some(*float as f32)),
        Attribute::String(text) => (kind, message.string) = (Kind::String, Some(text.clone().into())),
        Attribute::Tensor(data) => (kind, message.tensor) = (Kind::Tensor, Some(tensors::encode("", data).into())),
        Attribute::List(items) => {
            kind = match items.first() {
                Some(Attribute::Float(_)) => Kind::Floats,
                Some(Attribute::String(_)) => Kind::Strings,
                Some(Attribute::Tensor(_)) => Kind::Tensors,
                _ => Kind::Ints,
            };
            for item in items {
                match item {
                    Attribute::Int(int) => message.ints.push(*int),
                    Attribute::Float(float) => message.floats.push(*float as f32),
                    Attribute::String(text) => message.strings.push(text.clone().into()),
                    Attribute::Tensor(data) => message.tensors.push(tensors::encode("", data)),
                    _ => bail!("attribute '{name}' is {value}, which ONNX can't hold"),
                }
            }
        }
        Attribute::Opaque(_) => bail!("attribute '{name}' is code, which ONNX can't hold"),
    }
    Ok(proto::Attribute { kind: kind.into(), ..message })
}
