//! What a task computes: one operation on strided views, and the elementwise functions that are fused with it.

use popart_kernels::Layout;
use popart_kernels::attention::Zeroed;
use popart_kernels::conv::ConvSpec;
use popart_kernels::conv::nhwc::{Algorithm, PackFilters};
use popart_kernels::matmul::quantized::{BlockSpec, PackCodes, Sums};
use popart_kernels::matmul::{MatMulSpec, Operand, PackRight};
use popart_kernels::recurrence::RecurrenceSpec;
use smallvec::SmallVec;

use crate::primitives::{Function, Primitive, Real, Reduction};
use crate::types::{DataType, Dims, TensorInfo};

/// An operation, and what is fused with it.
///
/// The task reads the operation's operands, then the epilogue's, then the formula's. Its first write takes the result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Computation {
    /// The operation.
    pub operation: Operation,
    /// How each of the task's reads is seen.
    pub views: Vec<Strided>,
    /// The type and shape of the operation's result.
    pub result: TensorInfo,
    /// What is done to that result while it is in registers.
    pub epilogue: Epilogue,
    /// What is done to it after that, or what a map or a reduction works on.
    pub formula: Formula,
}

/// Some of a buffer's elements, in any order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strided {
    /// Their type.
    pub data_type: DataType,
    /// Where they lie.
    pub layout: Layout,
}

/// The main work of a task. Images in NHWC are `[batch, spatial…, channels]`, and `f32`s unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)] // Each variant describes its fields.
pub enum Operation {
    /// Nothing but the formula.
    Map,
    /// Reduces the formula's one output, which has this shape.
    Reduce { reduction: Reduction, shape: Dims, axes: Dims },
    /// Any other primitive. Its operands are contiguous, unless it only moves elements or multiplies matrices.
    Primitive(Primitive),
    /// A GEMM with `f32` sums. If the right operand has been `packed`, that is its view from before.
    MatMul { bf16_products: bool, packed: Option<Strided> },
    /// Flash attention.
    Attention(Attention),
    /// As the primitive, with packed weights.
    Recurrence(RecurrenceSpec),
    /// `(images, filters)`: a convolution in NHWC, by filters of `[taps…, channels / groups, filters]` or their packing.
    Conv { spec: ConvSpec, algorithm: Algorithm, bf16_products: bool },
    /// `(images, filters, left zero, right zeros, bias, scales, shifts, residual if any)`: a convolution of bytes in NHWC, by bytes of
    /// `[groups, taps…, channels / groups, filters / groups]`. If those have been `packed`, that is their view from before.
    /// For the depthwise kernel they are centred instead, as `f32`s of `[taps…, channels]`.
    /// The others are lists: three of `i32`, and two of `f32`.
    IntegerConv { spec: ConvSpec, sums: Sums, packed: Option<Strided> },
    /// `(left, codes, scales, zeros if any)`: a product by weights in blocks, whose three parts are packed.
    BlockMatMul(BlockSpec),
    /// Another operation on the windows of images in NHWC.
    Window(WindowOp, ConvSpec),
    /// A convolution of `(images, filters)` in NCHW, or the pooling of `(images)` by a reduction.
    Planar(Option<Reduction>, ConvSpec),
    /// Packs the right operand of a product. It `is_lossless` if the whole buffer can be restored from the result.
    PackMatrix { packing: Packing, is_lossless: bool },
    /// `(packing, indices)`: as the primitive `Gather` on a table of this shape, whose rows are a packed matrix's columns.
    GatherPacked { packing: Packing, table: TensorInfo, wrap: bool },
    /// Packs the filters of a convolution.
    PackFilters(PackFilters),
}

/// How a matrix is packed into panels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Packing {
    /// Floats, at their own width.
    Floats(PackRight),
    /// The codes of quantised weights. Where those share bytes, the view that is packed is the whole buffer.
    Codes(PackCodes),
}

impl Packing {
    /// The size of the result.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Floats(packing) => packing.bytes(),
            Self::Codes(packing) => packing.bytes(),
        }
    }

    /// Whether each column is one row of this many bytes in the buffer that is packed.
    pub fn has_rows_of(&self, bytes: usize) -> bool {
        match self {
            Self::Floats(packing) => packing.has_rows_of(bytes),
            Self::Codes(packing) => packing.has_rows_of(bytes),
        }
    }
}

impl Operation {
    /// Whether it is a GEMM or a convolution.
    pub fn is_product(&self) -> bool {
        matches!(
            self,
            Self::MatMul { .. }
                | Self::Conv { .. }
                | Self::Planar(None, _)
                | Self::IntegerConv { .. }
                | Self::BlockMatMul(_)
        )
    }
}

/// As the [`Primitive`] of the same name, in NHWC. Max pooling takes bytes too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum WindowOp {
    ConvWeights,
    Pool(Reduction),
    Unpool,
    Fold,
    /// Of a depthwise convolution, by filters of `[taps…, channels]`.
    ConvTranspose,
}

