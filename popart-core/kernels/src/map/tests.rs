use super::*;
use crate::DataType::*;
use crate::function::Function::*;
use crate::layout::tests::{any_shape, any_view, places};
use crate::lines::{LineFunction, Lines};
use crate::testing::{Aligned, pools, whole};

const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

/// A function of operands of one type.
fn apply(pool: &ThreadPool, function: Function, data_type: DataType, operands: &[&[u8]]) -> (DataType, Aligned) {
    let length = operands[0].len() / data_type.size();
    let mut formula = Formula::new(length, pool.isa());
    let inputs: Vec<_> = operands.iter().map(|_| formula.input(data_type, &Layout::contiguous(&[length]))).collect();
    let value = formula.apply(function, &inputs);
    formula.output(value);
    let mut result = Aligned::dirty(length * value.data_type().size());
    Map::new(formula).bind(operands.iter().map(|bytes| Source::Bytes(bytes)), [&mut *result]).run(pool);
    (value.data_type(), result)
}

fn values(pool: &ThreadPool, function: Function, data_type: DataType, operands: &[&[f64]]) -> Vec<f64> {
    let operands: Vec<_> = operands.iter().map(|values| Aligned::of(data_type, values)).collect();
    let (data_type, result) = apply(pool, function, data_type, &operands.iter().map(|x| &**x).collect::<Vec<_>>());
    result.values(data_type)
}

