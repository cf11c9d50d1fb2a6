//! Caches of keys or values, `[batch, heads, capacity, depth]`, in which each row of the batch has its own length.

use crate::onnx::operators::prelude::*;
use crate::ops::quantization::{dequantized, rounded, unpacked};
use crate::ops::recurrence::picked;

/// The past, lengthened to `capacity` if it has no room, with new tokens from each row's start on.
pub fn written(past: Option<Tensor>, new: Tensor, starts: Tensor, capacity: usize) -> Result<Tensor> {
    let held = past.map_or(Ok(0), |past| lengths::<4>("past", past).map(|shape| shape[2]))?;
    expect_shape("past", past, new.info().with_length(2, held).shape())?;
    ensure!(new.dim(2) <= capacity, "{} new tokens don't fit a total length of {capacity}", new.dim(2));
    // Unlike padding, this writes each element once.
    let room = (held < capacity || past.is_none()).then(|| filled(&new.info().with_length(2, capacity - held), 0.0));
    let cache = concatenate(&Vec::from_iter(past.into_iter().chain(room)), 2);
    Ok(DynamicUpdate::new().axis(2).apply((cache, new, starts)))
}

/// A cache that holds only the latest tokens. When it overflows, it drops as many as leave one window.
#[derive(Clone, Copy)]
pub struct Sliding {
    pub capacity: usize,
    pub window: usize,
}

impl Sliding {
    /// How many tokens it has dropped once it has seen `counts`.
    pub fn dropped(self, counts: Tensor) -> Tensor {
        let at_once = self.capacity - self.window + 1;
        (maximum(counts - self.capacity, 0) + (at_once - 1)) / at_once * at_once
    }
}

/// `count` neighbours along an axis of rank-4 `x`, from each row's start on. Those beyond its end repeat the last.
pub fn runs(x: Tensor, axis: usize, starts: Tensor, count: usize) -> Tensor {
    let x = broadcasted(x, x.info().with_length(0, starts.dim(0)).shape());
    let places = reshaped(starts, &[starts.dim(0), 1, 1, 1]) + iota(DataType::I64, count, 3 - axis);
    let places = minimum(places, x.dims()[axis] as i64 - 1);
    gather_elements(x, broadcasted(places, x.info().with_length(axis, count).shape()), axis, false)
}

choices!(Scaling: None = "NONE", PerTensor = "PER_TENSOR", PerChannel = "PER_CHANNEL");

/// How a cache is quantised: to `i8`s, or to pairs of 4-bit codes of which 8 is zero.
#[derive(Clone, Copy)]
pub struct Coding {
    scale: Tensor,
    is_packed: bool,
}

impl Coding {
    /// That of a cache of these heads, if it has one.
    pub fn of(heads: Tensor, scaling: Scaling, scale: Option<Setting>, bits: usize) -> Result<Option<Self>> {
        let shape = match scaling {
            Scaling::None => return Ok(None),
            Scaling::PerTensor => [1; 3],
            Scaling::PerChannel => [heads.dim(1), 1, heads.dim(3)],
        };
        let Some(Setting(scale)) = scale else { bail!("a quantised cache needs its scale") };
        ensure!(
            bits == 8 || (bits == 4 && heads.dim(3).is_multiple_of(2)),
            "{} can't be cached in {bits} bits",
            heads.info()
        );
        Ok(Some(Self { scale: shaped("the cache's scale", scale, &shape)?, is_packed: bits == 4 }))
    }

    fn zero(self) -> Option<Tensor> {
        self.is_packed.then(|| scalar(DataType::F32, 8.0))
    }

    pub fn encoded(self, heads: Tensor) -> Tensor {
        let scaled = widened(heads) / self.scale;
        if !self.is_packed {
            return rounded(scaled, None, DataType::I8);
        }
        let codes = converted(rounded(scaled, self.zero(), DataType::U4), DataType::U8);
        let pairs = reshape_axes(codes, 3, 1, &[heads.dim(3) / 2, 2]);
        picked(pairs, 4, 0) | picked(pairs, 4, 1) << 4
    }

    pub fn decoded(self, cache: Tensor) -> Tensor {
        dequantized(if self.is_packed { unpacked(cache, 4) } else { cache }, self.scale, self.zero())
    }
}
