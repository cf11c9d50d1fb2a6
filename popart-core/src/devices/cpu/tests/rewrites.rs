//! Maps, epilogues, norms and activations.

use super::*;

#[test]
fn a_long_chain_is_cut_into_full_tasks() {
    let chain = |case: &mut Case| vec![(0..320).fold(case.input(&[5, 9]), |x, _| map(Sin, [x]))];
    let nested = |operand| format!("{}{operand}{}", "Sin(".repeat(32), ")".repeat(32));
    assert_eq!(check(0, chain), [vec![nested("x1")], vec![nested("_"); 9]].concat());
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
    assert_eq!(check(0, layer), ["Mul($0, Erf($0)) where $0 = Clamp(MatMul<packed>(x1, _) + _ + x2, -1.0, 2.0)"]);
}

#[test]
fn a_reduction_computes_its_operand() {
    let distance = |case: &mut Case| {
        let difference = map(Sub, [case.input(&[9, 100]), case.input(&[100])]);
        vec![reduce(Reduction::Sum, map(Mul, [difference, difference]), &[1])]
    };
    assert_eq!(check(0, distance), ["Reduce<Sum, axes [1]>(Mul($0, $0)) where $0 = Sub(x1, x2)"]);
}

#[test]
fn a_norm_along_columns_stores_no_deviations() {
    let norm = |case: &mut Case| {
        let (x, mean) = (case.input(&[30, 64]), |x| map(Div, [reduce(Reduction::Sum, x, &[0]), number(30.0)]));
        let centred = map(Sub, [x, mean(x)]);
        vec![map(Div, [centred, map(Sqrt, [map(Add, [mean(map(Mul, [centred, centred])), number(0.1)])])])]
    };
    let tasks = check(0, norm);
    assert_eq!(
        [&tasks[2], &tasks[4]],
        ["Reduce<Sum, axes [0]>(Mul($0, $0)) where $0 = Sub(x1, _)", "Div(Sub(x1, _), _)"]
    );
}

#[test]
fn only_a_slope_between_zero_and_one_makes_a_maximum() {
    for (seed, slope) in (0..).zip([0.1, 0.9, 0.0, -0.5, 1.5].repeat(4)) {
        let tasks = check(seed, |case| {
            case.is_awkward = true;
            let x = case.input(&[50]);
            vec![map(Select, [map(Less, [number(0.0), x]), x, map(Mul, [x, number(slope)])])]
        });
        assert_eq!(tasks[0].starts_with("Max("), 0.0 < slope && slope < 1.0, "{tasks:?}");
    }
}

#[test]
fn lines_and_gathers_take_a_transposed_operand_as_it_lies() {
    let primitives = [
        Primitive::Softmax { axis: 0, log: true },
        Primitive::ArgReduce { largest: true, axis: 0, last: false },
        Primitive::Scan { scan: Reduction::Sum.into(), axis: 0 },
        Primitive::Sort { axis: 0, descending: true, count: None },
    ];
    for primitive in primitives {
        let along = |case: &mut Case| trace::primitive(primitive, &[transpose(case.input(&[3, 4, 5]), &[2, 0, 1])]);
        assert_eq!(check(0, |case| vec![transpose(along(case), &[1, 2, 0])]).len(), 1);
    }
    let gather = |case: &mut Case| {
        let operands =
            [transpose(case.input(&[1, 4, 5]), &[2, 1, 0]), trace::constant(ndarray::array![[[3i64], [0], [3]]])];
        vec![transpose(trace::primitive(Primitive::Gather { wrap: false }, &operands), &[2, 1, 0])]
    };
    assert_eq!(check(0, gather), ["Gather { wrap: false }(x1, _)"]);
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
    assert_eq!(check(0, layer_norm), ["Mul(Normalize { epsilon: 0.1, centre: true }(x1), _)"]);
    assert_eq!(check(0, rms_norm), ["Normalize { epsilon: 0.1, centre: false }(x1)"]);
    assert_eq!(check(0, softmax(1)), ["Softmax { axis: 1, log: false }(x1)"]);
    assert_eq!(
        check(0, softmax(0)),
        ["Reduce<Max, axes [0]>(x1)", "Exp(Sub(x1, _))", "Reduce<Sum, axes [0]>(_)", "Div(_, _)"]
    );
    assert_eq!(
        check(0, |case| vec![map(Div, [case.input(&[6, 20]), root(case.input(&[6, 20]))])]),
        ["Mul(x2, x2)", "Reduce<Sum, axes [1]>(_)", "Sqrt(Add(Div(_, 20.0), 0.1))", "Div(x1, _)"]
    );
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
        vec![forms.into_iter().fold(case.input(&[5, 9]), apply)]
    };
    let root = std::f32::consts::SQRT_2;
    assert_eq!(check(0, |case| forms(case, root, 0.5, 1.0)), ["Gelu(Gelu(Gelu(Gelu(x1))))"]);
    for (root, half, one) in [(1.4, 0.5, 1.0), (root, 0.6, 1.0), (root, 0.5, 0.9)] {
        let text = check(0, |case| forms(case, root, half, one)).concat();
        assert!(text.matches("Erf(").count() == 4 && !text.contains("Gelu"), "{text}");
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
