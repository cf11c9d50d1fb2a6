//! Attributes for modes that popart lacks.

use crate::ir::{Attribute, AttributeValue};
use crate::types::{Result, bail};

/// An attribute that a node may spell out only to turn its mode off. Any other value is refused as the file loads.
#[derive(Clone, Copy)]
pub struct Off;

impl AttributeValue for Off {
    fn to_attribute(&self) -> Option<Attribute> {
        None
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        match attribute {
            Attribute::Int(0) => Ok(Self),
            _ => bail!("{attribute} is unsupported; export the model without it"),
        }
    }

    fn absent() -> Option<Self> {
        Some(Self)
    }
}
