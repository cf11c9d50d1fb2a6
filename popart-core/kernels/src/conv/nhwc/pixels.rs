//! The element types of depthwise loops, which always compute in `f32`.

use crate::DataType;
use crate::conv::combine::Combine;
use crate::matmul::microkernel::{Destination, PostOps};
use crate::matmul::quantized::{Requantization, Widening};
use crate::vector::MAX_LANES;
use crate::vector::integers::Integers;

/// How a depthwise loop reads its input and writes its output.
pub trait Pixels: Copy {
    type Element: Send + Sync;

    /// A vector's worth of what stands in for padding.
    fn padding<C: Combine>(&self) -> *const Self::Element;

    /// Loads some channels of a pixel.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set, and `from` must have `lanes` elements.
    unsafe fn load<V: Integers>(&self, from: *const Self::Element, lanes: usize) -> V;

    /// Stores the totals of some windows, `offset` elements into the output and from `channel` on.
    ///
    /// # Safety
    /// The output must have those windows, and `lanes` channels of each one's last vector. Nothing else may use them.
    unsafe fn store<V: Integers, C: Combine, const WINDOWS: usize, const VECTORS: usize>(
        &self,
        totals: [[V; VECTORS]; WINDOWS],
        to: Destination,
        place: [usize; 2],
        lanes: usize,
    );

    /// Bytes for each element of the output.
    fn output_size(&self) -> usize;
}

/// `f32`s in and out.
#[derive(Clone, Copy)]
pub struct Floats;

impl Pixels for Floats {
    type Element = f32;

    #[inline(always)]
    fn padding<C: Combine>(&self) -> *const f32 {
        C::PADDING.as_ptr()
    }

    #[inline(always)]
    unsafe fn load<V: Integers>(&self, from: *const f32, lanes: usize) -> V {
        // SAFETY: the caller's promise is passed on.
        unsafe { V::load_first(from, lanes) }
    }

    #[inline(always)]
    unsafe fn store<V: Integers, C: Combine, const WINDOWS: usize, const VECTORS: usize>(
        &self,
        totals: [[V; VECTORS]; WINDOWS],
        to: Destination,
        [offset, channel]: [usize; 2],
        lanes: usize,
    ) {
        let post_ops = if C::HAS_WEIGHTS { to.post_ops.at(offset, channel) } else { PostOps::default() };
        // SAFETY: the caller's promise is passed on.
        unsafe { post_ops.store(totals, to.start.add(offset), to.stride, lanes) };
    }

    fn output_size(&self) -> usize {
        size_of::<f32>()
    }
}

/// Bytes in, less their zero point, and exact sums out.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    /// The zero point as a byte, in every lane.
    padding: [u8; MAX_LANES],
    widening: Widening,
    requantization: Requantization<'a>,
}

impl<'a> Bytes<'a> {
    pub fn new(data_type: DataType, requantization: Requantization<'a>) -> Self {
        let zero = requantization.parameters.left_zero;
        Self { padding: [zero as u8; MAX_LANES], widening: Widening::new(data_type, zero), requantization }
    }
}

impl Pixels for Bytes<'_> {
    type Element = u8;

    #[inline(always)]
    fn padding<C: Combine>(&self) -> *const u8 {
        self.padding.as_ptr()
    }

    #[inline(always)]
    unsafe fn load<V: Integers>(&self, from: *const u8, lanes: usize) -> V {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.widening.load(from, lanes) }
    }

    #[inline(always)]
    unsafe fn store<V: Integers, C: Combine, const WINDOWS: usize, const VECTORS: usize>(
        &self,
        totals: [[V; VECTORS]; WINDOWS],
        to: Destination,
        place: [usize; 2],
        lanes: usize,
    ) {
        #[expect(clippy::needless_range_loop, reason = "it is the inner index")]
        for index in 0..VECTORS {
            let (place, lanes) =
                (place.map(|it| it + index * V::LANES), if index + 1 == VECTORS { lanes } else { V::LANES });
            // SAFETY: the caller's promise is passed on.
            unsafe {
                self.requantization.store(
                    (
                        WINDOWS,
                        #[inline(always)]
                        |window| totals[window][index].to_integers(),
                    ),
                    to,
                    place,
                    lanes,
                )
            };
        }
    }

    fn output_size(&self) -> usize {
        self.requantization.sums.data_type().size()
    }
}
