//! NCHW convolution and its gradients by im2col and GEMM, one image at a time.
//!
//! The method is from Chellapilla, Puri and Simard, "High Performance Convolutional Neural Networks for Document
//! Processing" (2006). The gradient of the input is a GEMM followed by col2im.

use super::geometry::Plane;
use super::nchw::{Fold, Unfold};
use super::spec::ConvSpec;
use crate::matmul::{MatMul, MatMulSpec};
use crate::number::{Number, Sum, narrow, sum_type, with_number};
use crate::scratch::{bytes_for, elements, elements_mut, take};
use crate::{DataType, Isa, ThreadPool};

/// The convolution of one image as a GEMM, `weights @ columns = output`. Each shape is `[groups, rows, columns]`.
#[derive(Clone, Debug)]
pub(crate) struct Im2col {
    data_type: DataType,
    pub weights: [usize; 3],
    pub columns: [usize; 3],
    pub output: [usize; 3],
    /// The size of one input image.
    input_bytes: usize,
    /// Makes `columns` from an image. A pointwise convolution needs none, as its input is that matrix already.
    pub unfold: Option<Unfold>,
}

impl Im2col {
    pub fn new(spec: &ConvSpec) -> Self {
        let &ConvSpec { data_type, groups, .. } = spec;
        let plane = Plane::new(&spec.window, &spec.spatial);
        let (filters, depth) = (spec.filters / groups, spec.channels / groups * plane.taps());
        Self {
            data_type,
            weights: [groups, filters, depth],
            columns: [groups, depth, plane.positions()],
            output: [groups, filters, plane.positions()],
            input_bytes: spec.channels * plane.elements() * data_type.size(),
            unfold: (!plane.is_pointwise()).then(|| Unfold::new(data_type, &spec.spatial, &spec.window)),
        }
    }

    /// The GEMM for the gradient of the weights, `output @ transpose(columns)`.
    pub fn weight_gradient(&self) -> MatMulSpec {
        MatMulSpec::contiguous(self.data_type, &self.output, &self.columns).with_right_transposed(self.columns[1])
    }

    /// The scratch space for one unfolded image.
    pub fn unfolded_bytes(&self) -> usize {
        if self.unfold.is_some() { bytes(self.columns, self.data_type) } else { 0 }
    }

    /// The columns of image number `index`, unfolded into `scratch` if need be.
    fn columns_of<'a>(&self, pool: &ThreadPool, input: &'a [u8], index: usize, scratch: &'a mut [u8]) -> &'a [u8] {
        let image = part(input, index, self.input_bytes);
        let Some(unfold) = &self.unfold else { return image };
        unfold.run(pool, image, &[0; 8][..self.data_type.size()], scratch);
        scratch
    }

    fn output_bytes(&self) -> usize {
        bytes(self.output, self.data_type)
    }
}

fn bytes(shape: [usize; 3], data_type: DataType) -> usize {
    shape.iter().product::<usize>() * data_type.size()
}

/// Part number `index` of those that are `size` long.
fn part(bytes: &[u8], index: usize, size: usize) -> &[u8] {
    &bytes[index * size..][..size]
}

/// A convolution: an input and weights to an output.
#[derive(Clone, Debug)]
pub struct Conv {
    image: Im2col,

    gemm: MatMul,
}

impl Conv {
    /// Plans a convolution for a pool of `threads` threads.
    pub fn new(spec: &ConvSpec, isa: Isa, threads: usize) -> Self {
        let image = Im2col::new(spec);
        let product = MatMulSpec::contiguous(spec.data_type, &image.weights, &image.columns);
        Self { image, gemm: MatMul::new(&product, isa, threads) }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        bytes_for::<u8>(self.image.unfolded_bytes()) + self.gemm.scratch_bytes()
    }

