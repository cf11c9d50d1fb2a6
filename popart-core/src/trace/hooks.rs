//! Erases an op's traits into a [`Schema`](crate::ir::Schema)'s hooks.
//!
//! For a concrete `O`, `Probe::<O>::EXPAND` finds the inherent constant if `O` implements the trait, and otherwise the
//! `None` of [`Absent`].

use std::marker::PhantomData;

use super::{Expand, Grad, Infer, Lower, Op};
use crate::ir::{AttributeReader, Attributes, ExpandHook, GradHook, InferHook, LowerHook, Slots};
use crate::types::Result;

/// The op that these attributes describe.
pub fn rebuild<O: Op>(attributes: &Attributes) -> Result<O> {
    let mut reader = AttributeReader::new(attributes);
    let op = O::from_attributes(&mut reader)?;
    reader.finish().map(|()| op)
}

/// A schema's `complete`.
pub fn complete<O: Op>(attributes: &Attributes) -> Result<Attributes> {
    Ok(rebuild::<O>(attributes)?.attributes())
}

/// Finds the hooks of `O`.
pub struct Probe<O>(PhantomData<O>);

impl<O: Infer> Probe<O> {
    /// A schema's `infer`.
    pub const INFER: Option<InferHook> =
        Some(|attributes, inputs| Ok(rebuild::<O>(attributes)?.infer(Slots::from_slots(inputs.to_vec()))?.into_list()));
}

impl<O: Expand> Probe<O> {
    /// A schema's `expand`.
    pub const EXPAND: Option<ExpandHook> =
        Some(|attributes, inputs| Ok(rebuild::<O>(attributes)?.expand(Slots::from_slots(inputs)).into_list()));
}

impl<O: Grad> Probe<O> {
    /// A schema's `grad`.
    pub const GRAD: Option<GradHook> = Some(|attributes, inputs, outputs, gradients| {
        let op = rebuild::<O>(attributes)?;
        Ok(op.grad(Slots::from_slots(inputs), Slots::from_list(outputs), Slots::from_list(gradients)).into_slots())
    });
}

impl<O: Lower> Probe<O> {
    /// A schema's `lower`.
    pub const LOWER: Option<LowerHook> = Some(|attributes, site| rebuild::<O>(attributes)?.lower(site));
}

/// The hooks of an op that implements none of the traits.
#[allow(missing_docs)]
pub trait Absent {
    const INFER: Option<InferHook> = None;
    const EXPAND: Option<ExpandHook> = None;
    const GRAD: Option<GradHook> = None;
    const COMPUTE: Option<LowerHook> = None;
    const LOWER: Option<LowerHook> = None;
    const GROW: Option<LowerHook> = None;
}

impl<O> Absent for Probe<O> {}
