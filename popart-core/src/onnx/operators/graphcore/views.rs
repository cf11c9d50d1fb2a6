//! Ops that make or rearrange elements, with attributes where the standard ones have inputs.

use crate::onnx::operators::prelude::*;
use crate::onnx::operators::views::{Blocks, depth_to_space, reshape_copying_zeros, slice_of};
use crate::primitives::SliceAxis;

operators! {
    // The device chooses every layout itself.
    TensorRemap 1 (x) [remap_type: u8 = 0] => x;
    Reshape 1 (x) [shape: Vec<i64>] => reshape_copying_zeros(x, shape)?;
    Slice 1 (node: Node, x) [starts: Vec<i64>, ends: Vec<i64>, axes: Option<Vec<i64>>] => {
        slice_of(node, x, &starts, &ends, axes.filter(|axes| !axes.is_empty()), None)?
    };
    Reverse 1 (x) [dimensions: Vec<i64>] => flipped(x, &distinct_axes(x, Some(&dimensions))?);
    Subsample 1 (x) [strides: Vec<u32>] => {
        ensure!(strides.len() <= x.rank() && !strides.contains(&0), "the strides {strides:?} don't suit {}", x.info());
        strided_slice(x, |axis, length| {
            let step = *strides.get(axis)? as usize;
            Some(SliceAxis { start: 0, length: length.div_ceil(step), step: step as isize })
        })
    };
    DepthToSpace 1 (x) [blocksize: u16, mode: Blocks = Blocks::DepthFirst] => depth_to_space(x, blocksize.into(), mode)?;

    // Zeros serve where no value is asked for, too.
    Init 1 () [shape: Vec<usize>, data_type: usize, tensor_type: u8 = 0, init_type: bool = true, batch_axis: i64 = -1] => {
        let Some(&data_type) = POPART_TYPES.get(data_type) else { bail!("unknown element type {data_type}") };
        filled(&TensorInfo::new(data_type, shape), 0.0)
    };
    Zeros 1 () [shape: Vec<usize>, dtype: Code = Code(DataType::F32)] => filled(&TensorInfo::new(dtype.0, shape), 0.0);
    ZerosLike 1 (x: Setting) => zeros_like(x.0);

    // `noOverlap` is a promise that lets PopART simplify the gradient.
    DynamicSlice 1 (x, starts) [axes: Vec<i64>, sizes: Vec<usize>, noOverlap: bool = false] => {
        window(x, starts, &axes, &sizes)?.iter().fold(x, |x, span| span.read(x))
    };
    DynamicUpdate 1 (x, starts, part) [axes: Vec<i64>, sizes: Vec<usize>, noOverlap: bool = false] => {
        changed(x, &window(x, starts, &axes, &sizes)?, &|old| reshaped(part, &old.dims()))
    };
    DynamicAdd 1 (x, starts, part) [axes: Vec<i64>, sizes: Vec<usize>, noOverlap: bool = false] => {
        changed(x, &window(x, starts, &axes, &sizes)?, &|old| old + reshaped(part, &old.dims()))
    };
    DynamicZero 1 (x, starts) [axes: Vec<i64>, sizes: Vec<usize>, noOverlap: bool = false] => {
        changed(x, &window(x, starts, &axes, &sizes)?, &|old| zeros_like(old))
    };
}

/// PopART's own numbering, which isn't ONNX's.
const POPART_TYPES: [DataType; 13] = {
    use DataType::*;
    [U8, I8, F8E4M3FNUZ, F8E5M2FNUZ, U16, I16, I32, I64, U32, U64, Bool, F32, F16]
};

/// A run of elements along one axis, whose start only the device knows.
struct Extent {
    axis: usize,
    start: Tensor,
    size: usize,
}

impl Extent {
    fn read(&self, x: Tensor) -> Tensor {
        primitive(Primitive::DynamicSlice { axis: self.axis, size: self.size }, &[x, self.start])
    }
}

fn window(x: Tensor, starts: Tensor, axes: &[i64], sizes: &[usize]) -> Result<Vec<Extent>> {
    let (axes, starts) = (distinct_axes(x, Some(axes))?, flatten(starts));
    let is_even = [starts.dim(0), sizes.len()] == [axes.len(); 2];
    ensure!(is_even, "the starts {}, axes {axes:?} and sizes {sizes:?} differ in number", starts.info());
    Ok((0..axes.len()).map(|at| Extent { axis: axes[at], start: sliced(starts, 0, at, 1), size: sizes[at] }).collect())
}

/// `x` with a function of what a window holds in its place.
fn changed(x: Tensor, window: &[Extent], change: &dyn Fn(Tensor) -> Tensor) -> Tensor {
    let Some((span, rest)) = window.split_first() else { return change(x) };
    primitive(Primitive::DynamicUpdate { axis: span.axis }, &[x, changed(span.read(x), rest, change), span.start])
}
