//! A model's folder, as Hugging Face lays it out.

use std::fs;
use std::io::Read;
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
/// The files that show a folder to hold a model.
pub const FILES: [&str; 4] = [WEIGHTS, "model.safetensors.index.json", CONFIG, TOKENIZER];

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
    fn parse(json: &[u8]) -> Result<Self> {
        let fields: Value = serde_json::from_slice(json)?;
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
fn parse_tokenizer(json: &[u8]) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_bytes(json)?;
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(tokenizer)
}

pub struct Pretrained {
    folder: PathBuf,
    pub config: Config,
    tokenizer: Tokenizer,
    /// The files that these two came from, which a tuned model gets too.
    config_json: Vec<u8>,
    tokenizer_json: Vec<u8>,
}

impl Pretrained {
    /// The model in a folder, or else the default one.
    pub fn open(folder: Option<PathBuf>) -> Result<Self> {
        let folder = folder.map_or_else(|| hub::fetch(DEFAULT_MODEL, &[CONFIG, TOKENIZER, WEIGHTS]), Ok)?;
        let path = |name| folder.join(name).display().to_string();
        let read = |name| fs::read(folder.join(name)).context(path(name));
        let (config_json, tokenizer_json) = (read(CONFIG)?, read(TOKENIZER)?);
        let config = Config::parse(&config_json).context(path(CONFIG))?;
        let tokenizer = parse_tokenizer(&tokenizer_json).map_err(Error::from_boxed).context(path(TOKENIZER))?;
        Ok(Self { folder, config, tokenizer, config_json, tokenizer_json })
    }

    /// A hash of the configuration, the tokenizer and the weights, wherever they lie.
    pub fn sha256(&self) -> Result<String> {
        let mut hashes = hub::sha256(self.config_json.chain(&*self.tokenizer_json))?;
        for (name, data) in &self.weights().read()? {
            hashes += &hub::sha256(name.as_bytes().chain(data.bytes()))?;
        }
        Ok(hub::sha256(hashes.as_bytes())?)
    }

    /// The weights, without the masks and the copy of the embeddings that some files have.
    pub fn weights(&self) -> WeightFile {
        let file = WeightFile::new(&self.folder).strip_prefix("transformer.");
        file.ignore("*.attn.bias").ignore("*.attn.masked_bias").ignore("lm_head.weight")
    }

    /// Makes `folder` this model with a session's weights.
    pub fn save(&self, session: &mut Session, folder: &Path) -> Result<()> {
        for (name, json) in [(CONFIG, &self.config_json), (TOKENIZER, &self.tokenizer_json)] {
            let (partial, path) = (folder.join(format!(".{name}.partial")), folder.join(name));
            fs::write(&partial, json).and_then(|()| fs::rename(partial, &path)).context(path.display().to_string())?;
        }
        // They come last, so a folder that has weights has the rest.
        Ok(session.save_weights(folder.join(WEIGHTS))?)
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, false).map_err(Error::from_boxed)?.get_ids().into())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(Error::from_boxed)
    }
}
