//! The fused programs are compared with the plain kernels, one primitive at a time.

use std::sync::atomic::AtomicBool;

use fastrand::Rng;
use popart_kernels::Isa;

use super::*;
use crate::ir::{self, Graph, Settings, Tensor};
use crate::lowering::lower;
use crate::primitives::Function::{self, *};
use crate::primitives::{Epsilon, PadAxis, Primitive, Reduction, SliceAxis};
use crate::program::{Action, Context, Executable, Host, Operands, Program, Request, Task, Workspace, run_kernel};
use crate::types::{DataType, Dims, TensorData, TensorInfo};

struct NoHost;

impl Host for NoHost {
    fn serve(&mut self, _: &Program, _: &Task, _: &Request, _: Operands<'_, '_>) -> Result<()> {
        unreachable!("there are no requests")
    }
}

/// The outputs of a program's second run, and how many kernels it has.
fn execute(graph: &Graph, inputs: &[TensorData], pool: &ThreadPool) -> (Vec<TensorData>, usize) {
    let executable = Executable::new(lower(graph, &mut Cpu { pool, bf16_products: false }).unwrap());
    let mut contents: Vec<TensorData> = Vec::new();
    for (_, buffer) in executable.program.buffers() {
        contents.push(match &buffer.storage {
            Storage::Input(index) => inputs[*index].clone(),
            Storage::Constant(data) => data.clone(),
            Storage::Derived(derived) => {
                let sources: Vec<_> = derived.sources.iter().map(|source| contents[source.0].bytes()).collect();
                run_kernel(&*derived.kernel, &sources, buffer.info.clone(), pool).unwrap()
            }
            _ => TensorData::zeros(buffer.info.clone()).unwrap(),
        });
    }
    let mut workspace = Workspace::default();
    let mut memory = workspace.open(&executable).unwrap();
    let blocks: FxHashMap<_, _> = executable.externals().map(|(block, buffer)| (buffer.0, block)).collect();
    for (buffer, data) in contents.iter_mut().enumerate().filter(|(buffer, _)| blocks.contains_key(buffer)) {
        memory.lend_mut(blocks[&buffer], data.bytes_mut().unwrap());
    }
    let mut context = Context { pool, host: &mut NoHost, observer: None, cancelled: &AtomicBool::new(false) };
    (0..2).for_each(|_| executable.run(&mut memory, &mut context).unwrap());
    let outputs = executable.program.buffers().filter(|(_, buffer)| matches!(buffer.storage, Storage::Output(_)));
    let kernels = executable.program.tasks.iter().filter(|task| matches!(task.action, Action::Compute(_)));
    (outputs.map(|(id, _)| contents[id.0].clone()).collect(), kernels.count())
}

/// Makes random inputs and weights for a graph that is being traced.
pub struct Case {
    pub rng: Rng,
    /// Whether inputs have masked runs of zeros, outliers and values that aren't finite.
    pub is_awkward: bool,
    inputs: Vec<TensorData>,
}

impl Case {
    fn data(&mut self, shape: &[usize]) -> TensorData {
        TensorData::from_fn(TensorInfo::new(DataType::F32, shape), |_| self.rng.f64() * 2.0 - 1.0).unwrap()
    }

    pub fn input(&mut self, shape: &[usize]) -> Tensor {
        let mut data = self.data(shape);
        let values = data.as_slice_mut::<f32>().unwrap();
        for _ in 0..if self.is_awkward && !values.is_empty() { self.rng.usize(..4) } else { 0 } {
            let (at, kinds) =
                (self.rng.usize(..values.len()), [0.0, 0.0, 100.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN]);
            let value = kinds[self.rng.usize(..kinds.len())];
            let end = if value == 0.0 { self.rng.usize(at..values.len()) } else { at };
            values[at..=end].fill(value);
        }
        self.inputs.push(data.clone());
        ir::input(&format!("x{}", self.inputs.len()), data.info().clone())
    }

