//! Ops that read images between their pixels.

use popart_kernels::interpolation::{Outside, Table};

use super::prelude::*;
use super::windows::{AutoPad, Geometry, biased};
use crate::ops::points::sampled;
use crate::ops::resampling::resampled;

operators! {
    Upsample 1 (x) [height_scale: f64, width_scale: f64, mode: Interpolation = Interpolation::Nearest] => {
        legacy_resize(x, &[1.0, 1.0, height_scale, width_scale], mode)?
    };
    Upsample 7 (x) [scales: Vec<f64>, mode: Interpolation = Interpolation::Nearest] => legacy_resize(x, &scales, mode)?;
    Upsample 9 (x, scales: Vec<f64>) [mode: Interpolation = Interpolation::Nearest] => legacy_resize(x, &scales, mode)?;
    Resize 10 (x, scales: Vec<f64>) [mode: Interpolation = Interpolation::Nearest] => legacy_resize(x, &scales, mode)?;
    Resize 11 (x, roi: Option<Vec<f64>>, scales: Option<Vec<f64>>, sizes: Option<Vec<usize>>) [
        mode: Interpolation = Interpolation::Nearest, nearest_mode: Nearest = Nearest::PreferFloor,
        coordinate_transformation_mode: Coordinates = Coordinates::HalfPixel, axes: Option<Vec<i64>>,
        cubic_coeff_a: f64 = -0.75, exclude_outside: bool = false, antialias: bool = false,
        extrapolation_value: f64 = 0.0, keep_aspect_ratio_policy: Aspect = Aspect::Stretch,
    ] => {
        let axes = distinct_axes(x, axes.as_deref())?;
        let mut lines = match (scales.filter(|it| !it.is_empty()), sizes.filter(|it| !it.is_empty())) {
            (Some(scales), None) => by_scales(x, &axes, &scales)?,
            (None, Some(sizes)) => by_sizes(x, &axes, &sizes, keep_aspect_ratio_policy)?,
            _ => bail!("it needs either scales or sizes"),
        };
        if coordinate_transformation_mode == Coordinates::Crop {
            let Some(roi) = roi.filter(|roi| roi.len() == 2 * axes.len()) else { bail!("`roi` needs two numbers for each axis") };
            lines.iter_mut().enumerate().for_each(|(at, line)| line.region = [roi[at], roi[at + axes.len()]]);
        }
        let filter = Filter { mode, cubic: cubic_coeff_a, stretch: 1.0, excludes_outside: exclude_outside };
        let coordinates = coordinate_transformation_mode;
        Resizing { filter, coordinates, nearest: Some(nearest_mode), antialias, outside: extrapolation_value }.apply(x, &lines)?
    };

    GridSample 16 (x, grid) [mode: String = "linear".into(), padding_mode: String = "zeros".into(), align_corners: bool = false] => {
        in_floats(x, |x| GridSample::new().mode(mode).padding_mode(padding_mode).align_corners(align_corners).apply((x, grid)))
    };
    AffineGrid 20 (theta, size: Vec<usize>) [align_corners: bool = false] => {
        ensure!(size.len() > 2 && size[0] == theta.dim(0), "the size {size:?} doesn't fit {}", theta.info());
        AffineGrid::new(&size[2..]).align_corners(align_corners).apply(theta)
    };
    DeformConv 19 (x, w, offsets, bias: Option<Tensor>, mask: Option<Tensor>) [
        dilations: Option<Vec<u32>>, kernel_shape: Option<Vec<u32>>, pads: Option<Vec<u32>>, strides: Option<Vec<u32>>,
        group: usize = 1, offset_group: usize = 1,
    ] => {
        let geometry = Geometry { auto_pad: AutoPad::NotSet, dilations, kernel_shape, pads, strides }.with_filters(w)?;
        let (columns, positions) = deformed(widened(x), &geometry, widened(offsets), mask.map(widened), offset_group)?;
        let ([batch, channels, points, taps], filters) = (lengths("X", columns)?, w.dim(0));
        let fits = filters.checked_rem(group) == Some(0) && w.dim(1).checked_mul(group) == Some(channels);
        ensure!(fits, "weights of {} don't fit {} in {group} groups", w.info(), x.info());
        let depth = channels / group * taps;
        let rows = permuted(reshape_axes(columns, 1, 1, &[group, channels / group]), &[0, 1, 3, 4, 2]);
        let w = permuted(reshaped(widened(w), &[group, filters / group, channels / group, taps]), &[0, 3, 2, 1]);
        let y = swapped(matmul(reshape_axes(rows, 3, 2, &[depth]), reshape_axes(w, 1, 2, &[depth])), 2, 3);
        converted(biased(reshaped(y, &[&[batch, filters], &positions[..]].concat()), bias.map(widened))?, x.data_type())
    };
}

