//! The loops as vertices and as custom ops.

use popart::Result;
use popart::prelude::*;

use crate::loops;

#[vertex]
struct Ramp<'a> {
    x: Input<'a, [f32]>,
    y: Output<'a, [f32]>,
}

impl Vertex for Ramp<'_> {
    fn compute(&mut self) -> bool {
        loops::elementwise(&self.x, &mut self.y);
        true
    }
}

#[custom_op(signature = (x: f32[..s]) -> f32[..s])]
pub struct GrownRamp;

impl Grow for GrownRamp {
    fn grow(&self, graph: &mut TileGraph, x: View, y: View) -> Result<()> {
        graph.spread(Ramp::vertex().x(x).y(y));
        Ok(())
    }
}

#[custom_op(signature = (x: f32[..s]) -> f32[..s])]
pub struct ComputedRamp;

impl Compute for ComputedRamp {
    fn compute(&self, x: Operand, mut y: OperandMut) -> Result<()> {
        let x = x.as_slice()?;
        y.for_each_chunk(2048, |start, y| loops::elementwise(&x[start..], y))
    }
}

#[vertex]
struct Forward<'a> {
    x: Input<'a, [f32]>,
    gain: Input<'a, [f32]>,
    y: Output<'a, [f32]>,
}

impl Vertex for Forward<'_> {
    fn compute(&mut self) -> bool {
        loops::norm(&self.x, &self.gain, &mut self.y);
        true
    }
}

#[custom_op(signature = (x: f32[n, d], gain: f32[d]) -> f32[n, d])]
pub struct Norm;

impl Grow for Norm {
    fn grow(&self, graph: &mut TileGraph, (x, gain): (View, View), y: View) -> Result<()> {
        graph.spread(Forward::vertex().x(x.rows()).gain(gain.whole()).y(y.rows()));
        Ok(())
    }
}

#[vertex]
struct Backward<'a> {
    x: Input<'a, Ragged<f32>>,
    gain: Input<'a, [f32]>,
    dy: Input<'a, Ragged<f32>>,
    dx: Output<'a, Ragged<f32>>,
    dgain: Output<'a, Ragged<f32>>,
}

impl Vertex for Backward<'_> {
    fn compute(&mut self) -> bool {
        for row in 0..self.x.len() {
            loops::norm_backward(self.x[row], &self.gain, self.dy[row], self.dx[row], self.dgain[row]);
        }
        true
    }
}

#[custom_op(signature = (x: f32[n, d], gain: f32[d], dy: f32[n, d]) -> (f32[n, d], f32[n, d]))]
pub struct NormBackward;

impl Grow for NormBackward {
    fn grow(&self, graph: &mut TileGraph, (x, gain, dy): (View, View, View), (dx, dgain): (View, View)) -> Result<()> {
        let vertex = Backward::vertex().x(x.rows()).gain(gain.whole()).dy(dy.rows());
        graph.spread(vertex.dx(dx.rows()).dgain(dgain.rows()));
        Ok(())
    }
}

#[vertex]
struct Stencil<'a> {
    above: Input<'a, [f32]>,
    row: Input<'a, [f32]>,
    below: Input<'a, [f32]>,
    next: Output<'a, [f32]>,
}

impl Vertex for Stencil<'_> {
    fn compute(&mut self) -> bool {
        loops::stencil(&self.above, &self.row, &self.below, &mut self.next);
        true
    }
}

/// The inside of a plate after one step, with a vertex placed by hand for each row.
#[custom_op(signature = (plate: f32[h, w]) -> f32[h - 2, w - 2])]
pub struct Diffuse;

impl Grow for Diffuse {
    fn grow(&self, graph: &mut TileGraph, plate: View, next: View) -> Result<()> {
        let (set, inside) = (graph.add_compute_set("step"), |row: usize| plate.index(row).slice(1..=next.shape()[1]));
        for row in 0..next.shape()[0] {
            let vertex = Stencil::vertex().on_tile(row % graph.tiles()).next(next.index(row));
            graph.add_vertex(set, vertex.above(inside(row)).row(plate.index(row + 1)).below(inside(row + 2)));
        }
        graph.execute(set);
        Ok(())
    }
}

graph! {
    pub fn ramp_as_vertex(x: f32[n, d]) -> f32[n, d] {
        grown_ramp(x)
    }

    pub fn ramp_computed(x: f32[n, d]) -> f32[n, d] {
        computed_ramp(x)
    }

    pub fn ramp_built_in(x: f32[n, d]) -> f32[n, d] {
        relu(x * 1.5 + 0.25)
    }

    pub fn forward(x: f32[n, d], gain: f32[d]) -> f32[n, d] {
        norm(x, gain)
    }

    pub fn backward(x: f32[n, d], gain: f32[d], dy: f32[n, d]) -> (f32[n, d], f32[n, d]) {
        norm_backward(x, gain, dy)
    }

    pub fn step(plate: f32[h, w]) -> f32[_, _] {
        diffuse(plate)
    }
}
