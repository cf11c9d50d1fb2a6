//! Checks that many ops share.

use popart_kernels::DataType;

use super::{Accept, Dim, Ruling, Shape, Value, check, either_type, refuse};

/// The element type of two tensors that must have the same one.
pub const fn same_type(a: Shape, b: Shape) -> Ruling<Option<DataType>> {
    if let (Some(of_a), Some(of_b)) = (a.data_type(), b.data_type())
        && of_a as u8 != of_b as u8
    {
        refuse!("element types differ: ", a, " and ", b);
    }
    Accept(either_type(a.data_type(), b.data_type()))
}

/// NumPy's broadcasting of two tensors of one element type.
pub const fn broadcast(a: Shape, b: Shape) -> Ruling {
    let data_type = check!(same_type(a, b));
    Accept(check!(broadcast_dims(a, b)).with_type(data_type))
}

/// NumPy's broadcasting, whatever the element types. The result has that of `a`.
pub const fn broadcast_dims(a: Shape, b: Shape) -> Ruling {
    let closed = a.rank().is_some() && b.rank().is_some();
    let mut result = if closed { Shape::scalar(a.data_type()) } else { a.without_dims() };
    let mut back = if a.count() > b.count() { a.count() } else { b.count() };
    while back > 0 {
        back -= 1;
        result = result.push(match (padded(&a, back), padded(&b, back)) {
            (Dim::Known(1), dim) | (dim, Dim::Known(1)) => dim,
            (x, y) if x.differs(y) => refuse!("shapes do not broadcast: ", a, " and ", b),
            (x, y) if x.equals(y) || x.known().is_some() || y.known().is_some() => x.or(y),
            _ => Dim::Unknown,
        });
    }
    Accept(result)
}

/// Whether broadcasting `x` may leave `onto` as it is.
pub(crate) const fn broadcasts_to(x: Shape, onto: Shape) -> bool {
    let (mut fits, mut back) = (!matches!(onto.rank(), Some(rank) if rank < x.count()), 0);
    while back < x.count() {
        fits &= x.dim_from_end(back).is(1) || !x.dim_from_end(back).differs(onto.dim_from_end(back));
        back += 1;
    }
    fits
}

/// A dimension counted from the end, with ones before the first axis.
const fn padded(shape: &Shape, back: usize) -> Dim {
    match shape.rank() {
        Some(rank) if back >= rank => Dim::Known(1),
        _ => shape.dim_from_end(back),
    }
}

/// The axis of `x` that `axis` names, if that is known. A negative one counts from the end.
pub const fn axis(x: Shape, axis: Value) -> Ruling<Option<usize>> {
    let (Some(rank), Some(axis)) = (x.rank(), axis.int()) else { return Accept(None) };
    if axis < -(rank as i64) || axis >= rank as i64 {
        refuse!("axis ", axis, " is out of range for ", x, ", which has rank ", rank);
    }
    Accept(Some(if axis < 0 { axis + rank as i64 } else { axis } as usize))
}

/// A set of axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axes(u32);

impl Axes {
    /// Whether the set holds `axis`.
    pub const fn contains(self, axis: usize) -> bool {
        axis < u32::BITS as usize && self.0 >> axis & 1 == 1
    }
}

/// The axes of `x` that a list names, each at most once, if they are known. `None` names them all.
pub const fn axes(x: Shape, list: Value) -> Ruling<Option<Axes>> {
    if let (Some(rank), true) = (x.rank(), list.is_none()) {
        return Accept(Some(Axes((1 << rank) - 1)));
    }
    let list = list.listed();
    let (Some(_), Some(count)) = (x.rank(), list.count()) else { return Accept(None) };
    let (mut set, mut known, mut index) = (Axes(0), true, 0);
    while index < count {
        match check!(axis(x, list.item(index))) {
            Some(axis) if set.contains(axis) => refuse!("axis ", axis, " of ", x, " is named twice in ", list),
            Some(axis) => set.0 |= 1 << axis,
            None => known = false,
        }
        index += 1;
    }
    Accept(if known { Some(set) } else { None })
}

/// Refuses an input `name` whose rank is not `rank`, and otherwise gives it that rank.
pub const fn expect_rank(name: &str, x: Shape, rank: usize) -> Ruling {
    if x.count() > rank || matches!(x.rank(), Some(own) if own != rank) {
        refuse!("`", name, "` is ", x, ", of rank ", x.count(), ", but must have rank ", rank);
    }
    let (mut result, mut back) = (Shape::scalar(x.data_type()), rank);
    while back > 0 {
        back -= 1;
        result = result.push(x.dim_from_end(back));
    }
    Accept(result)
}

/// A family of element types, which bounds a type parameter in a signature: `<T: Float>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TypeClass {
    /// `f16`, `bf16`, `f32` and `f64`.
    Float,
    /// The integers of 8 to 64 bits.
    Integer,
    /// Both of those.
    Number,
}

/// Refuses an input `name` whose element type is not in `class`.
pub const fn expect_class(name: &str, x: Shape, class: TypeClass) -> Ruling {
    let Some(data_type) = x.data_type() else { return Accept(x) };
    let (fits, wanted) = match class {
        TypeClass::Float => (data_type.is_float(), "floats (f16, bf16, f32 or f64)"),
        TypeClass::Integer => (data_type.is_integer(), "integers"),
        TypeClass::Number => (data_type.is_number(), "numbers"),
    };
    if !fits {
        refuse!("`", name, "` is ", x, ", but must hold ", wanted);
    }
    Accept(x)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(lengths: &[usize]) -> Shape {
        Shape::known(DataType::F32, lengths)
    }

    fn shown(ruling: Ruling) -> String {
        ruling.into_result().map_or_else(|message| message, |shape| shape.to_string())
    }

    #[test]
    fn broadcasting_follows_numpy() {
        assert_eq!(shown(broadcast(floats(&[8, 1, 6, 1]), floats(&[7, 1, 5]))), "f32[8, 7, 6, 5]");
        assert_eq!(shown(broadcast(floats(&[1]), floats(&[0]))), "f32[0]");
        assert_eq!(shown(broadcast(floats(&[2, 3]), floats(&[2]))), "shapes do not broadcast: f32[2, 3] and f32[2]");
        let half = Shape::known(DataType::F16, &[2]);
        assert_eq!(shown(broadcast(floats(&[2]), half)), "element types differ: f32[2] and f16[2]");
    }

    #[test]
    fn broadcasting_claims_only_what_is_certain() {
        let named = |name| floats(&[]).push(Dim::Named(name));
        assert_eq!(shown(broadcast(named("n"), named("n"))), "f32[n]");
        assert_eq!(shown(broadcast(named("n"), named("m"))), "f32[_]");
        assert_eq!(shown(broadcast(named("n"), floats(&[3]))), "f32[3]");
        assert_eq!(shown(broadcast(Shape::UNKNOWN, floats(&[1, 3]))), "f32[.., _, 3]");
    }

    #[test]
    fn axes_count_from_either_end() {
        let x = floats(&[2, 3, 4]);
        assert_eq!(axis(x, Value::Int(-1)).into_result(), Ok(Some(2)));
        assert_eq!(
            axis(x, Value::Int(3)).into_result().unwrap_err(),
            "axis 3 is out of range for f32[2, 3, 4], which has rank 3"
        );
        assert!(axes(x, Value::List(&[Value::Int(0), Value::Int(-3)])).into_result().is_err());
        assert_eq!(axes(x, Value::None).into_result(), Ok(Some(Axes(0b111))));
    }
}
