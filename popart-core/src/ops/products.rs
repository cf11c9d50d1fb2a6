//! Matrix products.

use super::prelude::*;

/// The matrix product, `a @ b`, as in NumPy: leading axes broadcast, and a vector is a row on the left and a column on
/// the right.
#[custom_op(signature = <T: Number>(a: T[..], b) -> _, rule = product)]
pub struct Matmul;

const fn product(a: Shape, b: Shape) -> Ruling {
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
        let a = if is_row { reshape(a, [1, a.dim(0)]) } else { a };
        let b = if is_column { reshape(b, [b.dim(0), 1]) } else { b };
        let product = primitive(Primitive::MatMul, &[a, b]);
        let mut shape = product.shape();
        if is_row {
            shape.remove(shape.len() - 2);
        }
        if is_column {
            shape.pop();
        }
        if is_row || is_column { reshape(product, shape) } else { product }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Builder;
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
