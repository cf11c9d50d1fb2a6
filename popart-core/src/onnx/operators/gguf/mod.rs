//! GGUF's quantisation formats. Each cuts a tensor into blocks, whose bytes hold scales and small codes.

mod blocks;
mod lattices;
mod levels;

use blocks::{Blocks, Format};

use super::prelude::*;
use crate::ir::{Attribute, AttributeValue};
use crate::types::near_miss;

operators! {
    DequantizePacked 29 (x) [format: Format, shape: Vec<usize>, output_dtype: Code = Code(DataType::F32)] => {
        let (Format(name, elements, bytes, decode), info) = (format, TensorInfo::new(output_dtype.0, &shape[..]));
        info.check()?;
        ensure!(shape.last().is_some_and(|length| length % elements == 0), "{name} needs rows of whole blocks of {elements}");
        let count = info.elements() / elements;
        let packed = TensorInfo::new(DataType::U8, [count * bytes]);
        ensure!(x.info() == packed, "{info} in {name} is {packed}, but the input is {}", x.info());
        converted(reshaped(decode(Blocks(reshaped(x, &[count, bytes]))), &shape), output_dtype.0)
    };
}

impl AttributeValue for Format {
    fn to_attribute(&self) -> Option<Attribute> {
        Some(Attribute::String(self.0.into()))
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        let (name, all) = (String::from_attribute(attribute)?, || levels::FORMATS.iter().chain(lattices::FORMATS));
        match all().find(|format| format.0 == name) {
            Some(format) => Ok(*format),
            None => bail!("unknown format '{name}'{}", near_miss(&name, all().map(|format| format.0))),
        }
    }
}
