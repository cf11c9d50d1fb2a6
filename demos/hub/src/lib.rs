//! Fetches published models from Hugging Face, into the cache that Python's `huggingface_hub` uses.
//!
//! It makes plain requests. The `hf-hub` crate needs headers on ranged replies that mirrors drop, and builds an async
//! runtime and a Xet client.

mod cache;
mod checksum;
mod remote;
mod settings;
#[cfg(test)]
mod tests;

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cache::Cache;
pub use checksum::sha256;
use remote::{Remote, Transient};
use settings::Settings;

/// A folder in the cache that has these files of a repository, all from the last commit of its main branch.
///
/// If the hub doesn't give them, it is the folder of an earlier call.
pub fn fetch(repository: &str, files: &[&str]) -> Result<PathBuf> {
    fetch_with(&Settings::read(&|name| env::var(name))?, repository, files)
}

/// An error and its causes as one line. A cause is left out if the error before it has told it, as popart's do.
pub fn one_line(error: &anyhow::Error) -> String {
    let mut line = error.to_string();
    for (outer, cause) in error.chain().zip(error.chain().skip(1)) {
        if outer.is::<Transient>() {
            break;
        }
        if !outer.to_string().contains(&cause.to_string()) {
            line += &format!(": {cause}");
        }
    }
    line
}

fn fetch_with(settings: &Settings, repository: &str, files: &[&str]) -> Result<PathBuf> {
    let cache = Cache::new(&settings.cache, repository);
    let cached = cache.main().filter(|folder| files.iter().all(|file| folder.join(file).is_file()));
    if let Some(variable) = settings.offline {
        let (files, root) = (files.join(", "), settings.cache.display());
        return cached.with_context(|| format!("{variable} is set, and {root} doesn't have {files} of {repository}"));
    }
    // With a copy at hand, nobody should wait for a hub that is down.
    let remote = Remote::new(settings, repository, if cached.is_some() { 0 } else { 3 });
    match (update(&remote, &cache, files).with_context(|| format!("fetching {repository}")), cached) {
        (Err(error), Some(folder)) => {
            eprintln!("Using the cached copy after an error in {}", one_line(&error));
            Ok(folder)
        }
        (outcome, _) => outcome,
    }
}

fn update(remote: &Remote, cache: &Cache, files: &[&str]) -> Result<PathBuf> {
    let describe = |&file| remote.describe(file).with_context(|| file.to_owned());
    let entries: Vec<_> = files.iter().map(describe).collect::<Result<_>>()?;
    let commit = &entries.first().context("no file is named")?.commit;
    ensure!(entries.iter().all(|entry| entry.commit == *commit), "it changed in the meantime; try again");
    for entry in &entries {
        cache.add(entry, |file| remote.download(entry, file)).with_context(|| entry.name.clone())?;
    }
    // This comes last, so that the earlier snapshot serves until the new one is whole.
    cache.set_main(commit)
}

/// What the hub says of a file.
struct Entry {
    /// Its path in the repository.
    name: String,
    commit: String,
    checksum: checksum::Checksum,
    size: Option<u64>,
}
