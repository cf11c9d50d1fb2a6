//! From a task to the kernel that runs it.

use std::sync::Arc;

use bytemuck::cast_slice;
use popart_kernels::ThreadPool;
use popart_kernels::attention::{self, AttentionSpec};
use popart_kernels::conv::{ConvSpec, Planar, nhwc};
use popart_kernels::map::Map;
use popart_kernels::matmul::quantized::{BlockMatMul, BlockOperands, IntegerParameters, PackCodes, Zeros};
use popart_kernels::matmul::{Epilogue, MatMul};
use popart_kernels::recurrence::{Recurrence, RecurrenceOperands};

use super::packed::{GatherPacked, Pack};
use crate::fusion::code_type;
use crate::program::{self, Attention, Computation, Kernel, Mask, Operands, Operation, Strided, WindowOp};
use crate::runtime::kernels::{formula, indexing, lines, plain, planned, sources};
use crate::types::{DataType, Result};

/// The kernel of a computation, for pools like `pool`.
pub fn kernel(computation: &Computation, pool: &ThreadPool) -> Arc<dyn Kernel> {
    let (Computation { operation, views, result, .. }, isa, threads) = (computation, pool.isa(), pool.threads());
    match operation {
        Operation::MatMul { bf16_products, packed } => {
            let spec = views[0].times(packed.as_ref().unwrap_or(&views[1]), result.data_type(), *bf16_products);
            let plan = if packed.is_some() { MatMul::prepacked } else { MatMul::new }(&spec, isa, threads);
            let [left, right] = [0, 1].map(|side| views[side].first_byte());
            fused(computation, pool, plan.scratch_bytes(), move |pool, reads, result, scratch, epilogue| {
                plan.run_with(pool, &reads[0][left..], &reads[1][right..], result, scratch, epilogue)
            })
        }
        Operation::Conv { spec, algorithm, bf16_products } => {
            let plan = nhwc::Conv::new(spec, *algorithm, *bf16_products, isa, threads);
            fused(computation, pool, plan.scratch_bytes(), move |pool, reads, result, scratch, epilogue| {
                plan.run(pool, reads[0], reads[1], result, scratch, epilogue)
            })
        }
        Operation::IntegerConv { spec, sums, .. } if nhwc::IntegerDepthwise::suits(spec) => {
            let plan = nhwc::IntegerDepthwise::new(spec, *sums);
            fused(computation, pool, 0, move |pool, reads, result, _, epilogue| {
                plan.run(pool, integer_operands(reads), result, epilogue)
            })
        }
        Operation::IntegerConv { spec, sums, packed } => {
            let filters = packed.as_ref().unwrap_or(&views[1]);
            let packing =
                PackCodes::new(code_type(filters.data_type).expect("the filters are bytes"), &filters.layout, isa);
            let plan = nhwc::IntegerConv::new(spec, packing, packed.is_none(), *sums, threads);
            fused(computation, pool, plan.scratch_bytes(), move |pool, reads, result, scratch, epilogue| {
                plan.run(pool, integer_operands(reads), result, scratch, epilogue)
            })
        }
        Operation::BlockMatMul(spec) => {
            let (plan, has_zeros) = (BlockMatMul::new(spec, isa, threads), matches!(spec.zeros, Zeros::PerBlock(_)));
            fused(computation, pool, plan.scratch_bytes(), move |pool, reads, result, scratch, epilogue| {
                let operands = BlockOperands {
                    left: reads[0],
                    codes: reads[1],
                    scales: reads[2],
                    zeros: has_zeros.then(|| reads[3]),
                };
                plan.run(pool, operands, result, scratch, epilogue)
            })
        }
        Operation::Primitive(primitive) if !computation.formula.terms.is_empty() => {
            let plan = lines(primitive, result, isa);
            fused(computation, pool, plan.scratch_bytes(), move |pool, reads, result, scratch, epilogue| {
                plan.run(pool, reads[0], result, scratch, epilogue.then)
            })
        }
        Operation::Attention(attention) => flash_attention(attention, views, pool),
        Operation::Recurrence(spec) => {
            let plan = Recurrence::new(spec, isa, threads);
            planned(plan.scratch_bytes(), move |pool, reads, states, scratch| {
                let ([x, weights, biases, first], lengths) = ([0, 1, 2, 3].map(|at| reads[at]), reads.get(4).copied());
                plan.run(pool, RecurrenceOperands { x, weights, biases, first, lengths }, states, scratch)
            })
        }
        Operation::Planar(reduction, spec) => {
            let (plan, has_filters) = (Planar::new(spec, *reduction, threads), reduction.is_none());
            fused(computation, pool, plan.scratch_bytes(), move |pool, reads, result, scratch, epilogue| {
                plan.run(pool, [reads[0], if has_filters { reads[1] } else { &[] }], result, scratch, epilogue)
            })
        }
        Operation::Window(op, spec) => window(*op, spec, pool),
        Operation::PackMatrix { packing, is_lossless } => {
            Arc::new(Pack { packing: packing.clone(), start: views[0].first_byte(), is_lossless: *is_lossless })
        }
        Operation::GatherPacked { packing, table, wrap } => {
            Arc::new(GatherPacked(indexing(&[table.clone(), views[1].info()], *wrap), packing.clone()))
        }
        Operation::PackFilters(packing) => Arc::new(packing.clone()),
        Operation::Map | Operation::Reduce { .. } | Operation::Primitive(_) => plain(computation, pool),
    }
}

