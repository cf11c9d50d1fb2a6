//! Which filters and tiles Winograd convolution is accurate enough for.
//!
//! Its rounding error scales with the magnitude of a whole tile, where a direct convolution's scales with that of one
//! window. So large values would swamp a window of small ones in the same tile, and a NaN would spread over the tile.
//! *Energy* is a sum of squares.

use super::transforms::MAX_ALPHA;
use crate::Isa;
use crate::vector::rows::first;
use crate::vector::{Vector, vectorised};

/// A tile's energy may be at most this many times that of any of its windows.
const MAX_ENERGY_RATIO: f32 = 256.0;
/// Below this, squares may have underflowed.
pub const MIN_ENERGY: f32 = 1e-30;
/// Neither transforms nor products overflow with filters up to this, given pixels whose squares don't.
const MAX_WEIGHT: f32 = 1e12;

/// Whether filters are bounded, and look like trained ones. Users expect exact results from filters that they write by
/// hand, which tend to be multiples of 1/256 or nearly all zeros.
pub fn are_filters_safe(isa: Isa, filters: &[f32]) -> bool {
    let (mut zeros, mut is_bounded) = (0, true);
    // SAFETY: an `Isa` is one that the processor has.
    unsafe {
        vectorised!(isa, _V => for weight in filters {
            zeros += usize::from(*weight == 0.0);
            is_bounded &= weight.abs() <= MAX_WEIGHT;
        });
    }
    is_bounded && 16 * zeros < 15 * filters.len() && filters.iter().any(|weight| (weight * 256.0).fract() != 0.0)
}

/// Whether the windows of a tile are finite and of similar energy. Only `rows` by `columns` of them are in the image.
///
/// # Safety
/// The processor must have `V`'s instruction set, and each pixel must have `channels` elements.
#[inline(always)]
pub unsafe fn is_tile_safe<V: Vector, const M: usize>(
    pixels: &[[*const f32; MAX_ALPHA]; MAX_ALPHA],
    channels: usize,
    [rows, columns]: [usize; 2],
) -> bool {
    // SAFETY: the caller has the instruction set.
    let zero = unsafe { V::splat(0.0) };
    // Each lane has the sum of some channels' squares: for the tile, and for each three neighbours of a row.
    let (mut total, mut triples) = (zero, [[zero; M]; MAX_ALPHA]);
    for y in 0..M + 2 {
        let mut squares = [zero; MAX_ALPHA];
        for channel in (0..channels).step_by(V::LANES) {
            for x in 0..M + 2 {
                // SAFETY: the caller says that each pixel has its channels.
                let values = unsafe { V::load_first(pixels[y][x].add(channel), V::LANES.min(channels - channel)) };
                squares[x] = values.mul_add(values, squares[x]);
            }
        }
        for x in 0..M {
            triples[y][x] = squares[x] + squares[x + 1] + squares[x + 2];
        }
        total = total + triples[y][0] + if M == 2 { squares[3] } else { triples[y][M - 1] };
    }
    let total = sum_lanes(total);
    // The energies can't be compared, so only a tile of zeros is safe.
    if total < MIN_ENERGY {
        let is_zero = |&pixel: &*const f32| {
            // SAFETY: the caller guarantees each pixel's channels.
            let pixel = unsafe { std::slice::from_raw_parts(pixel, channels) };
            pixel.iter().fold(true, |all, x| all & (*x == 0.0))
        };
        return pixels.iter().flatten().all(is_zero);
    }
    let (threshold, mut windows) = (total / MAX_ENERGY_RATIO, [[zero.constant(f32::INFINITY); M]; M]);
    let mut min_energy = windows[0][0];
    for y in 0..M {
        for x in 0..M {
            if y < rows && x < columns {
                windows[y][x] = triples[y][x] + triples[y + 1][x] + triples[y + 2][x];
                min_energy = min_energy.at_most(windows[y][x]);
            }
        }
    }
    // Summing each lane's minimum gives a lower bound for every window, which usually settles it.
    if !total.is_finite() || sum_lanes(min_energy) >= threshold {
        return total.is_finite();
    }
    let mut is_even = true;
    for &window in windows.as_flattened() {
        is_even &= sum_lanes(window) >= threshold;
    }
    is_even
}

#[inline(always)]
fn sum_lanes<V: Vector>(vector: V) -> f32 {
    first(vector.fold(V::add))
}
