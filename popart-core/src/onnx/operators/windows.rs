//! Convolutions, pools and the other ops that slide a window over any number of axes.

use super::prelude::*;
use crate::ops::maxima::maxima_with_places;
use crate::primitives::{Window, WindowAxis};

operators! {
    Conv 1 (x, w, bias: Option<Tensor>)
    [auto_pad: AutoPad = AutoPad::NotSet, dilations: List, kernel_shape: List, pads: List, strides: List, group: usize = 1] => {
        convolved(x, w, bias, Geometry { auto_pad, dilations, kernel_shape, pads, strides }, group)?
    };
    ConvTranspose 1 (x, w, bias: Option<Tensor>) [
        auto_pad: AutoPad = AutoPad::NotSet, dilations: List, kernel_shape: List, pads: List, strides: List,
        group: usize = 1, output_padding: List, output_shape: List,
    ] => {
        let geometry = Geometry { auto_pad, dilations, kernel_shape, pads, strides }.with_filters(w)?;
        let (window, spatial) = geometry.transposed(x, &output_padding, output_shape)?;
        let fits = x.dim(1) == w.dim(0) && x.dim(1).checked_rem(group) == Some(0) && x.data_type() == w.data_type();
        ensure!(fits, "weights of {} don't fit {} in {group} groups", w.info(), x.info());
        biased(primitive(Primitive::ConvTranspose { window, groups: group, spatial }, &[x, w]), bias)?
    };

    MaxPool 1 (node: Node, x) [
        auto_pad: AutoPad = AutoPad::NotSet, dilations: List, kernel_shape: List, pads: List, strides: List,
        ceil_mode: bool = false, storage_order: bool = false,
    ] => {
        let window = Geometry { auto_pad, dilations, kernel_shape, pads, strides }.over(x)?;
        let window = placed_over(x, &window, ceil_mode && auto_pad == AutoPad::NotSet);
        match node.wants(1) {
            true => <[_; 2]>::from(maxima_with_places(x, window, storage_order)).to_vec(),
            false => vec![primitive(Primitive::Pool { window, reduction: Reduction::Max }, &[x])],
        }
    };
    AveragePool 1 (x) [
        auto_pad: AutoPad = AutoPad::NotSet, dilations: List, kernel_shape: List, pads: List, strides: List,
        ceil_mode: bool = false, count_include_pad: bool = false,
    ] => {
        let window = Geometry { auto_pad, dilations, kernel_shape, pads, strides }.over(x)?;
        window_means(x, &window, ceil_mode && auto_pad == AutoPad::NotSet, count_include_pad)
    };
    LpPool 1 (x) [auto_pad: AutoPad = AutoPad::NotSet, kernel_shape: List, pads: List, strides: List, p: f64 = 2.0] => {
        lp_pooled(x, Geometry { auto_pad, dilations: None, kernel_shape, pads, strides }.over(x)?, p)
    };
    LpPool 2 (x) [
        auto_pad: AutoPad = AutoPad::NotSet, dilations: List, kernel_shape: List, pads: List, strides: List,
        ceil_mode: bool = false, p: u32 = 2,
    ] => {
        let window = Geometry { auto_pad, dilations, kernel_shape, pads, strides }.over(x)?;
        lp_pooled(x, placed_over(x, &window, ceil_mode && auto_pad == AutoPad::NotSet), p.into())
    };
    MaxUnpool 9 (x, places, shape: Option<Vec<usize>>) [kernel_shape: List, pads: List, strides: List] => {
        ensure!(x.dims() == places.dims(), "the indices are {}, but the values {}", places.info(), x.info());
        let geometry = Geometry { auto_pad: AutoPad::NotSet, dilations: None, kernel_shape, pads, strides };
        let (window, least) = geometry.transposed(x, &None, None)?;
        let least = [&x.dims()[..2], &least].concat();
        let shape = shape.unwrap_or_else(|| least.clone());
        ensure!(shape.len() == x.rank(), "the shape {shape:?} doesn't fit {}", x.info());
        let places = if shape == least { places } else { recounted(places, &window, &least, &shape) };
        let [table, places, values] = [filled(&x.info().with_shape(&shape[..]), 0.0), places, x].map(flatten);
        reshaped(scatter_elements(table, places, values, 0, None), &shape)
    };
    Col2Im 18 (x, image: Vec<usize>, block: Vec<i64>) [dilations: List, pads: List, strides: List] => {
        let ([batch, rows, blocks], block) = (lengths("x", x)?, block.iter().map(|&size| u32::try_from(size).unwrap_or(0)));
        let geometry = Geometry { auto_pad: AutoPad::NotSet, dilations, kernel_shape: Some(block.collect()), pads, strides };
        let window = geometry.window(image.len())?;
        let taps = window.iter().map(|axis| axis.size).fold(1, usize::saturating_mul);
        let positions: Dims = window.iter().zip(&image).map(|(axis, &length)| axis.positions(length)).collect();
        let fits = rows % taps == 0 && blocks == positions.iter().copied().fold(1, usize::saturating_mul);
        ensure!(fits, "{} doesn't hold blocks of {taps} at {positions:?} positions", x.info());
        let columns = reshaped(x, &[&[batch, rows / taps, taps], &positions[..]].concat());
        let fold = |columns| primitive(Primitive::Fold { window, spatial: image.into() }, &[columns]);
        if x.data_type().is_number() { fold(columns) } else { in_floats(columns, fold) }
    };
}

