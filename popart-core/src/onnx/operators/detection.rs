//! Ops on regions of images, for detecting objects.

use super::prelude::*;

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
        coordinates(op.kept(boxes, scores, overlap.unwrap_or(0.into()), least), &shape)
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
        let ([batch, channels, height, width], [count]) = (lengths("X", x)?, lengths("batch_indices", images)?);
        expect_shape("rois", Some(regions), &[count, 4])?;
        let regions = widened(regions) * self.scale - if self.shift == Shift::Both { 0.5 } else { 0.0 };
        let (rows, columns) = (self.samples_along(regions, 0, height)?, self.samples_along(regions, 1, width)?);
        // The axes are the region, the bin's row, the sample's row, the bin's column and the sample's column.
        let [y, is_row, row_counts] = rows.map(|it| reshape_axes(it, 3, 0, &[1, 1]));
        let [x_at, is_column, column_counts] = columns.map(|it| reshape_axes(it, 1, 0, &[1, 1]));
        let is_taken = is_row & is_column;
        let shape = is_taken.dims();
        let flat = |it| reshaped(broadcasted(it, &shape), &[1, is_taken.info().elements(), 1]);
        let is_near = |at, length: usize| greater_equal(at, -1) & less_equal(at, length);
        let weights = converted(flat(is_near(y, height) & is_near(x_at, width)), y.data_type());
        let image = Taps { length: batch, taps: vec![(flat(reshaped(images, &[count, 1, 1, 1, 1])), weights)] };
        let taps =
            |at, length| Line { length, outside: Outside::Border, margin: 0.0 }.taps(flat(at), Interpolation::Linear);
        let pixels = reshaped(permuted(widened(x), &[0, 2, 3, 1]), &[1, batch * height * width, channels]);
        let corners = corners(pixels, [image, taps(y, height), taps(x_at, width)]).into_iter();
        let values = corners.reduce(if self.mode == Pooling::Mean { add } else { maximum }).expect("there is a corner");
        let (values, is_taken) = (reshape_axes(values, 0, 2, &shape), reshape_axes(is_taken, 5, 0, &[1]));
        let counts = reshape_axes(row_counts * column_counts, 5, 0, &[1]);
        let pooled = match self.mode {
            Pooling::Mean => summed(select(is_taken, values, 0), &[2, 4]) / maximum(counts, 1),
            Pooling::Max => {
                let largest = reduced(select(is_taken, values, f64::NEG_INFINITY), Reduction::Max, &[2, 4]);
                select(greater(counts, 0), largest, 0)
            }
        };
        Ok(converted(permuted(squeezed(pooled, &[2, 4]), &[0, 3, 1, 2]), x.data_type()))
    }

    /// As `[region, bin, sample]`: where each sample is, whether its region has that many, and how many that has.
    fn samples_along(&self, regions: Tensor, axis: usize, length: usize) -> Result<[Tensor; 3]> {
        let (bins, data_type) = (self.bins[axis], regions.data_type());
        let [start, end] = [1, 3].map(|column| reshape_axes(sliced(regions, 1, column - axis, 1), 2, 0, &[1]));
        let bin = if self.shift == Shift::Both { end - start } else { maximum(end - start, 1) } / bins;
        let counts = if self.samples > 0 { filled(&bin.info(), self.samples.into()) } else { relu(ceil(bin)) };
        let most = match self.samples {
            1.. => self.samples as usize,
            _ => reduced(counts, Reduction::Max, &[0]).value()?.to_f64s()?[0] as usize,
        };
        ensure!(self.samples > 0 || most <= 1000 * length.max(1), "a region is far larger than the image");
        let samples = iota(data_type, most.max(1), 0);
        let at = start + iota(data_type, bins, 1) * bin + (samples + 0.5) * bin / maximum(counts, 1);
        Ok([at, broadcasted(less(samples, counts), &at.dims()), counts])
    }
}

/// Each region is an image's number and two corners, which are rounded to whole pixels.
fn pool_regions(x: Tensor, regions: Tensor, bins: [usize; 2], scale: f64) -> Result<Tensor> {
    let ([_, _, _, _], [count, _]) = (lengths("X", x)?, lengths("rois", regions)?);
    expect_shape("rois", Some(regions), &[count, 5])?;
    let column = |at| reshaped(sliced(widened(regions), 1, at, 1), &[count, 1, 1, 1, 1]);
    // Each pass pools the last axis, and puts its bins before the other spatial axis.
    let pool = |x: Tensor, axis: usize| {
        let [start, end] = [2, 4].map(|at| column(at - axis) * scale).map(|at| trunc(at + sign(at) * 0.5));
        let (bin, data_type) = (maximum(end - start + 1, 1) / bins[axis], start.data_type());
        let (numbers, pixel) = (iota(data_type, bins[axis], 2), iota(data_type, x.dim(3), 0) - start);
        let is_inside = greater_equal(pixel, floor(numbers * bin)) & less(pixel, ceil((numbers + 1) * bin));
        squeezed(reduced(select(is_inside, reshape_axes(x, 2, 0, &[1]), f64::NEG_INFINITY), Reduction::Max, &[4]), &[4])
    };
    let pooled = pool(pool(take_axis(x, reshaped(converted(column(0), DataType::I64), &[count]), 0, false), 1), 0);
    Ok(select(equal(pooled, f64::NEG_INFINITY), 0, pooled))
}