choices!(Nearest: PreferFloor = "round_prefer_floor", PreferCeil = "round_prefer_ceil", Floor = "floor", Ceil = "ceil");
choices!(Aspect: Stretch = "stretch", NotLarger = "not_larger", NotSmaller = "not_smaller");
choices!(Coordinates:
    HalfPixel = "half_pixel", Symmetric = "half_pixel_symmetric", Pytorch = "pytorch_half_pixel",
    AlignCorners = "align_corners", Asymmetric = "asymmetric", Shifted = "tf_half_pixel_for_nn",
    Crop = "tf_crop_and_resize",
);

/// What a length or a place was meant to be. A scale is only an `f32`, so ten times 0.7 falls just short of seven.
fn to_scale_precision(value: f64) -> f64 {
    if value < 1e6 { f64::from(value as f32) } else { value }
}

impl Nearest {
    fn of(self, place: f64) -> f64 {
        let place = to_scale_precision(place);
        match self {
            Self::PreferFloor => (place - 0.5).ceil(),
            Self::PreferCeil => (place + 0.5).floor(),
            Self::Floor => place.floor(),
            Self::Ceil => place.ceil(),
        }
    }
}

/// An axis that is resized.
struct Stretch {
    axis: usize,
    from: usize,
    to: usize,
    scale: f64,
    /// The part of it that is read, from 0 to 1.
    region: [f64; 2],
}

impl Stretch {
    fn new(x: Tensor, axis: usize, scale: f64, length: impl FnOnce(f64) -> f64) -> Self {
        let from = x.dims()[axis];
        Self { axis, from, to: length(from as f64 * scale) as usize, scale, region: [0.0, 1.0] }
    }

    /// Where an element of the result comes from.
    fn source(&self, at: f64, coordinates: Coordinates) -> f64 {
        let (from, to, [start, end]) = (self.from as f64, self.to as f64, self.region);
        let centred = (at + 0.5) / self.scale - 0.5;
        match coordinates {
            Coordinates::Pytorch | Coordinates::AlignCorners if self.to == 1 => 0.0,
            Coordinates::HalfPixel | Coordinates::Pytorch => centred,
            Coordinates::Symmetric => from / 2.0 * (1.0 - to / (from * self.scale)) + centred,
            Coordinates::AlignCorners => at * (from - 1.0) / (to - 1.0),
            Coordinates::Asymmetric => at / self.scale,
            Coordinates::Shifted => (at + 0.5) / self.scale,
            Coordinates::Crop if self.to == 1 => (start + end) / 2.0 * (from - 1.0),
            Coordinates::Crop => start * (from - 1.0) + at * (end - start) * (from - 1.0) / (to - 1.0),
        }
    }
}

fn by_scales(x: Tensor, axes: &[usize], scales: &[f64]) -> Result<Vec<Stretch>> {
    let is_sound = scales.len() == axes.len() && scales.iter().all(|scale| *scale > 0.0);
    ensure!(is_sound, "the scales {scales:?} must be {} positive numbers", axes.len());
    Ok(axes.iter().zip(scales).map(|(&axis, &scale)| Stretch::new(x, axis, scale, to_scale_precision)).collect())
}

