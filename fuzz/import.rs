//! Loads a mutated ONNX file and runs it. Any error will do, but no panic, abort or hang.

#![no_main]

use std::sync::LazyLock;

use fastrand::Rng;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use popart::prelude::*;
use popart::{Result, TensorData, onnx};
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

/// Numbers at which arithmetic on shapes goes wrong.
const EDGES: [i64; 14] = [0, 1, 2, 3, 17, -1, -2, -17, 1 << 31, 1 << 32, 1 << 62, i64::MAX, i64::MIN, i64::MIN + 1];

fn run(file: &[u8]) -> Result<Vec<TensorData>> {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::cpu().with_threads(1));
    let mut options = SessionOptions::default();
    options.memory_budget = Some(1 << 20);
    InferenceSession::builder(onnx::from_bytes(file)?, &DEVICE).options(options).build()?.call(())
}

fuzz_target!(|file: &[u8]| drop(run(file)));

// A change to a byte mostly breaks the lengths around it, so most changes are to a field.
fuzz_mutator!(|file: &mut [u8], size: usize, room: usize, seed: u32| {
    let mut random = Rng::with_seed(seed.into());
    match mutated(&file[..size], &mut random) {
        Some(new) if new.len() <= room && random.u8(..8) > 0 => {
            file[..new.len()].copy_from_slice(&new);
            new.len()
        }
        _ => fuzzer_mutate(file, size, room),
    }
});

/// A message's fields: the number and kind of each, its content, and all of its bytes.
fn fields(mut rest: &[u8]) -> Option<Vec<(u32, WireType, &[u8], &[u8])>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let start = rest;
        let (number, kind) = decode_key(&mut rest).ok()?;
        let length = match kind {
            WireType::Varint => decode_varint(&mut rest).map(|_| 0).ok()?,
            WireType::LengthDelimited => decode_varint(&mut rest).ok()? as usize,
            WireType::ThirtyTwoBit => 4,
            _ => return None,
        };
        let content = rest.split_off(..length)?;
        fields.push((number, kind, content, &start[..start.len() - rest.len()]));
    }
    Some(fields)
}

/// A message with one field dropped, doubled or changed, at any depth.
fn mutated(message: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let fields = fields(message).filter(|fields| !fields.is_empty())?;
    // The longer a field is, the more there is in it to change.
    let chosen = random.choice(Vec::from_iter((0..fields.len()).flat_map(|at| vec![at; fields[at].3.len()])))?;
    let ((number, kind, content, whole), mut new) = (fields[chosen], Vec::new());
    encode_key(number, kind, &mut new);
    match (kind, random.u8(..20)) {
        (_, 0) => new.clear(),
        (_, 1) => new = whole.repeat(2),
        (WireType::Varint, ..8) => encode_varint(random.u64(..30), &mut new),
        (WireType::Varint, _) => encode_varint(random.choice(EDGES)?.cast_unsigned(), &mut new),
        (WireType::ThirtyTwoBit, _) => new.extend(random.choice([0., -1., 1e30, f32::INFINITY, f32::NAN])?.to_le_bytes()),
        _ => {
            let content = mutated(content, random).or_else(|| with_an_edge(content, random))?;
            encode_varint(content.len() as u64, &mut new);
            new.extend(content);
        }
    }
    Some(fields.iter().enumerate().flat_map(|(at, field)| if at == chosen { &new } else { field.3 }).copied().collect())
}

/// A tensor's raw data with one `i64` replaced.
fn with_an_edge(data: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let mut data = data.to_vec();
    *random.choice(data.as_chunks_mut().0)? = random.choice(EDGES)?.to_le_bytes();
    Some(data)
}
