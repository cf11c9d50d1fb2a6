//! Continuing a prompt, token after token.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use popart::ndarray::{Axis, aview1};
use popart::prelude::*;

use crate::model::next_token;
use crate::pretrained::Pretrained;

#[derive(clap::Args)]
pub struct Generate {
    /// The text to continue
    #[arg(allow_hyphen_values = true)]
    prompt: String,
    /// How many new tokens to add, unless the model ends the text first
    #[arg(long, value_name = "N", default_value_t = 40)]
    tokens: usize,
    /// 0 takes the likeliest token, and 1 samples from the model's distribution
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// What the samples follow from
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Generate {
    pub fn run(&self, pretrained: &Pretrained) -> Result<()> {
        let (config, mut tokens) = (&pretrained.config, pretrained.encode(&self.prompt)?);
        if tokens.is_empty() {
            tokens
                .push(config.bos_token_id.context("the prompt is empty, and the model has no token to begin a text")?);
        }
        // The last new token is never read.
        let (given, most) = (tokens.len(), config.n_positions);
        let room = (given - 1).saturating_add(self.tokens);
        ensure!(
            room <= most,
            "{given} tokens of prompt and {} new ones exceed the model's {most} positions",
            self.tokens
        );
        ensure!(self.temperature >= 0.0 && self.temperature.is_finite(), "the temperature must be a number from 0 up");

        let mut options = SessionOptions::default();
        options.seed = self.seed;
        let model = next_token::model(room.max(2), self.temperature, config);
        let mut session = InferenceSession::builder(model, &Device::cpu()).options(options).build()?;
        session.load_weights(pretrained.weights())?;

        let (mut read, mut printed) = (0, String::new());
        for _ in 0..self.tokens {
            // A character may take several tokens, and is a replacement until it has them all.
            print_rest(pretrained.decode(&tokens)?.trim_end_matches(char::REPLACEMENT_CHARACTER), &mut printed)?;
            let token: u32 = session.call(aview1(&tokens[read..]).insert_axis(Axis(0)))?;
            if Some(token) == config.eos_token_id {
                break;
            }
            read = tokens.len();
            tokens.push(token);
        }
        print_rest(&(pretrained.decode(&tokens)? + "\n"), &mut printed)
    }
}

/// Prints what `text` adds to `printed`. It is decoded whole, since a token's spacing may depend on its neighbours.
fn print_rest(text: &str, printed: &mut String) -> Result<()> {
    let rest = text.strip_prefix(&**printed).context("the tokenizer has changed text that was printed")?;
    io::stdout().write_all(rest.as_bytes())?;
    *printed += rest;
    Ok(io::stdout().flush()?)
}
