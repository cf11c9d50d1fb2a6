//! `spread`, by elements and by rows, on any number of threads.

use std::sync::Barrier;

use popart::ndarray::{Axis, s};
use popart::prelude::*;
use popart::{Model, Result};

use super::{RowSums, Scale, Shift, f32s, run};
use crate::common::assert_fails;

/// A program from `x` to `y`.
fn program(x: &[usize], y: TensorInfo, body: impl FnOnce(&mut TileGraph, View, View)) -> Result<Model> {
    let mut graph = TileGraph::new(40);
    let (x, y) = (graph.add_input("x", f32s(x)), graph.add_output("y", y));
    body(&mut graph, x, y);
    graph.finish()
}

fn counting(shape: [usize; 2]) -> Array2<f32> {
    Array2::from_shape_fn(shape, |(row, column)| (row * shape[1] + column) as f32)
}

/// Subtracts a row's first element from it, and adds a vector.
#[vertex]
struct OneRow<'a> {
    x: Input<'a, [f32]>,
    bias: Input<'a, [f32]>,
    y: Output<'a, [f32]>,
}

impl Vertex for OneRow<'_> {
    fn compute(&mut self) -> bool {
        (0..self.x.len()).for_each(|i| self.y[i] = self.x[i] - self.x[0] + self.bias[i]);
        true
    }
}

#[test]
fn a_vector_gets_one_row_and_a_ragged_field_several() -> Result<()> {
    for shape @ [rows, width] in [[1, 1], [7, 3], [1000, 5], [3, 9000], [300, 70], [0, 4]] {
        let x = Array2::from_shape_fn(shape, |(row, column)| ((row * 7 + column * 3) % 11) as f32);
        let by_rows = program(&shape, f32s(shape), |graph, x, y| {
            let bias = graph.add_constant("bias", Array1::range(0., width as f32, 1.));
            graph.set_tile_mapping(&bias, 0);
            graph.spread(OneRow::vertex().x(x.reshape([1, rows, width]).rows()).bias(bias.whole()).y(y.rows()));
        });
        assert_eq!(run::<Array2<f32>>(by_rows?, &x)?, &x - &x.slice(s![.., ..1]) + counting([1, width]));
        let sums = program(&shape, f32s([rows]), |graph, x, y| graph.spread(RowSums::vertex().rows(x.rows()).sums(y)));
        assert_eq!(run::<Array1<f32>>(sums?, &x)?, x.sum_axis(Axis(1)));
    }
    Ok(())
}

#[test]
fn rows_lie_whole_on_the_tiles_that_compute_them() -> Result<()> {
    #[vertex]
    struct Ones<'a> {
        a: Output<'a, [f32]>,
        b: Output<'a, [f16]>,
    }
    impl Vertex for Ones<'_> {
        fn compute(&mut self) -> bool {
            self.a.fill(1.0);
            self.b.fill(f16::ONE);
            true
        }
    }
    let model = program(&[], f32s([100, 33]), |graph, _, y| {
        let other = graph.add_variable("other", TensorInfo::new(DataType::F16, [100, 5]));
        graph.spread(Ones::vertex().a(y.rows()).b(other.rows()));
    });
    let mut session = InferenceSession::new(model?, &Device::ipu_model())?;
    assert_eq!(session.call::<Array2<f32>>(arr0(0f32))?.sum(), 3300.0);
    assert_eq!(session.profile()?.cycles.exchange, 0);
    Ok(())
}

#[test]
fn views_need_not_be_contiguous() -> Result<()> {
    for shape @ [rows, width] in [[3, 4], [90, 7], [40, 101], [3, 5000]] {
        let x = counting(shape);
        let transposed = program(&shape, f32s([width, rows]), |graph, x, y| {
            graph.spread(Scale::vertex().x(x).out(y.transpose([1, 0])).factor(2.0));
        });
        assert_eq!(run::<Array2<f32>>(transposed?, &x)?, &x.t() * 2.0);
        let inside = program(&shape, f32s(shape), |graph, x, y| {
            graph.copy(&x, &y);
            graph.spread(Shift::vertex().x(y.slice_axis(1, 1..)).by(x.index(0).index(2)));
        });
        let expected = Array2::from_shape_fn(shape, |at| x[at] + if at.1 > 0 { 2.0 } else { 0.0 });
        assert_eq!(run::<Array2<f32>>(inside?, &x)?, expected);
    }
    Ok(())
}

/// Copies all but the elements that equal `hole`, and fails at those that equal `refused` or `fatal`.
#[vertex]
struct Picky<'a> {
    x: InOut<'a, [f32]>,
    y: Output<'a, [f32]>,
    marks: [f32; 3],
}

impl Vertex for Picky<'_> {
    fn compute(&mut self) -> bool {
        let ([hole, refused, fatal], mut is_valid) = (self.marks, true);
        for (x, y) in self.x.iter_mut().zip(&mut self.y).filter(|(x, _)| **x != hole) {
            assert!(*x != fatal, "it met {fatal}");
            is_valid &= *x != refused;
            (*x, *y) = (-1.0, *x);
        }
        is_valid
    }
}

