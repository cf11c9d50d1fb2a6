//! Convolution and its gradients on `[batch, channels, spatial…]`, as a matrix product with each unfolded image.
//!
//! These take any type of number and any number of axes.

use super::runs::Plane;
use super::{ConvSpec, Fold, Unfold};
use crate::matmul::{MatMul, MatMulSpec};
use crate::number::{Number, Sum, sum_type, with_number};
use crate::scratch::{elements, elements_mut, room, take};
use crate::{Isa, ThreadPool};

/// The sizes of one image's product: `[groups, filters, depth]` times `[groups, depth, positions]`.
#[derive(Clone, Debug)]
struct Image {
    spec: ConvSpec,
    plane: Plane,
    filters: usize,
    depth: usize,
    positions: usize,
}

impl Image {
    fn new(spec: &ConvSpec) -> Self {
        let plane = Plane::new(&spec.window, &spec.spatial);
        let (filters, depth) = (spec.filters / spec.groups, spec.channels / spec.groups * plane.taps());
        Self { spec: spec.clone(), filters, depth, positions: plane.positions(), plane }
    }

    fn product(&self, rows: usize, depth: usize, columns: usize) -> MatMulSpec {
        MatMulSpec::contiguous(
            self.spec.data_type,
            &[self.spec.groups, rows, depth],
            &[self.spec.groups, depth, columns],
        )
    }

    fn input_bytes(&self) -> usize {
        self.spec.channels * self.plane.elements() * self.spec.data_type.size()
    }

    fn output_bytes(&self) -> usize {
        self.spec.filters * self.positions * self.spec.data_type.size()
    }

    fn unfolded_elements(&self) -> usize {
        self.spec.groups * self.depth * self.positions
    }
}

/// Part number `index` of those that are `size` long.
fn part(bytes: &[u8], index: usize, size: usize) -> &[u8] {
    &bytes[index * size..][..size]
}

/// Unfolds images, unless they are their own unfolding.
#[derive(Clone, Debug)]
struct Columns {
    unfold: Option<Unfold>,
    bytes: usize,
    element_size: usize,
}

impl Columns {
    fn new(image: &Image) -> Self {
        let (spec, element_size) = (&image.spec, image.spec.data_type.size());
        let unfold = (!image.plane.is_pointwise()).then(|| Unfold::new(spec.data_type, &spec.spatial, &spec.window));
        Self {
            bytes: if unfold.is_some() { image.unfolded_elements() * element_size } else { 0 },
            unfold,
            element_size,
        }
    }

    fn of<'a>(&self, pool: &ThreadPool, image: &'a [u8], scratch: &'a mut [u8]) -> &'a [u8] {
        let Some(unfold) = &self.unfold else { return image };
        unfold.run(pool, image, &[0; 8][..self.element_size], scratch);
        scratch
    }
}

/// A convolution: an input and weights to an output.
#[derive(Clone, Debug)]
pub struct Conv {
    image: Image,
    columns: Columns,
    product: MatMul,
}

impl Conv {
    /// Plans a convolution for a pool of `threads` threads.
    pub fn new(spec: &ConvSpec, isa: Isa, threads: usize) -> Self {
        let image = Image::new(spec);
        let product = MatMul::new(&image.product(image.filters, image.depth, image.positions), isa, threads);
        Self { columns: Columns::new(&image), image, product }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        room::<u8>(self.columns.bytes) + self.product.scratch_bytes()
    }

    /// Computes the output.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], weights: &[u8], output: &mut [u8], mut scratch: &mut [u8]) {
        let unfolded = take(&mut scratch, self.columns.bytes);
        for (index, output) in output.chunks_exact_mut(self.image.output_bytes().max(1)).enumerate() {
            let columns = self.columns.of(pool, part(input, index, self.image.input_bytes()), unfolded);
            self.product.run(pool, weights, columns, output, scratch);
        }
    }
}

/// The transpose of a convolution: the gradient of its output, and its weights, to the gradient of its input.
#[derive(Clone, Debug)]
pub struct ConvTranspose {
    image: Image,
    product: MatMul,
    fold: Fold,
}

impl ConvTranspose {
    /// Plans the transpose of the convolution that `spec` describes.
    pub fn new(spec: &ConvSpec, isa: Isa, threads: usize) -> Self {
        let (image, sums) = (Image::new(spec), sum_type(spec.data_type));
        let left = image.product(image.filters, image.depth, 0).left.transposed();
        let product = MatMulSpec { left, result: sums, ..image.product(image.depth, image.filters, image.positions) };
        let fold = Fold::from_type(sums, spec.data_type, image.plane.clone(), threads);
        Self { image, product: MatMul::new(&product, isa, threads), fold }
    }

    fn unfolded_bytes(&self) -> usize {
        self.image.unfolded_elements() * sum_type(self.image.spec.data_type).size()
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        room::<u8>(self.unfolded_bytes()) + self.product.scratch_bytes().max(self.fold.scratch_bytes())
    }

    /// Computes `input`, which has the shape of the convolution's input.
    pub fn run(&self, pool: &ThreadPool, output: &[u8], weights: &[u8], input: &mut [u8], mut scratch: &mut [u8]) {
        let unfolded = take(&mut scratch, self.unfolded_bytes());
        for (index, input) in input.chunks_exact_mut(self.image.input_bytes().max(1)).enumerate() {
            self.product.run(pool, weights, part(output, index, self.image.output_bytes()), unfolded, scratch);
            self.fold.run(pool, unfolded, input, scratch);
        }
    }
}

/// The gradient of a convolution's weights, from its input and the gradient of its output.
#[derive(Clone, Debug)]
pub struct ConvWeights {
    image: Image,
    columns: Columns,
    product: MatMul,
}

impl ConvWeights {
    /// Plans the gradient of the weights of the convolution that `spec` describes.
    pub fn new(spec: &ConvSpec, isa: Isa, threads: usize) -> Self {
        let image = Image::new(spec);
        let right = image.product(0, image.depth, image.positions).right.transposed();
        let product = MatMulSpec {
            right,
            result: sum_type(spec.data_type),
            ..image.product(image.filters, image.positions, image.depth)
        };
        Self { columns: Columns::new(&image), image, product: MatMul::new(&product, isa, threads) }
    }

    fn sums_bytes(&self) -> usize {
        self.image.spec.filters * self.image.depth * sum_type(self.image.spec.data_type).size()
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        room::<u8>(self.columns.bytes) + 2 * room::<u8>(self.sums_bytes()) + self.product.scratch_bytes()
    }

    /// Computes `weights`, which has the shape of the convolution's weights.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], output: &[u8], weights: &mut [u8], mut scratch: &mut [u8]) {
        let (image, data_type) = (&self.image, self.image.spec.data_type);
        let [unfolded, terms, sums] =
            [self.columns.bytes, self.sums_bytes(), self.sums_bytes()].map(|bytes| take::<u8>(&mut scratch, bytes));
        sums.fill(0);
        for index in 0..image.spec.batch {
            let columns = self.columns.of(pool, part(input, index, image.input_bytes()), unfolded);
            self.product.run(pool, part(output, index, image.output_bytes()), columns, terms, scratch);
            with_number!(data_type, wrapping T => {
                let pairs = elements_mut::<<T as Number>::Sum>(sums).iter_mut().zip(elements(terms));
                pairs.for_each(|(sum, &term)| *sum = sum.plus(term));
            });
        }
        with_number!(data_type, wrapping T => super::planes::narrow::<T>(elements(sums), weights));
    }
}
