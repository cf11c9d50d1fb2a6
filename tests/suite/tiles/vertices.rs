//! Vertices by themselves, under `test_vertex`.

use popart::prelude::*;
use popart::{Element, Result};

use super::{RowSums, Scale, Shift, Sign};
use crate::common::assert_fails;

#[test]
fn fields_are_scalars_vectors_or_ragged() -> Result<()> {
    let mut out = [0f32; 3];
    assert_eq!(test_vertex(Scale::vertex().x(&[1f32, 2., 3.]).out(&mut out).factor(2.0))?, 15);
    test_vertex(Shift::vertex().x(&mut out[1..]).by(&0.5f32))?;
    assert_eq!(out, [2., 4.5, 6.5]);

    let mut sums = vec![9; 3];
    assert_eq!(test_vertex(RowSums::vertex().rows(&[vec![1, 2], vec![], vec![4]]).sums(&mut sums))?, 9);
    assert_eq!(sums, [3, 0, 4]);
    test_vertex(RowSums::vertex().rows(&Vec::<Vec<i32>>::new()).sums(&mut [0i32; 0])).map(drop)
}

#[test]
fn six_workers_share_a_multi_vertex() -> Result<()> {
    let mut out = [9u32; 8];
    test_vertex(Sign::vertex().out(&mut out))?;
    assert_eq!(out, [0, 1, 2, 3, 4, 5, 0, 1]);
    Ok(())
}

/// Gives each of the first `count` rows a value, and says how many elements that was.
#[vertex(types((bool, u8), (u8, u8), (i64, u32), (f16, u32), (f64, u32)))]
struct Fill<'a, T, Count> {
    rows: Output<'a, Ragged<T>>,
    filled: Output<'a, Count>,
    value: T,
    count: usize,
}

impl<T: Element, Count: Element> Vertex for Fill<'_, T, Count> {
    fn compute(&mut self) -> bool {
        self.rows[..self.count].iter_mut().for_each(|row| row.fill(self.value));
        *self.filled = Count::from_f64(self.rows[..self.count].concat().len() as f64);
        true
    }
}

#[test]
fn any_value_counts_as_written_and_none_as_unwritten() {
    fn check<T: Element, Count: Element>(value: T) {
        let (mut rows, mut filled) = ([vec![T::default(); 2], vec![], vec![T::default(); 1]], Count::default());
        let mut fill =
            |count| test_vertex(Fill::vertex().rows(&mut rows).filled(&mut filled).value(value).count(count));
        assert_fails(fill(2), &["field 'rows'", "element 0 of row 2 is left unwritten"]);
        fill(3).unwrap();
        assert_eq!((format!("{:?}", rows.concat()), filled.to_f64()), (format!("{:?}", [value; 3]), 3.0));
    }
    [false, true].into_iter().for_each(check::<_, u8>);
    (0..=u8::MAX).for_each(check::<_, u8>);
    [i64::MAX - 1, 0x7FFA_5A5A_5A5A_5A5A, -1].into_iter().for_each(check::<_, u32>);
    [f16::NAN, f16::from_bits(0x7FFA)].into_iter().for_each(check::<_, u32>);
    check::<_, u32>(f64::NAN);
}

#[test]
fn adding_to_an_output_is_caught() {
    #[vertex(types(u32, f32))]
    struct Accumulate<'a, T> {
        total: Output<'a, T>,
        step: T,
    }
    impl<T: Element + std::ops::AddAssign> Vertex for Accumulate<'_, T> {
        fn compute(&mut self) -> bool {
            *self.total += self.step;
            true
        }
    }
    assert_fails(test_vertex(Accumulate::vertex().total(&mut 0u32).step(3)), &["Accumulate<u32>", "is read first"]);
    assert_fails(test_vertex(Accumulate::vertex().total(&mut 0f32).step(3)), &["Accumulate<f32>", "is read first"]);
}

#[test]
fn a_test_has_the_simulators_checks() {
    let (mut x, by) = ([1f32, -1.], 1f32);
    assert_fails(test_vertex(Shift::vertex().x(&mut x).by(&by)), &["vertex Shift", "returned false", file!()]);
    assert_eq!(x, [1., -1.]);
    assert_fails(test_vertex(Shift::vertex().x(&mut [f32::INFINITY]).by(&by)), &["panicked: too large"]);
    assert_fails(test_vertex(Shift::vertex().x(&mut x)), &["field 'by' isn't connected", file!()]);
    assert_fails(test_vertex(Shift::vertex().x(&[1f32]).by(&by)), &["field 'x' writes 'x', which is constant"]);
    assert_fails(test_vertex(Shift::vertex().x(&mut x).by(&[by; 2])), &["field 'by' is a scalar", "[2]"]);
    assert_fails(test_vertex(RowSums::vertex().rows(&[1]).sums(&mut [0])), &["field 'rows' is ragged"]);
    assert_fails(test_vertex(Sign::vertex().out(&mut [vec![0u32]])), &["field 'out' isn't ragged"]);
}