fn integer_operands<'a>(reads: &[&'a [u8]]) -> ([&'a [u8]; 2], IntegerParameters<'a>) {
    let [left_zero, right_zeros, bias] = [2, 3, 4].map(|at| cast_slice(reads[at]));
    let [scales, shifts] = [5, 6].map(|at| cast_slice(reads[at]));
    // Without a residual this is one of the epilogue's reads, or none, and is ignored.
    let residual = reads.get(7).copied().unwrap_or_default();
    ([reads[0], reads[1]], IntegerParameters { left_zero: left_zero[0], right_zeros, bias, scales, shifts, residual })
}

fn window(op: WindowOp, spec: &ConvSpec, pool: &ThreadPool) -> Arc<dyn Kernel> {
    let (images, window) = (&spec.input_shape(), &spec.window);
    match op {
        WindowOp::ConvWeights => {
            let plan = nhwc::ConvWeights::new(spec, pool.isa(), pool.threads());
            planned(plan.scratch_bytes(), move |pool, reads, to, scratch| {
                plan.run(pool, reads[0], reads[1], to, scratch)
            })
        }
        WindowOp::Pool(_) if spec.data_type.is_integer() => {
            let plan = nhwc::BytePooling::new(spec.data_type, images, window);
            planned(0, move |pool, reads, to, _| plan.run(pool, reads[0], to))
        }
        WindowOp::Pool(reduction) => {
            let plan = nhwc::Pooling::new(reduction, images, window);
            planned(0, move |pool, reads, to, _| plan.run(pool, reads[0], to))
        }
        WindowOp::Unpool => {
            let plan = nhwc::Unpool::new(images, window);
            planned(0, move |pool, reads, to, _| plan.run(pool, reads[0], reads[1], to))
        }
        WindowOp::ConvTranspose => {
            let plan = nhwc::Fold::new(images, window);
            planned(0, move |pool, reads, to, _| plan.run_weighted(pool, reads[0], reads[1], to))
        }
        WindowOp::Fold => {
            let plan = nhwc::Fold::new(images, window);
            planned(0, move |pool, reads, to, _| plan.run(pool, reads[0], to))
        }
    }
}

fn flash_attention(attention: &Attention, views: &[Strided], pool: &ThreadPool) -> Arc<dyn Kernel> {
    // For each of the kernel's masks, the number of its read. They follow the query, the key and the value.
    let (mut mask_reads, mut next) = (Vec::new(), (3..).peekable());
    let mask = |mask: &Mask| {
        let read = *mask_reads.push_mut(next.next_if(|_| !matches!(mask, Mask::Causal { ahead: Some(_), .. })));
        let operand = read.map(|read| views[read].matrices());
        match (*mask, operand) {
            (Mask::Causal { ahead, window, fill, is_added }, offsets) => attention::Mask::Causal {
                ahead: ahead.unwrap_or(0),
                offsets,
                window,
                fill: fill.get() as f32,
                is_added,
            },
            (Mask::Select { keeps, fill }, Some(flags)) => {
                attention::Mask::Select { flags, keeps, fill: fill.get() as f32 }
            }
            (_, addends) => attention::Mask::Add(addends.expect("the mask has an operand")),
        }
    };
    let (result, scores) = (attention.result.clone(), views[0].times(&views[1], DataType::F32, false));
    let spec = AttentionSpec {
        batch: scores.batch,
        queries: scores.rows,
        keys: scores.columns,
        depth: scores.depth,
        value_depth: result.inner().length,
        query: scores.left,
        key: scores.right,
        value: views[2].matrices(),
        result: Strided { data_type: scores.result, layout: result }.matrices(),
        scale: attention.scale.get() as f32,
        masks: attention.masks.iter().map(mask).collect(),
        zeroed: attention.zeroed,
        bf16_products: attention.bf16_products,
    };
    let plan = attention::Attention::new(&spec, pool.isa(), pool.threads());
    let starts: Vec<_> = views.iter().map(Strided::first_byte).collect();
    planned(plan.scratch_bytes(), move |pool, reads, result, scratch| {
        let read = |index: usize| &reads[index][starts[index]..];
        let masks = std::array::from_fn(|number| mask_reads.get(number).copied().flatten().map_or(&[][..], read));
        plan.run(pool, [0, 1, 2].map(read), &masks, result, scratch);
    })
}

/// The kernel of a fusion root, which calls `run(pool, reads, result, scratch, epilogue)`.
fn fused(
    computation: &Computation,
    pool: &ThreadPool,
    scratch_bytes: usize,
    run: impl Fn(&ThreadPool, &[&[u8]], &mut [u8], &mut [u8], &Epilogue<'_>) + Send + Sync + 'static,
) -> Arc<dyn Kernel> {
    let then = (!computation.formula.terms.is_empty()).then(|| Map::new(formula(computation, pool.isa()).0));
    let (epilogue, first_of_map) = (computation.epilogue, computation.first_of_formula());
    Arc::new(RootKernel { run, scratch_bytes, epilogue, then, first_of_map })
}

/// A root that finishes its result while that is in registers, by its epilogue, and then in cache, by a map.
struct RootKernel<F> {
    run: F,
    scratch_bytes: usize,
    epilogue: program::Epilogue,
    then: Option<Map>,
    /// The map's inputs are the reads from this one on, and its outputs the writes after the first.
    first_of_map: usize,
}

impl<F: Fn(&ThreadPool, &[&[u8]], &mut [u8], &mut [u8], &Epilogue<'_>) + Send + Sync> Kernel for RootKernel<F> {
    fn run(&self, Operands { reads, shared, writes, scratch }: Operands<'_, '_>, pool: &ThreadPool) -> Result<()> {
        let (result, outputs) = writes.split_first_mut().expect("a root has a result");
        let program::Epilogue { bias, addend, clamp } = self.epilogue;
        let [bias, addend] = [bias, addend].map(|read| read.map(|read| cast_slice(reads[read])));
        let epilogue = Epilogue { bias, addend, clamp: clamp.map(|clamp| clamp.map(|it| it.get() as f32)), then: None };
        match &self.then {
            None => (self.run)(pool, reads, result, scratch, &epilogue),
            Some(map) => {
                let shared = shared[self.first_of_map..].iter().map(|write| write.map(|write| write - 1));
                let bound =
                    map.bind(sources(&reads[self.first_of_map..], shared), outputs.iter_mut().map(|x| &mut **x));
                bound
                    .after(|then| (self.run)(pool, reads, result, scratch, &Epilogue { then: Some(then), ..epilogue }));
            }
        }
        Ok(())
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    fn can_run_in_place(&self, read: usize, write: usize) -> bool {
        let ports = read.checked_sub(self.first_of_map).zip(write.checked_sub(1));
        ports.zip(self.then.as_ref()).is_some_and(|((input, output), map)| map.may_share(input, output))
    }
}
