use popart::prelude::*;

#[vertex]
struct Forward<'a> {
    x: Input<'a, [f32]>,
    gain: Input<'a, [f32]>,
    y: Output<'a, [f32]>,
}
impl Vertex for Forward<'_> {
    fn compute(&mut self) -> bool {
        let rms = (self.x.iter().map(|x| x * x).sum::<f32>() / self.x.len() as f32 + 1e-5).sqrt();
        self.y.iter_mut().zip(self.x.iter().zip(&self.gain)).for_each(|(y, (x, gain))| *y = x / rms * gain);
        true
    }
}
#[custom_op(signature = (x: f32[..lead, d], gain: f32[d]) -> f32[..lead, d])]
pub struct Rms;
impl Grow for Rms {
    fn grow(&self, graph: &mut TileGraph, (x, gain): (View, View), y: View) -> popart::Result<()> {
        graph.spread(Forward::vertex().x(x.rows()).gain(gain.whole()).y(y.rows()));
        Ok(())
    }
}

#[vertex]
struct Backward<'a> {
    x: Input<'a, [f32]>,
    dy: Input<'a, [f32]>,
    dx: Output<'a, [f32]>,
}
impl Vertex for Backward<'_> {
    fn compute(&mut self) -> bool {
        let mean_by_x = |a: &[f32]| a.iter().zip(&self.x).map(|(a, x)| a * x).sum::<f32>() / a.len() as f32;
        let (square, along) = (mean_by_x(&self.x) + 1e-5, mean_by_x(&self.dy));
        let (scale, slope) = (square.sqrt().recip(), along / square);
        self.dx.iter_mut().zip(self.x.iter().zip(&self.dy)).for_each(|(dx, (x, dy))| *dx = (dy - x * slope) * scale);
        true
    }
}
#[custom_op(signature = (x: f32[..s], dy: f32[..s]) -> f32[..s])]
struct RmsBackward;
impl Grow for RmsBackward {
    fn grow(&self, graph: &mut TileGraph, (x, dy): (View, View), dx: View) -> popart::Result<()> {
        graph.spread(Backward::vertex().x(x.rows()).dy(dy.rows()).dx(dx.rows()));
        Ok(())
    }
}

impl Grad for Rms {
    fn grad(&self, (x, gain): (Tensor, Tensor), _y: Tensor, dy: Tensor) -> (Tensor, Tensor) {
        (rms_backward(x, dy * gain), dy * rms(x, ones_like(gain)))
    }
}
