//! What the search has found, in the user's terms: the marks to write, or what would fit.

use std::collections::{BTreeMap, BTreeSet};

use super::blocks::{Block, SAME_LAYER};
use super::layout::{Layout, Workload};
use super::plan::{Placement, Plan, Subject};
use super::search::Trial;
use crate::devices::MAX_IPUS;
use crate::ir::{Kind, Variable, VariableKind};
use crate::profile::{Choice, Machine};
use crate::types::{DataType, Source};

/// A plan as source code. `products` are the blocks and lines that can have a memory proportion.
pub(super) fn choices(subject: &Subject<'_>, plan: &Plan, products: &BTreeSet<(usize, usize)>) -> Vec<Choice> {
    let (blocks, mut choices) = (&subject.blocks.list, Vec::new());
    // For each block, where each of its lines with products is.
    let mut lines = vec![BTreeMap::new(); blocks.len()];
    for ((node, block), &line) in subject.graph.nodes.iter().zip(&subject.blocks.of_node).zip(&subject.lines) {
        if let Some(block) = block.filter(|&block| products.contains(&(block, line))) {
            lines[block].entry(line).or_insert(&node.origin.source);
        }
    }
    let is_placed = |block: usize| subject.chips > 1 && blocks[block].ends[0].marks.ipu.is_none();
    let marks = |block: usize| {
        let Placement { chip, recomputes, .. } = plan.blocks[block];
        (chip, is_placed(block), recomputes.then_some(blocks[block].segment))
    };
    for run in Vec::from_iter(0..blocks.len()).chunk_by(|&a, &b| marks(a) == marks(b)) {
        let (chip, is_placed, segment) = marks(run[0]);
        let lines: BTreeMap<_, _> = run.iter().rev().flat_map(|&block| &lines[block]).collect();
        let proportion = |&line: &&usize| {
            let percent = plan.proportions.get(&(*line, chip))?;
            Some(format!("#[memory_proportion({:?})]", f32::from(*percent) / 100.0))
        };
        let proportions: BTreeSet<_> = lines.keys().map(proportion).collect();
        let code = [
            is_placed.then(|| format!("#[ipu({chip})]")),
            segment.map(|_| "#[recompute]".into()),
            proportions.first().filter(|_| proportions.len() == 1).cloned().flatten(),
        ];
        let whole = stretch(&blocks[run[0]], &blocks[run[run.len() - 1]]);
        let code = Vec::from_iter(code.into_iter().flatten()).join(" ");
        choices.extend((!code.is_empty()).then(|| Choice { code, ..whole.clone() }));
        for (line, source) in lines.iter().filter(|_| proportions.len() > 1) {
            let target = format!("this line's products in {}", whole.target);
            choices.extend(proportion(line).map(|code| Choice { code, target, source: source.to_string() }));
        }
    }
    choices.extend(remote_weights(subject, plan));
    let code = "options.training.remote_optimizer_state = true;".into();
    choices.extend(plan.remote_state.then(|| Choice { code, target: String::new(), source: String::new() }));
    choices
}

/// A choice, as yet without code, for the blocks from `first` to `last`.
fn stretch(first: &Block, last: &Block) -> Choice {
    let depths = [first.depths[0], last.depths[1]];
    let parts = depths.into_iter().filter(|&depth| depth != SAME_LAYER).max().unwrap_or(0) + 1;
    let ends = [&first.ends[0], &last.ends[1]];
    let names = [0, 1].map(|end| match &ends[end].layer {
        Some(layer) if depths[end] == SAME_LAYER => format!("{} in {layer}", ends[end].op),
        Some(layer) => Vec::from_iter(layer.split('.').take(parts)).join("."),
        None => ends[end].op.into(),
    });
    Choice { code: String::new(), target: range(names), source: lines(ends.map(|it| &it.source)) }
}

/// A choice for each run of variables, in the order declared, that goes to remote memory.
fn remote_weights(subject: &Subject<'_>, plan: &Plan) -> Vec<Choice> {
    let variables =
        subject.graph.nodes.iter().zip(&subject.blocks.of_node).filter_map(|(node, block)| match &node.kind {
            Kind::Variable(it) if it.info.elements() > 1 && it.kind != VariableKind::Random => {
                Some((&**it, block.is_some_and(|block| plan.blocks[block].streams) && !node.origin.marks.remote))
            }
            _ => None,
        });
    let variables: Vec<_> = variables.collect();
    let runs = variables.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1).map(|run| [run[0].0, run[run.len() - 1].0]);
    let choice = |ends: [&Variable; 2]| Choice {
        code: "#[remote]".into(),
        target: range(ends.map(|it| it.name.to_string())),
        source: lines(ends.map(|it| &it.origin.source)),
    };
    runs.map(choice).collect()
}

/// From one place in the source to another, unless they are on one line.
fn lines(ends: [&Source; 2]) -> String {
    match ends.map(Source::location) {
        [Some(a), Some(b)] if (a.file(), a.line()) == (b.file(), b.line()) => format!("{}:{}", a.file(), a.line()),
        _ => range(ends.map(Source::to_string)),
    }
}

fn range([first, last]: [String; 2]) -> String {
    if first == last { first } else { format!("{first} to {last}") }
}

/// What would make a model fit, by an estimate from the trial that came nearest.
pub(super) fn remedies(subject: &Subject<'_>, layout: &Layout<'_>, nearest: &Trial) -> Vec<String> {
    let (Machine { ipus, tile_bytes, .. }, memory) = (layout.workload.machine, &nearest.profile.memory);
    let tile = memory.tiles[memory.fullest_tile];
    let excess = (tile.total() - tile_bytes) as f64;

    let overhead = layout.overheads.iter().copied().fold(0.0, f64::max);
    let is_enough = |&ipus: &usize| {
        let workload = Workload { machine: Machine { ipus, ..layout.workload.machine }, ..layout.workload };
        Layout { workload, overheads: vec![overhead; ipus], ..layout.clone() }.solve().1.excess == 0.0
    };
    let more = std::iter::successors(Some(ipus + 1), |&count| Some(count + count.div_ceil(2)));
    let chips = match more.take_while(|&count| count <= MAX_IPUS.min(layout.blocks.len())).find(is_enough) {
        Some(count) => format!("more chips: about {count} should do"),
        None => "more chips wouldn't be enough alone".into(),
    };

    let working = (tile.temporaries + tile.exchange_buffers) as f64;
    let batch = match (working / (working - excess)).ceil() {
        factor if working > excess => {
            format!("a smaller batch: about 1/{factor} of this one, if activations fill the tile")
        }
        _ => "a smaller batch wouldn't be enough alone, since code and variables fill the tile".into(),
    };

    let bytes = |is_counted: fn(DataType) -> bool| {
        subject.graph.all_infos().filter(|it| is_counted(it.data_type())).map(|it| it.bytes() as f64).sum::<f64>()
    };
    let saved = (tile.variables as f64 + working) / 2.0 * bytes(|it| it == DataType::F32) / bytes(|_| true);
    let halves = match saved {
        _ if saved < 1.0 => "f16 would save nothing, since the model has no f32".into(),
        _ if saved >= excess => {
            format!("f16 in place of f32: it would save about {:.0} bytes there, which is enough", saved)
        }
        _ => format!("f16 in place of f32 wouldn't be enough alone: it would save about {saved:.0} bytes there"),
    };
    vec![chips, batch, halves]
}
