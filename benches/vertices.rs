//! Compiles and runs 100 compute sets, each with a user's vertex on every worker of every tile.
//!
//! `cargo bench --bench vertices`

use std::time::Instant;

use popart::prelude::*;
use popart::tiles::WORKERS;

const TILES: usize = 1472;
const SETS: usize = 100;
const ELEMENTS: usize = 16;

#[vertex(cycles = 6 + 2 * self.out.len())]
struct Add<'a> {
    x: Input<'a, [f32]>,
    out: Output<'a, [f32]>,
    amount: f32,
}

impl Vertex for Add<'_> {
    fn compute(&mut self) -> bool {
        self.out.iter_mut().zip(&self.x).for_each(|(out, x)| *out = x + self.amount);
        true
    }
}

fn main() -> popart::Result<()> {
    let (start, vertices) = (Instant::now(), TILES * WORKERS);
    let info = TensorInfo::new(DataType::F32, [vertices, ELEMENTS]);
    let mut graph = TileGraph::new(TILES);
    let mut x = graph.add_input("x", info.clone());
    for index in 1..=SETS {
        let y = if index == SETS { graph.add_output("y", info.clone()) } else { graph.add_variable("v", info.clone()) };
        let set = graph.add_compute_set("add");
        for vertex in 0..vertices {
            // Each reads from the next tile, so that there is an exchange to plan.
            let (tile, from, to) = (vertex / WORKERS, x.index((vertex + WORKERS) % vertices), y.index(vertex));
            graph.set_tile_mapping(&to, tile);
            graph.add_vertex(set, Add::vertex().on_tile(tile).x(from).out(to).amount(1.0));
        }
        graph.execute(set);
        x = y;
    }
    let mut session = InferenceSession::new(graph.finish()?, &Device::ipu_model())?;
    session.prepare_device()?;
    let compiled = start.elapsed();

    let row = |vertex: usize| (vertex % vertices) as f32;
    let y: Array2<f32> = session.call(Array2::from_shape_fn((vertices, ELEMENTS), |(vertex, _)| row(vertex)))?;
    let ran = start.elapsed() - compiled;
    assert!(y.indexed_iter().all(|((vertex, _), &y)| y == row(vertex + SETS * WORKERS) + SETS as f32));
    println!("{} vertices: built and compiled in {compiled:.2?}, run in {ran:.2?}", SETS * vertices);
    println!("peak memory: {}", peak_memory().unwrap_or_else(|| "unknown on this system".into()));
    Ok(())
}

fn peak_memory() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().into())
}
