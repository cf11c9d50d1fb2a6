//! Weights as Hugging Face lays them out: one file, or shards with an index.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufReader;
use std::path::Path;

use serde::Deserialize;

use super::format::{self, Receiver};
use crate::types::{Error, Result, bail, ensure, file};

const IN_A_FOLDER: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

#[derive(Deserialize)]
struct Index {
    /// Each array's shard.
    weight_map: BTreeMap<String, String>,
}

/// Reads the arrays of a file, an index or a folder whose names are `wanted`.
pub fn read(path: &Path, wanted: &dyn Fn(&str) -> bool, receive: Receiver<'_>) -> Result<()> {
    if path.is_dir() {
        let Some(file) = IN_A_FOLDER.map(|name| path.join(name)).into_iter().find(|file| file.is_file()) else {
            bail!("{}: the folder has neither {} nor {}", path.display(), IN_A_FOLDER[0], IN_A_FOLDER[1]);
        };
        read(&file, wanted, receive)
    } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        read_indexed(path, wanted, receive).map_err(|error| error.context(path.display()))
    } else {
        format::read(path, wanted, receive).map(drop)
    }
}

fn read_indexed(path: &Path, wanted: &dyn Fn(&str) -> bool, receive: Receiver<'_>) -> Result<()> {
    let Index { weight_map } = serde_json::from_reader(BufReader::new(file::open(path)?.0))
        .map_err(|error| Error::other(error).context("it is no index of safetensors shards"))?;
    let mut found = BTreeSet::new();
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        ensure!(file::stays_inside(shard), "the shard '{shard}' lies outside its folder");
        format::read(&path.with_file_name(shard), wanted, &mut |name, data| {
            ensure!(found.insert(name.clone()), "'{name}' is in '{shard}' and in another shard");
            receive(name, data)
        })?;
    }
    match weight_map.iter().find(|(name, _)| wanted(name) && !found.contains(*name)) {
        Some((name, shard)) => bail!("it lists '{name}', which '{shard}' doesn't have"),
        None => Ok(()),
    }
}
