use popart::prelude::*;

#[vertex]
struct NoCompute {}

#[vertex]
struct OwnedState {
    table: Vec<f32>,
}

impl Vertex for OwnedState {
    fn compute(&mut self) -> bool {
        self.table.is_empty()
    }
}

#[vertex(cycles = 2.5)]
struct WritesInput<'a> {
    x: Input<'a, [f32]>,
}

impl Vertex for WritesInput<'_> {
    fn compute(&mut self) -> bool {
        self.x[0] = 1.0;
        true
    }
}

fn wire(graph: &mut TileGraph, x: View) {
    graph.spread(WritesInput::vertex().y(x));
    graph.spread(WritesInput::vertex().x("x"));
}

fn main() {}
