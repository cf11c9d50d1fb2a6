//! A profile as JSON, in each of its versions.

use serde::Deserialize;
use serde_json::Value;

use super::{ESTIMATED, MEASURED, Profile};
use crate::types::{Error, Result, ensure};

/// The fields, at any depth, that only the IPU model's estimates fill. The JSON of a measurement has none of them.
const OF_TILES: &str = "machine cycles tile_average guesses_control_flow codelets stages max_tile_bytes fullest_tile tiles \
    tile_bytes code_bytes ipu on_io_tiles balance";

impl Profile {
    /// Everything, as JSON with a `version`.
    pub fn to_json(&self) -> String {
        match self.measured {
            Some(_) => self.to_value().to_string(),
            None => serde_json::to_string(self).expect("a profile has only plain fields"),
        }
    }

    pub(super) fn to_value(&self) -> Value {
        let mut json = serde_json::json!(self);
        if self.measured.is_some() {
            remove_fields(&mut json, &Vec::from_iter(OF_TILES.split(' ')));
        }
        json
    }

    /// Reads what [`Self::to_json`] wrote.
    pub fn from_json(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let invalid = |error| Error::other(error).context("this is no profile");
        let Header { version } = serde_json::from_str(json).map_err(invalid)?;
        let is_known = [ESTIMATED, MEASURED].contains(&version);
        ensure!(is_known, "the profile has version {version}, and this popart reads versions up to {MEASURED}");
        let profile: Self = serde_json::from_str(json).map_err(invalid)?;
        let Self { measured, machine, memory, ops, steps, .. } = &profile;
        let what = if measured.is_some() { "has" } else { "lacks" };
        ensure!(
            measured.is_some() == (version == MEASURED),
            "this is no profile of version {version}: it {what} measurements"
        );
        let is_consistent = machine.ipus.checked_mul(machine.tiles_per_ipu) == Some(memory.tiles.len())
            && if measured.is_some() {
                machine.ipus == 0 && profile.fits()
            } else {
                memory.fullest_tile < memory.tiles.len()
            }
            && memory.peak_step.is_none_or(|step| step < steps.len())
            && steps.iter().all(|step| step.op < ops.len() && step.ipu < machine.ipus.max(1))
            && profile.stages.iter().all(|run| run.ipu < machine.ipus && run.start <= run.end);
        ensure!(is_consistent, "the profile refers to a tile, a step or an op that it doesn't have");
        Ok(profile)
    }
}

fn remove_fields(json: &mut Value, names: &[&str]) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(|item| remove_fields(item, names)),
        Value::Object(fields) => {
            fields.retain(|name, _| !names.contains(&name.as_str()));
            fields.values_mut().for_each(|field| remove_fields(field, names));
        }
        _ => {}
    }
}
