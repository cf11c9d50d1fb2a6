//! An op that stops the device to ask the host: here, to look rows up in a table that only the host has.

use std::collections::HashMap;

use popart::prelude::*;

/// The row that the host keeps for each key.
#[custom_op(domain = "com.example", version = 1, signature = (keys: i64[n]) -> f32[n, self.width], side_effect)]
pub struct LookUp {
    width: usize,
}

impl Grow for LookUp {
    fn grow(&self, graph: &mut TileGraph, keys: View, rows: View) -> popart::Result<()> {
        graph.call_host("table", [&keys], [&rows]);
        Ok(())
    }
}

graph! {
    fn row_sums(keys: i64[n]) -> f32[n] {
        sum(look_up(keys, 2), axis = 1)
    }
}

fn main() -> popart::Result<()> {
    let table = HashMap::from([(7, array![1.0f32, 2.0]), (1 << 40, array![30.0, 40.0])]);
    let mut session = InferenceSession::new(row_sums::model(), &Device::ipu_model())?;
    session.connect_host_function("table", move |inputs, outputs| {
        let mut rows = outputs[0].view_mut::<f32>()?;
        for (key, mut row) in inputs[0].as_slice::<i64>()?.iter().zip(rows.rows_mut()) {
            row.assign(table.get(key).ok_or_else(|| popart::Error::new(format!("there is no key {key}")))?);
        }
        Ok(())
    })?;

    let sums: Array1<f32> = session.call(&array![1i64 << 40, 7])?;
    assert_eq!(sums, array![70.0, 3.0]);
    println!("{sums}, after an estimated {} cycles of waiting for the host", session.profile()?.cycles.host);

    let missing = session.call::<Array1<f32>>(&array![8i64]).expect_err("8 is no key");
    assert!(missing.message().contains("there is no key 8"));
    println!("{missing}");
    Ok(())
}
