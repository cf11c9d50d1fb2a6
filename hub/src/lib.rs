//! Fetches published models from Hugging Face, or from the mirror that `HF_ENDPOINT` names.
//!
//! It makes plain requests, because the `hf-hub` crate's blocking client needs headers on ranged replies that mirrors drop.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;
use ureq::tls::{RootCerts, TlsConfig};

/// A folder in the user's cache that has these files of a repository. Each is downloaded once.
pub fn fetch(repository: &str, files: &[&str]) -> Result<PathBuf> {
    let folder = dirs::cache_dir().context("there is no folder for caches")?.join("popart").join(repository);
    let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    for file in files.iter().filter(|file| !folder.join(file).exists()) {
        let url = format!("{}/{repository}/resolve/main/{file}", endpoint.trim_end_matches('/'));
        download(&url, &folder.join(file)).with_context(|| format!("fetching {file} of {repository}"))?;
    }
    Ok(folder)
}

/// The file appears only when it is whole.
fn download(url: &str, path: &Path) -> Result<()> {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let body = ureq::Agent::config_builder().tls_config(tls).build().new_agent().get(url).call()?.into_body();
    let bytes = body.content_length().unwrap_or(0);
    let bar = ProgressBar::new(bytes).with_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}")?);
    let folder = path.with_file_name("");
    fs::create_dir_all(&folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    io::copy(&mut bar.wrap_read(body.into_reader()), &mut file)?;
    file.persist(path)?;
    Ok(())
}
