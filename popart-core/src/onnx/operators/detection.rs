//! Ops on regions of images, for detecting objects.

use super::prelude::*;
use crate::ops::regions::Regions;

operators! {
    RoiAlign 10 (x, regions, images) [
        mode: Pooling = Pooling::Mean, output_height: u16 = 1, output_width: u16 = 1, sampling_ratio: i16 = 0,
        spatial_scale: f64 = 1.0,
    ] => {
        let bins = [output_height, output_width].map(usize::from);
        RoiAlign { mode, bins, samples: sampling_ratio, scale: spatial_scale, shift: Shift::Output }.apply(x, regions, images)?
    };
    RoiAlign 16 (x, regions, images) [
        mode: Pooling = Pooling::Mean, output_height: u16 = 1, output_width: u16 = 1, sampling_ratio: i16 = 0,
        spatial_scale: f64 = 1.0, coordinate_transformation_mode: Shift = Shift::Both,
    ] => {
        let (bins, shift) = ([output_height, output_width].map(usize::from), coordinate_transformation_mode);
        RoiAlign { mode, bins, samples: sampling_ratio, scale: spatial_scale, shift }.apply(x, regions, images)?
    };
    MaxRoiPool 1 (x, regions) [pooled_shape: [u16; 2], spatial_scale: f64 = 1.0] => {
        pool_regions(x, regions, pooled_shape.map(usize::from), spatial_scale)?
    };
    NonMaxSuppression 10 (boxes, scores, most: Option<Vec<i64>>, overlap: Option<Setting>, least: Option<Setting>)
    [center_point_box: bool = false] => {
        let [overlap, least] = [overlap, least].map(|it| it.filter(|it| it.0.info().elements() > 0).map(|it| reshaped(it.0, &[])));
        let most = most.iter().flatten().next().map_or(0, |&most| most.max(0) as usize);
        let shape @ [batch, _, count] = lengths("scores", scores)?;
        expect_shape("boxes", Some(boxes), &[batch, count, 4])?;
        let op = Suppress { most, is_centred: center_point_box };
        swapped(coordinates(op.kept(boxes, scores, overlap.unwrap_or(0.into()), least), &shape), 0, 1)
    };
}

choices!(Pooling: Mean = "avg", Max = "max");
choices!(Shift: Both = "half_pixel", Output = "output_half_pixel");

struct RoiAlign {
    mode: Pooling,
    bins: [usize; 2],
    /// Along each axis of a bin. With none, there is about one for each pixel.
    samples: i16,
    scale: f64,
    shift: Shift,
}

impl RoiAlign {
    fn apply(&self, x: Tensor, regions: Tensor, images: Tensor) -> Result<Tensor> {
        let ([_, _, height, width], [count]) = (lengths("X", x)?, lengths("batch_indices", images)?);
        expect_shape("rois", Some(regions), &[count, 4])?;
        let corners = widened(regions) * self.scale - if self.shift == Shift::Both { 0.5 } else { 0.0 };
        let regions = Regions { images, samples: [self.samples(corners, 0, height), self.samples(corners, 1, width)] };
        Ok(if self.mode == Pooling::Mean { regions.means(x) } else { regions.maxima(x, true) })
    }

    fn samples(&self, corners: Tensor, axis: usize, length: usize) -> Tensor {
        let [start, end] = [1, 3].map(|column| sliced(corners, 1, column - axis, 1));
        let bin = if self.shift == Shift::Both { end - start } else { maximum(end - start, 1) } / self.bins[axis];
        let counts = match self.samples {
            1.. => filled(&bin.info(), self.samples.into()),
            _ => asserted(relu(ceil(bin)), !greater(bin, 1000 * length), "a region is far larger than the image"),
        };
        stacked([start + iota(bin.data_type(), self.bins[axis], 0) * bin, bin / maximum(counts, 1), counts])
    }
}

/// The samples of [`Regions`], from three tensors that broadcast to the first.
fn stacked(parts: [Tensor; 3]) -> Tensor {
    concatenate(&parts.map(|part| reshape_axes(broadcasted(part, &parts[0].dims()), 2, 0, &[1])), 2)
}

/// Each region is an image's number and two corners, which are rounded to whole pixels.
fn pool_regions(x: Tensor, regions: Tensor, bins: [usize; 2], scale: f64) -> Result<Tensor> {
    let ([_, _, _, _], [count, _]) = (lengths("X", x)?, lengths("rois", regions)?);
    expect_shape("rois", Some(regions), &[count, 5])?;
    let column = |at| sliced(widened(regions), 1, at, 1);
    let samples = [0, 1].map(|axis| {
        let [start, end] = [2, 4].map(|at| column(at - axis) * scale).map(|at| trunc(at + sign(at) * 0.5));
        let (bin, numbers) = (maximum(end - start + 1, 1) / bins[axis], iota(start.data_type(), bins[axis], 0));
        let [first, last] =
            [floor(numbers * bin), ceil((numbers + 1) * bin)].map(|at| clip(at + start, 0, x.dims()[2 + axis]));
        stacked([first, ones_like(first), last - first])
    });
    Ok(Regions { images: reshaped(converted(column(0), DataType::I64), &[count]), samples }.maxima(x, false))
}
