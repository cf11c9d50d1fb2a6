//! What becomes of exact sums before they leave the first-level cache.

use bytemuck::Pod;

use crate::DataType;
use crate::matmul::Epilogue;
use crate::matmul::microkernel::Destination;
use crate::size::product;
use crate::vector::Vector;
use crate::vector::integers::Integers;

/// What becomes of the exact sums, with their bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sums {
    /// They are the result, as `i32`.
    Exact,
    /// They are multiplied by the scale, as `f32`.
    Scaled,
    /// Those are then shifted and rounded, and `zero` is added. The result is bytes of this type, from `least` to `most`.
    #[allow(missing_docs)]
    Requantized { data_type: DataType, zero: i32, least: i32, most: i32, residual: Option<Residual> },
}

/// Other bytes that requantised sums are added to, and quantised again: the result is `round(a * x + (b * y + c))`, by two
/// fused multiply-adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Residual {
    /// Whether the other bytes are `a`, and the sums `b`.
    pub is_first: bool,
    /// The bits of the `f32`s `x`, `y` and `c`.
    pub numbers: [u32; 3],
    /// The least that a result can be.
    pub least: i32,
    /// The most.
    pub most: i32,
}

impl Sums {
    /// The result's type.
    pub fn data_type(self) -> DataType {
        match self {
            Self::Exact => DataType::I32,
            Self::Scaled => DataType::F32,
            Self::Requantized { data_type, .. } => data_type,
        }
    }
}

/// The numbers that go with a product of bytes. Each list has one for all columns, or one for each.
#[derive(Clone, Copy)]
pub struct IntegerParameters<'a> {
    /// The zero point of the left operand, in the range of its type.
    pub left_zero: i32,
    /// Those of the right one.
    pub right_zeros: &'a [i32],
    /// What is added to the sums.
    pub bias: &'a [i32],
    /// What they are then multiplied by, unless they stay exact.
    pub scales: &'a [f32],
    /// What is added after that, if they are requantised.
    pub shifts: &'a [f32],
    /// The bytes of the [`Residual`], if there is one. They have the result's type and shape.
    pub residual: &'a [u8],
}

/// All that is done to exact sums, checked against a result.
#[derive(Clone, Copy)]
pub struct Requantization<'a> {
    pub sums: Sums,
    pub parameters: IntegerParameters<'a>,
}

impl<'a> Requantization<'a> {
    /// Panics unless the parameters, the epilogue and the result suit this many rows and columns.
    pub fn new(
        sums: Sums,
        parameters: IntegerParameters<'a>,
        epilogue: &Epilogue<'_>,
        (result, [rows, columns]): (&[u8], [usize; 2]),
    ) -> Self {
        let (size, IntegerParameters { right_zeros, bias, scales, shifts, .. }) = (sums.data_type().size(), parameters);
        assert!(size == 1 || matches!(sums, Sums::Exact | Sums::Scaled), "sums are requantised to bytes");
        assert_eq!(result.len(), product([rows, columns, size]), "the result has the wrong size");
        assert!(result.as_ptr().addr().is_multiple_of(size), "the result is misaligned");
        let has_residual = matches!(sums, Sums::Requantized { residual: Some(_), .. });
        assert!(!has_residual || parameters.residual.len() == result.len(), "the residual has the wrong size");
        let lengths = [right_zeros.len(), bias.len(), scales.len(), shifts.len()];
        assert!(lengths.iter().all(|length| [1, columns].contains(length)), "a list has the wrong length");
        let has_post_ops = epilogue.bias.is_some() || epilogue.addend.is_some() || epilogue.clamp.is_some();
        assert!(sums == Sums::Scaled || !has_post_ops, "only floats take post-ops");
        epilogue.check(rows, columns);
        Self { sums, parameters }
    }

