//! Linear algebra: the matrix product, and the determinant by Gaussian elimination with partial pivoting.

use super::prelude::*;

/// The matrix product, `a @ b`, as in NumPy: leading axes broadcast, and a vector is a row on the left and a column on
/// the right.
#[custom_op(signature = <T: Number>(a: T[..], b) -> _, rule = matmul_shape)]
pub struct Matmul;

const fn matmul_shape(a: Shape, b: Shape) -> Ruling {
    let data_type = check!(shape::same_type(a, b));
    if matches!(a.rank(), Some(0)) || matches!(b.rank(), Some(0)) {
        refuse!("a scalar has no matrix product: ", a, " @ ", b);
    }
    let (is_row, is_column) = (matches!(a.rank(), Some(1)), matches!(b.rank(), Some(1)));
    if a.dim_from_end(0).differs(b.dim_from_end(if is_column { 0 } else { 1 })) {
        refuse!("inner dimensions differ: ", a, " @ ", b);
    }
    let result = if is_column {
        a.trim(0, 1)
    } else if b.dims().len() < 2 {
        Shape::UNKNOWN
    } else if matches!(b.rank(), Some(2)) {
        a.trim(0, 1).push(b.dim_from_end(0))
    } else if is_row {
        b.trim(0, 2).push(b.dim_from_end(0))
    } else if a.dims().len() < 2 {
        Shape::UNKNOWN.push(b.dim_from_end(0))
    } else if let Accept(batch) = shape::broadcast_dims(a.trim(0, 2), b.trim(0, 2)) {
        batch.push(a.dim_from_end(1)).push(b.dim_from_end(0))
    } else {
        refuse!("leading dimensions do not broadcast: ", a, " @ ", b);
    };
    Accept(result.with_type(data_type))
}

impl Expand for Matmul {
    fn expand(&self, (a, b): (Tensor, Tensor)) -> Tensor {
        let (is_row, is_column) = (a.rank() == 1, b.rank() == 1);
        let a = if is_row { reshape_axes(a, 0, 0, &[1]) } else { a };
        let b = if is_column { reshape_axes(b, 1, 0, &[1]) } else { b };
        let product = primitive(Primitive::MatMul, &[a, b]);
        let added = [is_row.then(|| product.rank() - 2), is_column.then(|| product.rank() - 1)];
        squeezed(product, &added.into_iter().flatten().collect::<Dims>())
    }
}

/// The determinant of each matrix. Its gradient is right where that isn't zero.
#[custom_op(signature = <T: Float>(x: T[..lead, n, n]) -> T[..lead])]
pub struct Det;

impl Expand for Det {
    fn expand(&self, x: Tensor) -> Tensor {
        let (shape, size) = (x.dims(), x.dim(-1));
        let (lead, count) = (&shape[..shape.len() - 2], shape[..shape.len() - 2].iter().product());
        in_full_precision(x, |x| {
            let mut rest = reshaped(x, &[count, size, size]);
            let mut product = filled(&x.info().with_shape([count, 1, 1]), 1.0);
            // An empty batch may have matrices of any size.
            for left in (0..size).rev().take(if count > 0 { size } else { 0 }) {
                // The row that starts with the largest element changes places with the first.
                let best = Argmax::new().axis(1).keepdims(true).apply(abs(sliced(rest, 2, 0, 1)));
                let others = iota(DataType::I64, left, 1) + 1;
                let rows = |rows| gather_rows(rest, rows, false);
                let (top, below) = (rows(best), rows(select(equal(others, best), 0, others)));
                let pivot = sliced(top, 2, 0, 1);
                product *= select(equal(best, 0), pivot, -pivot);
                let factors = sliced(below, 2, 0, 1) / select(equal(pivot, 0), 1, pivot);
                rest = sliced(below - factors * top, 2, 1, left);
            }
            reshaped(product, lead)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::Builder;
    use crate::types::{DataType, TensorInfo};

    fn product_of(a: &[usize], b: &[usize]) -> Result<Vec<usize>, String> {
        let mut builder = Builder::new();
        let a = builder.input("a", TensorInfo::new(DataType::F32, a));
        let b = builder.input("b", TensorInfo::new(DataType::F32, b));
        let shape = matmul(a, b).shape();
        builder.finish().map(|_| shape).map_err(|error| error.message().into())
    }

    #[test]
    fn shapes_follow_numpy() {
        assert_eq!(product_of(&[3], &[3]), Ok(vec![]));
        assert_eq!(product_of(&[3], &[5, 3, 2]), Ok(vec![5, 2]));
        assert_eq!(product_of(&[5, 2, 3], &[3]), Ok(vec![5, 2]));
        assert_eq!(product_of(&[7, 1, 2, 3], &[5, 3, 4]), Ok(vec![7, 5, 2, 4]));
        assert_eq!(product_of(&[2, 3], &[4, 5]), Err("matmul: inner dimensions differ: f32[2, 3] @ f32[4, 5]".into()));
    }
}
