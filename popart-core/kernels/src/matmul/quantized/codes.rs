//! Packing the codes of quantised weights into panels, and restoring them.

use crate::copy::is_injective;
use crate::matmul::panels::{Format, PackedLayout, panel_width};
use crate::partition::parts;
use crate::scratch::{bytes_for, elements, elements_mut};
use crate::size::product;
use crate::threads::Disjoint;
use crate::vector::dot::{Dot, SIGN_BITS, with_dot};
use crate::vector::integers::Integers;
use crate::vector::{Vector, vectorised};
use crate::{Isa, Layout, ThreadPool};

/// What codes are, and how a buffer holds them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeType {
    /// 2, 4 or 8.
    pub bits: usize,
    /// Whether they are in two's complement.
    pub is_signed: bool,
    /// Whether narrow ones share a byte, the earlier in the lower bits. Otherwise each has the low bits of its own.
    pub shares_bytes: bool,
}

impl CodeType {
    /// How many a buffer has in each byte.
    pub fn per_byte(self) -> usize {
        if self.shares_bytes { 8 / self.bits } else { 1 }
    }

    /// How many a panel has in each word. Those of two bits take a nibble.
    pub(super) fn per_word(self) -> usize {
        if self.bits == 8 { 4 } else { 8 }
    }

    /// What must be added to a code to make it unsigned.
    pub(crate) fn bias(self) -> i32 {
        i32::from(self.is_signed) << (self.bits - 1)
    }

    /// The bits to flip in a word, since panels hold signed bytes and unsigned nibbles.
    fn flips(self) -> u32 {
        match self.bits {
            8 if self.is_signed => 0,
            8 => SIGN_BITS as u32,
            _ => 0x1111_1111 * self.bias() as u32,
        }
    }

    /// A word of a panel, from the codes in their order. Its low nibbles are the first four, and its high ones the rest.
    #[inline(always)]
    fn encode(self, codes: u32) -> u32 {
        self.flips() ^ if self.bits == 8 { codes } else { swap_bits(swap_bits(codes, 0xff00, 8), 0x00f0_00f0, 4) }
    }

    /// Undoes [`Self::encode`].
    #[inline(always)]
    fn decode(self, word: u32) -> u32 {
        self.flips() ^ if self.bits == 8 { word } else { swap_bits(swap_bits(word, 0x00f0_00f0, 4), 0xff00, 8) }
    }

    #[inline(always)]
    fn read(self, buffer: &[u8], index: usize) -> u32 {
        let (byte, shift) = self.place(index);
        u32::from(buffer[byte]) >> shift & ((1 << self.bits) - 1)
    }

    /// Puts a code in the zeros of a buffer.
    #[inline(always)]
    fn write(self, buffer: &mut [u8], index: usize, code: u32) {
        let (byte, shift) = self.place(index);
        buffer[byte] |= ((code & ((1 << self.bits) - 1)) << shift) as u8;
    }

    /// A code's byte, and its first bit in that.
    #[inline(always)]
    fn place(self, index: usize) -> (usize, usize) {
        let bit = index * if self.shares_bytes { self.bits } else { 8 };
        (bit / 8, bit % 8)
    }

    /// Whether four bytes of a buffer are the codes of one word.
    fn fills_words(self) -> bool {
        self.per_byte() * 4 == self.per_word()
    }
}

/// Exchanges the bits of `mask` with those that are `distance` higher.
#[inline(always)]
fn swap_bits(word: u32, mask: u32, distance: u32) -> u32 {
    let differences = (word ^ word >> distance) & mask;
    word ^ differences ^ differences << distance
}

/// Packs codes. Two that are equal make the same bytes, so this can key a cache.
///
/// The result has the panels of each group, in which each tap's codes fill whole words, and then each column's sum.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PackCodes {
    pub(crate) code: CodeType,
    /// Where the codes of `[groups, taps…, depth, columns]` lie in their buffer. It counts codes.
    source: Layout,
    /// The layout of one group, with words for floats.
    pub(crate) layout: PackedLayout,
}