choices!(AutoPad: NotSet = "NOTSET" | "", Valid = "VALID", SameUpper = "SAME_UPPER", SameLower = "SAME_LOWER");

/// The attributes that describe a window.
pub struct Geometry {
    pub auto_pad: AutoPad,
    pub dilations: List,
    pub kernel_shape: List,
    pub pads: List,
    pub strides: List,
}

impl Geometry {
    /// Takes the window's size from a convolution's weights.
    pub fn with_filters(self, weights: Tensor) -> Result<Self> {
        let taps: Vec<_> =
            at_least_rank(weights, 3)?[2..].iter().map(|&size| u32::try_from(size).unwrap_or(0)).collect();
        let given = self.kernel_shape.as_ref().unwrap_or(&taps);
        ensure!(*given == taps, "`kernel_shape` is {given:?}, but the weights are {}", weights.info());
        Ok(Self { kernel_shape: Some(taps), ..self })
    }

    /// The window with the padding that is spelled out.
    fn window(&self, axes: usize) -> Result<Window> {
        ensure!(self.kernel_shape.is_some() && axes > 0, "a window needs `kernel_shape` and spatial axes");
        let (sizes, pads) =
            (per_axis("kernel_shape", &self.kernel_shape, axes, 1)?, per_axis("pads", &self.pads, 2 * axes, 0)?);
        let (strides, dilations) =
            (per_axis("strides", &self.strides, axes, 1)?, per_axis("dilations", &self.dilations, axes, 1)?);
        let is_unpadded = pads.iter().all(|pad| *pad == 0);
        ensure!(is_unpadded || self.auto_pad != AutoPad::Valid, "`pads` is {pads:?}, but `auto_pad` is VALID");
        let axis = |at: usize| WindowAxis {
            size: sizes[at],
            stride: strides[at],
            dilation: dilations[at],
            before: pads[at] as isize,
            after: pads[at + axes] as isize,
        };
        Ok((0..axes).map(axis).collect())
    }

    /// The window over `x` of `[batch, channels, spatial…]`.
    pub fn over(&self, x: Tensor) -> Result<Window> {
        let spatial = &at_least_rank(x, 3)?[2..];
        let mut window = self.window(spatial.len())?;
        if self.is_same() {
            for (axis, &length) in window.iter_mut().zip(spatial) {
                let given = [axis.before, axis.after];
                self.share(axis, (reach(axis, length.div_ceil(axis.stride))? - length as isize).max(0));
                ensure!([[0; 2], [axis.before, axis.after]].contains(&given), "`pads` and `auto_pad` disagree");
            }
        }
        Ok(window)
    }

    /// The window and the spatial size that a convolution would turn into that of `x`.
    fn transposed(&self, x: Tensor, more: &List, shape: List) -> Result<(Window, Dims)> {
        let counts = &at_least_rank(x, 3)?[2..];
        let (mut window, mut spatial) = (self.window(counts.len())?, Dims::new());
        let more = per_axis("output_padding", more, counts.len(), 0)?;
        // Some exporters put the batch and the channels first.
        let shape = shape
            .filter(|shape| !shape.is_empty())
            .map(|shape| shape[shape.len().saturating_sub(counts.len())..].to_vec());
        let wanted = per_axis("output_shape", &shape, counts.len(), 0)?;
        for (at, axis) in window.iter_mut().enumerate() {
            let full = reach(axis, counts[at])? + more[at] as isize;
            if shape.is_some() || self.is_same() {
                let length = if shape.is_some() { wanted[at] } else { counts[at] * axis.stride } as isize;
                self.share(axis, (full - length).max(0));
                axis.after += (full - length).min(0);
            }
            spatial.push(natural((full - axis.before - axis.after) as i64)?);
            axis.after -= more[at] as isize;
        }
        Ok((window, spatial))
    }

