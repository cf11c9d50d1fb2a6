//! The integers of a node that a file can take from a tensor, and so may follow a dimension.

use std::sync::Arc;

use crate::ir::{Attribute, Control, Kind, OpCall, Variable};
use crate::onnx::export::standard::sized_attribute;
use crate::primitives::Primitive;

/// Its sizes, in order.
pub fn sizes(kind: &Kind) -> Vec<usize> {
    let mut all = Vec::new();
    with_sizes(kind, &mut |size| *all.push_mut(size));
    all
}

/// The same kind of node, with a function of each size in its place.
pub fn with_sizes(kind: &Kind, change: &mut dyn FnMut(usize) -> usize) -> Kind {
    let mut kind = kind.clone();
    let mut each = |size: &mut usize| *size = change(*size);
    match &mut kind {
        Kind::Primitive(Primitive::Reshape(shape) | Primitive::Broadcast(shape) | Primitive::RandomBits(shape)) => {
            shape.iter_mut().for_each(each);
        }
        Kind::Primitive(Primitive::Slice(axes)) => {
            axes.iter_mut().flat_map(|axis| [&mut axis.start, &mut axis.length]).for_each(each);
        }
        Kind::Primitive(Primitive::Pad(axes)) => {
            axes.iter_mut().flat_map(|axis| [&mut axis.before, &mut axis.after]).for_each(each);
        }
        Kind::Primitive(Primitive::DynamicSlice { size, .. } | Primitive::Sort { count: Some(size), .. })
        | Kind::Control(Control::Repeat(size, _)) => each(size),
        Kind::Variable(variable) => {
            let Variable { name, kind, info, init, origin } = &**variable;
            let info = info.with_shape(Vec::from_iter(info.shape().iter().copied().map(change)));
            *variable = Arc::new(Variable {
                name: name.clone(),
                kind: *kind,
                info,
                init: init.clone(),
                origin: origin.clone(),
            });
        }
        Kind::Op(OpCall { schema, attributes, .. }) => {
            if let Some((name, value)) = sized_attribute(schema).and_then(|name| Some((name, attributes.get(name)?))) {
                *attributes = Arc::new(attributes.as_ref().clone().with(name, &changed(value, change)));
            }
        }
        _ => {}
    }
    kind
}

fn changed(attribute: &Attribute, change: &mut dyn FnMut(usize) -> usize) -> Attribute {
    match attribute {
        Attribute::Int(size) => Attribute::Int(change(*size as usize) as i64),
        Attribute::List(items) => Attribute::List(items.iter().map(|item| changed(item, change)).collect()),
        other => other.clone(),
    }
}
