//! An op that grows tile code: each tile counts the values that it holds, and a built-in reduction adds the counts.

use popart::prelude::*;

/// Counts values from 0 to 1 in bins of equal width.
#[custom_op(domain = "com.example", version = 1, signature = (x: f32[n]) -> u32[self.bins])]
pub struct Histogram {
    bins: usize,
}

#[vertex(cycles = 8 + self.counts.len() + 6 * self.values.len())]
struct Count<'a> {
    values: Input<'a, [f32]>,
    counts: Output<'a, [u32]>,
}

impl Vertex for Count<'_> {
    fn compute(&mut self) -> bool {
        let bins = self.counts.len();
        self.counts.fill(0);
        for value in &self.values {
            self.counts[((value * bins as f32) as usize).min(bins - 1)] += 1;
        }
        true
    }
}

impl Grow for Histogram {
    fn grow(&self, graph: &mut TileGraph, x: View, counts: View) -> popart::Result<()> {
        let shares = graph.tile_mapping(&x);
        let partials = graph.add_variable("partials", TensorInfo::new(DataType::U32, [shares.len(), self.bins]));
        let set = graph.add_compute_set("count");
        for (index, (share, tile)) in shares.into_iter().enumerate() {
            graph.set_tile_mapping(&partials.index(index), tile);
            graph.add_vertex(set, Count::vertex().on_tile(tile).values(x.slice(share)).counts(partials.index(index)));
        }
        graph.execute(set);
        let [total] = graph.call_ops([&partials], |[partials]| [ops::Sum::new().axis(0).apply(partials)]);
        graph.copy(&total, &counts);
        Ok(())
    }
}

graph! {
    fn histogram_of_squares(x: f32[n]) -> u32[8] {
        histogram(x * x, 8)
    }
}

fn main() -> popart::Result<()> {
    let x = Array1::linspace(0.0f32, 1.0, 100_000);
    let mut expected = Array1::<u32>::zeros(8);
    x.for_each(|x| expected[((x * x * 8.0) as usize).min(7)] += 1);

    for device in [Device::cpu(), Device::ipu_model()] {
        let mut session = InferenceSession::new(histogram_of_squares::model(), &device)?;
        let counts: Array1<u32> = session.call(&x)?;
        assert_eq!(counts, expected);
        if device.is_ipu_model() {
            println!("{counts}\n\n{}", session.profile()?);
        }
    }
    Ok(())
}