    pub fn weight(&mut self, shape: &[usize]) -> Tensor {
        ir::constant(self.data(shape))
    }

    pub fn leaf(&mut self, shape: &[usize]) -> Tensor {
        if self.rng.bool() { self.input(shape) } else { self.weight(shape) }
    }
}

/// Checks a graph against the plain kernels and across numbers of threads, and says how many kernels it runs.
pub fn check(seed: u64, body: impl FnOnce(&mut Case) -> Vec<Tensor>) -> usize {
    let mut case = Case { rng: Rng::with_seed(seed), is_awkward: false, inputs: Vec::new() };
    let name_outputs = || body(&mut case).into_iter().enumerate().for_each(|(i, y)| ir::output(&format!("y{i}"), y));
    let graph = ir::trace(Settings::default(), name_outputs).unwrap();
    let isa = case.rng.choice(Isa::available().collect::<Vec<_>>()).unwrap();
    let [(found, kernels), (threaded, _)] =
        [1, 3].map(|threads| execute(&graph, &case.inputs, &ThreadPool::new(threads, isa)));
    assert!(found == threaded, "seed {seed}: threads change the result");
    for (found, expected) in found.iter().zip(ir::Values::default().evaluate(&graph, &case.inputs).unwrap()) {
        let [found, expected] = [found, &expected].map(|data| data.to_f64s().unwrap());
        let scale = expected.iter().filter(|x| x.is_finite()).fold(1.0, |scale, x| x.abs().max(scale));
        for (a, b) in found.into_iter().zip(expected) {
            assert!(
                a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() < 1e-4 * scale,
                "seed {seed}: {a} for {b} in\n{graph}"
            );
        }
    }
    kernels
}

pub fn map<const N: usize>(function: Function, operands: [Tensor; N]) -> Tensor {
    ir::primitive(Primitive::Map(function), &operands)
}

pub fn number(value: f32) -> Tensor {
    ir::constant(ndarray::arr0(value))
}

fn shape_of(x: Tensor) -> Dims {
    x.info().shape().into()
}

fn matmul(a: Tensor, b: Tensor) -> Tensor {
    ir::primitive(Primitive::MatMul, &[a, b])
}

fn transpose(x: Tensor, order: &[usize]) -> Tensor {
    ir::primitive(Primitive::Transpose(order.into()), &[x])
}

fn reshape(x: Tensor, shape: &[usize]) -> Tensor {
    ir::primitive(Primitive::Reshape(shape.into()), &[x])
}

fn reduce(reduction: Reduction, x: Tensor, axes: &[usize]) -> Tensor {
    ir::primitive(Primitive::Reduce { reduction, axes: axes.into() }, &[x])
}