    /// Finishes one vector of `sums` for each of some rows, and stores them `offset` elements into `to`, which is the whole
    /// result. They start in `column`.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. The result must have `lanes` columns of those rows, and nothing else may
    /// use them.
    #[inline(always)]
    pub unsafe fn store<V: Integers>(
        &self,
        (rows, sums): (usize, impl Fn(usize) -> V),
        to: Destination,
        [offset, column]: [usize; 2],
        lanes: usize,
    ) {
        let IntegerParameters { bias, scales, shifts, residual: others, .. } = self.parameters;
        // SAFETY: only lanes that belong to the result are read from the lists and the residual, and stored.
        unsafe {
            let (bias, scale) = (load::<V, _>(bias, column, lanes), load::<V, _>(scales, column, lanes));
            let Sums::Requantized { data_type, zero, least, most, residual } = self.sums else {
                for row in 0..rows {
                    let (sum, at) = (sums(row).add_integers(bias), offset + row * to.stride);
                    let sum = if self.sums == Sums::Exact { sum } else { sum.to_floats() * scale };
                    to.post_ops.at(at, column).store([[sum]], to.start.add(at), 0, lanes);
                }
                return;
            };
            let (bytes, shift) = (to.start.cast::<u8>().add(offset), load::<V, _>(shifts, column, lanes));
            let (least, most) = (V::splat((least - zero) as f32), V::splat((most - zero) as f32));
            macro_rules! scaled {
                ($row:ident) => {
                    sums($row).add_integers(bias).to_floats().mul_add(scale, shift).at_least(least).at_most(most)
                };
            }
            let Some(residual @ Residual { is_first, numbers: [x, y, c], .. }) = residual else {
                for row in 0..rows {
                    let codes = scaled!(row).to_integers().add_integers(bias.integer(zero));
                    codes.store_low_bytes(bytes.add(row * to.stride), lanes);
                }
                return;
            };
            let (x, y, c) = (bias.integer(x as i32), bias.integer(y as i32), bias.integer(c as i32));
            let (others, widening) = (others.as_ptr().add(offset), Widening::new(data_type, 0));
            for row in 0..rows {
                let own = scaled!(row).round() + V::splat(zero as f32);
                let other = widening.load::<V>(others.add(row * to.stride), lanes);
                let sum = match is_first {
                    true => other.fused_mul_add(x, own.fused_mul_add(y, c)),
                    false => own.fused_mul_add(x, other.fused_mul_add(y, c)),
                };
                let codes = sum.at_least(V::splat(residual.least as f32)).at_most(V::splat(residual.most as f32));
                codes.to_integers().store_low_bytes(bytes.add(row * to.stride), lanes);
            }
        }
    }
}

/// Loads bytes as the `f32`s that they are, less a zero point.
#[derive(Clone, Copy)]
pub struct Widening {
    /// Flipping these bits makes a byte unsigned, and the mantissa of the float 2²³.
    flips: u32,
    /// The zero point, made into such a float.
    zero: u32,
}

impl Widening {
    #[inline(always)]
    pub fn new(data_type: DataType, zero: i32) -> Self {
        let flips = ((1 << 23) as f32).to_bits() | u32::from(data_type == DataType::I8) << 7;
        Self { flips, zero: flips ^ u32::from(zero as u8) }
    }

    /// # Safety
    /// The processor must have `V`'s instruction set, and `from` must have `lanes` bytes.
    #[inline(always)]
    pub unsafe fn load<V: Integers>(self, from: *const u8, lanes: usize) -> V {
        // SAFETY: the caller's promise is passed on.
        let bytes = unsafe { V::load_bytes(from, lanes) };
        bytes.xor_bits(bytes.integer(self.flips as i32)) - bytes.integer(self.zero as i32)
    }
}

/// The numbers of a list for some columns.
///
/// # Safety
/// The processor must have `V`'s instruction set. The list must have one number of 32 bits, or those of these columns.
#[inline(always)]
pub(super) unsafe fn load<V: Vector, T: Pod>(list: &[T], column: usize, lanes: usize) -> V {
    let list = list.as_ptr().cast::<f32>()..list.as_ptr_range().end.cast();
    // SAFETY: the caller says that they are there.
    unsafe {
        if list.start.add(1) == list.end { V::splat(*list.start) } else { V::load_first(list.start.add(column), lanes) }
    }
}