#[test]
fn a_fault_in_a_large_tensor_names_its_tile_on_both_devices() -> Result<()> {
    // Each of the 40 tiles has 6,000 elements, and each of its workers 1,000.
    let (shape, none) = ([240, 1000], 0.5);
    let picky =
        |marks| program(&shape, f32s(shape), |graph, x, y| graph.spread(Picky::vertex().x(x).y(y).marks(marks)));
    for (marks, words) in [
        ([200_003., none, none], "on tile 33: field 'y' is an Output, but element 3 is left unwritten"),
        ([none, 18_000., none], "on tile 3: compute returned false"),
        ([none, none, 239_999.], "on tile 39: panicked: it met 239999"),
        ([none, 17_999., 100_000.], "on tile 2: compute returned false"),
    ] {
        assert_fails(run::<Array2<f32>>(picky(marks)?, &counting(shape)), &["vertex Picky", words, file!()]);
    }
    let unwritten = program(&shape, f32s(shape), |graph, x, y| {
        graph.copy(&x.slice(..239), &y.slice(..239));
        graph.spread(Shift::vertex().x(y).by(x.index(0).index(0)));
    });
    assert_fails(unwritten, &["Shift on tile 39: field 'x' reads element [239, 0] of 'y', which nothing has written"]);
    Ok(())
}

#[test]
fn bits_do_not_depend_on_threads_even_if_they_depend_on_parts() -> Result<()> {
    #[vertex]
    struct RunningSum<'a> {
        x: Input<'a, [f32]>,
        y: Output<'a, [f32]>,
    }
    impl Vertex for RunningSum<'_> {
        fn compute(&mut self) -> bool {
            (0..self.x.len()).for_each(|i| self.y[i] = self.x[i] + if i > 0 { self.y[i - 1] } else { 0.0 });
            true
        }
    }
    let (shape, x) = ([300, 301], counting([300, 301]));
    let model = program(&shape, f32s(shape), |graph, x, y| graph.spread(RunningSum::vertex().x(x).y(y)))?;
    let on = |threads| InferenceSession::new(&model, &Device::cpu().with_threads(threads));
    let (expected, mut session) = (on(1)?.call::<Array2<f32>>(&x)?, on(5)?);
    (0..5).try_for_each(|_| session.call::<Array2<f32>>(&x).map(|found| assert_eq!(found, expected)))
}

#[test]
fn a_multi_vertex_keeps_the_shares_of_its_own_mapping() -> Result<()> {
    #[vertex]
    struct Length<'a> {
        y: Output<'a, [f32]>,
    }
    impl MultiVertex for Length<'_> {
        fn compute(&mut self, _: usize) -> bool {
            let length = self.y.len() as f32;
            self.y.fill(length);
            true
        }
    }
    let model = program(&[], f32s([8]), |graph, _, y| {
        graph.set_tile_mapping(&y.slice(..3), 5);
        graph.set_tile_mapping(&y.slice(3..), 1);
        graph.spread(Length::vertex().y(y));
    });
    assert_eq!(run::<Array1<f32>>(model?, &arr0(0f32))?, array![3., 3., 3., 5., 5., 5., 5., 5.]);
    Ok(())
}

#[test]
fn vertices_run_side_by_side_and_a_workers_panic_is_an_error() -> Result<()> {
    static BOTH_HERE: Barrier = Barrier::new(2);
    #[vertex]
    struct Meet<'a> {
        x: Input<'a, f32>,
        y: Output<'a, f32>,
    }
    impl Vertex for Meet<'_> {
        fn compute(&mut self) -> bool {
            BOTH_HERE.wait();
            let is_worker = std::thread::current().name().is_some_and(|name| name.starts_with("popart"));
            assert!(!is_worker || *self.x > 0.0, "from a worker");
            *self.y = *self.x;
            true
        }
    }
    let model = program(&[], f32s([2]), |graph, x, y| {
        let set = graph.add_compute_set("meet");
        (0..2).for_each(|tile| graph.add_vertex(set, Meet::vertex().on_tile(tile).x(&x).y(y.index(tile))));
        graph.execute(set);
    });
    let mut session = InferenceSession::new(model?, &Device::cpu().with_threads(2))?;
    assert_fails(session.call::<Array1<f32>>(arr0(0f32)), &["vertex Meet on tile 1: panicked: from a worker"]);
    assert_eq!(session.call::<Array1<f32>>(arr0(3f32))?, array![3., 3.]);
    Ok(())
}

#[test]
fn a_whole_view_is_only_read_and_rows_must_agree() {
    let spread = |body: fn(&mut TileGraph, View, View)| program(&[4, 3], f32s([4, 3]), body);
    let written = spread(|graph, x, y| graph.spread(Scale::vertex().x(x).out(y.whole()).factor(1.0)));
    assert_fails(written, &["field 'out' is given whole, which every part would write", file!()]);
    let forgotten = spread(|graph, x, y| graph.spread(OneRow::vertex().x(x.rows()).bias(x.index(0)).y(y.rows())));
    assert_fails(forgotten, &["'y' and 'bias' can't be cut alike: they have 4 and 3", "`whole()`"]);
}

#[test]
fn a_scalar_field_can_have_an_element_for_each_row() -> Result<()> {
    #[vertex]
    struct Total<'a> {
        x: Input<'a, [f32]>,
        own: Input<'a, f32>,
        common: Input<'a, f32>,
        total: Output<'a, f32>,
    }
    impl Vertex for Total<'_> {
        fn compute(&mut self) -> bool {
            *self.total = self.x.iter().sum::<f32>() * *self.common + *self.own;
            true
        }
    }
    for shape @ [rows, _] in [[1, 3], [500, 4], [0, 2]] {
        let model = program(&shape, f32s([rows]), |graph, x, y| {
            let two = graph.add_constant("two", arr0(2f32));
            graph.map_linearly(&two);
            graph.spread(Total::vertex().x(x.rows()).own(x.slice_axis(1, 1..2)).common(two).total(y));
        });
        let x = counting(shape);
        assert_eq!(run::<Array1<f32>>(model?, &x)?, x.sum_axis(Axis(1)) * 2.0 + x.column(1));
    }
    Ok(())
}
