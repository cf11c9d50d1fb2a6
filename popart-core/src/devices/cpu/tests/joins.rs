//! Sums of padded parts.

use super::*;

fn part(case: &mut Case, axis: usize, before: usize, length: usize, fill: f32) -> Tensor {
    let mut shape = [6; 3];
    shape[axis] = length;
    let padding = PadAxis { before, after: 6 - before - length, between: 0 };
    let axes = (0..3).map(|other| if other == axis { padding } else { PadAxis::default() });
    trace::primitive(Primitive::Pad(axes.collect()), &[case.input(&shape), number(fill)])
}

#[test]
fn neighbouring_parts_are_joined_in_one_task() {
    let sum = |case: &mut Case| {
        let [a, b, c] = [4, 2, 0].map(|before| part(case, 1, before, 2, 0.0));
        vec![map(Add, [map(Add, [a, b]), c])]
    };
    assert_eq!(check(0, sum), ["Concat { axis: 1 }(x3, x2, x1)"]);
}

#[test]
fn any_padded_parts_have_their_sum() {
    for seed in 0..200 {
        check(seed, |case| {
            let [a, b, c] = [(); 3].map(|()| {
                let (axis, before, length) = (case.rng.usize(..6) / 5, 2 * case.rng.usize(..3), case.rng.usize(1..3));
                let fill = f32::from(case.rng.u8(..8) / 7);
                part(case, axis, before, length, fill)
            });
            vec![map(Add, [map(Add, [a, b]), c])]
        });
    }
}
