//! A model's folder, as Hugging Face lays it out.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use popart::{Session, WeightFile};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

const DEFAULT_MODEL: &str = "distilbert/distilgpt2";
const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";

/// What the model needs of `config.json`.
#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_inner: Option<usize>,
    pub n_head: usize,
    pub n_layer: usize,
    pub layer_norm_epsilon: f64,
    pub attn_pdrop: f64,
    pub embd_pdrop: f64,
    pub resid_pdrop: f64,
    pub bos_token_id: Option<u32>,
    pub eos_token_id: Option<u32>,
}

/// What a file that leaves a field out means by that, in `transformers`.
impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 50257,
            n_positions: 1024,
            n_embd: 768,
            n_inner: None,
            n_head: 12,
            n_layer: 12,
            layer_norm_epsilon: 1e-5,
            attn_pdrop: 0.1,
            embd_pdrop: 0.1,
            resid_pdrop: 0.1,
            bos_token_id: Some(50256),
            eos_token_id: Some(50256),
        }
    }
}

impl Config {
    fn read(path: &Path) -> Result<Self> {
        let fields: Value = serde_json::from_slice(&fs::read(path)?)?;
        let assumed = [
            ("model_type", json!("gpt2")),
            ("activation_function", json!("gelu_new")),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("tie_word_embeddings", json!(true)),
        ];
        for (name, value) in assumed {
            let found = fields.get(name).unwrap_or(&value);
            ensure!(*found == value, "{name} is {found}, and only {value} is supported");
        }
        let config @ Self { n_embd, n_head, .. } = Self::deserialize(fields)?;
        ensure!(n_head > 0 && n_embd % n_head == 0, "an n_embd of {n_embd} doesn't divide among {n_head} heads");
        Ok(config)
    }
}

/// It neither cuts nor pads a text, whatever it was last set to do.
fn read_tokenizer(path: &Path) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_file(path)?;
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(tokenizer)
}

pub struct Pretrained {
    folder: PathBuf,
    pub config: Config,
    tokenizer: Tokenizer,
}

impl Pretrained {
    /// The model in a folder, or else the default one.
    pub fn open(folder: Option<PathBuf>) -> Result<Self> {
        let folder = folder.map_or_else(|| hub::fetch(DEFAULT_MODEL, &[CONFIG, TOKENIZER, WEIGHTS]), Ok)?;
        let (config, tokenizer) = (folder.join(CONFIG), folder.join(TOKENIZER));
        Ok(Self {
            config: Config::read(&config).context(config.display().to_string())?,
            tokenizer: read_tokenizer(&tokenizer).map_err(Error::msg).context(tokenizer.display().to_string())?,
            folder,
        })
    }

    /// The weights, without the masks and the copy of the embeddings that some files have.
    pub fn weights(&self) -> WeightFile {
        let file = WeightFile::new(&self.folder).strip_prefix("transformer.");
        file.ignore("*.attn.bias").ignore("*.attn.masked_bias").ignore("lm_head.weight")
    }

    /// Makes `folder` this model with a session's weights.
    pub fn save(&self, session: &mut Session, folder: &Path) -> Result<()> {
        session.save_weights(folder.join(WEIGHTS))?;
        for name in [CONFIG, TOKENIZER] {
            fs::write(folder.join(name), fs::read(self.folder.join(name))?)?;
        }
        Ok(())
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, false).map_err(Error::msg)?.get_ids().into())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(Error::msg)
    }
}
