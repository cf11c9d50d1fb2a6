//! popart's side of `scripts/sweep`: builds one row's model, writes its results, and times it on request.
//!
//! The argument is JSON. It names a `folder` of inputs' bytes, their types and shapes, and the `threads`. With an `op` the
//! model is that row of `rows.rs`, and otherwise the folder's ONNX file. Each line of input is the length of a turn.

mod rows;

use std::error::Error;
use std::path::Path;
use std::time::Instant;
use std::{env, fs, io};

use popart::{DataType, Device, InferenceSession, Model, Tensor, TensorData, TensorInfo, TensorSpec, grad, onnx, ops};
use serde_json::{Value, from_value, json};

use rows::{ROWS, Row};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LEAST_CALLS: usize = 3;

fn main() -> Result<()> {
    match env::args().nth(1).as_deref() {
        Some("--list") => println!("{}", Value::from_iter(ROWS.iter().map(describe))),
        Some(request) if request.starts_with('{') => serve(&serde_json::from_str(request)?)?,
        _ => println!("scripts/sweep/run starts this benchmark"),
    }
    Ok(())
}

fn describe(row: &Row) -> Value {
    let Row { python, inputs, settings, has_gradient, .. } = row;
    json!({ "op": row.op(), "python": python, "inputs": inputs, "settings": settings, "has_gradient": has_gradient })
}

fn serve(request: &Value) -> Result<()> {
    let folder = Path::new(request["folder"].as_str().ok_or("no folder")?);
    let infos: Vec<(String, Vec<usize>)> = from_value(request["inputs"].clone())?;
    let read = |(index, (name, shape)): (usize, &(String, Vec<usize>))| -> Result<_> {
        let data_type = *DataType::ALL.iter().find(|it| it.name() == name).ok_or("an unknown type")?;
        Ok(TensorData::from_bytes(
            TensorInfo::new(data_type, shape),
            &fs::read(folder.join(format!("input_{index}")))?,
        )?)
    };
    let inputs = infos.iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
    let model = match ROWS.iter().find(|row| request["op"] == row.op()) {
        Some(row) => model_of(row, request["settings"].clone(), inputs.len()),
        None => onnx::load(folder.join("model.onnx"))?,
    };
    let mut session =
        InferenceSession::new(model, &Device::cpu().with_threads(from_value(request["threads"].clone())?))?;
    let mut call = || session.call::<Vec<TensorData>>(&inputs[..]);

    let mut infos = Vec::new();
    for (index, result) in call()?.iter().enumerate() {
        fs::write(folder.join(format!("output_{index}")), result.bytes())?;
        infos.push(json!([result.data_type().name(), result.shape()]));
    }
    println!("{}", Value::Array(infos));
    for line in io::stdin().lines() {
        let (seconds, turn, mut times) = (line?.parse::<f64>()?, Instant::now(), Vec::new());
        while turn.elapsed().as_secs_f64() < seconds || times.len() < LEAST_CALLS {
            let started = Instant::now();
            call()?;
            times.push(started.elapsed());
        }
        times.sort();
        println!("{}", times[times.len() / 2].as_secs_f64());
    }
    Ok(())
}

/// An input beyond the row's is the gradient of the first result. Then those of the float inputs follow the results.
fn model_of(row: &'static Row, settings: Value, inputs: usize) -> Model {
    let specs = (0..inputs).map(|index| TensorSpec::new(&format!("x{index}"), None, None, false)).collect();
    Model::new("row", specs, Vec::new(), move |inputs| {
        let inputs: Vec<_> = inputs.into_iter().flatten().collect();
        let (operands, seed) = inputs.split_at(row.inputs.len());
        let mut results = (row.body)(operands, &settings);
        if let &[seed] = seed {
            let floats: Vec<Tensor> = operands.iter().copied().filter(|it| it.data_type().is_float()).collect();
            results.extend(grad(ops::sum(results[0] * seed), floats));
        }
        results
    })
}