    fn is_same(&self) -> bool {
        matches!(self.auto_pad, AutoPad::SameUpper | AutoPad::SameLower)
    }

    fn share(&self, axis: &mut WindowAxis, padding: isize) {
        axis.before = if self.auto_pad == AutoPad::SameUpper { padding / 2 } else { padding - padding / 2 };
        axis.after = padding - axis.before;
    }
}

/// An attribute's numbers, of which `least` is also the default.
fn per_axis(name: &str, list: &List, count: usize, least: u32) -> Result<Vec<usize>> {
    let list = list.clone().filter(|list| !list.is_empty()).unwrap_or_else(|| vec![least; count]);
    let is_sound = list.len() == count && list.iter().all(|number| (least..1 << 31).contains(number));
    ensure!(is_sound, "`{name}` is {list:?}, but must be {count} numbers from {least} to 2³¹");
    Ok(list.into_iter().map(|number| number as usize).collect())
}

/// The length that `count` windows cover.
fn reach(axis: &WindowAxis, count: usize) -> Result<isize> {
    let length = (count as i128 - 1) * axis.stride as i128 + (axis.size as i128 - 1) * axis.dilation as i128 + 1;
    ensure!(length < 1 << 60, "{count} windows reach too far");
    Ok(length as isize)
}

pub fn convolved(x: Tensor, w: Tensor, bias: Option<Tensor>, geometry: Geometry, groups: usize) -> Result<Tensor> {
    let window = geometry.with_filters(w)?.over(x)?;
    let each = |field: fn(&WindowAxis) -> usize| window.iter().map(field).collect::<Vec<_>>();
    let (stride, dilation) = (each(|axis| axis.stride), each(|axis| axis.dilation));
    let padding: Vec<_> = window.iter().flat_map(|axis| [axis.before as usize, axis.after as usize]).collect();
    Ok(match window.len() {
        1 => Conv1d::new().stride(stride).padding(padding).dilation(dilation).groups(groups).apply((x, w, bias)),
        2 => Conv2d::new().stride(stride).padding(padding).dilation(dilation).groups(groups).apply((x, w, bias)),
        _ => biased(primitive(Primitive::Conv { window, groups }, &[x, w]), bias)?,
    })
}

pub fn biased(y: Tensor, bias: Option<Tensor>) -> Result<Tensor> {
    bias.map_or(Ok(y), |bias| Ok(y + along(bias, y, 1)?))
}

fn lp_pooled(x: Tensor, window: Window, p: f64) -> Tensor {
    let pool = Primitive::Pool { window, reduction: Reduction::Sum };
    in_full_precision(x, |x| power(primitive(pool, &[power(abs(x), p)]), p.recip()))
}

/// The places of maxima, counted in `shape`.
///
/// That is how a pool counts them. But ONNX also used to count them in the `least` shape that the windows cover, which is
/// what is meant if only that puts each in its own window.
fn recounted(places: Tensor, window: &Window, least: &[usize], shape: &[usize]) -> Tensor {
    let coordinate = |shape: &[usize], axis: usize| places / shape[axis + 1..].iter().product::<usize>() % shape[axis];
    let are_in_windows = |shape| {
        let is_inside = |(axis, window): (usize, &WindowAxis)| {
            let starts = iota(DataType::I64, places.dims()[axis], places.rank() - axis - 1) * window.stride;
            let tap = coordinate(shape, axis) + window.before - starts;
            greater_equal(tap, 0) & less(tap, window.size)
        };
        all((2..).zip(window).map(is_inside).fold(true.into(), bitwise_and))
    };
    let moved = (0..shape.len()).fold(zeros_like(places), |place, axis| place * shape[axis] + coordinate(least, axis));
    select(are_in_windows(least) & !are_in_windows(shape), moved, places)
}
