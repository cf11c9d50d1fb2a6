//! Correct programs that the shape check must not refuse. Each is also built, to show that it is correct.

#![allow(clippy::reversed_empty_ranges, clippy::const_is_empty, clippy::needless_late_init)]

use std::sync::LazyLock;

use popart::ops::zeros;
use popart::prelude::*;
use popart::{Model, TensorInfo};

use super::build;

#[track_caller]
fn accepts(model: Model) {
    build(model, &[&[2, 3]]).unwrap();
}

mod attention {
    pub fn attention(x: popart::Tensor, _: impl Fn() -> usize) -> popart::Tensor {
        popart::ops::transpose(x)
    }
}

mod own_functions {
    use std::cmp::max;

    use popart::prelude::*;

    use super::attention::attention;

    /// These three mean something else than the built-in ops do.
    fn gelu(x: Tensor) -> Tensor {
        transpose(x)
    }

    fn softmax(x: impl Into<Tensor>) -> Tensor {
        transpose(x)
    }

    graph! {
        fn relu(x: f32[a, b]) -> f32[b, a] {
            transpose(x)
        }
    }

    graph! {
        pub fn shadowed(x: f32[2, 3]) -> f32[3, 2] {
            let width = max(x.dim(0), 1);
            gelu(x) + softmax(x) + relu(x) + attention(x, || width) + super::attention::attention(x, || 0) + self::gelu(x)
        }
    }
}

#[test]
fn a_users_function_does_not_get_a_built_in_ops_rule() {
    accepts(own_functions::shadowed::model());

    fn tanh(x: Tensor) -> Tensor {
        transpose(x)
    }
    graph! {
        fn local(x: f32[2, 3], exp: fn(Tensor) -> Tensor) -> f32[3, 2] {
            fn sigmoid(x: Tensor) -> Tensor {
                transpose(x)
            }
            let relu = |x: Tensor| transpose(x);
            let imported = {
                use popart::ops::transpose as sqrt;
                sqrt(x)
            };
            tanh(x) + sigmoid(x) + relu(x) + exp(x) + imported
        }
    }
    accepts(local::model(tanh));
}

#[test]
fn code_that_cannot_run_is_not_blamed() {
    const WIDTH: usize = 3;
    const WIDE: bool = false;
    fn is_wide() -> bool {
        false
    }
    graph! {
        fn guarded(x: f32[2, WIDTH]) -> f32[2, WIDTH] {
            var wide: f32[8, 8] = init::eye();
            let mode = "narrow";
            if WIDE || WIDTH == 8 { return x @ wide; }
            if is_wide() { return x @ wide; }
            if x.rank() == 3 { return x[0, 0, 0]; }
            for _ in 3..WIDTH { let _ = x @ wide; }
            while is_wide() { let _ = x @ wide; }
            match mode {
                "wide" => return x @ wide,
                _ => assert!(!WIDE || mode.is_empty()),
            }
            x
        }

        fn returns_early(x: f32[2, WIDTH]) -> f32[2, WIDTH] {
            let _ = WIDE.then(|| x @ x);
            #[cfg(any())]
            let x = x @ x;
            if WIDTH == 3 {
                return x;
            }
            x @ x
        }
    }
    accepts(guarded::model());
    accepts(returns_early::model());
}

#[test]
fn a_binding_that_may_have_changed_is_unknown() {
    fn flip(x: &mut Tensor) {
        *x = transpose(*x);
    }
    macro_rules! flip {
        ($x:ident) => {
            let $x = transpose($x);
        };
    }
    graph! {
        fn changed(x: f32[2, 3], yes: bool) -> f32[3, 2] {
            let (mut a, mut b, mut c, mut d, mut e) = (x, x, x, x, x);
            for _ in 0..3 { a = transpose(a); }
            if yes { b = transpose(b); }
            flip(&mut c);
            let mut change = || d = transpose(d);
            change();
            (e, _) = (transpose(e), ());
            let (mut pair, mut list, mut lengths) = ((x, 0), vec![x], [2, 3]);
            pair.0 = transpose(x);
            list.insert(0, pair.0);
            lengths.reverse();
            let (late, f) = (reshape(x, lengths), x);
            flip!(f);
            let g;
            if yes { g = late } else { g = x }
            a + b + c + d + e + f + g + pair.0 + list[0]
        }
    }
    accepts(changed::model(true));
}

#[test]
fn what_differs_only_by_name_may_be_equal() {
    graph! {
        fn square(x: f32[n, n]) -> f32[n, n] {
            x
        }

        fn named(x: f32[a, b], width: usize) -> f32[2, width] {
            let one = x[..1, ..1] + zeros([a - 1, 1]);
            let y: f32[b, 3] = square(reshape(x, [width, a]) @ x);
            x @ y * one + x[.., ..a] @ x
        }
    }
    accepts(named::model(3));
}