fn by_sizes(x: Tensor, axes: &[usize], sizes: &[usize], aspect: Aspect) -> Result<Vec<Stretch>> {
    ensure!(sizes.len() == axes.len(), "the sizes {sizes:?} must be {} numbers", axes.len());
    let scales = axes.iter().zip(sizes).map(|(&axis, &size)| size as f64 / x.dims()[axis].max(1) as f64);
    let common = match aspect {
        Aspect::Stretch => None,
        Aspect::NotLarger => scales.clone().reduce(f64::min),
        Aspect::NotSmaller => scales.clone().reduce(f64::max),
    };
    Ok(axes.iter().zip(scales).map(|(&axis, own)| Stretch::new(x, axis, common.unwrap_or(own), f64::round)).collect())
}

struct Resizing {
    filter: Filter,
    coordinates: Coordinates,
    /// Without one, shrinking rounds up and growing rounds down.
    nearest: Option<Nearest>,
    antialias: bool,
    /// What a crop finds beyond the image.
    outside: f64,
}

impl Resizing {
    fn apply(&self, x: Tensor, lines: &[Stretch]) -> Result<Tensor> {
        // PyTorch and onnxruntime copy an image whose shape stays, though a scale near 1 would shift its pixels.
        if lines.iter().all(|line| line.from == line.to && line.region == [0.0, 1.0]) {
            return Ok(x);
        }
        if let Some(op) = self.as_op(x, lines) {
            return Ok(op.apply(x));
        }
        let changed = || lines.iter().filter(|line| line.scale != 1.0 || line.region != [0.0, 1.0]);
        let tables = changed().map(|line| self.table(line)).collect::<Result<_>>()?;
        let resize = |x| resampled(x, tables);
        let y = match self.filter.mode {
            Interpolation::Nearest => resize(x),
            _ if x.data_type().is_integer() => {
                let floats = if x.data_type().size() == 1 { DataType::F32 } else { DataType::F64 };
                converted(round(resize(converted(x, floats))), x.data_type())
            }
            _ => in_floats(x, resize),
        };
        Ok(changed().filter(|_| self.coordinates == Coordinates::Crop).fold(y, |y, line| {
            let is_inside =
                |at: usize| (0.0..=line.from as f64 - 1.0).contains(&line.source(at as f64, self.coordinates));
            let info = TensorInfo::new(DataType::Bool, [&[line.to], &vec![1; y.rank() - line.axis - 1][..]].concat());
            select(constant_from_fn(info, |at| is_inside(at).into()), y, scalar(y.data_type(), self.outside))
        }))
    }

    /// The `resize` that does the same, if there is one. An export keeps that op whole, and so keeps its sizes open.
    fn as_op(&self, x: Tensor, lines: &[Stretch]) -> Option<Resize> {
        let Filter { mode, cubic, excludes_outside, .. } = self.filter;
        let is_single = |line: &Stretch| line.to == 1 && line.from > 1;
        let aligns_corners = match (mode, self.coordinates) {
            (Interpolation::Nearest, Coordinates::Asymmetric)
                if lines.iter().all(|it| self.nearest(it) == Nearest::Floor) =>
            {
                false
            }
            (Interpolation::Nearest, _) => return None,
            (_, Coordinates::HalfPixel) => false,
            (_, Coordinates::Pytorch) if !lines.iter().any(is_single) => false,
            (_, Coordinates::AlignCorners) => true,
            _ => return None,
        };
        let is_exact =
            |line: &Stretch| line.scale == line.to as f64 / line.from as f64 && (line.axis > 1 || line.scale == 1.0);
        let is_plain = x.data_type().is_float() && cubic == -0.75 && !excludes_outside && !self.antialias;
        let length = |axis| lines.iter().find(|line| line.axis == axis).map_or(x.dims()[axis], |line| line.to);
        let op = Resize::new(Vec::from_iter((2..x.rank()).map(length))).mode(mode.word()).align_corners(aligns_corners);
        (is_plain && lines.iter().all(is_exact)).then_some(op)
    }

