//! Linear algebra: the matrix product, and the determinant by Gaussian elimination with partial pivoting.

use popart_kernels::elimination::Elimination;

use super::prelude::*;
use crate::trace::Infer;
use crate::types::Result;

/// The matrix product, `a @ b`, as in NumPy: leading axes broadcast, and a vector is a row on the left and a column on
/// the right.
///
/// Two 8-bit floats, which may differ in format, give `f16`.
#[custom_op(signature = (a, b) -> _, rule = matmul_shape)]
pub struct Matmul;

const fn matmul_shape(a: Shape, b: Shape) -> Ruling {
    let data_type = check!(product_type("a", a, b));
    if matches!(a.rank(), Some(0)) || matches!(b.rank(), Some(0)) {
        refuse!("a scalar has no matrix product: ", a, " @ ", b);
    }
    let (is_row, is_column) = (matches!(a.rank(), Some(1)), matches!(b.rank(), Some(1)));
    if a.dim_from_end(0).differs(b.dim_from_end(if is_column { 0 } else { 1 })) {
        refuse!("inner dimensions differ: ", a, " @ ", b);
    }
    let result = if is_column {
        a.trim(0, 1)
    } else if b.count() < 2 {
        Shape::UNKNOWN
    } else if matches!(b.rank(), Some(2)) {
        a.trim(0, 1).push(b.dim_from_end(0))
    } else if is_row {
        b.trim(0, 2).push(b.dim_from_end(0))
    } else if a.count() < 2 {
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
        let product = primitive(Primitive::MatMul, &[a, b].map(factor));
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
        let lead = &shape[..shape.len() - 2];
        let matrices = |x| reshaped(x, &[lead.iter().product(), size, size]);
        in_full_precision(x, |x| reshaped(Eliminate { inverts: false }.apply(matrices(x)).0, lead))
    }
}

/// The determinants of matrices of `f32` or `f64`, and their inverses, or else no columns of those.
#[custom_op(signature = <T: Float>(x: T[count, n, n]) -> (T[count, 1, 1], T[count, n, _]))]
struct Eliminate {
    inverts: bool,
}

impl Infer for Eliminate {
    fn infer(&self, x: TensorInfo) -> Result<(TensorInfo, TensorInfo)> {
        Ok((x.with_shape([x.shape()[0], 1, 1]), if self.inverts { x } else { x.with_length(2, 0) }))
    }
}

/// Gauss–Jordan elimination. Each step uses up a column, and moves its pivot's row to the bottom if that is still needed.
impl Expand for Eliminate {
    fn expand(&self, x: Tensor) -> (Tensor, Tensor) {
        let (count, size) = (x.dim(0), x.dim(1));
        let mut product = filled(&x.info().with_shape([count, 1, 1]), 1.0);
        let nothing = sliced(x, 2, 0, if self.inverts { size } else { 0 });
        // An empty batch may have matrices of any size.
        if count == 0 {
            return (product, nothing);
        }
        let identity = || converted(equal(iota(DataType::I64, size, 1), iota(DataType::I64, size, 0)), x.data_type());
        let mut rest = if self.inverts { concatenate(&[x, broadcasted(identity(), &x.dims())], 2) } else { x };
        for left in (1..=size).rev() {
            // The row that starts with the largest element changes places with the first.
            let best = Argmax::new().axis(1).keepdims(true).apply(abs(sliced(sliced(rest, 1, 0, left), 2, 0, 1)));
            let others = iota(DataType::I64, rest.dim(1) - 1, 1) + 1;
            let rows = |rows| gather_rows(rest, rows, false);
            let (top, below) = (rows(best), rows(select(equal(others, best), 0, others)));
            let pivot = sliced(top, 2, 0, 1);
            product *= select(equal(best, 0), pivot, -pivot);
            let top = top / select(equal(pivot, 0), 1, pivot);
            let below = below - sliced(below, 2, 0, 1) * top;
            rest = sliced(if self.inverts { concatenate(&[below, top], 1) } else { below }, 2, 1, rest.dim(2) - 1);
        }
        (product, if self.inverts { rest } else { nothing })
    }
}

impl Eliminate {
    fn kernel(&self, data_type: DataType, shape: &[usize]) -> Elimination {
        Elimination { data_type, size: if shape[0] == 0 { 0 } else { shape[1] }, inverts: self.inverts }
    }
}

impl Compute for Eliminate {
    fn scratch(&self, x: TensorInfo) -> Scratch {
        Scratch::new().per_thread::<u8>(self.kernel(x.data_type(), x.shape()).worker_bytes())
    }

    fn compute(&self, x: Operand<'_>, (mut products, mut inverses): (OperandMut<'_>, OperandMut<'_>)) -> Result<()> {
        let ((pool, scratch), results) = (x.threads().for_kernel(), [products.unzeroed(), inverses.unzeroed()]);
        self.kernel(x.data_type(), x.shape()).run(pool, x.bytes(), results, scratch);
        Ok(())
    }
}

/// Jacobi's formula, and the derivative of an inverse.
impl Grad for Eliminate {
    fn grad(&self, x: Tensor, (product, inverse): Self::Outputs, (d_product, d_inverse): Self::Outputs) -> Tensor {
        let inverse = swapped(if self.inverts { inverse } else { Self { inverts: true }.apply(x).1 }, 1, 2);
        let dx = inverse * (d_product * product);
        if self.inverts { dx - matmul(matmul(inverse, d_inverse), inverse) } else { dx }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::op_check::{OpCheck, noise};
    use crate::trace::Builder;
    use crate::types::{DataType, TensorInfo};

    fn product_of(a: &[usize], b: &[usize]) -> std::result::Result<Vec<usize>, String> {
        let mut builder = Builder::new();
        let a = builder.input("a", TensorInfo::new(DataType::F32, a));
        let b = builder.input("b", TensorInfo::new(DataType::F32, b));
        let shape = matmul(a, b).shape();
        builder.finish().map(|_| shape).map_err(|error| error.message().into())
    }

    #[test]
    fn elimination_agrees_with_its_expansion() {
        for (inverts, [count, size]) in [[0, 4], [2, 0], [3, 1], [5, 3], [300, 5], [2, 16], [2, 37]]
            .into_iter()
            .flat_map(|it| [(false, it), (true, it)])
        {
            let (check, x) =
                (OpCheck::new(Eliminate { inverts }), noise(&[count, size, size], -1.0..1.0).mapv(f64::from));
            if count * size < 20 { check } else { check.without_gradient() }.run(x).unwrap();
        }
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
