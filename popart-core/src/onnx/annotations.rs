//! The attributes that Graphcore's PopART puts on any node, whose names begin with two underscores.

use super::{attributes, proto};
use crate::ir::{Attribute, AttributeValue};
use crate::types::{DataType, Marks, Precision, Result, bail, ensure};

const IPU_NUMBER: &str = "__ipu_number";
const RECOMPUTE: &str = "__recompute_output_in_backward_pass";
const PARTIALS_TYPE: &str = "__partials_type";
const AVAILABLE_MEMORY: &str = "__available_memory";
pub const OUTPUT_TYPE: &str = "__output_type";
/// This one is popart's own. It marks a `Cast` that an export made of a part of another op, and that nobody asked for.
const IMPLICIT_CAST: &str = "__implicit_cast";

/// Hints to PopART's own compiler and debugger, which change no result. A pipeline's stages follow from placement here.
const HINTS: [&str; 15] = [
    "__debug_info_id",
    "__enable_conv_dithering",
    "__exclude_patterns",
    "__execution_context",
    "__execution_phase",
    "__inplace_op_names",
    "__inplace_op_priorities",
    "__outline",
    "__output_tensor_location",
    "__pipeline_stage",
    "__schedule_priority",
    "__serialize_matmul_factor",
    "__serialize_matmul_mode",
    "__serialize_matmul_precision",
    "__tile_set",
];

// PopART's `RecomputeType`.
const KEPT: i64 = 1;
const RECOMPUTED: i64 = 2;
/// All of a file's recomputed nodes are one block, which the nodes that are kept cut into pieces.
const BLOCK: u32 = u32::MAX;

/// What a node's annotations ask for.
#[derive(Clone, Copy, Default)]
pub struct Annotations {
    pub marks: Marks,
    /// The type of a product's result, if that isn't its operands'.
    pub output_type: Option<DataType>,
    /// Whether it is a `Cast` whose rounding may be left out.
    pub is_implicit_cast: bool,
}

impl Annotations {
    /// Whether an attribute is an annotation, and not its op's own.
    pub fn include(name: &str) -> bool {
        let read = [IPU_NUMBER, RECOMPUTE, PARTIALS_TYPE, AVAILABLE_MEMORY, OUTPUT_TYPE, IMPLICIT_CAST];
        read.contains(&name) || HINTS.contains(&name)
    }

    /// Takes note of one.
    pub fn read(&mut self, name: &str, attribute: &proto::Attribute) -> Result<()> {
        let value = || attributes::decode(attribute, None);
        match name {
            IPU_NUMBER => self.marks.ipu = Some(u16::from_attribute(&value()?)?),
            RECOMPUTE => self.marks.recompute = (i64::from_attribute(&value()?)? >= RECOMPUTED).then_some(BLOCK),
            PARTIALS_TYPE => self.marks.partials = Some(float_type(&value()?)?),
            OUTPUT_TYPE => self.output_type = Some(float_type(&value()?)?),
            IMPLICIT_CAST => self.is_implicit_cast = bool::from_attribute(&value()?)?,
            AVAILABLE_MEMORY => {
                let proportion = f32::from_attribute(&value()?)?;
                ensure!((0.0..=1.0).contains(&proportion), "it is {proportion}, but must be from 0 to 1");
                self.marks.memory_proportion = Some(proportion.to_bits());
            }
            _ => {}
        }
        Ok(())
    }
}

/// The attributes that say what `marks` do. What a recomputed block hands to another `is_kept`.
pub fn encode(marks: Marks, is_kept: bool, casts_to_half: bool) -> Result<Vec<proto::Attribute>> {
    let partials = |data_type| Attribute::String(if data_type == DataType::F16 { "half" } else { "float" }.into());
    let values = [
        (IPU_NUMBER, marks.ipu.map(|ipu| Attribute::Int(ipu.into()))),
        (RECOMPUTE, marks.recompute.map(|_| Attribute::Int(if is_kept { KEPT } else { RECOMPUTED }))),
        (PARTIALS_TYPE, marks.partials.map(partials)),
        (AVAILABLE_MEMORY, marks.memory_proportion.map(|bits| Attribute::Float(f32::from_bits(bits).into()))),
        (IMPLICIT_CAST, (casts_to_half && marks.precision == Some(Precision::Excess)).then_some(Attribute::Int(1))),
    ];
    values.iter().filter_map(|(name, value)| Some(attributes::encode(name, value.as_ref()?))).collect()
}

fn float_type(value: &Attribute) -> Result<DataType> {
    match String::from_attribute(value)?.to_lowercase().as_str() {
        "float" => Ok(DataType::F32),
        "half" | "float16" => Ok(DataType::F16),
        _ => bail!("it is {value}, but must be FLOAT, HALF or FLOAT16"),
    }
}
