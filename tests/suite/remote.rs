//! Remote buffers and remote variables.

use popart::ops::{remote_load, remote_load_, remote_store, remote_variable};
use popart::prelude::*;
use popart::{Arrays, RemoteBuffer, TensorData};

use crate::common::{assert_fails, devices};

fn buffer(shape: &[usize], entries: usize) -> popart::Result<RemoteBuffer> {
    RemoteBuffer::new("store", TensorInfo::new(DataType::F32, shape), entries)
}

#[test]
fn a_load_is_three_tensors_and_then_runs() -> popart::Result<()> {
    let bits = |case: usize| std::array::from_fn(|bit| case >> bit & 1 == 1);
    for [is_cube, is_long, is_half, is_tensor_offset, is_in_place] in (0..32).map(bits) {
        let shape = if is_cube { vec![7, 11, 13] } else { vec![17, 19] };
        let numbers = ArrayD::from_shape_fn(shape, |index| (index[0] * 19 + index[1]) as f32);
        let entry: TensorData = if is_half { numbers.mapv(f16::from_f32).into() } else { numbers.into() };
        let buffer = RemoteBuffer::new("store", entry.info().clone(), if is_long { 5 } else { 3 })?;

        let mut builder = Builder::new();
        let offset = if is_tensor_offset { builder.constant(array![0i32]) } else { 0.into() };
        let loaded = match is_in_place {
            true => remote_load_(&buffer, offset, builder.weight("t", TensorData::zeros(entry.info().clone())?)),
            false => remote_load(&buffer, offset),
        };
        let ir = builder.ir()?;
        let graph = ir.main_graph();
        assert_eq!((graph.tensor_count(), graph.variable_names().len()), (3, usize::from(is_in_place)));
        assert!(graph.op_names().contains(&if is_in_place { "RemoteLoadInplace" } else { "RemoteLoad" }));

        builder.output("loaded", loaded);
        let model = builder.finish()?;
        for device in devices() {
            let mut session = InferenceSession::new(&model, &device)?;
            session.write_remote(&buffer, 0, &entry)?;
            assert_eq!(session.call::<TensorData>(())?, entry);
            assert_eq!(session.read_weights()?.get("t").ok(), is_in_place.then_some(&entry));
        }
    }
    Ok(())
}

graph! {
    /// Swaps `x` with an entry, and reads that again.
    fn swap(x: f32[2], at: i32[], store: &RemoteBuffer) -> (f32[2], f32[2]) {
        let before = remote_load(store, at + 1);
        remote_store(store, at + 1, x);
        (before, remote_load(store, at + 1))
    }

    fn count_remotely(store: &RemoteBuffer) -> f32[2] {
        remote_variable("counter", store, 1, array![10f32, 20.]);
        let counted = remote_load(store, 1) + 1.0;
        remote_store(store, 1, counted);
        counted
    }
}

#[test]
fn stores_and_loads_keep_their_order() -> popart::Result<()> {
    let store = buffer(&[2], 3)?;
    for device in devices() {
        let mut session = InferenceSession::new(swap::model(&store), &device)?;
        let (first, second) = (array![1f32, 2.], array![3f32, 4.]);
        assert_eq!(session.call::<(Array1<f32>, Array1<f32>)>((&first, 1))?, (array![0., 0.], first.clone()));
        assert_eq!(session.call::<(Array1<f32>, Array1<f32>)>((&second, 1))?, (first.clone(), second.clone()));
        assert_eq!(session.read_remote(&store, 2)?, second.into());
        for (at, offset) in [(2, "offset 3"), (-2, "offset -1")] {
            assert_fails(
                session.call::<Vec<TensorData>>((&first, at)),
                &["remote.rs", "remote_load: ", offset, "has 3 entries"],
            );
        }
    }
    Ok(())
}

#[test]
fn a_remote_variable_is_read_and_written_with_the_weights() -> popart::Result<()> {
    let store = buffer(&[2], 2)?;
    for device in devices() {
        let mut session = InferenceSession::new(count_remotely::model(&store), &device)?;
        assert_eq!(session.call::<Array1<f32>>(())?, array![11., 21.]);
        assert_eq!(session.read_weights()?["counter"], array![11f32, 21.].into());
        session.write_weights(&Arrays::from_iter([("counter", array![0f32, 5.])]))?;
        assert_eq!(session.call::<Array1<f32>>(())?, array![1., 6.]);
    }
    Ok(())
}

#[test]
fn what_does_not_match_a_buffer_is_refused() -> popart::Result<()> {
    assert_fails(buffer(&[2], 0), &["at least one entry"]);
    let (store, wider) = (buffer(&[2], 3)?, buffer(&[5], 3)?);
    let mut session = InferenceSession::new(swap::model(&wider), &Device::cpu())?;
    assert_fails(session.prepare_device(), &["remote_store", "f32[2] doesn't match", "f32[5]"]);
    let mut session = InferenceSession::new(swap::model(&store), &Device::cpu())?;
    assert_fails(session.write_remote(&store, 0, array![1i32, 2]), &["i32[2] doesn't match"]);
    assert_fails(session.read_remote(&store, 3), &["offset 3 is out of range"]);
    let builder = Builder::new();
    remote_load(&store, 3);
    assert_fails(builder.finish(), &["offset 3 is out of range"]);
    Ok(())
}

#[test]
fn entries_cost_transfers_and_no_tile_memory() -> popart::Result<()> {
    let profile = |entries| {
        InferenceSession::new(count_remotely::model(&buffer(&[2], entries)?), &Device::ipu_model())?.profile()
    };
    let (few, many) = (profile(2)?, profile(1 << 30)?);
    assert_eq!(few.memory.total_bytes, many.memory.total_bytes);
    assert!(few.cycles.remote > 0);
    Ok(())
}
