//! Ops that combine the elements along some axes.

use super::prelude::*;

/// The sum of the elements along some axes.
#[custom_op(signature = <T: Number>(x: T[..]) -> _, rule = reduced)]
pub struct Sum {
    /// An axis or a list of them. `None` is all.
    axis: Option<Vec<i64>>,
    /// Whether those axes stay, with length 1.
    #[default(false)]
    keepdims: bool,
}

impl Expand for Sum {
    fn expand(&self, x: Tensor) -> Tensor {
        reduce(Reduction::Sum, x, self.axis.as_deref(), self.keepdims)
    }
}

const fn reduced(x: Shape, axis: Value, keepdims: Value) -> Ruling {
    let (axes, keepdims) = match (check!(shape::axes(x, axis)), keepdims.bool()) {
        (Some(axes), Some(keepdims)) => (axes, keepdims),
        (None, Some(false)) if axis.is_none() => return Accept(Shape::scalar(x.data_type())),
        (None, Some(true)) => return Accept(x.without_lengths()),
        _ => return Accept(x.without_dims()),
    };
    let (mut result, mut axis) = (Shape::scalar(x.data_type()), 0);
    while axis < x.dims().len() {
        if !axes.contains(axis) {
            result = result.push(x.dim(axis));
        } else if keepdims {
            result = result.push(Dim::Known(1));
        }
        axis += 1;
    }
    Accept(result)
}

fn reduce(reduction: Reduction, x: Tensor, axes: Option<&[i64]>, keepdims: bool) -> Tensor {
    let rank = x.rank();
    let is_reduced = |axis: &usize| axes.is_none_or(|axes| axes.iter().any(|named| position(*named, rank) == *axis));
    let result = primitive(Primitive::Reduce { reduction, axes: (0..rank).filter(is_reduced).collect() }, &[x]);
    let kept: Dims = (0..rank).filter(|axis| !is_reduced(axis)).map(|axis| x.dim(axis as isize)).collect();
    if keepdims { result } else { primitive(Primitive::Reshape(kept), &[result]) }
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;
    use crate::ir::{Builder, Op};

    #[test]
    fn sums_take_any_axes() {
        let mut builder = Builder::new();
        let x = builder.constant(array![[1, 2, 3], [4, 5, 6]]);
        assert_eq!(sum(add(x, 1)).value().unwrap(), ndarray::arr0(27).into());
        assert_eq!(Sum::new().axis(-1).apply(x).value().unwrap(), array![6, 15].into());
        assert_eq!(Sum::new().axis([0]).keepdims(true).apply(x).value().unwrap(), array![[5, 7, 9]].into());
        assert_eq!(Sum::new().axis(0).apply(reshape(x, [-1, 2])).value().unwrap(), array![9, 12].into());
    }
}
