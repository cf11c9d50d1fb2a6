//! Small codes, packed into words without gaps.

use super::prelude::*;

operators! {
    Pack 29 (x) [
        axis: i64 = -1, bits: Option<u32>, radix: Option<u64>, group_size: Option<u32>, output_type: Code = Code(DataType::U8),
    ] => {
        ensure!(x.data_type() == DataType::U8, "the codes are {}, but must be u8", x.info());
        let (groups, word) = (Groups::new(bits, radix, group_size)?, word_width(output_type.0)?);
        converted(along_last(x, axis, groups.working_type(word), |codes| Ok(groups.pack(codes, word)))?, output_type.0)
    };
    Unpack 29 (x, count: usize) [axis: i64 = -1, bits: Option<u32>, radix: Option<u64>, group_size: Option<u32>] => {
        let (groups, word) = (Groups::new(bits, radix, group_size)?, word_width(x.data_type())?);
        converted(along_last(x, axis, groups.working_type(word), |words| groups.unpack(words, word, count))?, DataType::U8)
    };
}

fn word_width(data_type: DataType) -> Result<usize> {
    ensure!(matches!(data_type, DataType::U8 | DataType::U32), "the words are {data_type}, but must be u8 or u32");
    Ok(8 * data_type.size())
}

/// A function along the last axis of elements of type `working`, applied along an axis of `x`.
fn along_last(
    x: Tensor,
    axis: i64,
    working: DataType,
    function: impl FnOnce(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let turn = |y| swapped(y, resolve_axis(x, axis), x.rank() - 1);
    function(converted(turn(x), working)).map(turn)
}

/// How neighbouring codes are the digits of one number.
struct Groups {
    radix: u64,
    size: usize,
    /// How many bits a number takes.
    width: usize,
}

impl Groups {
    fn new(bits: Option<u32>, radix: Option<u64>, size: Option<u32>) -> Result<Self> {
        let (radix, size) = match (bits, radix, size) {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(size @ 1..)) => (radix, size),
            _ => bail!("it needs either `bits` from 1 to 8, or a `radix` from 2 to 256 and a `group_size`"),
        };
        let Some(count @ ..0x8000_0000_0000_0000) = u64::checked_pow(radix, size) else {
            bail!("{size} digits of radix {radix} don't fit an i64");
        };
        Ok(Self { radix, size: size as usize, width: count.next_power_of_two().ilog2() as usize })
    }

    /// The narrowest type that holds a word, a number and the radix.
    fn working_type(&self, word: usize) -> DataType {
        match word.max(self.width + 1) {
            ..=8 => DataType::U8,
            9..=32 => DataType::U32,
            _ => DataType::U64,
        }
    }

    fn place_values(&self, like: Tensor) -> Tensor {
        let values = ndarray::Array1::from_shape_fn(self.size, |place| self.radix.pow(place as u32));
        converted(constant(values), like.data_type())
    }

    fn pack(&self, codes: Tensor, word: usize) -> Tensor {
        let (last, count) = (codes.rank() - 1, codes.dim(-1).div_ceil(self.size));
        let digits = reshape_axes(fitted(codes, last, count * self.size, 0.0), last, 1, &[count, self.size]);
        let numbers = squeezed(summed(digits * self.place_values(codes), &[last + 1]), &[last + 1]);
        recut(numbers, self.width, word, (count * self.width).div_ceil(word))
    }

    fn unpack(&self, words: Tensor, word: usize, codes: usize) -> Result<Tensor> {
        let (last, count) = (words.rank() - 1, codes.div_ceil(self.size));
        let needed = count.saturating_mul(self.width).div_ceil(word);
        ensure!(words.dim(-1) == needed, "{codes} codes take {needed} words, but there are {}", words.dim(-1));
        let numbers = reshape_axes(recut(words, word, self.width, count), last + 1, 0, &[1]);
        let digits = numbers / self.place_values(words) % self.radix;
        Ok(sliced(reshape_axes(digits, last, 2, &[count * self.size]), last, 0, codes))
    }
}

/// The bits along the last axis, `from` in each element and the lowest first, as `count` elements of `to` bits.
fn recut(x: Tensor, from: usize, to: usize, count: usize) -> Tensor {
    // An element of the result can start at any bit of the input, and so spans at most `reads` elements of it.
    let (last, reads) = (x.rank() - 1, (from + to - 1).div_ceil(from));
    let (x, starts) = (fitted(x, last, x.dim(-1) + reads, 0.0), iota(DataType::U64, count, 0) * to);
    let (read, skipped) =
        (|later: usize| take_axis(x, starts / from + later, last, false), converted(starts % from, x.data_type()));
    (1..reads).fold(read(0) >> skipped, |bits, later| bits | read(later) << (later * from - skipped))
        & ((1u64 << to) - 1)
}
