//! Laying out buffers in one block by best fit, so that those which are alive together don't overlap.

use std::collections::{BTreeMap, BTreeSet};

use crate::program::Span;

/// Every buffer starts on a cache line.
const ALIGNMENT: usize = 64;

/// An offset for each `(lifetime, bytes)`, and the size of the block.
pub fn lay_out(buffers: &[(Span, usize)]) -> (Vec<usize>, usize) {
    let events = |(index, &(span, bytes)): (usize, &(Span, usize))| {
        // At one point, buffers are placed, the largest first, before any is released.
        [(span.start, false, usize::MAX - bytes, index), (span.end, true, 0, index)]
    };
    let mut events: Vec<_> = buffers.iter().enumerate().filter(|(_, buffer)| buffer.1 > 0).flat_map(events).collect();
    events.sort_unstable();
    let (mut offsets, mut space) = (vec![0; buffers.len()], Space::default());
    for (_, is_end, _, index) in events {
        let bytes = buffers[index].1.next_multiple_of(ALIGNMENT);
        if is_end {
            space.release(offsets[index], bytes);
        } else {
            offsets[index] = space.take(bytes);
        }
    }
    (offsets, space.size)
}

/// A block that grows as needed, and the gaps in it.
#[derive(Default)]
struct Space {
    size: usize,
    by_offset: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Space {
    /// Takes the smallest gap that fits, or else grows the block.
    fn take(&mut self, bytes: usize) -> usize {
        if let Some(&(gap, offset)) = self.by_size.range((bytes, 0)..).next() {
            self.remove(offset);
            self.insert(offset + bytes, gap - bytes);
            return offset;
        }
        let offset = self.remove_gap_before(self.size);
        self.size = offset.saturating_add(bytes).min(isize::MAX as usize);
        offset
    }

    fn release(&mut self, offset: usize, bytes: usize) {
        let end = offset + bytes + self.remove(offset + bytes);
        let start = self.remove_gap_before(offset);
        self.insert(start, end - start);
    }

    /// Removes the gap that ends at `end`, if one does, and says where it started.
    fn remove_gap_before(&mut self, end: usize) -> usize {
        match self.by_offset.range(..end).next_back() {
            Some((&offset, &gap)) if offset + gap == end => end - self.remove(offset),
            _ => end,
        }
    }

    fn remove(&mut self, offset: usize) -> usize {
        let gap = self.by_offset.remove(&offset).unwrap_or(0);
        self.by_size.remove(&(gap, offset));
        gap
    }

    fn insert(&mut self, offset: usize, gap: usize) {
        if gap > 0 {
            self.by_offset.insert(offset, gap);
            self.by_size.insert((gap, offset));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_that_are_alive_together_never_overlap() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let span = |start, length| Span { start, end: start + length };
            let buffers: Vec<_> =
                (0..30).map(|_| (span(random.usize(..30), random.usize(..8)), random.usize(..999))).collect();
            let (offsets, size) = lay_out(&buffers);
            for (i, &(a, a_bytes)) in buffers.iter().enumerate() {
                assert!(offsets[i] % ALIGNMENT == 0 && offsets[i] + a_bytes <= size);
                for (j, &(b, b_bytes)) in buffers[..i].iter().enumerate() {
                    let apart = (offsets[i] + a_bytes).min(offsets[j] + b_bytes) <= offsets[i].max(offsets[j]);
                    assert!(apart || a.end < b.start || b.end < a.start);
                }
            }
        }
    }

    #[test]
    fn a_chain_needs_room_for_two() {
        let chain: Vec<_> = (0..50).map(|start| (Span { start, end: start + 1 }, 640)).collect();
        assert_eq!(lay_out(&chain).1, 1280);
    }
}
