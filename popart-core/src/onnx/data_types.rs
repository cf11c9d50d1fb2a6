//! ONNX's numbers for element types.

use crate::ir::{Attribute, AttributeValue};
use crate::types::DataType::{self, *};
use crate::types::{Result, bail};

/// Each type at its number, or else its name.
#[rustfmt::skip]
const TYPES: [Result<DataType, &str>; 29] = [
    Err("undefined"), Ok(F32), Ok(U8), Ok(I8), Ok(U16), Ok(I16), Ok(I32), Ok(I64), Err("string"), Ok(Bool),
    Ok(F16), Ok(F64), Ok(U32), Ok(U64), Err("complex64"), Err("complex128"), Ok(BF16), Ok(F8E4M3FN), Ok(F8E4M3FNUZ),
    Ok(F8E5M2), Ok(F8E5M2FNUZ), Ok(U4), Ok(I4), Ok(F4E2M1), Ok(F8E8M0), Ok(U2), Ok(I2), Ok(F6E2M3), Ok(F6E3M2),
];

/// The number of the type of text.
pub const STRING: i32 = 8;

/// The type that has this number.
pub fn from_code(code: i64) -> Result<DataType> {
    match usize::try_from(code).ok().and_then(|code| TYPES.get(code)) {
        Some(Ok(data_type)) => Ok(*data_type),
        Some(Err(name)) => bail!("unsupported element type {name}"),
        None => bail!("unknown element type {code}"),
    }
}

/// A type's number.
pub fn code(data_type: DataType) -> i32 {
    TYPES.iter().position(|other| *other == Ok(data_type)).unwrap_or(0) as i32
}

/// How many bits an element takes in a file.
pub fn bits(data_type: DataType) -> usize {
    match data_type {
        U2 | I2 => 2,
        U4 | I4 | F4E2M1 => 4,
        F6E2M3 | F6E3M2 => 6,
        _ => 8 * data_type.size(),
    }
}

/// The opset that brought a type, if that is after the 21st.
pub fn first_opset(data_type: DataType) -> u32 {
    match data_type {
        F4E2M1 => 23,
        F8E8M0 => 24,
        U2 | I2 => 25,
        F6E2M3 | F6E3M2 => 28,
        _ => 21,
    }
}

/// An attribute that holds a type's number.
#[derive(Clone, Copy)]
pub struct Code(pub DataType);

impl AttributeValue for Code {
    fn to_attribute(&self) -> Option<Attribute> {
        Some(Attribute::Int(code(self.0).into()))
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        from_code(i64::from_attribute(attribute)?).map(Self)
    }
}
