//! A vertex that is connected to whole tensors, and the parts that it runs in.
//!
//! Its fields are cut between items, which are elements or rows. Tiles take small parts, and the host's threads larger.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use super::vertex::{Binding, MappedVertex, TensorField};
use crate::tiles::machine::grid::AxisSplit;
use crate::tiles::vertex::Rows;
use crate::tiles::view::Elements;

/// The host's parts are a multiple of this many elements, so that an unrolled vector loop has no remainder.
const UNROLLED: usize = 64;
/// A small tensor still has this many parts for the host, in case the vertex is slow.
const HOST_PARTS: usize = 8;
/// That makes no part smaller than this many bytes.
const MIN_HOST_BYTES: usize = 4 << 10;
/// A contiguous region of this many elements is worth a part of its own, in place of a copy.
const MIN_REGION: usize = 16;

/// Some items, and their tile.
pub type Part = (Range<usize>, usize);

pub struct Spread {
    /// For each field that is cut, its elements and the items that they make.
    pub fields: Vec<Option<(Arc<Elements>, Rows)>>,
    /// What each tile has, in order. There is at least one item.
    pub shares: Vec<Part>,
    /// The most parts that a share has.
    pub parts: usize,
    /// The items that a tile's part is a multiple of.
    pub grain: usize,
    /// Whether the vertex may rely on the parts, so that every device must keep to them.
    pub is_fixed: bool,
}

impl Spread {
    /// The parts that tiles run.
    pub fn tile_parts(&self) -> impl Iterator<Item = Part> {
        self.shares.iter().flat_map(|(share, tile)| {
            let split = AxisSplit::even(share.len(), self.grain, self.parts, 0);
            let parts = (0..split.parts).map(move |part| split.part(part));
            parts.map(|part| (share.start + part.start..share.start + part.end, *tile))
        })
    }

    /// The fields of the `whole` that are cut.
    pub fn cut_fields<'a>(&self, whole: &'a MappedVertex) -> impl Iterator<Item = TensorField<'a>> {
        let tensors =
            whole.bindings.iter().zip(&self.fields).filter(|(binding, _)| matches!(binding, Binding::Tensor(..)));
        whole.tensors().zip(tensors).filter_map(|(field, (_, cut))| cut.as_ref().map(|_| field))
    }

    /// About `count` parts or more, each with the tile of its first item.
    pub fn host_parts(&self, count: usize) -> impl Iterator<Item = Part> {
        let cut = || self.fields.iter().flatten();
        let (items, bytes) = (self.shares[self.shares.len() - 1].0.end, cut().map(|(view, _)| view.info.bytes()));
        let parts = (bytes.sum::<usize>() / MIN_HOST_BYTES).clamp(1, HOST_PARTS).max(count);
        let by_elements = cut().all(|(_, rows)| matches!(rows, Rows::Even(_, 1)));
        let length = items.div_ceil(parts).next_multiple_of(if by_elements { UNROLLED } else { 1 });
        let mut next = 0;
        iter::from_fn(move || {
            let (start, limit) = (next, items.min(next + length));
            let regions = cut().filter(|_| by_elements).filter_map(|(view, _)| view.regions_in(start..limit).next());
            let long = regions.map(|region| region.elements.len()).filter(|&length| length >= MIN_REGION);
            next = long.min().map_or(limit, |length| start + length);
            let (_, tile) = self.shares.get(self.shares.partition_point(|(share, _)| share.end <= start))?;
            Some((start..next, *tile))
        })
    }

    /// The vertex that has some of the items of the `whole`.
    pub fn part(&self, whole: &MappedVertex, items: Range<usize>, tile: usize) -> MappedVertex {
        let bindings = whole.bindings.iter().zip(&self.fields).map(|pair| match pair {
            (Binding::Tensor(_, seen), Some((view, rows))) => Binding::Tensor(
                view.regions_in(rows.elements(items.clone())).collect(),
                seen.as_ref().map(|rows| rows.part(items.clone())),
            ),
            (shared, _) => shared.clone(),
        });
        MappedVertex { tile, bindings: bindings.collect(), ..*whole }
    }
}
