//! Attributes, to and from their messages.

use std::path::Path;

use super::proto::{self, AttributeKind};
use super::tensors;
use crate::ir::Attribute;
use crate::types::{Error, Result, bail};

/// The value of any attribute but a graph.
pub fn decode(attribute: &proto::Attribute, folder: Option<&Path>) -> Result<Attribute> {
    let text = |bytes: &[u8]| Ok(Attribute::String(str::from_utf8(bytes).map_err(Error::other)?.into()));
    let tensor = |tensor| tensors::decode(tensor, folder).map(Attribute::Tensor);
    let list = |items: &mut dyn Iterator<Item = Result<Attribute>>| items.collect::<Result<_>>().map(Attribute::List);
    let proto::Attribute { float, int, string, floats, ints, strings, .. } = attribute;
    match (attribute.kind(), &attribute.tensor, &attribute.sparse_tensor) {
        (_, Some(dense), _) => tensor(dense),
        (_, _, Some(sparse)) => tensors::decode_sparse(sparse, folder).map(Attribute::Tensor),
        (AttributeKind::Float, ..) => Ok(Attribute::Float(float.unwrap_or(0.0).into())),
        (AttributeKind::Int, ..) => Ok(Attribute::Int(int.unwrap_or(0))),
        (AttributeKind::String, ..) => text(string.as_deref().unwrap_or_default()),
        (AttributeKind::Floats, ..) => list(&mut floats.iter().map(|&float| Ok(Attribute::Float(float.into())))),
        (AttributeKind::Ints, ..) => list(&mut ints.iter().map(|&int| Ok(Attribute::Int(int)))),
        (AttributeKind::Strings, ..) => list(&mut strings.iter().map(|string| text(string))),
        (AttributeKind::Tensors, ..) => list(&mut attribute.tensors.iter().map(tensor)),
        _ => bail!("its kind, {}, is unsupported or doesn't match its value", attribute.kind),
    }
}

/// An attribute's message, in which floats are rounded to `f32`.
pub fn encode(name: &str, value: &Attribute) -> Result<proto::Attribute> {
    let mut message = proto::Attribute { name: name.into(), ..Default::default() };
    match value {
        Attribute::Int(int) => message.int = Some(*int),
        Attribute::Float(float) => message.float = Some(*float as f32),
        Attribute::String(text) => message.string = Some(text.clone().into()),
        Attribute::Tensor(data) => message.tensor = Some(tensors::encode("", data).into()),
        Attribute::List(items) => {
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
    Ok(proto::Attribute { kind: kind(value).into(), ..message })
}

fn kind(value: &Attribute) -> AttributeKind {
    match value {
        Attribute::Int(_) => AttributeKind::Int,
        Attribute::Float(_) => AttributeKind::Float,
        Attribute::String(_) => AttributeKind::String,
        Attribute::Tensor(_) => AttributeKind::Tensor,
        Attribute::List(items) => match items.first() {
            Some(Attribute::Float(_)) => AttributeKind::Floats,
            Some(Attribute::String(_)) => AttributeKind::Strings,
            Some(Attribute::Tensor(_)) => AttributeKind::Tensors,
            _ => AttributeKind::Ints,
        },
        Attribute::Opaque(_) => AttributeKind::Undefined,
    }
}
