//! The page: one file with its style, its scripts and the profile.

use rustc_hash::FxHashMap;
use serde_json::{Map, Value, json};

use super::Profile;
use super::shares::{IDLE, Shares};

const SHARED_SCRIPTS: [&str; 4] = [
    include_str!("page/page.js"),
    include_str!("page/chart.js"),
    include_str!("page/plots.js"),
    include_str!("page/tables.js"),
];

impl Profile {
    /// One page that needs no other file: memory by step, the timeline and a table of ops, and for an IPU its tiles.
    pub fn to_html(&self) -> String {
        self.to_html_saying(self.check_memory().err().map(|error| error.to_string()))
    }

    /// The same, with the caller's words for why the program doesn't fit.
    #[doc(hidden)]
    pub fn to_html_saying(&self, error: Option<String>) -> String {
        let (mut profile, shares) = (self.to_value(), Shares::of(self));
        for (row, (op, busy)) in profile["ops"].as_array_mut().into_iter().flatten().zip(&shares.ops) {
            (row["busy"], row["pass"], row["block"]) = (json!(busy), json!(op.pass()), json!(op.block()));
        }
        for list in ["/ops", "/steps", "/stages", "/memory/tiles", "/memory/variables"] {
            profile.pointer_mut(list).into_iter().for_each(|rows| *rows = columns(rows.take()));
        }
        let data = json!({
            "profile": profile,
            "error": error,
            "inputs": Vec::from_iter(self.inputs.iter().map(|input| format!("{}: {}", input.name, input.info()))),
            "choices": Vec::from_iter(self.choice_lines()),
            "idle": { "name": IDLE, "busy": shares.idle },
            "whole": shares.whole,
        });
        // In JSON a `<` can only stand in a string, where this escape means the same and can't close the element.
        let data = data.to_string().replace('<', "\\u003c");
        let own =
            if self.measured.is_some() { include_str!("page/measured.js") } else { include_str!("page/estimated.js") };
        let (style, script) = (include_str!("page/page.css"), SHARED_SCRIPTS.join("\n") + own);
        format!(include_str!("page/page.html"), style = style, script = script, data = data)
    }
}

/// A list of objects, field by field: the field's distinct values, and which of them each row has. Layers and a pipeline's
/// rounds repeat their steps, so this is several times shorter.
fn columns(rows: Value) -> Value {
    let Value::Array(rows) = rows else { return rows };
    let (length, mut columns) = (rows.len(), FxHashMap::<String, Vec<Value>>::default());
    for (at, row) in rows.into_iter().enumerate() {
        let Value::Object(fields) = row else { continue };
        for (name, value) in fields {
            columns.entry(name).or_insert_with(|| vec![Value::Null; length])[at] = value;
        }
    }
    let pack = |(name, column): (String, Vec<Value>)| {
        let (mut values, mut numbers) = (Vec::new(), FxHashMap::default());
        let number = |value| {
            *numbers.entry(value).or_insert_with(|| {
                values.push(value);
                values.len() - 1
            })
        };
        let picks = Vec::from_iter(column.iter().map(number));
        (name, if 2 * values.len() > length { json!([column]) } else { json!([values, picks]) })
    };
    json!({ "length": length, "columns": Map::from_iter(columns.into_iter().map(pack)) })
}
