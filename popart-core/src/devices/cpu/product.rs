//! Matrix products of floats, which read views where they lie and have their weights packed beforehand.

use std::sync::Arc;

use popart_kernels::ThreadPool;
use popart_kernels::matmul::{Epilogue, MatMul, MatMulSpec, Operand, PackRight};

use super::flow::{Anchor, Flow, Op, View};
use crate::primitives::{Function, broadcast_shapes};
use crate::program::{Kernel, Operands};
use crate::types::{DataType, Dims, Result, TensorInfo, Unpack};

/// A planned product. Its node's operands have the result's batch dimensions, unless the right one is packed.
pub struct Product {
    plan: MatMul,
    /// The first byte of each operand.
    starts: [usize; 2],
    /// Whether the right operand is packed.
    pub is_packed: bool,
}

impl Anchor for Product {
    fn run(&self, pool: &ThreadPool, reads: &[&[u8]], result: &mut [u8], scratch: &mut [u8], epilogue: &Epilogue<'_>) {
        self.plan.run_with(pool, &reads[0][self.starts[0]..], &reads[1][self.starts[1]..], result, scratch, epilogue);
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes()
    }
}

/// Packs a right operand that begins `start` bytes into its buffer.
struct Pack {
    plan: PackRight,
    start: usize,
    is_lossless: bool,
}

impl Kernel for Pack {
    fn run(&self, operands: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        self.plan.run(pool, &operands.reads[0][self.start..], operands.writes[0]);
        Ok(())
    }

    fn inverse(&self) -> Option<Unpack> {
        let plan = self.is_lossless.then(|| self.plan.clone())?;
        Some(Arc::new(move |packed, right| plan.unpack(packed, right)))
    }
}

impl Flow<'_> {
    /// Adds a product, if its sums are `f32` and it isn't empty.
    pub fn product(&mut self, left: &View, right: &View) -> Option<View> {
        let data_type = self.data_type(left);
        let has_elements = left.layout.count() > 0 && right.layout.count() > 0;
        (has_elements && matches!(data_type, DataType::F32 | DataType::F16 | DataType::BF16)).then(|| {
            let right = self.before_widening(right).unwrap_or_else(|| right.clone());
            let operands = [left, &right].map(|operand| self.forwards(operand));
            self.add_product(operands, data_type)
        })
    }

    /// The transpose of a product that has no other use, as the product of its operands' transposes.
    pub fn transposed_product(&mut self, view: &View, order: &[usize]) -> Option<View> {
        let node =
            self.producer(view).filter(|node| node.other_uses == 0 && node.info.shape() == &view.layout.shape()[..])?;
        let Op::Product(product) = &node.op else { return None };
        let rank = order.len();
        let swaps_last = order.iter().copied().eq((0..rank - 2).chain([rank - 1, rank - 2]));
        let (operands, data_type) = (node.operands.clone(), node.info.data_type());
        (swaps_last && !product.is_packed)
            .then(|| self.add_product([1, 0].map(|i| operands[i].transposed(order)), data_type))
    }

    fn add_product(&mut self, operands: [View; 2], result: DataType) -> View {
        let shapes = operands.each_ref().map(|operand| operand.layout.shape());
        let [(left_batch, &[rows, depth]), (right_batch, &[_, columns])] =
            shapes.each_ref().map(|shape| shape.split_last_chunk().expect("an operand is a matrix"));
        let batch = broadcast_shapes([left_batch, right_batch]).expect("the batches broadcast");
        let with_batch = |matrix: [usize; 2]| batch.iter().copied().chain(matrix).collect::<Dims>();
        let (left, mut right) =
            (operands[0].broadcast(&with_batch([rows, depth])), operands[1].broadcast(&with_batch([depth, columns])));
        let spec = MatMulSpec {
            batch: batch.to_vec(),
            rows,
            depth,
            columns,
            left: self.matrices(&left),
            right: self.matrices(&right),
            result,
            bf16_products: self.bf16_products && result == DataType::F32,
        };
        // One column is best read as it is, for dot products.
        let is_packed = self[right.node].derivation.is_some() && columns > 1;
        if is_packed {
            right = self.packed(&spec, right);
        }
        let plan = if is_packed { MatMul::prepacked } else { MatMul::new }(&spec, self.pool.isa(), self.pool.threads());
        let product = Product { plan, starts: [&left, &right].map(|operand| self.first_byte(operand)), is_packed };
        self.add(Op::Product(Arc::new(product)), [left, right], TensorInfo::new(result, with_batch([rows, columns])))
    }

    fn packed(&mut self, spec: &MatMulSpec, right: View) -> View {
        let (pack, start) = (PackRight::new(spec, self.pool.isa()), self.first_byte(&right));
        let (key, info) = (format!("{pack:?} from {start}"), TensorInfo::new(DataType::U8, [pack.bytes()]));
        let is_lossless = start == 0 && pack.is_lossless(self[right.node].info.bytes());
        self.add(Op::Kernel { kernel: Arc::new(Pack { plan: pack, start, is_lossless }), key }, [right], info)
    }

    /// The same view of the halves that a view's node was cast from, since a product reads those at their own width.
    fn before_widening(&self, view: &View) -> Option<View> {
        let node = Some(&self[view.node]).filter(|node| node.function() == Some(Function::Cast(DataType::F32)))?;
        let halves = &node.operands[0];
        let is_narrow = self.data_type(halves).is_half() && self.is_whole(halves);
        is_narrow.then(|| View { node: halves.node, layout: view.layout.clone() })
    }

    /// The view, or a copy if it runs backwards along some axis.
    pub fn forwards(&mut self, view: &View) -> View {
        if view.layout.axes.iter().any(|axis| axis.stride < 0) { self.whole(view) } else { view.clone() }
    }

    /// A view that runs [`Self::forwards`], as the operand of a product.
    pub fn matrices(&self, view: &View) -> Operand {
        let (batch, [rows, columns]) = view.layout.axes.split_last_chunk().expect("an operand is a matrix");
        Operand {
            data_type: self.data_type(view),
            batch_strides: batch
                .iter()
                .map(|axis| if axis.length == 1 { 0 } else { axis.stride.unsigned_abs() })
                .collect(),
            row_stride: rows.stride.unsigned_abs(),
            column_stride: if columns.length == 1 { 1 } else { columns.stride.unsigned_abs() },
        }
    }

    /// Where in its node's buffer a view's first element is.
    pub fn first_byte(&self, view: &View) -> usize {
        view.layout.offset * self.data_type(view).size()
    }
}
