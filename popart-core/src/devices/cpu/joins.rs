//! Finding concatenations that are spelt as sums of zero-padded parts, as the gradients of neighbouring slices are.

use super::flow::{Flow, Op, View};
use crate::primitives::{PadAxis, Primitive};

impl Flow<'_> {
    /// `a + b` as their parts joined, if each is a part padded with zeros and one part ends where the other starts.
    pub fn joined(&mut self, a: &View, b: &View) -> Option<View> {
        let mut both = [self.padded_part(a)?, self.padded_part(b)?];
        both.sort_by_key(|part| part.padding.before);
        let [first, second] = both;
        let (axis, length) = (first.axis, first.view.layout.axes[first.axis].length);
        if second.axis != axis || first.padding.before + length != second.padding.before {
            return None;
        }
        let parts = [self.parts_along(axis, first.view), self.parts_along(axis, second.view)].concat();
        let joined = self.infer_and_push(&Primitive::Concat { axis }, &parts);
        let rest = PadAxis { after: second.padding.after, ..first.padding };
        if rest == PadAxis::default() {
            return Some(joined);
        }
        let padding = (0..joined.rank()).map(|other| if other == axis { rest } else { PadAxis::default() });
        Some(self.infer_and_push(&Primitive::Pad(padding.collect()), &[joined, first.zero]))
    }

    fn padded_part(&self, view: &View) -> Option<Part> {
        let (Primitive::Pad(axes), [part, zero]) = self.sole_primitive(view)? else { return None };
        let mut padded = axes.iter().enumerate().filter(|(_, padding)| **padding != PadAxis::default());
        let (axis, &padding) = padded.next()?;
        let is_part = padded.next().is_none() && padding.between == 0 && self.number(zero) == Some(0.0);
        is_part.then(|| Part { view: part.clone(), zero: zero.clone(), axis, padding })
    }

    /// What a view is the concatenation of, which may be only itself.
    fn parts_along(&self, wanted: usize, view: View) -> Vec<View> {
        match self.sole_primitive(&view) {
            Some((&Primitive::Concat { axis }, parts)) if axis == wanted => parts.to_vec(),
            _ => vec![view],
        }
    }

    /// The primitive that makes just this view and has no other use, and its operands.
    fn sole_primitive(&self, view: &View) -> Option<(&Primitive, &[View])> {
        let node =
            self.producer(view).filter(|it| it.other_uses == 0 && it.info.shape() == &view.layout.shape()[..])?;
        if let Op::Primitive(primitive) = &node.op { Some((primitive, &node.operands)) } else { None }
    }
}

/// A view, and the zeros that are put around it along one axis.
struct Part {
    view: View,
    zero: View,
    axis: usize,
    padding: PadAxis,
}

#[cfg(test)]
mod tests {
    use super::super::tests::{Case, check, map, number};
    use super::*;
    use crate::ir::{self, Tensor};
    use crate::primitives::Function::Add;

    fn part(case: &mut Case, axis: usize, before: usize, length: usize, fill: f32) -> Tensor {
        let mut shape = [6; 3];
        shape[axis] = length;
        let padding = PadAxis { before, after: 6 - before - length, between: 0 };
        let axes = (0..3).map(|other| if other == axis { padding } else { PadAxis::default() });
        ir::primitive(Primitive::Pad(axes.collect()), &[case.input(&shape), number(fill)])
    }

    #[test]
    fn neighbouring_parts_are_joined_in_one_task() {
        let sum = |case: &mut Case| {
            let [a, b, c] = [4, 2, 0].map(|before| part(case, 1, before, 2, 0.0));
            vec![map(Add, [map(Add, [a, b]), c])]
        };
        assert_eq!(check(0, sum), 1);
    }

    #[test]
    fn any_padded_parts_have_their_sum() {
        for seed in 0..200 {
            check(seed, |case| {
                let [a, b, c] = [(); 3].map(|()| {
                    let (axis, before, length) =
                        (case.rng.usize(..6) / 5, 2 * case.rng.usize(..3), case.rng.usize(1..3));
                    let fill = f32::from(case.rng.u8(..8) / 7);
                    part(case, axis, before, length, fill)
                });
                vec![map(Add, [map(Add, [a, b]), c])]
            });
        }
    }
}