impl PackCodes {
    /// Plans to pack a view of `[groups, taps…, depth, columns]`, which mustn't be empty.
    pub fn new(code: CodeType, source: &Layout, isa: Isa) -> Self {
        let [_, ref taps @ .., depth, columns] = source.shape()[..] else { panic!("codes have three axes or more") };
        assert!(source.count() > 0 && [2, 4, 8].contains(&code.bits), "these codes can't be packed");
        let depth = product(taps.iter().copied().chain([depth.div_ceil(code.per_word())]));
        let mut source = source.clone();
        source.axes.iter_mut().filter(|axis| axis.length == 1).for_each(|axis| axis.stride = 0);
        Self { code, source, layout: PackedLayout { isa, format: Format::F32, depth, columns } }
    }

    pub(crate) fn groups(&self) -> usize {
        self.source.axes[0].length
    }

    /// The codes of one tap in a column.
    pub(crate) fn depth(&self) -> usize {
        self.source.axes[self.source.axes.len() - 2].length
    }

    /// The size of the packed codes.
    pub fn bytes(&self) -> usize {
        let sums = bytes_for::<i32>(product([self.groups(), self.layout.columns]));
        self.panels_bytes().saturating_add(sums)
    }

    fn panels_bytes(&self) -> usize {
        product([self.groups(), self.layout.bytes()])
    }