    /// Computes the output.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], weights: &[u8], output: &mut [u8], mut scratch: &mut [u8]) {
        let unfolded = take(&mut scratch, self.image.unfolded_bytes());
        for (index, output) in output.chunks_exact_mut(self.image.output_bytes().max(1)).enumerate() {
            let columns = self.image.columns_of(pool, input, index, unfolded);
            self.gemm.run(pool, weights, columns, output, scratch);
        }
    }
}

/// The transpose of a convolution: the gradient of its output, and its weights, to the gradient of its input.
#[derive(Clone, Debug)]
pub struct ConvTranspose {
    image: Im2col,
    gemm: MatMul,
    fold: Fold,
}

impl ConvTranspose {
    /// Plans the transpose of the convolution that `spec` describes.
    pub fn new(spec: &ConvSpec, isa: Isa, threads: usize) -> Self {
        let (image, sums) = (Im2col::new(spec), sum_type(spec.data_type));
        let product = MatMulSpec::contiguous(spec.data_type, &image.weights, &image.output).with_left_transposed();
        let fold = Fold::from_type(sums, spec.data_type, Plane::new(&spec.window, &spec.spatial), threads);
        Self { image, gemm: MatMul::new(&MatMulSpec { result: sums, ..product }, isa, threads), fold }
    }

    fn unfolded_bytes(&self) -> usize {
        bytes(self.image.columns, sum_type(self.image.data_type))
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        bytes_for::<u8>(self.unfolded_bytes()) + self.gemm.scratch_bytes().max(self.fold.scratch_bytes())
    }

    /// Computes `input`, which has the shape of the convolution's input.
    pub fn run(&self, pool: &ThreadPool, output: &[u8], weights: &[u8], input: &mut [u8], mut scratch: &mut [u8]) {
        let unfolded = take(&mut scratch, self.unfolded_bytes());
        for (index, input) in input.chunks_exact_mut(self.image.input_bytes.max(1)).enumerate() {
            self.gemm.run(pool, weights, part(output, index, self.image.output_bytes()), unfolded, scratch);
            self.fold.run(pool, unfolded, input, scratch);
        }
    }
}

/// The gradient of a convolution's weights, from its input and the gradient of its output.
#[derive(Clone, Debug)]
pub struct ConvWeights {
    batch: usize,
    image: Im2col,
    gemm: MatMul,
}

impl ConvWeights {
    /// Plans the gradient of the weights of the convolution that `spec` describes.
    pub fn new(spec: &ConvSpec, isa: Isa, threads: usize) -> Self {
        let image = Im2col::new(spec);
        let product = MatMulSpec { result: sum_type(spec.data_type), ..image.weight_gradient() };
        Self { batch: spec.batch, image, gemm: MatMul::new(&product, isa, threads) }
    }

    fn sums_bytes(&self) -> usize {
        bytes(self.image.weights, sum_type(self.image.data_type))
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        bytes_for::<u8>(self.image.unfolded_bytes())
            + 2 * bytes_for::<u8>(self.sums_bytes())
            + self.gemm.scratch_bytes()
    }

    /// Computes `weights`, which has the shape of the convolution's weights.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], output: &[u8], weights: &mut [u8], mut scratch: &mut [u8]) {
        let (image, data_type) = (&self.image, self.image.data_type);
        let [unfolded, terms, sums] =
            [image.unfolded_bytes(), self.sums_bytes(), self.sums_bytes()].map(|bytes| take::<u8>(&mut scratch, bytes));
        // The images' gradients are added in order, in the type of sums, and rounded once at the end.
        sums.fill(0);
        for index in 0..self.batch {
            let columns = image.columns_of(pool, input, index, unfolded);
            self.gemm.run(pool, part(output, index, image.output_bytes()), columns, terms, scratch);
            with_number!(data_type, wrapping T => {
                let pairs = elements_mut::<<T as Number>::Sum>(sums).iter_mut().zip(elements(terms));
                pairs.for_each(|(sum, &term)| *sum = sum.plus(term));
            });
        }
        with_number!(data_type, wrapping T => narrow::<T>(elements(sums), weights));
    }
}
