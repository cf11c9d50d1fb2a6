//! Ops that rearrange elements and compute nothing.

use super::prelude::*;

/// The same elements, in row-major order, with another shape.
#[custom_op(signature = (x) -> _, rule = reshaped)]
pub struct Reshape {
    /// The new lengths. One may be -1, for whatever makes the count the same.
    shape: Vec<i64>,
}

const fn reshaped(x: Shape, lengths: Value) -> Ruling {
    let result = lengths.dims().with_type(x.data_type());
    let Some(rank) = result.rank() else {
        if let Some(count) = lengths.count() {
            refuse!(lengths, " has ", count, " dimensions, and the limit is ", crate::types::MAX_RANK);
        }
        return Accept(result);
    };
    let (mut blank, mut axis) = (None, 0);
    while axis < rank {
        match lengths.item(axis).int() {
            Some(-1) if blank.is_none() => blank = Some(axis),
            Some(..0) => refuse!("lengths can't be negative, but for one -1: ", x, " to ", lengths),
            _ => {}
        }
        axis += 1;
    }
    let Some(blank) = blank else {
        // Named lengths cancel only if they aren't zero, and a function that needs them to be is a mistake.
        if let Some((from, to)) = uncancelled(x, result)
            && from != to
        {
            refuse!("element counts differ: ", x, " to ", lengths);
        }
        return Accept(result);
    };
    match uncancelled(x, result.remove(blank)) {
        Some((from, to)) if to == 0 || from % to != 0 => refuse!("no length fits the -1: ", x, " to ", lengths),
        Some((from, to)) => Accept(result.with_dim(blank, Dim::Known(from / to))),
        None => Accept(result),
    }
}

/// The element counts of two shapes, less the named lengths that both have, if that leaves only numbers.
const fn uncancelled(mut a: Shape, mut b: Shape) -> Option<(usize, usize)> {
    let mut in_a = 0;
    while in_a < a.dims().len() {
        let mut in_b = 0;
        while in_b < b.dims().len() {
            if a.dim(in_a).known().is_none() && a.dim(in_a).equals(b.dim(in_b)) {
                (a, b) = (a.with_dim(in_a, Dim::Known(1)), b.with_dim(in_b, Dim::Known(1)));
            }
            in_b += 1;
        }
        in_a += 1;
    }
    if let (Dim::Known(from), Dim::Known(to)) = (a.elements(), b.elements()) { Some((from, to)) } else { None }
}

impl Expand for Reshape {
    fn expand(&self, x: Tensor) -> Tensor {
        let given = self
            .shape
            .iter()
            .filter(|length| **length >= 0)
            .fold(1usize, |count, length| count.saturating_mul(*length as usize));
        let length = |length: &i64| usize::try_from(*length).unwrap_or_else(|_| x.info().elements() / given);
        primitive(Primitive::Reshape(self.shape.iter().map(length).collect()), &[x])
    }
}
