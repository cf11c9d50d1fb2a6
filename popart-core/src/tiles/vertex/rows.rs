//! How a field's elements are cut into rows.

use std::ops::Range;

/// Rows that follow each other.
#[derive(Clone, Debug)]
pub enum Rows {
    /// This many, of this length.
    Even(usize, usize),
    /// Where each starts, and where the last ends.
    Listed(Box<[usize]>),
}

impl Rows {
    /// Rows of these lengths.
    pub fn of_lengths(lengths: impl Iterator<Item = usize>) -> Self {
        let ends = lengths.scan(0, |end, length| {
            *end += length;
            Some(*end)
        });
        Self::Listed([0].into_iter().chain(ends).collect())
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        match self {
            Self::Even(count, _) => *count,
            Self::Listed(starts) => starts.len() - 1,
        }
    }

    /// The elements of some rows.
    pub fn elements(&self, rows: Range<usize>) -> Range<usize> {
        match self {
            Self::Even(_, length) => rows.start * length..rows.end * length,
            Self::Listed(starts) => starts[rows.start]..starts[rows.end],
        }
    }

    /// The length of each.
    pub fn lengths(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.count()).map(|row| self.elements(row..row + 1).len())
    }

    /// How many rows start before an element.
    pub fn before(&self, element: usize) -> usize {
        match self {
            Self::Even(count, length) => element.div_ceil((*length).max(1)).min(*count),
            Self::Listed(starts) => starts[..self.count()].partition_point(|&start| start < element),
        }
    }

    /// Some of the rows.
    pub fn part(&self, rows: Range<usize>) -> Self {
        match self {
            Self::Even(_, length) => Self::Even(rows.len(), *length),
            Self::Listed(_) => Self::of_lengths(rows.map(|row| self.elements(row..row + 1).len())),
        }
    }
}
