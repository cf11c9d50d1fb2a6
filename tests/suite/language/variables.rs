//! `var`, `buffer` and `state`, and their names.

use popart::ndarray::{Array1, Array2, arr0, array};
use popart::prelude::*;
use popart::{AnchorReturnType, Model};

use super::build;
use crate::common::{assert_fails, devices};

graph! {
    fn dense(x: f32[batch, inputs], width: usize) -> f32[batch, width] {
        var w: f32[inputs, width] = init::he_normal();
        var b: f32[width] = init::zeros();
        x @ w + b
    }
}

fn weights(model: Model) -> Vec<String> {
    let mut session = InferenceSession::new(model, &Device::cpu()).unwrap();
    session.call::<Array2<f32>>(Array2::<f32>::zeros((1, 2))).unwrap();
    session.read_weights().unwrap().iter().map(|(name, data)| format!("{name}: {}", data.info())).collect()
}

#[test]
fn only_as_adds_to_a_name() {
    graph! {
        fn block(x: f32[batch, d]) -> f32[batch, d] {
            buffer scale: f32[] = init::ones();
            state seen: i32[] = init::zeros();
            seen += batch;
            scale * (dense(x, d) as "inner")
        }

        fn stack(x: f32[batch, 2]) -> f32[batch, 1] {
            let mut renamed = x;
            for i in 0..1 {
                renamed = block(renamed) as "h.{i}";
            }
            let nested = { dense(renamed, 3) as "a" } as "outer";
            dense(relu(dense(nested, 4) as "hidden"), 1) as "out"
        }
    }
    let expected = [
        "h.0.inner.b: f32[2]",
        "h.0.inner.w: f32[2, 2]",
        "h.0.scale: f32[]",
        "hidden.b: f32[4]",
        "hidden.w: f32[3, 4]",
        "out.b: f32[1]",
        "out.w: f32[4, 1]",
        "outer.a.b: f32[3]",
        "outer.a.w: f32[2, 3]",
    ];
    assert_eq!(weights(stack::model()), expected);
}

#[test]
fn a_weight_is_tied_by_passing_it() {
    graph! {
        fn project(x: f32[batch, n], w: f32[n, m]) -> f32[batch, m] {
            x @ w
        }

        fn tied(x: f32[batch, 2]) -> f32[batch, 2] {
            var w: f32[2, 3] = array![[1., 2., 3.], [4., 5., 6.]];
            project(project(x, w), transpose(w))
        }
    }
    assert_eq!(weights(tied::model()), ["w: f32[2, 3]"]);
    assert_eq!(super::run::<Array2<f32>>(tied::model(), &array![[1f32, 0.]]), array![[14., 32.]]);
}

#[test]
fn a_name_made_twice_cites_both_lines() {
    const LINE: u32 = line!();
    graph! {
        fn calls(x: f32[1, 2]) -> f32[1, 2] {
            let h = dense(x, 2) as "same";
            dense(h, 2) as "same"
        }

        fn declares(x: f32[1, 2]) -> f32[1, 2] {
            var w: f32[] = init::ones();
            dense(x * w, 2)
        }
    }
    let line = |offset| format!("{}:{}:", file!(), LINE + offset);
    assert_fails(build(calls::model(), &[&[1, 2]]), &["'same.w' is made twice", &line(3), &line(4)]);
    let text = assert_fails(build(declares::model(), &[&[1, 2]]), &["'w' is made twice", &line(8)]);
    assert_eq!(text.matches(file!()).count(), 2);
}

#[test]
fn reads_and_writes_keep_their_order() -> popart::Result<()> {
    graph! {
        fn remember(x: f32[n]) -> (f32[4], f32[4], f32[]) {
            state cache: f32[4] = init::zeros();
            state filled: i32[] = init::zeros();
            buffer total: f32[] = init::zeros();
            let before = cache;
            cache[filled..filled + n] = x;
            filled += n;
            popart::repeat(2, (), |()| total = total + sum(x));
            (before, cache, total)
        }
    }
    type Found = (Array1<f32>, Array1<f32>, f32);
    for device in devices() {
        let mut session = InferenceSession::new(remember::model(), &device)?;
        assert_eq!(session.call::<Found>(array![1f32, 2.])?, (Array1::zeros(4), array![1., 2., 0., 0.], 6.));
        assert_eq!(session.call::<Found>(array![3f32])?, (array![1., 2., 0., 0.], array![1., 2., 3., 0.], 12.));
        session.reset_state()?;
        assert_eq!(session.call::<Found>(array![4f32])?, (Array1::zeros(4), array![4., 0., 0., 0.], 20.));
    }
    Ok(())
}

#[test]
fn as_also_names_a_tensor() -> popart::Result<()> {
    graph! {
        fn doubled(x: f32[]) -> f32[] {
            ((x * 2) as "twice") + 1
        }
    }
    let flow = popart::DataFlow::new(1).anchor("twice", AnchorReturnType::Final);
    let mut session = InferenceSession::builder(doubled::model(), &Device::cpu()).data_flow(flow).build()?;
    assert_eq!(session.run(popart::StepIo::new().input("x", &arr0(4f32)))?["twice"], arr0(8f32).into());
    Ok(())
}
