//! Graphviz files of graphs.

use std::fmt::{self, Write};
use std::path::Path;

use rustc_hash::FxHashSet;

use crate::ir::{Graph, Kind, Port, TensorId};
use crate::types::{Error, Result};

/// The longest that a graph's name is in a file's, and that a line of a label is.
const LONGEST: usize = 60;

/// Writes `PREFIX_r.dot` for a main graph, and `PREFIX_NAME.dot` for each subgraph.
pub fn write(main: &Graph, folder: &Path, prefix: &str) -> Result<()> {
    let failed =
        |path: &Path, error: std::io::Error| Error::from(error).context(format_args!("can't write {}", path.display()));
    std::fs::create_dir_all(folder).map_err(|error| failed(folder, error))?;
    let mut used = FxHashSet::default();
    for (name, graph) in
        [("r", main)].into_iter().chain(main.subgraphs().into_iter().map(|graph| (graph.scope(), &**graph)))
    {
        let safe = |letter: char| if letter.is_ascii_alphanumeric() || letter == '-' { letter } else { '_' };
        let mut name: String = name.chars().take(LONGEST).map(safe).collect();
        while !used.insert(name.to_lowercase()) {
            name += &format!("_{}", used.len());
        }
        let (path, mut text) = (folder.join(format!("{prefix}_{name}.dot")), String::new());
        draw(graph, &mut text).expect("writing to a string can't fail");
        std::fs::write(&path, text).map_err(|error| failed(&path, error))?;
    }
    Ok(())
}

fn draw(graph: &Graph, out: &mut String) -> fmt::Result {
    writeln!(out, "digraph {{\n  label={};\n  labelloc=t;", quoted([graph.graph_string()]))?;
    writeln!(out, "  node [shape=box, style=\"rounded,filled\", fontname=sans, fontsize=11];")?;
    writeln!(out, "  edge [fontname=sans, fontsize=9, color=gray40];")?;
    let (labels, mut sources) = (graph.labels(), vec![String::new(); graph.tensor_count()]);
    let port = |out: &mut String, id: &str, port: &Port| {
        let name = if port.name.is_empty() { id } else { &port.name };
        writeln!(out, "  {id} [label={}, shape=ellipse, fillcolor=lightblue];", quoted([name.into()]))
    };
    for (index, input) in graph.inputs.iter().enumerate() {
        sources[input.tensor.index()] = format!("input{index}");
        port(out, &sources[input.tensor.index()], input)?;
    }
    let edge = |out: &mut String, sources: &[String], tensor: TensorId, to: &str| {
        let is_op = graph.producer(tensor).is_some_and(|node| !matches!(node.kind, Kind::Variable(_)));
        let name = labels[tensor.index()].filter(|_| is_op).map(|name| name.to_string());
        let label = quoted(name.into_iter().chain([format!(" {}", graph.info(tensor))]));
        writeln!(out, "  {} -> {to} [label={label}];", sources[tensor.index()])
    };
    for (index, node) in graph.nodes.iter().enumerate() {
        let (id, mut lines) = (format!("node{index}"), vec![node.kind.to_string()]);
        if let Kind::Op(call) = &node.kind {
            lines.extend(call.attributes.iter().map(|(name, value)| format!("{name} = {value}")));
        }
        let colour = match node.kind {
            Kind::Variable(_) | Kind::Assign(_) => "khaki",
            Kind::Constant(_) => "gray92",
            _ if node.origin.marks.backward => "mistyrose",
            _ => "white",
        };
        let tooltip = quoted([node.origin.source.to_string()]);
        writeln!(out, "  {id} [label={}, tooltip={tooltip}, fillcolor={colour}];", quoted(lines))?;
        node.inputs.iter().try_for_each(|&input| edge(out, &sources, input, &id))?;
        node.outputs.iter().for_each(|output| sources[output.index()].clone_from(&id));
    }
    for (index, output) in graph.outputs.iter().enumerate() {
        let id = format!("output{index}");
        port(out, &id, output)?;
        edge(out, &sources, output.tensor, &id)?;
    }
    writeln!(out, "}}")
}

/// A Graphviz string that shows these lines as they are, cut to length.
fn quoted(lines: impl IntoIterator<Item = String>) -> String {
    let escaped = |line: String| {
        let more = if line.chars().count() > LONGEST { "…" } else { "" };
        let shown: String =
            line.chars().take(LONGEST).map(|letter| if letter.is_control() { ' ' } else { letter }).collect();
        shown.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;") + more
    };
    format!("\"{}\"", lines.into_iter().map(escaped).collect::<Vec<_>>().join("\\n"))
}
