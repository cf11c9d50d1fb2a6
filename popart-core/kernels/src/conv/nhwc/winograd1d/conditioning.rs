//! Which tiles of a signal are accurate enough to transform, by the [measure](crate::conv::nhwc::winograd::conditioning)
//! that images have.

use crate::conv::nhwc::winograd::conditioning::MIN_ENERGY;
use crate::vector::{MAX_LANES, Vector};

/// A tile's energy may be at most this many times that of any of its windows.
const MAX_ENERGY_RATIO: f32 = 128.0;

/// Writes the energy of each pixel, and pads those to a whole vector.
///
/// # Safety
/// The processor must have `V`'s instruction set.
#[inline(always)]
pub unsafe fn measure<V: Vector>(pixels: &[f32], channels: usize, energies: &mut [f32]) {
    for (pixels, energies) in pixels.chunks(V::LANES * channels).zip(energies.chunks_exact_mut(V::LANES)) {
        // SAFETY: the caller has the instruction set, and only lanes within the slices are used.
        unsafe {
            let mut sums = [V::splat(0.0); MAX_LANES];
            let last = pixels.len() - channels;
            for channel in (0..channels).step_by(V::LANES) {
                for (pixel, sum) in sums[..V::LANES].iter_mut().enumerate() {
                    let from = pixels.as_ptr().add(last.min(pixel * channels) + channel);
                    let values = V::load_first(from, V::LANES.min(channels - channel));
                    *sum = values.mul_add(values, *sum);
                }
            }
            // A transposition that adds as it goes leaves each pixel's sum in its own lane.
            for round in 1..=V::LANES.ilog2() {
                for index in 0..V::LANES >> round {
                    let [low, high] = sums[index].interleave(sums[index + (V::LANES >> round)]);
                    sums[index] = low + high;
                }
            }
            sums[0].store(energies.as_mut_ptr());
        }
    }
}

/// Writes, for each place, the sum of `count` energies that are `dilation` apart.
#[inline(always)]
pub fn slide(energies: &[f32], count: usize, dilation: usize, sums: &mut [f32]) {
    sums.fill(0.0);
    for tap in 0..count {
        sums.iter_mut().zip(&energies[tap * dilation..]).for_each(|(sum, energy)| *sum += energy);
    }
}

/// Whether neighbouring tiles of these energies are safe. `windows` has their first windows, then their second, and so on.
#[inline(always)]
pub fn are_tiles_safe(tiles: &[f32], windows: &[f32]) -> bool {
    let mut is_safe = true;
    for (tile, &energy) in tiles.iter().enumerate() {
        is_safe &= (MIN_ENERGY..f32::INFINITY).contains(&energy);
        let mut window = tile;
        while window < windows.len() {
            is_safe &= windows[window] >= energy / MAX_ENERGY_RATIO;
            window += tiles.len();
        }
    }
    is_safe
}
