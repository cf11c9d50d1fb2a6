//! Heat spreading through a plate: a 5-point stencil as a tile program, with halo exchange.
//!
//! Each tile holds a few rows. A vertex is wired to its row's neighbours wherever they lie, and those on other tiles, the
//! halo, are exchanged before each step.

use popart::ndarray::s;
use popart::prelude::*;

const SIZE: usize = 96;
const ROWS_PER_TILE: usize = 6;
const STEPS: usize = 40;
const RATE: f32 = 0.2;

/// Updates the inside of one row. `row` has its two edge cells as well.
#[vertex(cycles = 10 + 7 * self.next.len())]
struct Stencil<'a> {
    above: Input<'a, [f32]>,
    row: Input<'a, [f32]>,
    below: Input<'a, [f32]>,
    next: Output<'a, [f32]>,
    rate: f32,
}

impl Vertex for Stencil<'_> {
    fn compute(&mut self) -> bool {
        for (i, &[left, centre, right]) in self.row.array_windows().enumerate() {
            self.next[i] = centre + self.rate * (self.above[i] + self.below[i] + left + right - 4.0 * centre);
        }
        true
    }
}

/// Adds a step from one plate to the other. The edges keep their temperature.
fn step(graph: &mut TileGraph, from: &View, to: &View) {
    let set = graph.add_compute_set("step");
    let inside = |plate: &View, row: usize| plate.index(row).slice(1..SIZE - 1);
    for row in 1..SIZE - 1 {
        let vertex = Stencil::vertex().on_tile(row / ROWS_PER_TILE).rate(RATE).next(inside(to, row));
        graph.add_vertex(set, vertex.above(inside(from, row - 1)).row(from.index(row)).below(inside(from, row + 1)));
    }
    graph.execute(set);
}

fn main() -> popart::Result<()> {
    let mut graph = TileGraph::new(SIZE / ROWS_PER_TILE);
    let info = TensorInfo::new(DataType::F32, [SIZE, SIZE]);
    let start = graph.add_input("start", info.clone());
    let end = graph.add_output("end", info);
    for row in 0..SIZE {
        graph.set_tile_mapping(&start.index(row), row / ROWS_PER_TILE);
        graph.set_tile_mapping(&end.index(row), row / ROWS_PER_TILE);
    }
    graph.copy(&start, &end);
    graph.repeat(STEPS / 2, |graph| {
        step(graph, &end, &start);
        step(graph, &start, &end);
    });

    let plate =
        Array2::from_shape_fn((SIZE, SIZE), |(row, column)| if row == 0 || column == row { 100.0 } else { 0.0 });
    let mut session = InferenceSession::new(graph.finish()?, &Device::ipu_model())?;
    let result: Array2<f32> = session.call(&plate)?;
    let error = (&result - &on_the_host(plate)).fold(0.0f32, |most, error| most.max(error.abs()));
    assert!(error < 1e-3, "the tiles and the host differ by {error}");

    let cycles = session.profile()?.cycles;
    println!("{STEPS} steps on a {SIZE} × {SIZE} plate agree with the host; estimated cycles:");
    println!("compute {}, exchange {}, sync {}, host {}", cycles.compute, cycles.exchange, cycles.sync, cycles.host);
    Ok(())
}

fn on_the_host(mut plate: Array2<f32>) -> Array2<f32> {
    for _ in 0..STEPS {
        let shifted = |row: usize, column: usize| plate.slice(s![row..row + SIZE - 2, column..column + SIZE - 2]);
        let flow = &shifted(0, 1) + &shifted(2, 1) + shifted(1, 0) + shifted(1, 2) - 4.0 * &shifted(1, 1);
        plate.slice_mut(s![1..SIZE - 1, 1..SIZE - 1]).scaled_add(RATE, &flow);
    }
    plate
}
