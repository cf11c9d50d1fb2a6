//! The models of images that are trained. The worker is given their weights.

use popart::prelude::*;

/// The width and the number of blocks of each stage.
const CONVNEXT_STAGES: [(usize, usize); 4] = [(40, 2), (80, 2), (160, 6), (320, 2)];
/// The width, the number of blocks and the first stride of each stage.
const MOBILE_STAGES: [(usize, usize, usize); 7] =
    [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)];

graph! {
    /// A window of odd size is padded by half of that, and one of even size strides by that.
    fn conv(x: f32[batch, _, _, _], filters: usize, size: usize, groups: usize) -> f32[batch, filters, _, _] {
        let (stride, padding) = if size % 2 == 1 { (1, size / 2) } else { (size, 0) };
        nn::conv2d(x, filters, size, stride = stride, padding = padding, groups = groups)
    }

    fn normed_conv(x: f32[batch, _, _, _], filters: usize, size: usize, stride: usize, groups: usize) -> f32[batch, filters, _, _] {
        let y = nn::conv2d(x, filters, size, stride = stride, padding = size / 2, groups = groups, bias = false);
        nn::batch_norm(y) as "norm"
    }

    pub fn convnet(x: f32[batch, 3, 32, 32], labels: i32[batch]) -> f32[] {
        let x = max_pool2d(relu(conv(x, 32, 3, 1) as "0"), 2);
        let x = max_pool2d(relu(conv(x, 64, 3, 1) as "1"), 2);
        let x = mean(relu(conv(x, 128, 3, 1) as "2"), axis = [2, 3]);
        cross_entropy(nn::linear(x, 10) as "head", labels)
    }

    fn channel_norm(x: f32[batch, channels, rows, columns]) -> f32[batch, channels, rows, columns] {
        transpose(nn::layer_norm(transpose(x, axes = [0, 2, 3, 1])), axes = [0, 3, 1, 2])
    }

    fn convnext_block(x: f32[batch, width, rows, columns]) -> f32[batch, width, rows, columns] {
        var gain: f32[width] = init::zeros();
        let y = nn::layer_norm(transpose(conv(x, width, 7, width) as "mix", axes = [0, 2, 3, 1])) as "norm";
        let y = nn::linear(gelu(nn::linear(y, 4 * width) as "up"), width) as "down";
        x + transpose(y * gain, axes = [0, 3, 1, 2])
    }

    pub fn convnext(images: f32[batch, 3, _, _], labels: i32[batch]) -> f32[] {
        let mut x = channel_norm(conv(images, 40, 4, 1) as "0.shrink") as "0.norm";
        for (stage, (width, blocks)) in CONVNEXT_STAGES.into_iter().enumerate() {
            if stage > 0 {
                x = conv(channel_norm(x) as "{stage}.norm", width, 2, 1) as "{stage}.shrink";
            }
            for block in 0..blocks {
                x = convnext_block(x) as "{stage}.{block}";
            }
        }
        cross_entropy(nn::linear(nn::layer_norm(mean(x, axis = [2, 3])) as "last", 10) as "head", labels)
    }

    fn inverted_residual(x: f32[batch, channels, _, _], growth: usize, width: usize, stride: usize) -> f32[batch, width, _, _] {
        let wide = growth * channels;
        let y = if growth > 1 { clip(normed_conv(x, wide, 1, 1, 1) as "up", 0, 6) } else { x };
        let y = clip(normed_conv(y, wide, 3, stride, wide) as "mix", 0, 6);
        let y = normed_conv(y, width, 1, 1, 1) as "down";
        if stride == 1 && width == channels { x + y } else { y }
    }

    pub fn mobile(images: f32[batch, 3, _, _], labels: i32[batch]) -> f32[] {
        let mut x = clip(normed_conv(images, 32, 3, 2, 1) as "stem", 0, 6);
        for (stage, (width, blocks, stride)) in MOBILE_STAGES.into_iter().enumerate() {
            for block in 0..blocks {
                let (growth, stride) = (if stage == 0 { 1 } else { 6 }, if block == 0 { stride } else { 1 });
                x = inverted_residual(x, growth, width, stride) as "{stage}.{block}";
            }
        }
        let features = clip(normed_conv(x, 1280, 1, 1, 1) as "last", 0, 6);
        cross_entropy(nn::linear(mean(features, axis = [2, 3]), 10) as "head", labels)
    }

    fn twice(x: f32[batch, _, _, _], width: usize) -> f32[batch, width, _, _] {
        let x = relu(normed_conv(x, width, 3, 1, 1) as "0");
        relu(normed_conv(x, width, 3, 1, 1) as "1")
    }

    fn way_out(skip: f32[batch, width, _, _], x: f32[batch, _, _, _]) -> f32[batch, width, _, _] {
        let grown = nn::conv_transpose2d(x, width, 2, stride = 2, bias = false) as "grow";
        twice(concat([skip, grown], axis = 1), width) as "out"
    }

    pub fn unet(images: f32[batch, 3, rows, columns], labels: i32[batch, rows, columns]) -> f32[] {
        let first = twice(images, 16) as "0.in";
        let second = twice(max_pool2d(first, 2), 32) as "1.in";
        let third = twice(max_pool2d(second, 2), 64) as "2.in";
        let x = twice(max_pool2d(third, 2), 128) as "3.in";
        let x = way_out(first, way_out(second, way_out(third, x) as "2") as "1") as "0";
        cross_entropy(nn::linear(transpose(x, axes = [0, 2, 3, 1]), 10) as "head", labels)
    }
}