/// A random primitive of `x`, whose rank is three, and perhaps of an earlier tensor.
fn any_step(case: &mut Case, x: Tensor, earlier: &[Tensor]) -> Tensor {
    let (shape, axis) = (shape_of(x), case.rng.usize(..3));
    let mut order = [0, 1, 2];
    case.rng.shuffle(&mut order);
    let fits = |y: &&Tensor| shape_of(**y).iter().zip(&shape).all(|(&a, &b)| a == b || a == 1);
    let peer = match case.rng.u8(..6) {
        0 => number(0.25),
        1 => case.leaf(&shape[axis..]),
        _ => *case.rng.choice(earlier.iter().filter(fits).collect::<Vec<_>>()).unwrap_or(&x),
    };
    let primitive = match case.rng.u8(..20) {
        0..6 => {
            return map(
                [Add, Add, Sub, Mul, Max, Min][case.rng.usize(..6)],
                if case.rng.bool() { [x, peer] } else { [peer, x] },
            );
        }
        6 => return map(Select, [map(Less, [x, peer]), x, peer]),
        7 | 8 => Primitive::Map(Tanh),
        9 | 10 => Primitive::Transpose(order[..].into()),
        11 => Primitive::Reshape(order.iter().map(|&axis| shape[axis]).collect()),
        12 => {
            let mut axes: Vec<_> = shape.iter().map(|&length| SliceAxis::contiguous(0, length)).collect();
            let step = [1, -1, 2][case.rng.usize(..3)];
            axes[axis] = SliceAxis {
                start: shape[axis] / if step == 2 { usize::MAX } else { 2 },
                length: shape[axis] / 2,
                step,
            };
            Primitive::Slice(axes.into())
        }
        13 => return reduce(Reduction::Sum, x, &[[0, 2], [0, 1], [1, 2]][axis][case.rng.usize(..2)..]),
        14 if case.rng.bool() => Primitive::Softmax { axis, log: false },
        14 => Primitive::Normalize { epsilon: Epsilon::new(0.5), centre: true },
        15 if x.info().elements() < 5000 => return ir::primitive(Primitive::Concat { axis }, &[x, map(Neg, [x])]),
        15 | 16 => {
            let pads = (0..3).map(|index| PadAxis { before: usize::from(index == axis), ..PadAxis::default() });
            return ir::primitive(Primitive::Pad(pads.collect()), &[x, number(0.5)]);
        }
        17 if shape[2] > 0 => return map(Tanh, [matmul(transpose(x, &[0, 2, 1]), map(Tanh, [x]))]),
        _ => {
            let columns = [1, 16, 70][axis];
            return matmul(x, map(Mul, [case.leaf(&[shape[2], columns]), number(0.2)]));
        }
    };
    ir::primitive(primitive, &[x])
}

#[test]
fn generated_graphs_match_the_plain_kernels() {
    for seed in 0..800 {
        check(seed, |case| {
            case.is_awkward = seed >= 400;
            let shape =
                [[1, 2, 3], [0, 1, 5, 9, 33][case.rng.usize(..5)..][..1].repeat(3).try_into().unwrap(), [1, 7, 64]];
            let shape = shape.map(|lengths| lengths[case.rng.usize(..3)]);
            let mut tensors = vec![case.input(&shape), case.leaf(&shape)];
            for _ in 0..case.rng.usize(1..25) {
                let x = tensors[if case.rng.u8(..4) > 0 { tensors.len() - 1 } else { case.rng.usize(..tensors.len()) }];
                tensors.push(any_step(case, x, &tensors));
            }
            let last = tensors.pop();
            tensors.into_iter().filter(|_| case.rng.u8(..5) == 0).chain(last).collect()
        });
    }
}

#[test]
fn a_long_chain_takes_few_kernels() {
    let chain = |case: &mut Case| vec![(0..320).fold(case.input(&[5, 9]), |x, _| map(Sin, [x]))];
    assert_eq!(check(0, chain), 10);
}

#[test]
fn a_layer_is_one_kernel() {
    let layer = |case: &mut Case| {
        let (x, halves) = (case.input(&[2, 40, 30]), map(Cast(DataType::F16), [case.weight(&[70, 30])]));
        let product = matmul(x, transpose(map(Cast(DataType::F32), [halves]), &[1, 0]));
        let sum = map(Add, [map(Add, [case.weight(&[70]), product]), case.input(&[2, 40, 70])]);
        let clamped = map(Min, [map(Max, [sum, number(-1.0)]), number(2.0)]);
        vec![map(Mul, [clamped, map(Erf, [clamped])])]
    };
    assert_eq!(check(0, layer), 1);
}

#[test]
fn a_reduction_computes_its_operand() {
    let distance = |case: &mut Case| {
        let difference = map(Sub, [case.input(&[9, 100]), case.input(&[100])]);
        vec![reduce(Reduction::Sum, map(Mul, [difference, difference]), &[1])]
    };
    assert_eq!(check(0, distance), 1);
}