#[test]
fn any_rust_may_give_a_dimension() {
    struct Sizes {
        rows: usize,
        name: String,
    }
    impl Sizes {
        const COLUMNS: usize = 3;
    }
    const SIZES: Sizes = Sizes { rows: 2, name: String::new() };
    const SHAPE: [usize; 2] = [2, 3];
    const HALF: DataType = DataType::F16;
    static LATE: LazyLock<usize> = LazyLock::new(|| 3);
    static ROWS: u32 = 2;
    type Real = f32;
    fn two(_: &Sizes) -> usize {
        2
    }
    graph! {
        fn sized(x: Real[SIZES.rows, Sizes::COLUMNS]) -> HALF[..SHAPE] {
            const SHAPE: [usize; 2] = [3, 2];
            let a: f32[two(&SIZES) + SIZES.name.len(), *LATE] = x;
            let b: f32[ROWS as usize, _] = transpose(reshape(a, SHAPE));
            let one = TensorInfo::new(HALF, []).elements();
            cast(b * reshape(b[..1, ..one], []), HALF)
        }
    }
    accepts(sized::model());
}

#[test]
fn a_function_that_can_have_no_model_is_still_a_function() {
    struct Layer<'a>(&'a [f32]);
    graph! {
        impl Layer<'_> {
            fn scale<T>(&self, x: T[..s]) -> T[..s] {
                x * self.0[0]
            }
        }

        fn borrowing(x: f32[..], layer: &Layer<'_>, count: &mut usize, shared: std::rc::Rc<f32>) -> (f32[..], usize) {
            *count += 1;
            (layer.scale(x) * *shared, *count)
        }

        fn unsendable(x: f32[..], cell: std::rc::Rc<f32>) -> Result<f32[..], std::num::ParseIntError> {
            Ok(x * *cell * "2".parse::<i32>()?)
        }

        fn outer(x: f32[2, 3]) -> f32[2, 3] {
            let (y, count) = borrowing(x, &Layer(&[2.]), &mut 0, 1.0.into());
            unsendable(y * count, 1.0.into()).unwrap()
        }
    }
    accepts(outer::model());
}

#[test]
fn the_shape_check_can_be_switched_off() {
    graph! {
        #[unchecked]
        fn whole(x: f32[2, 3], never: bool) -> f32[2, 3] {
            if never { x @ x } else { x }
        }

        fn statement(x: f32[2, 3], never: bool) -> f32[2, 3] {
            #[unchecked]
            if never {
                return x @ x;
            }
            x
        }
    }
    accepts(whole::model(false));
    accepts(statement::model(false));
}

mod plain_rust {
    use std::cmp::{max, min};
    use std::mem::take;

    use popart::prelude::*;

    fn sum<T: std::iter::Sum>(items: impl IntoIterator<Item = T>) -> T {
        items.into_iter().sum()
    }

    fn square<T: std::ops::Mul + Copy>(number: T) -> T::Output {
        number * number
    }

    fn conv2d(text: impl AsRef<str>) -> usize {
        text.as_ref().len()
    }

    const fn three() -> usize {
        3
    }

    #[allow(non_camel_case_types)]
    type c64 = String;

    graph! {
        const fn twice(n: usize) -> usize {
            2 * n + three() - three()
        }

        #[allow(clippy::deref_addrof, clippy::diverging_sub_expression)]
        pub fn inferred(x: f32[2, 3], scale: &f32[]) -> f32[2, 3] {
            fn any<T: Default>() -> T {
                T::default()
            }
            fn none(_: usize) {}
            const PRODUCT: usize = 2**&3;
            let (pair, guard) = (&mut [1_usize, 2], std::cell::RefCell::new(2));
            let [first, _second] = pair;
            *first += PRODUCT ** guard.borrow();
            let [a, b] = any();
            none(a);
            none(b);
            let _ = "true".parse().unwrap() && { pair[0] > 1 } || return x;
            x * *scale
        }

        pub fn generic(x: f32[2, 3]) -> f32[2, 3] {
            let mut text = std::env::var("NO SUCH VARIABLE").unwrap_or(c64::with_capacity(1));
            let (list, pointer) = ([0_usize; three()], &const { three() });
            let activations: [fn(Tensor) -> Tensor; 2] = [|x| relu(x), |h| h.tanh()];
            let boxed: Box<dyn Fn(Tensor) -> Tensor + 'static> = Box::new(|x| tanh(x));
            let count = sum(list) + square(2_usize) + conv2d(take(&mut text)) + max(1, min(2, twice(3))) ** pointer;
            boxed(activations[0](x)) * count
        }
    }
}

#[test]
fn a_generic_function_may_have_an_ops_name() {
    accepts(plain_rust::generic::model());
}
