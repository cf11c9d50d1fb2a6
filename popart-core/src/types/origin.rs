//! Where a piece of a graph came from.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::DataType;

/// The op that a user wrote, and where. Whatever is made from that op inherits it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The op's name, or nothing.
    pub op: &'static str,
    /// Where it was written.
    pub source: Source,
    /// The names of the `as "…"`s around it, joined by dots, or what a file's names give. Only reports look at it.
    pub layer: Option<Arc<str>>,
    /// What the blocks around it asked for.
    pub marks: Marks,
}

impl Origin {
    /// An op outside any layer or block.
    pub fn new(op: &'static str, source: Source) -> Self {
        Self { op, source, layer: None, marks: Marks::default() }
    }

    /// An op at the caller's line.
    #[track_caller]
    pub fn here(op: &'static str) -> Self {
        Self::new(op, Source::Code(Location::caller()))
    }

    /// What reports know the op by.
    pub(crate) fn credit(&self) -> Credit<'_> {
        (self.op, &self.source, self.layer.as_deref(), self.marks.backward)
    }
}

/// An op's name, its source, its layer, and whether it is of the backward pass.
pub type Credit<'a> = (&'static str, &'a Source, Option<&'a str>, bool);

/// A place in a user's program or file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// A token of Rust.
    Code(&'static Location<'static>),
    /// The node of this name in a model's file.
    Node(Arc<str>),
    /// Anything else, as messages should show it.
    Text(Arc<str>),
}

impl Source {
    /// The token, if this is Rust.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        match self {
            Self::Code(location) => Some(location),
            Self::Node(_) | Self::Text(_) => None,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(location) => location.fmt(f),
            Self::Node(name) => write!(f, "node '{name}'"),
            Self::Text(text) => f.write_str(text),
        }
    }
}

/// How an op is to be run, as opposed to what it computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Marks {
    /// The chip that it is placed on.
    pub ipu: Option<u16>,
    /// The stage of a pipeline that it belongs to.
    pub stage: Option<u32>,
    /// The number of the block with which its result is computed again for the backward pass, rather than kept.
    pub recompute: Option<u32>,
    /// Whether earlier ops have checked its indices, or that the other replicas are there, so that it can't fail.
    pub in_range: bool,
    /// Whether a file has computed it from shapes. What follows from such a constant is left to the run, so that one program
    /// can serve many lengths.
    pub from_shapes: bool,
    /// Whether it is in evaluation mode, whatever the session's.
    pub evaluates: bool,
    /// Whether it belongs to a backward pass.
    pub backward: bool,
    /// Whether its `f16` and `bf16` results must be rounded.
    pub precision: Option<Precision>,
    /// Whether it dequantises weights whose products may quantise their other operand to 8 bits.
    pub allows_int8: bool,
    /// The IPU model's `partialsType` for its products, in place of the session's.
    pub partials: Option<DataType>,
    /// The bits of an `f32` that is their `availableMemoryProportion`, in the same way.
    pub memory_proportion: Option<u32>,
    /// Whether the IPU model keeps it in remote memory, if it is a variable.
    pub remote: bool,
}

/// Whether halves are rounded between two ops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    /// They are, as with no mark. A pooling also sums its window in one pass.
    Strict,
    /// A device may keep them in `f32`, if both ops have this mark.
    Excess,
    /// It is the cast that rounds such an `f32`, for the ops that need that.
    Rounding,
}

impl Marks {
    /// These marks, without those that make no difference to an op's code.
    pub(crate) fn for_code(self) -> Self {
        Self { stage: None, recompute: None, backward: false, ..self }
    }

    /// These marks, inside a block that has `outer`.
    pub fn within(self, outer: Self) -> Self {
        Self {
            ipu: self.ipu.or(outer.ipu),
            stage: self.stage.or(outer.stage),
            recompute: outer.recompute.or(self.recompute),
            in_range: self.in_range || outer.in_range,
            from_shapes: self.from_shapes || outer.from_shapes,
            evaluates: self.evaluates || outer.evaluates,
            backward: self.backward || outer.backward,
            precision: self.precision.or(outer.precision),
            allows_int8: self.allows_int8 || outer.allows_int8,
            partials: self.partials.or(outer.partials),
            memory_proportion: self.memory_proportion.or(outer.memory_proportion),
            remote: self.remote || outer.remote,
        }
    }
}
