//! Collectives and their gradients.

use popart::Result;
use popart::ops::{AllGather, all_gather, all_reduce, reduce_scatter, replica_index};
use popart::prelude::*;

use super::inference;
use crate::common::{assert_fails, devices};

graph! {
    fn reduced(x: f32[n], reduction: &str) -> f32[n] {
        all_reduce(x, reduction = reduction)
    }

    fn members(size: usize, stride: usize) -> i64[1, size] {
        expand_dims(all_gather(replica_index(), group_size = size, stride = stride), 0)
    }

    fn along_columns(x: f32[2, 2]) -> (f32[2, 4], f32[2, 1]) {
        (all_gather(x, axis = 1), reduce_scatter(x, axis = -1))
    }

    fn gradients(x: f32[2], y: f32[2]) -> (f32[2], f32[2], f32[2], f32[2]) {
        let gathered = sum(all_gather(x) * concat([y, 10.0 * y]));
        let scattered = sum(reduce_scatter(x) * y[..1]);
        let (average, largest) = (all_reduce(x, reduction = "mean"), all_reduce(x, reduction = "max"));
        (grad(sum(average * y), x), grad(sum(largest * y), x), grad(gathered, x), grad(scattered, x))
    }

    fn doubled_in_a_loop(x: f32[1]) -> f32[1] {
        repeat(3, x, |x| all_reduce(x))
    }

    fn only_the_first(x: f32[1]) -> f32[1] {
        cond(ops::equal(replica_index(), 0), || all_reduce(x), || x)
    }

    fn scattered(x: f32[n]) -> f32[] {
        sum(reduce_scatter(x))
    }
}

#[test]
fn all_reduce_folds_the_replicas_in_order() -> Result<()> {
    type Fold = fn(f32, f32) -> f32;
    let folds: [(&str, Fold); 5] =
        [("sum", |a, b| a + b), ("mean", |a, b| a + b), ("prod", |a, b| a * b), ("max", f32::max), ("min", f32::min)];
    for (device, (replicas, length)) in devices().iter().cycle().zip([(1, 2), (2, 0), (3, 5), (3, 7), (4, 1)]) {
        let x = Array1::from_shape_fn(replicas * length, |index| (index * 7 % 11) as f32 - 4.);
        for (name, fold) in folds {
            let found: Array1<f32> = inference(reduced::model(name), replicas, device)?.call(&x)?;
            let total = |index: usize| (0..replicas).map(|it| x[it * length + index % length]).reduce(fold).unwrap();
            let divisor = if name == "mean" { replicas as f32 } else { 1. };
            assert_eq!(found, Array1::from_shape_fn(x.len(), total) / divisor, "{name} of {replicas}");
        }
    }
    Ok(())
}

#[test]
fn groups_have_a_size_and_a_stride() -> Result<()> {
    for (size, stride, groups) in [(4, 1, "00001111"), (4, 2, "01010101"), (2, 2, "01012323"), (1, 1, "01234567")] {
        let found: Array2<i64> = inference(members::model(size, stride), 8, &Device::cpu())?.call(())?;
        for (row, group) in found.rows().into_iter().zip(groups.chars()) {
            assert_eq!(row.to_vec(), groups.match_indices(group).map(|(at, _)| at as i64).collect::<Vec<_>>());
        }
    }
    Ok(())
}

#[test]
fn gathering_and_scattering_follow_an_axis() -> Result<()> {
    for device in devices() {
        let x = array![[1f32, 2.], [3., 4.], [10., 20.], [30., 40.]];
        let (gathered, scattered): (Array2<f32>, Array2<f32>) =
            inference(along_columns::model(), 2, &device)?.call(&x)?;
        assert_eq!(gathered, array![[1., 2., 10., 20.], [3., 4., 30., 40.], [1., 2., 10., 20.], [3., 4., 30., 40.]]);
        assert_eq!(scattered, array![[11.], [33.], [22.], [44.]]);
    }
    Ok(())
}

#[test]
fn gradients_are_those_of_all_the_losses_together() -> Result<()> {
    for device in devices() {
        let (x, y) = (array![5f32, 1., 2., 3.], array![1f32, 2., 4., 8.]);
        let found: Vec<Array1<f32>> = inference(gradients::model(), 2, &device)?.call((&x, &y))?;
        let (mean, max) = (array![2.5, 5., 2.5, 5.], array![5., 0., 0., 10.]);
        assert_eq!(found, [mean, max, array![5., 10., 50., 100.], array![1., 4., 1., 4.]]);
    }
    Ok(())
}

#[test]
fn collectives_run_in_loops_and_cost_cycles() -> Result<()> {
    let mut session = inference(doubled_in_a_loop::model(), 2, &Device::ipu_model())?;
    assert_eq!(session.call::<Array1<f32>>(array![1f32, 2.])?, array![12., 12.]);
    assert!(session.profile()?.cycles.inter_ipu > 0);
    Ok(())
}

#[test]
fn a_builder_needs_the_size_of_a_group() -> Result<()> {
    let model = |op: AllGather| {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorInfo::new(DataType::I32, [1]));
        builder.output("all", op.apply(x));
        builder.finish()
    };
    assert_fails(model(AllGather::new()), &["all_gather", "group_size"]);
    let pairs = model(AllGather::new().group_size(2))?;
    assert_eq!(inference(pairs.clone(), 2, &Device::cpu())?.call::<Array1<i32>>(array![3, 4])?, array![3, 4, 3, 4]);
    assert_fails(inference(pairs, 1, &Device::cpu())?.call::<Array1<i32>>(array![3]), &["groups of 2"]);
    Ok(())
}

#[test]
fn misuse_is_an_error() -> Result<()> {
    let call = |model, x: Array1<f32>| inference(model, 2, &Device::cpu())?.call::<Array1<f32>>(x);
    assert_fails(call(only_the_first::model(), array![1., 2.]), &["all_reduce", "same branches"]);
    assert_fails(call(reduced::model("add"), array![1., 2.]), &["\"add\"", "\"sum\""]);
    assert_fails(call(scattered::model(), Array1::ones(6)), &["f32[3] has no 2 equal parts"]);
    let uneven = inference(members::model(2, 2), 6, &Device::cpu())?.call::<Array2<i64>>(());
    assert_fails(uneven, &["6 replicas", "groups of 2", "stride of 2"]);
    Ok(())
}