#[test]
fn spelt_out_norms_and_softmax_are_recognised() {
    let mean = |x| map(Div, [reduce(Reduction::Sum, x, &[1]), number(20.0)]);
    let root = |x| map(Sqrt, [map(Add, [mean(map(Pow, [x, number(2.0)])), number(0.1)])]);
    let layer_norm = |case: &mut Case| {
        let x = case.input(&[6, 20]);
        let centred = map(Sub, [x, mean(x)]);
        vec![map(Mul, [map(Div, [centred, root(centred)]), case.weight(&[20])])]
    };
    let rms_norm = |case: &mut Case| {
        let x = case.input(&[6, 20]);
        vec![map(Mul, [x, map(Div, [number(1.0), root(x)])])]
    };
    let softmax = |axis: usize| {
        move |case: &mut Case| {
            let x = case.input(&[20, 20]);
            let powers = map(Exp, [map(Sub, [x, reduce(Reduction::Max, x, &[axis])])]);
            vec![map(Div, [powers, reduce(Reduction::Sum, powers, &[axis])])]
        }
    };
    assert_eq!([check(0, layer_norm), check(0, rms_norm), check(0, softmax(1))], [1; 3]);
    assert!(check(0, softmax(0)) > 1);
    assert!(check(0, |case| vec![map(Div, [case.input(&[6, 20]), root(case.input(&[6, 20]))])]) > 1);
}

#[test]
fn gelu_is_recognised_only_as_it_is_defined() {
    let (times, plus) = (|x, y| map(Mul, [x, number(y)]), |x, y| map(Add, [x, number(y)]));
    let forms = |case: &mut Case, root: f32, half: f32, one: f32| {
        let forms: [&dyn Fn(Tensor, Tensor) -> Tensor; 4] = [
            &|x, erf| times(map(Mul, [x, plus(erf, one)]), half),
            &|x, erf| map(Mul, [plus(erf, one), times(x, half)]),
            &|x, erf| map(Mul, [x, times(plus(erf, one), half)]),
            &|x, erf| map(Mul, [x, plus(times(erf, half), one / 2.0)]),
        ];
        let apply = |x, form: &dyn Fn(_, _) -> _| form(x, map(Erf, [map(Div, [x, number(root)])]));
        // A task takes 32 functions.
        vec![forms.iter().cycle().take(12).fold(case.input(&[5, 9]), |x, form| plus(apply(x, *form), 0.3))]
    };
    let root = std::f32::consts::SQRT_2;
    assert_eq!(check(0, |case| forms(case, root, 0.5, 1.0)), 1);
    for (root, half, one) in [(1.4, 0.5, 1.0), (root, 0.6, 1.0), (root, 0.5, 0.9)] {
        assert!(check(0, |case| forms(case, root, half, one)) > 1);
    }
}

/// Attention over three heads, whose scores go through `mask`, and whose weights through `guard`.
fn attention(case: &mut Case, mask: impl Fn(&mut Case, Tensor) -> Tensor, guard: fn(Tensor) -> Tensor) -> Vec<Tensor> {
    let mut heads =
        |length, order: &[usize]| transpose(reshape(case.input(&[2, length, 24]), &[2, length, 3, 8]), order);
    let (query, key, value) = (heads(7, &[0, 2, 1, 3]), heads(9, &[0, 2, 3, 1]), heads(9, &[0, 2, 1, 3]));
    let scores = mask(case, map(Div, [matmul(query, key), number(3.0)]));
    let weights = guard(ir::primitive(Primitive::Softmax { axis: 3, log: false }, &[scores]));
    vec![reshape(transpose(matmul(weights, value), &[0, 2, 1, 3]), &[2, 7, 24])]
}