/// `softmax(masks(scale * query @ key)) @ value`. Its operands are those three, and then one for each mask that has any.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// What the products of queries and keys are multiplied by.
    pub scale: Real,
    /// These are applied in order.
    pub masks: Vec<Mask>,
    /// Which queries give zeros.
    pub zeroed: Zeroed,
    /// Whether the operands of both products may be rounded to `bf16` first.
    pub bf16_products: bool,
    /// Where the result's elements are written.
    pub result: Layout,
}

/// What attention does to its scaled scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)] // Each variant describes its fields.
pub enum Mask {
    /// Its operand is added to them.
    Add,
    /// Those where its operand differs from `keeps` become `fill`.
    Select { keeps: bool, fill: Real },
    /// Query `i`'s scores for the keys after `i + ahead`, and for all but the latest `window` of the others, become `fill`
    /// or have it added. Without `ahead`, its operand says that when the program runs.
    Causal { ahead: Option<isize>, window: Option<usize>, fill: Real, is_added: bool },
}

/// What a GEMM or a convolution does to its sums before it stores them, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epilogue {
    /// The read that is added along the last axis.
    pub bias: Option<usize>,
    /// The read that is added element by element.
    pub addend: Option<usize>,
    /// The least and the most that a result can be.
    pub clamp: Option<[Real; 2]>,
}

/// Fused elementwise functions. Each rounds as it would alone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Formula {
    /// Each after those that it uses.
    pub terms: Vec<Term>,
    /// The term that each of the task's writes takes, or that is reduced.
    pub outputs: Vec<usize>,
}

/// A value in a [`Formula`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// The task's read of this number. Each has one term, in their order.
    Read(usize),
    /// The operation's result, after the epilogue.
    Root,
    /// One element, as bytes.
    Constant(DataType, SmallVec<[u8; 8]>),
    /// A function of earlier terms.
    Apply(Function, SmallVec<[usize; 3]>),
}

impl Computation {
    /// An operation with nothing fused.
    pub fn new(operation: Operation, views: Vec<Strided>, result: TensorInfo) -> Self {
        Self { operation, views, result, epilogue: Epilogue::default(), formula: Formula::default() }
    }

    /// One primitive on contiguous operands, which [`Primitive::infer`] has accepted.
    pub fn plain(primitive: &Primitive, operands: &[TensorInfo], result: &TensorInfo) -> Self {
        let mut views: Vec<_> = operands.iter().map(Strided::contiguous).collect();
        let mut terms: Vec<_> = (0..views.len()).map(Term::Read).collect();
        let operation = match primitive {
            Primitive::Map(function) => {
                views.iter_mut().for_each(|view| view.layout = view.layout.broadcast(result.shape()));
                terms.push(Term::Apply(*function, (0..views.len()).collect()));
                Operation::Map
            }
            Primitive::Reduce { reduction, axes } => {
                Operation::Reduce { reduction: *reduction, shape: operands[0].shape().into(), axes: axes.clone() }
            }
            _ => return Self::new(Operation::Primitive(primitive.clone()), views, result.clone()),
        };
        let formula = Formula { outputs: vec![terms.len() - 1], terms };
        Self { formula, ..Self::new(operation, views, result.clone()) }
    }

    /// The number of the first read that the formula has, or of all reads if it has none.
    pub fn first_of_formula(&self) -> usize {
        self.views.len() - self.formula.terms.iter().filter(|term| matches!(term, Term::Read(_))).count()
    }

    /// The operation's own operands.
    pub fn operands(&self) -> &[Strided] {
        let Epilogue { bias, addend, .. } = self.epilogue;
        &self.views[..bias.into_iter().chain(addend).fold(self.first_of_formula(), usize::min)]
    }
}

impl Strided {
    /// A whole buffer, in row-major order.
    pub fn contiguous(info: &TensorInfo) -> Self {
        Self { data_type: info.data_type(), layout: Layout::contiguous(info.shape()) }
    }

    /// Its type and shape.
    pub fn info(&self) -> TensorInfo {
        TensorInfo::new(self.data_type, self.layout.shape())
    }

    /// Where in its buffer its first element is.
    pub fn first_byte(&self) -> usize {
        self.layout.offset * self.data_type.size()
    }

    /// It as a batch of matrices that starts at its [first byte](Self::first_byte). No stride may be negative.
    pub fn matrices(&self) -> Operand {
        let (batch, [rows, columns]) = self.layout.axes.split_last_chunk().expect("an operand is a matrix");
        let batch_strides = batch.iter().map(|axis| if axis.length == 1 { 0 } else { axis.stride.unsigned_abs() });
        Operand {
            data_type: self.data_type,
            batch_strides: batch_strides.collect(),
            row_stride: rows.stride.unsigned_abs(),
            column_stride: if columns.length == 1 { 1 } else { columns.stride.unsigned_abs() },
        }
    }

    /// Its product with matrices of the same batch.
    pub fn times(&self, right: &Self, result: DataType, bf16_products: bool) -> MatMulSpec {
        let shape = self.layout.shape();
        let (batch, &[rows, depth]) = shape.split_last_chunk().expect("an operand is a matrix");
        let (columns, left, right) = (right.layout.inner().length, self.matrices(), right.matrices());
        MatMulSpec { batch: batch.to_vec(), rows, depth, columns, left, right, result, bf16_products }
    }
}
