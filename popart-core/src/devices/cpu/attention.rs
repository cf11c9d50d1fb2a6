//! Finding attention by its structure: a product of values and the softmax of a scaled and masked product.

use popart_kernels::Layout;
use popart_kernels::attention::{self, Attention, AttentionSpec, MASKED_SCORE, MAX_MASKS};

use super::build::{inverse, memory_order};
use super::flow::{Flow, Node, Op, View};
use crate::primitives::kernels::planned;
use crate::primitives::{Function, Primitive};
use crate::types::{DataType, Dims, TensorInfo};

/// A product, scaled and then masked.
struct Scores {
    query: View,
    key: View,
    scale: f64,
    masks: Vec<Mask>,
}

enum Mask {
    Added(View),
    /// Where the flags differ from `keeps`, scores are replaced by a constant.
    Chosen {
        flags: View,
        keeps: bool,
        fill: f32,
    },
}

impl Flow<'_> {
    /// Adds `weights @ value` as one kernel, if it is attention whose scores nothing else needs.
    pub fn attention(&mut self, weights: &View, value: &View, info: &TensorInfo) -> Option<View> {
        let unguarded = self.before_nan_guard(weights);
        let softmax = unguarded.or_else(|| self.sole_producer(weights))?;
        let (shape, last) = (weights.layout.shape(), softmax.info.rank().checked_sub(1)?);
        let &[.., queries, keys] = &shape[..] else { return None };
        let is_softmax = matches!(softmax.op, Op::Primitive(Primitive::Softmax { axis, log: false }) if axis == last);
        let is_plain = info.data_type() == DataType::F32
            && info.elements() > 0
            && shape[..shape.len() - 1] == info.shape()[..info.rank() - 1];
        if !(is_softmax && is_plain && softmax.info.shape()[last] == keys) {
            return None;
        }
        let (zeroes_nan, mut scores) = (unguarded.is_some(), self.scores(&softmax.operands[0], MAX_MASKS)?);

        // Heads may be an axis of their own in some steps and not in others, and a mask needs them to be.
        let finest = scores.masks.iter().map(|mask| mask.view().layout.shape()).max_by_key(|shape| shape.len());
        let finest = finest.unwrap_or_else(|| shape.clone());
        let batch = finest.strip_suffix(&[queries, keys])?;
        let (depth, value_depth) = (scores.query.layout.inner().length, value.layout.inner().length);
        let value = value.broadcast(&[&shape[..shape.len() - 2], &[keys, value_depth]].concat());
        let with_batch = |view: &View, matrix: [usize; 2]| {
            let layout =
                view.layout.reshaped(&[batch, &matrix].concat()).filter(|_| view.layout.shape().ends_with(&matrix));
            Some(View { node: view.node, layout: layout? })
        };
        let [query, key] = [with_batch(&scores.query, [queries, depth])?, with_batch(&scores.key, [depth, keys])?];
        let operands = [query, key, with_batch(&value, [keys, value_depth])?];
        for Mask::Added(view) | Mask::Chosen { flags: view, .. } in &mut scores.masks {
            view.layout = view.layout.reshaped(&finest)?;
        }

        let result = self.add_attention(operands, scores.masks, scores.scale as f32, zeroes_nan);
        Some(self.push(&Primitive::Reshape(info.shape().into()), &[result], info))
    }

    fn add_attention(&mut self, operands: [View; 3], masks: Vec<Mask>, scale: f32, zeroes_nan: bool) -> View {
        let mut reads: Vec<_> = operands.iter().map(|operand| self.forwards(operand)).collect();
        // For each of the kernel's masks, the number of its read.
        let (masks, mask_reads): (Vec<_>, Vec<_>) = masks.iter().map(|mask| self.kernel_mask(mask, &mut reads)).unzip();
        let (mut shape, value) = (reads[0].layout.shape(), &reads[2]);
        let rank = shape.len();
        let depth = std::mem::replace(&mut shape[rank - 1], value.layout.inner().length);
        // The result lies as the queries do, which usually cancels the transpose that follows.
        let order = memory_order(&reads[0].layout)
            .filter(|order| order[rank - 1] == rank - 1)
            .unwrap_or_else(|| (0..rank).collect());
        let stored: Dims = order.iter().map(|&axis| shape[axis]).collect();
        let result = View { node: value.node, layout: Layout::contiguous(&stored) }.transposed(&inverse(&order));
        let spec = AttentionSpec {
            batch: shape[..rank - 2].to_vec(),
            queries: shape[rank - 2],
            keys: reads[1].layout.inner().length,
            depth,
            value_depth: shape[rank - 1],
            query: self.matrices(&reads[0]),
            key: self.matrices(&reads[1]),
            value: self.matrices(value),
            result: self.matrices(&result),
            scale,
            masks,
            zeroed: if zeroes_nan { attention::Zeroed::NanRows } else { attention::Zeroed::Never },
            bf16_products: self.bf16_products,
        };
        let starts: Vec<_> = reads.iter().map(|operand| self.first_byte(operand)).collect();
        let (plan, key) =
            (Attention::new(&spec, self.pool.isa(), self.pool.threads()), format!("{spec:?} from {starts:?}"));
        let kernel = planned(plan.scratch_bytes(), move |pool, reads, result, scratch| {
            let read = |index: usize| &reads[index][starts[index]..];
            let masks = std::array::from_fn(|number| mask_reads.get(number).copied().flatten().map_or(&[][..], read));
            plan.run(pool, [0, 1, 2].map(read), &masks, 0, result, scratch);
        });
        View {
            node: self.add(Op::Kernel { kernel, key }, reads, TensorInfo::new(DataType::F32, stored)).node,
            ..result
        }
    }

    /// The node that a view is all of, unless the run has another use for it.
    fn sole_producer(&self, view: &View) -> Option<&Node> {
        self.producer(view).filter(|node| node.other_uses == 0)
    }

    /// `x`, if `view` is `select(x != x, 0, x)` and nothing else needs either.
    fn before_nan_guard(&self, view: &View) -> Option<&Node> {
        self.sole_producer(view)?;
        let [is_nan, zero, x] = self.operands_of(Function::Select, view)? else { return None };
        let is_guard =
            self.operands_of(Function::NotEqual, is_nan)?.iter().all(|operand| operand.merged() == x.merged());
        self.producer(x).filter(|node| is_guard && node.other_uses == 2 && self.number(zero) == Some(0.0))
    }

    fn scores(&self, view: &View, most_maps: usize) -> Option<Scores> {
        let node = self.sole_producer(view)?;
        let below = |view: &View| self.scores(view, most_maps.checked_sub(1)?);
        let masked = |view: &View, mask: Mask| {
            let mut scores = below(view)?;
            scores.masks.push(mask);
            Some(scores)
        };
        let chosen = |scores: &View, flags: &View, keeps: bool, fill: &View| {
            masked(scores, Mask::Chosen { flags: flags.clone(), keeps, fill: self.number(fill)? as f32 })
        };
        match (&node.op, node.function(), &node.operands[..]) {
            (Op::Product(product), _, [query, key]) if !product.is_packed => {
                Some(Scores { query: query.clone(), key: key.clone(), scale: 1.0, masks: Vec::new() })
            }
            (_, Some(Function::Add), [a, b]) => {
                masked(a, Mask::Added(b.clone())).or_else(|| masked(b, Mask::Added(a.clone())))
            }
            (_, Some(Function::Select), [flags, a, b]) => {
                chosen(a, flags, true, b).or_else(|| chosen(b, flags, false, a))
            }
            _ => {
                let (unscaled, factor) = self.multiple_of(view)?;
                below(unscaled)
                    .filter(|scores| scores.masks.is_empty())
                    .map(|scores| Scores { scale: scores.scale * factor, ..scores })
            }
        }
    }

    /// A mask as the kernel takes it, and which of `reads` it has added, if any.
    fn kernel_mask(&mut self, mask: &Mask, reads: &mut Vec<View>) -> (attention::Mask, Option<usize>) {
        if let Some(causal) = self.causal(mask) {
            return (causal, None);
        }
        let view = self.forwards(mask.view());
        let operand = self.matrices(reads.push_mut(view));
        let mask = match *mask {
            Mask::Added(_) => attention::Mask::Add(operand),
            Mask::Chosen { keeps, fill, .. } => attention::Mask::Select { flags: operand, keeps, fill },
        };
        (mask, Some(reads.len() - 1))
    }

    /// The same mask without its matrix, if that is a constant which hides each query's later keys.
    fn causal(&self, mask: &Mask) -> Option<attention::Mask> {
        let (shown, hidden, ahead) = self.triangle(mask.view())?;
        let (shows, fill, is_added) = match *mask {
            Mask::Added(_) => (self.number(&shown)? == 0.0, self.number(&hidden)? as f32, true),
            Mask::Chosen { keeps, fill, .. } => (self.element(&shown)? == [u8::from(keeps)], fill, false),
        };
        (shows && fill <= MASKED_SCORE).then_some(attention::Mask::Causal { ahead: ahead as isize, fill, is_added })
    }

    /// If a constant is one matrix with one element up to some diagonal and another after it: those, and the diagonal.
    fn triangle(&self, view: &View) -> Option<(View, View, usize)> {
        let Op::Given(_, Some(data)) = &self[view.node].op else { return None };
        let (batch, [rows, columns]) = view.layout.axes.split_last_chunk()?;
        if batch.iter().any(|axis| axis.length > 1 && axis.stride != 0) || rows.stride <= 0 || columns.stride != 1 {
            return None;
        }
        let (size, keys) = (data.data_type().size(), columns.length);
        let row =
            |row: usize| &data.bytes()[(view.layout.offset + row * rows.stride.unsigned_abs()) * size..][..keys * size];
        let shown = row(0).chunks(size).position(|element| element != &row(0)[..size])?;
        let pattern = [0, shown].map(|column| row(0)[column * size..][..size].repeat(keys)).concat();
        let is_triangle =
            (0..rows.length).all(|index| pattern[keys.saturating_sub(shown + index) * size..].starts_with(row(index)));
        let element = |column| View {
            node: view.node,
            layout: Layout { offset: view.layout.offset + column, ..Layout::contiguous(&[]) },
        };
        is_triangle.then(|| (element(0), element(shown), shown - 1))
    }
}

impl Mask {
    fn view(&self) -> &View {
        let (Self::Added(view) | Self::Chosen { flags: view, .. }) = self;
        view
    }
}
