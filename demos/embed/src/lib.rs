//! MiniLM from its ONNX file, as a function from sentences to vectors.

pub mod output;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Error, Result};
use popart::Model;
use popart::prelude::*;
use tokenizers::{Encoding, PaddingParams, Tokenizer, TruncationParams};

const DEFAULT_MODEL: &str = "Xenova/all-MiniLM-L6-v2";
const TOKENIZER: &str = "tokenizer.json";
const NESTED_ONNX: &str = "onnx/model.onnx";

graph! {
    /// Each sentence as a vector of length 1: the direction of the mean of its tokens' features.
    pub fn embeddings(input_ids: i64[batch, tokens], attention_mask: i64[batch, tokens], body: &Model) -> f32[batch, _] {
        let token_type_ids = zeros_like(input_ids);
        let outputs = body(input_ids = input_ids, attention_mask = attention_mask, token_type_ids = token_type_ids) as "body";
        let total = sum(outputs[0] * (attention_mask[..., None] as f32), axis = 1);
        total * rsqrt(sum(square(total), axis = 1))[.., None]
    }
}

/// A model's folder, as Hugging Face lays it out.
pub struct Pretrained {
    /// The ONNX file.
    pub path: PathBuf,
    tokenizer: Tokenizer,
}

impl Pretrained {
    /// The model in a folder, or else the default one. It reads a sentence's first `most_tokens` tokens.
    pub fn open(folder: Option<PathBuf>, most_tokens: usize) -> Result<Self> {
        let folder = folder.map_or_else(|| hub::fetch(DEFAULT_MODEL, &[TOKENIZER, NESTED_ONNX]), Ok)?;
        let path = folder.join(if folder.join(NESTED_ONNX).exists() { NESTED_ONNX } else { "model.onnx" });
        let file = folder.join(TOKENIZER);
        let mut tokenizer =
            Tokenizer::from_file(&file).map_err(Error::from_boxed).context(file.display().to_string())?;
        let truncation = TruncationParams { max_length: most_tokens, ..TruncationParams::default() };
        tokenizer
            .with_padding(Some(PaddingParams::default()))
            .with_truncation(Some(truncation))
            .map_err(Error::from_boxed)?;
        Ok(Self { path, tokenizer })
    }

    /// The inputs of [`embeddings()`]: a row of tokens for each sentence, padded to the longest, and which of them are real.
    pub fn encode(&self, sentences: Vec<&str>) -> Result<[Array2<i64>; 2]> {
        let rows = self.tokenizer.encode_batch_fast(sentences, true).map_err(Error::from_boxed)?;
        let shape = (rows.len(), rows.first().map_or(0, Encoding::len));
        let matrix =
            |part: fn(&Encoding) -> &[u32]| Array2::from_shape_fn(shape, |(row, at)| part(&rows[row])[at].into());
        Ok([matrix(Encoding::get_ids), matrix(Encoding::get_attention_mask)])
    }
}

/// Ends a command, with a line for its error.
pub fn finish(outcome: Result<()>) -> ExitCode {
    outcome
        .inspect_err(|error| eprintln!("error: {}", hub::one_line(error)))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
