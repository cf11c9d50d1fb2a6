//! The program that Graphcore's matrix-vector tutorial profiles: rows cut in seven, and a vertex for each piece.

use std::time::Instant;

use popart::prelude::*;
use popart::{Chip, Profile, Result};

use super::references::{ESTIMATES, HARDWARE, Row, Table};

const ROWS: usize = 10_000;
const COLUMNS: usize = 1000;
const PIECES: usize = 7;

#[vertex(cycles = 5 + self.row.len().div_ceil(2))]
struct Dot<'a> {
    row: Input<'a, [f32]>,
    vector: Input<'a, [f32]>,
    sum: Output<'a, f32>,
}

impl Vertex for Dot<'_> {
    fn compute(&mut self) -> bool {
        *self.sum = self.row.iter().zip(self.vector.iter()).map(|(a, b)| a * b).sum();
        true
    }
}

#[vertex(cycles = 5 + self.terms.len().div_ceil(2))]
struct Total<'a> {
    terms: Input<'a, [f32]>,
    sum: Output<'a, f32>,
}

impl Vertex for Total<'_> {
    fn compute(&mut self) -> bool {
        *self.sum = self.terms.iter().sum();
        true
    }
}

/// The average tile's cycles. The vertices' cycles are the tutorial's own guesses, so hardware's can't be compared.
pub fn tables() -> Result<[Table; 2]> {
    let start = Instant::now();
    let (average, time) = (profile()?.tile_average, start.elapsed());
    let row = |name: &str, published, estimate: f64| {
        Ok(Row { name: name.into(), published, estimate: estimate as u64, time })
    };
    let title = |what: &str| format!("A matrix by a vector in 80,000 vertices: {what}");
    Ok([
        Table::new(
            title("on-chip exchange"),
            Chip::Gc200,
            HARDWARE,
            [0.25; 2],
            [row("exchange", 8743, average.exchange)].into_iter(),
        )?,
        Table::new(
            title("compute"),
            Chip::Gc200,
            ESTIMATES,
            [0.05; 2],
            [row("compute", 3802, average.compute)].into_iter(),
        )?,
    ])
}

fn profile() -> Result<Profile> {
    let tiles = Chip::Gc200.tiles();
    let (mut graph, floats) = (TileGraph::new(tiles), |shape: &[usize]| TensorInfo::new(DataType::F32, shape));
    let matrix = graph.add_input("matrix", floats(&[ROWS, COLUMNS]));
    let vector = graph.add_input("vector", floats(&[COLUMNS]));
    let partials = graph.add_variable("partials", floats(&[ROWS, PIECES]));
    let result = graph.add_output("result", floats(&[ROWS]));
    (0..COLUMNS).for_each(|column| graph.set_tile_mapping(&vector.index(column), column * tiles / COLUMNS));

    let (multiply, add) = (graph.add_compute_set("multiply"), graph.add_compute_set("add"));
    for row in 0..ROWS {
        for piece in 0..PIECES {
            let columns = piece * COLUMNS / PIECES..(piece + 1) * COLUMNS / PIECES;
            let (part, sum) = (matrix.index(row).slice(columns.clone()), partials.index(row).index(piece));
            let tile = (piece * ROWS + row) * tiles / (PIECES * ROWS);
            graph.set_tile_mapping(&part, tile);
            graph.set_tile_mapping(&sum, tile);
            graph.add_vertex(multiply, Dot::vertex().on_tile(tile).row(part).vector(vector.slice(columns)).sum(sum));
        }
        let (sum, tile) = (result.index(row), row * tiles / ROWS);
        graph.set_tile_mapping(&sum, tile);
        graph.add_vertex(add, Total::vertex().on_tile(tile).terms(partials.index(row)).sum(sum));
    }
    graph.execute(multiply);
    graph.execute(add);
    InferenceSession::new(graph.finish()?, &Device::ipu_model())?.profile()
}