    fn table(&self, line: &Stretch) -> Result<(usize, Table)> {
        let filter = Filter { stretch: if self.antialias { line.scale.recip().max(1.0) } else { 1.0 }, ..self.filter };
        let source = |at| {
            let place = line.source(at, self.coordinates);
            if filter.mode == Interpolation::Nearest { self.nearest(line).of(place) } else { place }
        };
        Ok((line.axis, filter.table([line.from, line.to], source)?))
    }

    fn nearest(&self, line: &Stretch) -> Nearest {
        self.nearest.unwrap_or(if line.scale < 1.0 { Nearest::Ceil } else { Nearest::Floor })
    }
}

/// Resizing as it was until opset 11.
fn legacy_resize(x: Tensor, scales: &[f64], mode: Interpolation) -> Result<Tensor> {
    let mut lines = by_scales(x, &resolve_axes(x, None), scales)?;
    lines.retain(|line| line.from != line.to);
    let filter = Filter { mode, cubic: -0.75, stretch: 1.0, excludes_outside: false };
    Resizing { filter, coordinates: Coordinates::Asymmetric, nearest: None, antialias: false, outside: 0.0 }
        .apply(x, &lines)
}

/// What each displaced tap of a window reads, as `[batch, channels, positions, taps]`, and the positions along each axis.
fn deformed(
    x: Tensor,
    geometry: &Geometry,
    offsets: Tensor,
    mask: Option<Tensor>,
    groups: usize,
) -> Result<(Tensor, Dims)> {
    let (window, shape) = (geometry.over(x)?, x.dims());
    let (batch, spatial, axes) = (shape[0], &shape[2..], window.len());
    ensure!(axes <= 4 && shape[1].checked_rem(groups) == Some(0), "{} can't have {groups} groups of offsets", x.info());
    let counts: Dims = window.iter().zip(spatial).map(|(axis, &length)| axis.positions(length)).collect();
    let sizes: Dims = window.iter().map(|axis| axis.size).collect();
    let taps: usize = sizes.iter().product();
    expect_shape("offset", Some(offsets), &[&[batch, groups.saturating_mul(taps * axes)], &counts[..]].concat())?;
    expect_shape("mask", mask, &[&[batch, groups * taps], &counts[..]].concat())?;
    let points: usize = counts.iter().product();
    // The taps of a position are neighbours, so that with channels last they make a row of the product's operand.
    let by_position =
        |x| reshaped(swapped(reshaped(x, &[batch * groups, taps, points]), 1, 2), &[batch * groups, points * taps]);
    let offsets = reshaped(offsets, &[batch * groups, taps, axes, points]);
    let coordinate = |at: usize| {
        let along = |lengths: &[usize], step: usize, trailing: usize| {
            let info = x.info().with_shape([&[lengths.iter().product()], &vec![1; trailing][..]].concat());
            let inner: usize = lengths[at + 1..].iter().product();
            constant_from_fn(info, |index| (index / inner % lengths[at] * step) as f64)
        };
        let regular = along(&sizes, window[at].dilation, 2) - window[at].before + along(&counts, window[at].stride, 0);
        by_position(regular + sliced(offsets, 2, at, 1))
    };
    let images = reshape_axes(x, 0, 2, &[batch * groups, shape[1] / groups]);
    let values = sampled(images, &Vec::from_iter((0..axes).map(coordinate)), Interpolation::Linear, Outside::Zeros);
    let values = mask.map_or(values, |mask| values * reshape_axes(by_position(mask), 1, 0, &[1]));
    Ok((reshaped(values, &[batch, shape[1], points, taps]), counts))
}
