//! Max pooling of NHWC images of bytes.

use std::ops::Range;

use super::images::{Images, TapRows};
use crate::size::product;
use crate::vector::vectorised;
use crate::{DataType, ThreadPool, Window};

/// The channels that stay in registers through a window.
const CHUNK: usize = 64;

/// The maximum of each window. Padding takes no part.
#[derive(Clone, Debug)]
pub struct BytePooling {
    images: Images,
    /// Flipping this bit orders the bytes as `u8`s.
    flip: u8,
}

impl BytePooling {
    /// Plans to pool `u8`s or `i8`s of `[batch, spatial…, channels]`.
    pub fn new(data_type: DataType, shape: &[usize], window: &Window) -> Self {
        Self { images: Images::shaped(shape, window), flip: if data_type == DataType::I8 { 0x80 } else { 0 } }
    }

    /// Pools `input` into `result`.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], result: &mut [u8]) {
        let images @ &Images { across, channels, .. } = &self.images;
        images.check(input, result, channels);
        let size = 4 * images.task_rows() * across.positions;
        pool.chunks(result, product([size, channels]), |task, result| {
            let (first, mut pixels) = (task * size, result.chunks_exact_mut(channels));
            let spans = images.row_spans(first..first + pixels.len());
            // SAFETY: an `Isa` is all that this needs.
            unsafe {
                vectorised!(pool.isa(), _V => for span in spans {
                    let rows = images.tap_rows(&span);
                    for (x, pixel) in span.xs.zip(&mut pixels) {
                        let columns = across.taps_at(x);
                        let tap = |row, column| &input[images.pixel(row, x, column)..];
                        let (chunks, rest) = pixel.as_chunks_mut::<CHUNK>();
                        for (index, chunk) in chunks.iter_mut().enumerate() {
                            self.pool(chunk, &rows, &columns, |row, column| &tap(row, column)[index * CHUNK..]);
                        }
                        if !rest.is_empty() {
                            let done = channels - rest.len();
                            self.pool(rest, &rows, &columns, |row, column| &tap(row, column)[done..]);
                        }
                    }
                })
            }
        });
    }

    /// Some channels of one window, which `tap` finds for each row of the input and column of taps.
    #[inline(always)]
    fn pool<'a>(&self, to: &mut [u8], rows: &TapRows, columns: &Range<usize>, tap: impl Fn(usize, usize) -> &'a [u8]) {
        let largest = &mut [0; CHUNK][..to.len()];
        rows.for_each(
            #[inline(always)]
            |_, row| {
                for column in columns.clone() {
                    largest
                        .iter_mut()
                        .zip(&tap(row, column)[..to.len()])
                        .for_each(|(it, x)| *it = (x ^ self.flip).max(*it));
                }
            },
        );
        to.iter_mut().zip(largest).for_each(|(to, largest)| *to = *largest ^ self.flip);
    }
}