fn is_same(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

/// A function, its definition, and its bound in ULPs of `f32`.
type Bounded = (Function, fn(f64) -> f64, f64);

const BOUNDS: [Bounded; 25] = [
    (Neg, |x| -x, 0.0),
    (Abs, f64::abs, 0.0),
    (Sign, |x| if x == 0.0 { 0.0 } else { x.signum() }, 0.0),
    (Floor, f64::floor, 0.0),
    (Ceil, f64::ceil, 0.0),
    (Round, f64::round_ties_even, 0.0),
    (Sqrt, f64::sqrt, 0.5),
    (Exp, f64::exp, 1.5),
    (Expm1, f64::exp_m1, 2.0),
    (Log, f64::ln, 2.0),
    (Log1p, f64::ln_1p, 2.0),
    (Erf, libm::erf, 3.0),
    (Sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 3.0),
    (Tanh, f64::tanh, 3.0),
    (Sin, f64::sin, 1.0),
    (Cos, f64::cos, 1.0),
    (Asin, f64::asin, 1.0),
    (Acos, f64::acos, 1.0),
    (Tan, f64::tan, 1.0),
    (Atan, f64::atan, 1.0),
    (Sinh, f64::sinh, 1.0),
    (Cosh, f64::cosh, 1.0),
    // The standard library's are naive formulas.
    (Asinh, libm::asinh, 1.0),
    (Acosh, |x| if x < 1.0 { NAN } else { libm::acosh(x) }, 1.0),
    (Atanh, libm::atanh, 1.0),
];

#[test]
fn functions_of_f32_keep_their_error_bounds() {
    let mut points: Vec<_> = (0..=u32::MAX).step_by(19_997).map(|bits| f64::from(f32::from_bits(bits))).collect();
    points.extend((-30_000..30_000).map(|step| f64::from(step) / 4096.0));
    points.extend((0..2000).map(|turn| f64::from((f64::from(turn * 337) * std::f64::consts::FRAC_PI_2) as f32)));
    points.extend([-0.0, INF, -INF, 88.5, 88.75, -103.5, f32::MAX.into(), 8_388_607.5]);
    let mut failures = Vec::new();
    for (function, definition, bound) in BOUNDS {
        for pool in pools().iter().step_by(2) {
            let ulps = points.iter().zip(values(pool, function, F32, &[&points])).map(|(&x, found)| {
                let exact = definition(x);
                let is_flushed = function == Sigmoid && exact.max(found) < f32::MIN_POSITIVE.into();
                let ulp = f64::from((exact as f32).abs().next_up() - (exact as f32).abs());
                match is_same(found, (exact as f32).into()) || is_flushed {
                    true => (0.0, x),
                    false if exact == 0.0 => (INF, x),
                    false => (((found - exact) / ulp).abs(), x),
                }
            });
            let (worst, x) = ulps.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
            if worst.is_nan() || worst > bound {
                failures.push(format!("{function:?}({x:e}) is {worst} ULPs out on {}", pool.isa()));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Numbers of every size, ordinary ones, and special ones.
fn doubles(rng: &mut fastrand::Rng) -> Vec<f64> {
    let specials = [0.0, 1.0, 2.0, 3.0, 0.5, 7.0, 709.5, 710.2, 745.0, 1e-310, f64::MAX, INF, NAN];
    let mut draw = |index: usize| match index % 4 {
        0 => f64::from_bits(rng.u64(..) >> 1),
        1 => specials[rng.usize(..specials.len())],
        _ => rng.f64() * [1.0, 4.0, 40.0, 1e4][rng.usize(..4)],
    } * if rng.bool() { 1.0 } else { -1.0 };
    let mut points: Vec<_> = (0..40_000).map(&mut draw).collect();
    rng.shuffle(&mut points);
    points
}

/// How far a number is from the exact one, in ULPs of a type.
fn ulps(data_type: DataType, found: f64, exact: f64) -> f64 {
    let (rounded, ulp) = match data_type {
        F32 => (f64::from(exact as f32), f64::from((exact as f32).abs().next_up() - (exact as f32).abs())),
        _ => (exact, exact.abs().next_up() - exact.abs()),
    };
    match is_same(found, rounded) {
        true => 0.0,
        false if exact == 0.0 || !(found - rounded).is_finite() => INF,
        false => ((found - exact) / ulp).abs(),
    }
}

#[test]
fn functions_of_f64_keep_their_error_bound() {
    let points = doubles(&mut fastrand::Rng::with_seed(11));
    for (pool, (function, definition, _)) in pools().iter().step_by(2).flat_map(|pool| BOUNDS.map(|it| (pool, it))) {
        for (&x, found) in points.iter().zip(values(pool, function, F64, &[&points])) {
            assert!(ulps(F64, found, definition(x)) <= 4.0, "{function:?}({x:e}) is {found:e} on {}", pool.isa());
        }
    }
}

#[test]
fn functions_of_two_floats_keep_their_error_bounds() {
    let mut rng = fastrand::Rng::with_seed(12);
    type Case = (Function, fn(f64, f64) -> f64, [f64; 2]);
    let cases: [Case; 3] =
        [(Pow, f64::powf, [1.5, 4.0]), (Atan2, f64::atan2, [1.0, 4.0]), (Rem, |a, b| a % b, [0.0; 2])];
    for (index, data_type) in [F32, F64].into_iter().enumerate() {
        let [a, b] = [(); 2].map(|()| Aligned::of(data_type, &doubles(&mut rng)).values(data_type));
        for (pool, (function, definition, bounds)) in
            pools().iter().step_by(2).flat_map(|it| cases.map(|case| (it, case)))
        {
            for ((&a, &b), found) in a.iter().zip(&b).zip(values(pool, function, data_type, &[&a, &b])) {
                let error = ulps(data_type, found, definition(a, b));
                assert!(
                    error <= bounds[index],
                    "{function:?}({a:e}, {b:e}) of {data_type} is {found:e} on {}",
                    pool.isa()
                );
            }
        }
    }
}

#[test]
fn whole_powers_that_fit_are_exact() {
    for (data_type, limit) in [(F32, 1 << 24), (F64, 1 << 53)] {
        let cases = (2..300u64).flat_map(|base| {
            (0..54).map_while(move |exponent| Some([base, exponent.into(), base.checked_pow(exponent)?]))
        });
        let [bases, exponents, powers] =
            [0, 1, 2].map(|at| Vec::from_iter(cases.clone().filter(|it| it[2] < limit).map(|it| it[at] as f64)));
        pools().iter().for_each(|pool| assert_eq!(values(pool, Pow, data_type, &[&bases, &exponents]), powers));
    }
}

#[test]
fn integers_divide_as_in_rust() {
    let mut rng = fastrand::Rng::with_seed(13);
    for (data_type, range) in
        [(I8, -127..128), (U16, 0..1 << 16), (I32, 1 - (1 << 31)..1 << 31), (U32, 0..1 << 32), (I64, -1 << 53..1 << 53)]
    {
        let [a, b] = [(); 2].map(|()| Vec::from_iter((0..5000).map(|_| rng.i64(range.clone()) >> rng.u32(..32))));
        let floats = |integers: &[i64]| Vec::from_iter(integers.iter().map(|&it| it as f64));
        for (function, definition) in [(Div, i64::checked_div as fn(_, _) -> _), (Rem, i64::checked_rem)] {
            let expected = floats(&Vec::from_iter(a.iter().zip(&b).map(|(&a, &b)| definition(a, b).unwrap_or(0))));
            assert!(
                pools().iter().all(|pool| values(pool, function, data_type, &[&floats(&a), &floats(&b)]) == expected)
            );
        }
    }
}

#[test]
fn gelu_keeps_its_error_bound() {
    let points: Vec<_> = (-50_000..=50_000).map(|step| f64::from(step) / 4096.0).collect();
    for pool in pools().iter().step_by(2) {
        for (data_type, bound) in [(F32, 1.5e-7), (F64, 1e-15)] {
            for (&x, found) in points.iter().zip(values(pool, Gelu, data_type, &[&points])) {
                let exact = x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0;
                assert!((found - exact).abs() <= bound * x.abs(), "gelu({x}) is {found} on {}", pool.isa());
            }
        }
        let found = values(pool, Gelu, F32, &[&[-INF, -1e30, -10.0, 65536.0, INF, NAN]]);
        assert!(found.into_iter().zip([NAN, 0.0, 0.0, 65536.0, INF, NAN]).all(|(a, b)| is_same(a, b)));
    }
}

#[test]
fn other_floats_are_computed_as_accurately_as_they_are_stored() {
    let (pool, points) = (&pools()[0], [-2.5, -0.5, 0.0, 0.25, 1.0, 3.0, NAN]);
    for (function, definition, _) in BOUNDS {
        for (data_type, tolerance) in [(F64, 1e-15), (F16, 5e-4), (BF16, 4e-3)] {
            for (found, exact) in values(pool, function, data_type, &[&points]).into_iter().zip(points.map(definition))
            {
                assert!(
                    is_same(found, exact) || (found / exact - 1.0).abs() < tolerance,
                    "{function:?} of {data_type}"
                );
            }
        }
    }
}

#[test]
fn functions_of_two_operands_handle_edge_cases() {
    let (min, max) = (f64::from(i32::MIN), f64::from(i32::MAX));
    type Case<'a> = (Function, &'a [DataType], &'a [[f64; 3]]);
    let cases: &[Case<'_>] = &[
        (Max, &[F16, F32, F64], &[[NAN, 1., NAN], [1., NAN, NAN], [-3., -6., -3.]]),
        (Min, &[F16, F32, F64], &[[NAN, 1., NAN], [1., NAN, NAN], [-3., -6., -6.]]),
        (Less, &[BF16, F32, F64], &[[NAN, 1., 0.], [-0., 0., 0.], [-INF, 1., 1.]]),
        (NotEqual, &[F32, F64], &[[NAN, NAN, 1.], [-0., 0., 0.]]),
        (Pow, &[F32, F64], &[[-3., 2., 9.], [-2., 3., -8.], [4., -0.5, 0.5], [NAN, 0., 1.]]),
        (Pow, &[I8, I32, I64], &[[-3., 3., -27.], [2., -1., 0.], [-1., -3., -1.], [0., 0., 1.]]),
        (Rem, &[I16, I64, F32], &[[-7., 2., -1.], [7., -2., 1.]]),
        (Rem, &[I32], &[[1., 0., 0.], [min, -1., 0.]]),
        (Div, &[I32], &[[1., 0., 0.], [min, -1., min], [-7., 2., -3.]]),
        (Div, &[I8], &[[-128., -1., -128.]]),
        (Div, &[U32], &[[4e9, 2., 2e9]]),
        (Add, &[I32], &[[max, 1., min]]),
        (Mul, &[U16], &[[65535., 65535., 1.]]),
        (Sub, &[U8], &[[1., 2., 255.]]),
        (ShiftLeft, &[U8], &[[129., 1., 2.], [1., 8., 0.], [1., 200., 0.]]),
        (ShiftRight, &[I8, I32, I64], &[[-8., 1., -4.], [-8., 100., -1.], [8., -1., 0.]]),
        (LessEqual, &[U8, U32, U64], &[[200., 1., 0.], [1., 1., 1.]]),
        (Xor, &[Bool, U16], &[[1., 1., 0.], [0., 1., 1.]]),
    ];
    for pool in pools() {
        for &(function, types, rows) in cases {
            for (&data_type, &[a, b, expected]) in types.iter().flat_map(|t| rows.iter().map(move |row| (t, row))) {
                let found = values(&pool, function, data_type, &[&[a], &[b]])[0];
                assert!(is_same(found, expected), "{function:?}({a}, {b}) of {data_type} is {found}");
            }
        }
    }
}

#[test]
fn every_function_has_a_step_for_every_type_that_it_takes() {
    let functions = [Not, Add, Sub, Mul, Div, Rem, Pow, Max, Min, Atan2, And, Or, Xor];
    let others = [ShiftLeft, ShiftRight, Equal, NotEqual, Less, LessEqual];
    for function in functions.into_iter().chain(others).chain(BOUNDS.map(|row| row.0)) {
        for (&data_type, arity) in DataType::ALL.iter().flat_map(|t| [(t, 1), (t, 2)]) {
            if let Some(expected) = function.result(&vec![data_type; arity]) {
                let one = Aligned::of(data_type, &[1.0]);
                assert_eq!(apply(&pools()[0], function, data_type, &vec![&*one; arity]).0, expected);
            }
        }
    }
}

/// `x` after casts to each type in turn, and back.
fn through(pool: &ThreadPool, types: &[DataType], x: f64) -> f64 {
    let start = (F64, Aligned::of(F64, &[x]));
    types.iter().chain(&[F64]).fold(start, |(from, bytes), &to| apply(pool, Cast(to), from, &[&bytes])).1.values(F64)[0]
}

#[test]
fn casts_round_wrap_and_saturate() {
    let cases: &[(&[DataType], &[[f64; 2]])] = &[
        (&[F32, U8], &[[300., 255.], [-1., 0.], [2.9, 2.], [NAN, 0.]]),
        (&[F32, I32], &[[3e9, 2_147_483_647.], [-3e9, -2_147_483_648.], [-2.9, -2.], [NAN, 0.]]),
        (&[U32], &[[4_294_967_295.5, 4_294_967_295.], [INF, 4_294_967_295.], [-0.5, 0.], [NAN, 0.]]),
        (&[I64, U8], &[[300., 44.], [-1., 255.]]),
        (&[I8, U32], &[[-1., 4_294_967_295.]]),
        (&[U32, I64], &[[4e9, 4e9]]),
        (&[I64, Bool], &[[4_294_967_296., 1.], [0., 0.]]),
        (&[F32, Bool], &[[NAN, 1.], [-0., 0.], [0.5, 1.]]),
        (&[F32, F16], &[[65519., 65504.], [65520., INF], [2049., 2048.], [2051., 2052.]]),
        (&[F16], &[[2049.000001, 2050.], [1e300, INF], [3e-8, 2f64.powi(-24)], [NAN, NAN], [-1e-300, -0.]]),
        (&[F32, BF16], &[[257., 256.], [259., 260.], [NAN, NAN]]),
        (&[I64, BF16], &[[2f64.powi(30) + 2f64.powi(22) + 1., 2f64.powi(30) + 2f64.powi(23)]]),
        (&[F8E4M3FN], &[[464., 448.], [465., NAN], [INF, NAN], [0.001, 2f64.powi(-9)], [-0., -0.]]),
        (&[F8E4M3FNUZ], &[[247., 240.], [248., NAN], [-0., 0.], [-0.001, -(2f64.powi(-10))]]),
        (&[F8E5M2], &[[61439., 57344.], [-61440., -INF], [NAN, NAN], [1.125, 1.]]),
        (&[F8E5M2FNUZ], &[[61439., 57344.], [INF, NAN], [1e-5, 2f64.powi(-17)]]),
        (&[F6E2M3], &[[0.0625, 0.], [0.1, 0.125], [-7.3, -7.5], [INF, 7.5]]),
        (&[F6E3M2], &[[0.05, 0.0625], [2.25, 2.], [-26., -24.], [1e3, 28.]]),
        (&[F4E2M1], &[[0.25, 0.], [0.48, 0.5], [-3.5, -4.], [INF, 6.], [NAN, -0.]]),
        (&[F8E8M0], &[[1.4, 1.], [1.5, 2.], [0., NAN], [INF, NAN], [1e-50, 2f64.powi(-127)]]),
        (&[I4], &[[-8., -8.], [7., 7.], [9., -7.]]),
        (&[I2, U4], &[[-2., 14.], [5., 1.]]),
    ];
    for pool in pools() {
        for (types, &[x, expected]) in cases.iter().flat_map(|(types, rows)| rows.iter().map(move |row| (types, row))) {
            let found = through(&pool, types, x);
            assert!(is_same(found, expected), "{x} through {types:?} is {found}");
        }
        for (&from, &to) in DataType::ALL.iter().flat_map(|from| DataType::ALL.iter().map(move |to| (from, to))) {
            assert_eq!(through(&pool, &[from, to], 1.0), 1.0, "{from} to {to}");
        }
    }
}

#[test]
fn a_fused_formula_reads_any_views_and_writes_in_place() {
    let (mut rng, pools) = (fastrand::Rng::with_seed(8), pools());
    for _ in 0..200 {
        let (shape, data_type) = (any_shape(&mut rng), [F32, F32, F16, F64, I16][rng.usize(..5)]);
        let views = [Layout::contiguous(&shape), any_view(&mut rng, &shape, true), any_view(&mut rng, &shape, true)];
        let data = views.each_ref().map(|view| whole(&mut rng, view.extent()));
        let [a, b, c] = [0, 1, 2].map(|i| places(&views[i]).iter().map(|&place| data[i][place]).collect::<Vec<_>>());
        let sums: Vec<_> = (0..a.len()).map(|i| a[i] * (b[i] + 3.0) + c[i]).collect();
        let picks: Vec<_> = (0..a.len()).map(|i| if sums[i] < b[i] { c[i] } else { sums[i] }).collect();
        for pool in &pools {
            let mut formula = Formula::new(a.len(), pool.isa());
            let [x, y, z] = views.each_ref().map(|view| formula.input(data_type, view));
            let three = formula.constant(data_type, &Aligned::of(data_type, &[3.0]));
            let factor = formula.apply(Add, &[y, three]);
            let product = formula.apply(Mul, &[x, factor]);
            let sum = formula.apply(Add, &[product, z]);
            let is_less = formula.apply(Less, &[sum, y]);
            let pick = formula.apply(Select, &[is_less, z, sum]);
            [pick, sum, y].into_iter().for_each(|value| formula.output(value));

            let [mut first, second, third] = data.each_ref().map(|values| Aligned::of(data_type, values));
            let (mut picked, mut copied) = (Aligned::dirty(first.len()), Aligned::dirty(first.len()));
            let sources = [Source::Output(1), Source::Bytes(&second), Source::Bytes(&third)];
            Map::new(formula).bind(sources, [&mut *picked, &mut *first, &mut *copied]).run(pool);
            let found = [picked, first, copied].map(|bytes| bytes.values(data_type));
            assert!(found.iter().eq([&picks, &sums, &b]), "{data_type} {views:?} on {pool:?}");
        }
    }
}

#[test]
fn repeated_rows_are_read_right_in_every_block_and_image() {
    let mut rng = fastrand::Rng::with_seed(10);
    for (pool, shape) in
        pools().iter().flat_map(|pool| [[3, 701, 24], [2, 99, 128], [1, 4000, 3], [5, 21, 192]].map(|it| (pool, it)))
    {
        let (count, [images, _, row]) = (shape.iter().product(), shape);
        let views = [
            Layout::contiguous(&[images, 1, 2 * row]).sliced(2, 1, row, 2).broadcast(&shape),
            Layout::contiguous(&[row]).broadcast(&shape),
            Layout::contiguous(&[2]).broadcast(&[count / 2, 2]),
            Layout::contiguous(&shape),
        ];
        let (data, mut formula) =
            (views.each_ref().map(|view| whole(&mut rng, view.extent())), Formula::new(count, pool.isa()));
        let [a, b, c, d] = views.each_ref().map(|view| formula.input(F32, view));
        let [left, right] = [[a, d], [b, c]].map(|operands| formula.apply(Mul, &operands));
        let difference = formula.apply(Sub, &[left, right]);
        formula.output(difference);

        let (inputs, mut result) = (data.each_ref().map(|values| Aligned::of(F32, values)), Aligned::dirty(4 * count));
        Map::new(formula).bind(inputs.iter().map(|bytes| Source::Bytes(bytes)), [&mut *result]).run(pool);
        let [a, b, c, d] = [0, 1, 2, 3].map(|i| Vec::from_iter(places(&views[i]).iter().map(|&place| data[i][place])));
        assert!(
            result.values(F32).into_iter().eq((0..count).map(|i| a[i] * d[i] - b[i] * c[i])),
            "{shape:?} on {pool:?}"
        );
    }
}

#[test]
fn an_input_that_is_read_later_is_not_shared() {
    let mut formula = Formula::new(4, Isa::PORTABLE);
    let x = formula.input(F32, &Layout::contiguous(&[4]));
    let turned = formula.input(F32, &Layout::contiguous(&[2, 2]).transposed(&[1, 0]));
    let early = formula.apply(Add, &[x, turned]);
    let late = formula.apply(Mul, &[early, x]);
    formula.output(early);
    formula.output(late);
    let map = Map::new(formula);
    assert_eq!([map.may_share(0, 0), map.may_share(0, 1), map.may_share(1, 1)], [false, true, false]);
}

#[test]
fn a_map_runs_after_another_kernel() {
    let mut rng = fastrand::Rng::with_seed(9);
    for (pool, (shape, data_type)) in
        pools().iter().zip([([300, 70], F32), ([40, 1031], F16), ([2, 3], F32)].iter().cycle())
    {
        let (input, bias) = (whole(&mut rng, shape[0] * shape[1]), whole(&mut rng, shape[1]));
        let mut formula = Formula::new(input.len(), pool.isa());
        let (block, row) =
            (formula.root(*data_type), formula.input(*data_type, &Layout::contiguous(&shape[1..]).broadcast(shape)));
        let sum = formula.apply(Add, &[block, row]);
        formula.output_to_root(sum);
        formula.output(block);

        let function = LineFunction::Scan(crate::function::Reduction::Max.into());
        let lines = Lines::new(function, *data_type, shape, 1, pool.isa());
        let (bytes, row) = (Aligned::of(*data_type, &input), Aligned::of(*data_type, &bias));
        let (mut result, mut plain) = (Aligned::dirty(bytes.len()), Aligned::dirty(bytes.len()));
        Map::new(formula).bind([Source::Bytes(&row)], [&mut *plain]).after(|then| {
            lines.run(pool, &bytes, &mut result, &mut Aligned::dirty(lines.scratch_bytes()), Some(then));
        });
        let (result, plain, mut largest) = (result.values(*data_type), plain.values(*data_type), 0.0);
        for (index, &x) in input.iter().enumerate() {
            largest = if index % shape[1] == 0 { x } else { x.max(largest) };
            assert_eq!([plain[index], result[index]], [largest, largest + bias[index % shape[1]]]);
        }
    }
}