    /// The panels of all groups, and the sums of their columns if they are of bytes.
    pub(crate) fn parts<'a>(&self, packed: &'a [u8]) -> (&'a [u32], &'a [i32]) {
        let (panels, sums) = packed[..self.bytes()].split_at(self.panels_bytes());
        (elements(panels), elements(sums))
    }

    /// Packs the codes that are in `buffer` into `packed`, which should start on a cache line.
    pub fn run(&self, pool: &ThreadPool, buffer: &[u8], packed: &mut [u8]) {
        assert!(self.source.extent().div_ceil(self.code.per_byte()) <= buffer.len(), "the codes are too short");
        let (layout, (panels, sums)) = (self.layout, packed[..self.bytes()].split_at_mut(self.panels_bytes()));
        let (panels, sums) = (Disjoint::new(panels), Disjoint::new(elements_mut::<i32>(sums)));
        pool.run(self.groups() * layout.panel_count(), |task, _| {
            let (group, panel) = (task / layout.panel_count(), task % layout.panel_count());
            let ((start, length), first) = (layout.panel_bytes(panel), panel * panel_width(layout.isa));
            let columns = panel_width(layout.isa).min(layout.columns - first);
            // SAFETY: each task has its own panel and its own sums, and there is an `Isa`.
            unsafe {
                let words = elements_mut::<u32>(panels.slice(group * layout.bytes() + start, length));
                let sums = sums.slice(group * layout.columns + first, columns);
                vectorised!(layout.isa, _V => self.pack_panel(buffer, [group, first, columns], words));
                with_dot!(layout.isa, D => sum_columns::<D>(words, words.len() / layout.depth, sums));
            }
        });
    }

    #[inline(always)]
    fn pack_panel(&self, buffer: &[u8], [group, first, columns]: [usize; 3], words: &mut [u32]) {
        let (code, depth, width) = (self.code, self.depth(), words.len() / self.layout.depth);
        let ([down, across], steps) = (self.strides(), depth.div_ceil(code.per_word()));
        words.fill(0);
        for (tap, words) in words.chunks_exact_mut(steps * width).enumerate() {
            let corner = self.corner(group, tap, first);
            // Columns that are contiguous, and start on a byte, are read a word at a time.
            let is_aligned = |index: usize| index.is_multiple_of(code.per_byte());
            let has_words = code.fills_words() && down == 1 && is_aligned(corner) && is_aligned(across.unsigned_abs());
            let whole = if has_words { depth / code.per_word() } else { 0 };
            for column in (0..columns).filter(|_| has_words) {
                let start = corner.wrapping_add_signed(column as isize * across) / code.per_byte();
                for (row, bytes) in words.chunks_exact_mut(width).zip(buffer[start..][..4 * whole].as_chunks().0) {
                    row[column] = code.encode(u32::from_le_bytes(*bytes));
                }
            }
            for (step, row) in words.chunks_exact_mut(width).enumerate().skip(whole) {
                let (row, mut unused) = (&mut row[..columns], u32::MAX);
                for (index, at) in (step * code.per_word()..depth).take(code.per_word()).enumerate() {
                    let (start, shift) = (corner.wrapping_add_signed(at as isize * down), 32 / code.per_word() * index);
                    if across == 1 && code.per_byte() == 1 {
                        let mask = u8::MAX >> (8 - code.bits);
                        row.iter_mut()
                            .zip(&buffer[start..])
                            .for_each(|(word, &it)| *word |= u32::from(it & mask) << shift);
                    } else {
                        for (column, word) in row.iter_mut().enumerate() {
                            *word |= code.read(buffer, start.wrapping_add_signed(column as isize * across)) << shift;
                        }
                    }
                    unused <<= 32 / code.per_word();
                }
                // What fills up the last word is zero in the panel.
                row.iter_mut().for_each(|word| *word = code.encode(*word | code.flips() & unused));
            }
        }
    }

    /// The distances between codes, down a column and across a row.
    fn strides(&self) -> [isize; 2] {
        self.source.axes.last_chunk().expect("codes have three axes").map(|axis| axis.stride)
    }

    /// Where a column's first code for a tap is.
    fn corner(&self, group: usize, tap: usize, column: usize) -> usize {
        let matrix = self.depth() * self.layout.columns;
        self.source.offset_of(group * (self.source.count() / self.groups()) + tap * matrix + column)
    }

    /// Whether [`Self::unpack`] can restore a buffer of this many bytes.
    pub fn is_lossless(&self, bytes: usize) -> bool {
        self.source.count() == bytes * self.code.per_byte() && is_injective(&self.source)
    }

    /// Undoes [`Self::run`]. Panics unless that was lossless.
    pub fn unpack(&self, packed: &[u8], buffer: &mut [u8]) {
        assert!(self.is_lossless(buffer.len()), "the packing can't be undone");
        buffer.fill(0);
        let (layout, steps) = (self.layout, self.depth().div_ceil(self.code.per_word()));
        for (group, panels) in self.parts(packed).0.chunks_exact(layout.bytes() / size_of::<u32>()).enumerate() {
            for column in 0..layout.columns {
                let mut words = layout.column(panels, column);
                for tap in 0..layout.depth / steps {
                    let place = (self.corner(group, tap, column), self.strides()[0]);
                    self.write_codes(words.by_ref().take(steps), place, buffer);
                }
            }
        }
    }

    /// Whether each column of the only matrix is one row of bytes in the buffer, which [`Self::unpack_column`] can restore.
    pub fn has_rows_of(&self, bytes: usize) -> bool {
        let row = [self.depth(), 1].map(|stride| stride as isize);
        self.source.count() == self.depth() * self.layout.columns
            && (self.source.offset, self.strides(), self.depth()) == (0, [row[1], row[0]], bytes * self.code.per_byte())
    }

    /// Restores the row of the buffer that is this column.
    pub fn unpack_column(&self, packed: &[u8], column: usize, row: &mut [u8]) {
        let words = self.layout.column(self.parts(packed).0, column);
        if let ((whole, []), true) = (row.as_chunks_mut(), self.code.fills_words()) {
            return whole.iter_mut().zip(words).for_each(|(to, word)| *to = self.code.decode(word).to_le_bytes());
        }
        row.fill(0);
        self.write_codes(words, (0, 1), row);
    }

    /// Puts the codes of one tap in the zeros of a buffer, `stride` apart.
    fn write_codes(&self, words: impl Iterator<Item = u32>, (start, stride): (usize, isize), buffer: &mut [u8]) {
        let code = self.code;
        let codes = words.flat_map(|word| (0..32).step_by(32 / code.per_word()).map(move |at| code.decode(word) >> at));
        for (index, value) in codes.take(self.depth()).enumerate() {
            code.write(buffer, start.wrapping_add_signed(index as isize * stride), value);
        }
    }
}

/// Sums the signed bytes in each column of a panel.
///
/// # Safety
/// The processor must have `D`'s instructions, and `width` must be whole vectors.
unsafe fn sum_columns<D: Dot>(words: &[u32], width: usize, sums: &mut [i32]) {
    // SAFETY: the caller has the instructions, each row has these vectors, and only lanes within `sums` are stored.
    unsafe {
        D::enter(
            #[inline(always)]
            || {
                for part in parts(0..sums.len(), D::Vector::LANES) {
                    let mut total = D::Vector::splat(0.0);
                    let ones = total.integer(i32::from_ne_bytes([1 + D::OFFSET as u8; 4]));
                    for row in words.chunks_exact(width) {
                        total = D::dot(total, ones, D::Vector::load(row[part.start..].as_ptr().cast()));
                    }
                    total.store_first(sums[part.clone()].as_mut_ptr().cast(), part.len());
                }
            },
        );
    }
}