#[test]
fn attention_is_recognised_with_any_masks() {
    let causal = || ir::constant(ndarray::Array2::from_shape_fn((7, 9), |(query, key)| key <= query + 2));
    let flags = |case: &mut Case, shape: &[usize]| map(Less, [case.input(shape), number(0.0)]);
    let added = |case: &mut Case, scores| map(Add, [case.input(&[2, 1, 1, 9]), scores]);
    let nan_guard = |x| map(Select, [map(NotEqual, [x, x]), number(0.0), x]);
    assert_eq!(check(0, |case| attention(case, |_, scores| scores, |x| x)), 1);
    assert_eq!(check(0, |case| attention(case, added, |x| x)), 1);
    let by_window = |case: &mut Case, scores| {
        let windows = reshape(map(Add, [scores, case.input(&[3, 7, 9])]), &[1, 2, 3, 7, 9]);
        reshape(map(Add, [windows, case.input(&[2, 1, 7, 9])]), &[2, 3, 7, 9])
    };
    assert_eq!(check(0, |case| attention(case, by_window, |x| x)), 1);
    for fill in [f32::MIN, f32::NEG_INFINITY] {
        let hidden = |_: &mut Case, scores| map(Select, [causal(), scores, number(fill)]);
        assert_eq!(check(0, |case| attention(case, hidden, |x| x)), 1);
        let rows = |case: &mut Case, scores| map(Select, [flags(case, &[7, 1]), number(fill), scores]);
        assert_eq!(check(1, |case| attention(case, rows, |x| x)), 2);
        assert_eq!(check(1, |case| attention(case, rows, nan_guard)), 2);
        let all = |case: &mut Case, scores| {
            let scores = map(Select, [flags(case, &[2, 1, 1, 9]), hidden(case, scores), number(fill)]);
            added(case, scores)
        };
        assert!(check(2, |case| attention(case, all, |x| x)) <= 2);
    }
}

#[test]
fn attention_under_generated_masks_matches_the_plain_kernels() {
    let mask = |case: &mut Case, scores| {
        let fill = [f32::MIN, f32::MIN, f32::NEG_INFINITY, -1e4][case.rng.usize(..4)];
        let shape = [&[2, 1, 1, 9][..], &[7, 1], &[3, 7, 9]][case.rng.usize(..3)];
        let is_shown = ndarray::Array2::from_shape_fn((7, 9), |(query, key)| key <= query);
        match case.rng.u8(..6) {
            0 => map(Add, [scores, case.input(shape)]),
            1 => map(Add, [scores, ir::constant(is_shown.mapv(|is_shown| if is_shown { 0.0 } else { fill }))]),
            2 => map(Select, [ir::constant(is_shown), scores, number(fill)]),
            3 => map(Select, [map(Less, [case.input(shape), number(0.0)]), number(fill), scores]),
            _ => map(Select, [map(Less, [case.input(shape), number(0.0)]), scores, number(fill)]),
        }
    };
    let masks = |case: &mut Case, scores| (0..case.rng.usize(1..4)).fold(scores, |scores, _| mask(case, scores));
    for seed in 0..400 {
        check(seed, |case| {
            case.is_awkward = seed % 2 == 1;
            attention(
                case,
                masks,
                if seed % 3 == 0 { |x| map(Select, [map(NotEqual, [x, x]), number(0.0), x]) } else { |x| x },
            )
        });
    }
}

#[test]
fn spelt_out_functions_of_awkward_values_match_the_plain_kernels() {
    for seed in 0..100 {
        check(seed, |case| {
            case.is_awkward = true;
            let [a, b, c, d] = [(); 4].map(|()| case.input(&[6, 20]));
            let mean = |x| map(Div, [reduce(Reduction::Sum, x, &[1]), number(20.0)]);
            let normalized = |x| map(Div, [x, map(Sqrt, [map(Add, [mean(map(Pow, [x, number(2.0)])), number(0.1)])])]);
            let powers = map(Exp, [map(Sub, [c, reduce(Reduction::Max, c, &[1])])]);
            let erf = map(Erf, [map(Div, [d, number(std::f32::consts::SQRT_2)])]);
            vec![
                normalized(a),
                normalized(map(Sub, [b, mean(b)])),
                map(Div, [powers, reduce(Reduction::Sum, powers, &[1])]),
                map(Mul, [map(Mul, [d, map(Add, [erf, number(1.0)])]), number(0.5)]),
            ]
        });
    }
}
