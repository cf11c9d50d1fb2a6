//! Ops on every element type, at the edges of each, against their definitions.

use popart::half::{bf16, f16};
use popart::ndarray::{Array, array};
use popart::ops::*;
use popart::{DataType, Element, Op, Tensor, TensorData};

use super::{assert_no_faults, epsilon, is_near, settings, typed, values, with_element};

/// A name, an op on a column and a row, and what it makes of an element of each.
type Definition<N> = (&'static str, fn(Tensor, Tensor) -> Tensor, fn(N, N) -> N);

macro_rules! definitions {
    ($(|$a:pat_param, $b:pat_param| $op:expr => $definition:expr;)*) => {
        &[$((stringify!($op), |$a, $b| $op, |$a, $b| $definition)),*]
    };
}

/// Both operands along a new first axis.
fn both(a: Tensor, b: Tensor) -> Tensor {
    let shape = [a.dim(0), b.dim(0)];
    stack([broadcast_to(a, shape), broadcast_to(b, shape)])
}

fn floored(a: i128, b: i128) -> i128 {
    a.checked_div(b).map_or(0, |quotient| quotient - i128::from(a % b != 0 && (a < 0) != (b < 0)))
}

const ON_INTEGERS: &[Definition<i128>] = definitions! {
    |a, b| a + b => a + b;
    |a, b| a - b => a - b;
    |a, b| a * b => a.wrapping_mul(b);
    |a, b| a / b => a.checked_div(b).unwrap_or(0);
    |a, b| floor_divide(a, b) => floored(a, b);
    |a, b| a % b => if b == 0 { 0 } else { a - floored(a, b) * b };
    |a, b| fmod(a, b) => a.checked_rem(b).unwrap_or(0);
    |a, b| power(a, b & 7) => a.wrapping_pow(b as u32 & 7);
    |a, _| power(a, 3) => a.wrapping_pow(3);
    |a, b| maximum(a, b) => a.max(b);
    |a, b| minimum(a, b) => a.min(b);
    |a, b| clip(a, b, 100) => a.max(b).min(100);
    |a, _| -a => -a;
    |a, _| 7 - a => 7 - a;
    |a, _| abs(a) => a.abs();
    |a, _| sign(a) => a.signum();
    |a, _| relu(a) => a.max(0);
    |a, _| round(a) => a;
    |a, _| !a => !a;
    |a, b| a & b => a & b;
    |a, b| a | b => a | b;
    |a, b| a ^ b => a ^ b;
    |a, b| a << (b & 127) => a << (b & 127);
    |a, b| a >> (b & 127) => a >> (b & 127);
    |a, b| equal(a, b) => (a == b).into();
    |a, b| not_equal(a, b) => (a != b).into();
    |a, b| less(a, b) => (a < b).into();
    |a, b| less_equal(a, b) => (a <= b).into();
    |a, b| greater(a, b) => (a > b).into();
    |a, b| greater_equal(a, b) => (a >= b).into();
    |a, b| logical_xor(a, b) => ((a != 0) ^ (b != 0)).into();
    |a, _| isfinite(a) => { _ = a; 1 };
    |a, b| select(less(a, 2), b, 1) => if a < 2 { b } else { 1 };
    |a, b| Sum::new().axis(0).apply(both(a, b)) => a + b;
    |a, b| Prod::new().axis(0).apply(both(a, b)) => a.wrapping_mul(b);
    |a, b| Max::new().axis(0).apply(both(a, b)) => a.max(b);
    |a, b| Argmin::new().axis(0).apply(both(a, b)) => (b < a).into();
    |a, b| Take::new().axis(0).apply((Sort::new().axis(0).apply(both(a, b)), 0.into())) => a.min(b);
    |a, b| Take::new().axis(0).apply((Cumsum::new().axis(0).apply(both(a, b)), (-1).into())) => a + b;
    |a, b| matmul(a, expand_dims(b, 0)) => a.wrapping_mul(b);
};

/// The larger, or NaN if either is.
fn larger(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

const ON_FLOATS: &[Definition<f64>] = definitions! {
    |a, b| a + b => a + b;
    |a, b| a - b => a - b;
    |a, b| a * b => a * b;
    |a, b| a / b => a / b;
    |a, b| fmod(a, b) => a % b;
    |a, b| a % b => if a % b != 0.0 && (a % b < 0.0) != (b < 0.0) { a % b + b } else { a % b };
    |a, b| power(a, b) => a.powf(b);
    |a, b| atan2(a, b) => a.atan2(b);
    |a, b| maximum(a, b) => larger(a, b);
    |a, b| minimum(a, b) => -larger(-a, -b);
    |a, b| clip(a, b, 1) => -larger(-larger(a, b), -1.0);
    |a, b| logaddexp(a, b) => if a == b { a + 2f64.ln() } else { larger(a, b) + (-(a - b).abs()).exp().ln_1p() };
    |a, _| -a => -a;
    |a, _| abs(a) => a.abs();
    |a, _| sign(a) => if a == 0.0 { 0.0 } else { a.signum() };
    |a, _| floor(a) => a.floor();
    |a, _| ceil(a) => a.ceil();
    |a, _| round(a) => a.round_ties_even();
    |a, _| trunc(a) => a.trunc();
    |a, _| sqrt(a) => a.sqrt();
    |a, _| rsqrt(a) => a.sqrt().recip();
    |a, _| exp(a) => a.exp();
    |a, _| expm1(a) => a.exp_m1();
    |a, _| log(a) => a.ln();
    |a, _| log1p(a) => a.ln_1p();
    |a, _| log2(a) => a.log2();
    |a, _| sin(a) => a.sin();
    |a, _| tanh(a) => a.tanh();
    |a, _| relu(a) => larger(a, 0.0);
    |a, _| leaky_relu(a) => if a > 0.0 { a } else { a * 0.01 };
    |a, _| elu(a) => if a > 0.0 { a } else { a.exp_m1() };
    |a, _| sigmoid(a) => 1.0 / (1.0 + (-a).exp());
    |a, _| softplus(a) => if a > 50.0 { a } else { a.exp().ln_1p() };
    |a, b| equal(a, b) => (a == b).into();
    |a, b| not_equal(a, b) => (a != b).into();
    |a, b| less(a, b) => (a < b).into();
    |a, b| greater_equal(a, b) => (a >= b).into();
    |a, b| logical_and(a, b) => (a != 0.0 && b != 0.0).into();
    |a, _| isnan(a) => a.is_nan().into();
    |a, _| isinf(a) => a.is_infinite().into();
    |a, _| isfinite(a) => a.is_finite().into();
    |a, b| Sum::new().axis(0).apply(both(a, b)) => a + b;
    |a, b| Mean::new().axis(0).apply(both(a, b)) => (a + b) / 2.0;
    |a, b| Max::new().axis(0).apply(both(a, b)) => larger(a, b);
    |a, b| Min::new().axis(0).apply(both(a, b)) => -larger(-a, -b);
    |a, b| Logsumexp::new().axis(0).apply(both(a, b)) => if a == b { a + 2f64.ln() } else { larger(a, b) + (-(a - b).abs()).exp().ln_1p() };
    |a, b| Argmax::new().axis(0).apply(both(a, b)) => (!a.is_nan() && (b > a || b.is_nan())).into();
    |a, b| matmul(a, expand_dims(b, 0)) => a * b;
};

/// Runs the ops on a column and a row of `edges` in every setting, and lists what `fault(definition, result)` finds.
fn faults<N>(
    edges: &TensorData,
    definitions: &[Definition<N>],
    fault: impl Fn(fn(N, N) -> N, &TensorData) -> Option<String>,
) -> Vec<String> {
    let body = |inputs: &[Tensor]| {
        let (row, length) = (inputs[0], inputs[0].dim(0));
        definitions.iter().map(|(_, op, _)| broadcast_to(op(expand_dims(row, 1), row), [length, length])).collect()
    };
    let mut faults = Vec::new();
    for setting in &settings()[..3] {
        let results = setting.run(std::slice::from_ref(edges), body).unwrap();
        for ((name, _, definition), result) in definitions.iter().zip(results) {
            let described = |fault| format!("{name} in {} on the {}: {fault}", edges.data_type(), setting.name);
            faults.extend(fault(*definition, &result).map(described));
        }
    }
    faults
}

fn pairs<N: Copy>(edges: &[N]) -> impl Iterator<Item = (N, N)> {
    edges.iter().flat_map(move |&a| edges.iter().map(move |&b| (a, b)))
}

macro_rules! integer_faults {
    ($($type:ty),*) => {[$({
        let edges = [0, 1, 2, 7, 65, -1i8 as $type, -7i8 as $type, <$type>::MIN, <$type>::MAX, <$type>::MAX - 1];
        faults(&Array::from_iter(edges).into(), ON_INTEGERS, |definition, result| {
            let found = result.as_slice::<$type>().map_or_else(|_| values(result).iter().map(|&x| x as $type).collect(), Vec::from);
            let wrong = |&((a, b), found): &(($type, $type), $type)| found != definition(a.into(), b.into()) as $type;
            pairs(&edges).zip(found).find(wrong).map(|(pair, found)| format!("{pair:?} gives {found}"))
        })
    }),*].concat()};
}

#[test]
fn integers_wrap_and_never_trap() {
    assert_no_faults(integer_faults!(u8, u16, u32, u64, i8, i16, i32, i64));
}

#[test]
fn floats_keep_their_meaning_at_the_edges() {
    let edges = array![
        0.0,
        -0.0,
        1.0,
        -1.0,
        0.5,
        -2.5,
        3.0,
        1e-3,
        100.0,
        -100.0,
        65504.0,
        f64::INFINITY,
        f64::NEG_INFINITY,
        f64::NAN
    ];
    assert_no_faults([DataType::F16, DataType::BF16, DataType::F32, DataType::F64].into_iter().flat_map(|float| {
        let data = typed(&edges.clone().into_dyn(), float);
        let edges = Vec::from_iter(values(&data));
        let least = if float == DataType::F16 { 1e-7 } else { 1e-37 };
        faults(&data, ON_FLOATS, |definition, result| {
            let wrong = |&((a, b), found): &((f64, f64), f64)| {
                let expected = with_element!(float, Element::to_f64(<T as Element>::from_f64(definition(a, b))));
                !is_near(found, expected, 4.0 * epsilon(float) * expected.abs() + least)
            };
            pairs(&edges).zip(values(result)).find(wrong).map(|(pair, found)| format!("{pair:?} gives {found}"))
        })
    }));
}

#[test]
fn casts_are_rusts_between_every_two_types() {
    let types: Vec<_> = DataType::ALL.iter().copied().filter(|it| it.is_number() || *it == DataType::Bool).collect();
    let edges =
        array![0.0, 1.0, -1.0, 2.75, -2.75, 200.0, 300.0, 70000.0, -3e9, 5e9, f64::INFINITY, f64::NAN].into_dyn();
    let setting = &settings()[0];
    assert_no_faults(types.iter().flat_map(|&from| {
        // What a 64-bit integer would saturate to is beyond what an `f64` holds.
        let input = typed(&edges.mapv(|x| if x.is_infinite() && from.is_integer() { 0.0 } else { x }), from);
        let results = setting.run(std::slice::from_ref(&input), |x| types.iter().map(|&to| cast(x[0], to)).collect());
        types.iter().zip(results.unwrap()).filter_map(move |(&to, result)| {
            let unused = 128 - 8 * to.size() as u32;
            let wrapped = |x: f64| match (x as i128) << unused {
                high if to.is_unsigned() => (high as u128 >> unused) as f64,
                high => (high >> unused) as f64,
            };
            let source = values(&input).mapv(|x| if from.is_integer() && to.is_integer() { wrapped(x) } else { x });
            let agree = values(&result).iter().zip(&values(&typed(&source, to))).all(|(&a, &b)| is_near(a, b, 0.0));
            (!agree).then(|| format!("{} as {to} gives {}", values(&input), values(&result)))
        })
    }));
}

#[test]
fn every_type_can_be_moved_about() {
    let setting = &settings()[0];
    for &data_type in DataType::ALL.iter().filter(|it| **it != DataType::F8E8M0) {
        let moved = setting.run(&[array![[1.0f32, 0.0, 1.0], [0.0, 0.0, 1.0]].into()], |x| {
            let x = pad(transpose(cast(x[0], data_type)), [[1, 0], [0, 0]]);
            vec![cast(take(concat([flip(x), tril(x)]), arange(16)), DataType::U8)]
        });
        let expected = [1, 1, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 1, 1];
        assert_eq!(moved.unwrap()[0].as_slice::<u8>().unwrap(), expected, "{data_type}");
    }
}
