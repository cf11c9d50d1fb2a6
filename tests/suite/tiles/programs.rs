//! Tile programs with no graph around them.

use std::ops::Range;

use popart::ndarray::Axis;
use popart::prelude::*;
use popart::{Chip, IpuModel, Model, Result};

use super::{RowSums, Scale, Shift, Sign, f32s, run};

fn counting(length: usize) -> Array1<f32> {
    (0..length).map(|index| index as f32).collect()
}

fn profile(model: Model) -> Result<popart::Profile> {
    InferenceSession::new(model, &Device::ipu_model())?.profile()
}

#[test]
fn spreading_uses_every_worker_of_each_tile_that_holds_the_result() -> Result<()> {
    for (length, vertices) in [(0, 0), (1, 1), (31, 6), (1000, 48)] {
        let mut graph = TileGraph::new(8);
        let (x, y) = (graph.add_input("x", f32s([length])), graph.add_output("y", f32s([length])));
        graph.spread(Scale::vertex().x(&x).out(&y).factor(3.0));
        let model = graph.finish()?;
        assert_eq!(run::<Array1<f32>>(model.clone(), &counting(length))?, counting(length) * 3.0);
        let codelets = profile(model)?.codelets;
        assert_eq!(codelets.iter().filter(|it| it.name == "Scale<f32>").map(|it| it.vertices).sum::<usize>(), vertices);
    }
    Ok(())
}

#[test]
fn ragged_fields_take_lists_or_rows() -> Result<()> {
    let mut graph = TileGraph::new(3);
    let x = graph.add_input("x", f32s([5, 100]));
    let (columns, prefixes) = (graph.add_output("columns", f32s([100])), graph.add_output("prefixes", f32s([5])));
    graph.spread(RowSums::vertex().rows(x.transpose([1, 0])).sums(&columns));
    graph.spread(RowSums::vertex().rows(Vec::from_iter((0..5).map(|row| x.index(row).slice(..row)))).sums(&prefixes));
    let x = counting(500).into_shape_with_order((5, 100))?;
    let expected = (x.sum_axis(Axis(0)), array![0., 100., 401., 903., 1606.]);
    assert_eq!(run::<(Array1<f32>, Array1<f32>)>(graph.finish()?, &x)?, expected);
    Ok(())
}

#[test]
fn mappings_are_explicit_or_linear_and_the_last_holds() {
    let mut graph = TileGraph::new(1472);
    let v = graph.add_variable("v", f32s([10, 10]));
    graph.map_linearly(&v);
    assert_eq!(graph.tile_mapping(&v), [(0..32, 0), (32..66, 1), (66..100, 2)]);
    graph.map_linearly_with(&v, 50, 10);
    graph.set_tile_mapping(&v.index(1), 7);
    assert_eq!(graph.tile_mapping(&v.slice_axis(1, 3..4)), [(0..1, 0), (1..2, 7), (2..5, 0), (5..10, 1)]);
}

#[test]
fn the_profile_follows_estimates_and_mappings() -> Result<()> {
    let program = |tile: usize| {
        let mut graph = TileGraph::new(2);
        let (x, y) = (graph.add_input("x", f32s([7, 100])), graph.add_output("y", f32s([7, 100])));
        [&x, &y].into_iter().for_each(|view| graph.set_tile_mapping(view, 0));
        let set = graph.add_compute_set("scale");
        for row in 0..7 {
            graph.add_vertex(set, Scale::vertex().on_tile(tile).x(x.index(row)).out(y.index(row)).factor(2.0));
        }
        graph.repeat(10, |graph| graph.execute(set));
        profile(graph.finish()?)
    };
    let (near, far) = (program(0)?.cycles, program(1)?.cycles);
    // Seven vertices take six workers two turns, and a worker's cycle is six of the tile's.
    let turns = 10 * 2 * 6 * (6 + 3 * 100);
    assert!((turns..turns + turns / 10).contains(&near.compute), "{near:?}");
    // 700 elements go each way, at one a cycle.
    assert!(near.exchange == 0 && far.exchange >= 10 * 2 * 700, "{near:?} {far:?}");
    Ok(())
}

#[test]
fn the_profile_marks_default_estimates() -> Result<()> {
    let mut graph = TileGraph::new(2);
    let (x, y) = (graph.add_input("x", f32s([9])), graph.add_output("y", TensorInfo::new(DataType::U32, [64])));
    graph.spread(Shift::vertex().x(x.slice(1..)).by(x.index(0)));
    graph.spread(Sign::vertex().out(y));
    let profile = profile(graph.finish()?)?;
    let find =
        |name: &str| profile.codelets.iter().find(|it| it.name == name).map(|it| (it.vertices, it.default_estimate));
    assert_eq!([find("Shift"), find("Sign")], [Some((4, true)), Some((2, false))]);
    assert!(profile.to_string().contains("default estimate"));
    Ok(())
}

#[test]
fn a_tile_that_is_too_full_is_an_error() -> Result<()> {
    let mut graph = TileGraph::new(2);
    let (x, y) = (graph.add_input("x", f32s([])), graph.add_output("y", f32s([100_000])));
    graph.set_tile_mapping(&y, 1);
    graph.copy(&x.broadcast([100_000]), &y);
    let outcome = InferenceSession::new(graph.finish()?, &Device::ipu(IpuModel::new(Chip::Gc2)))?.prepare_device();
    crate::common::assert_fails(outcome, &["ile 1", "y"]);
    Ok(())
}

#[test]
fn a_loop_runs_until_built_in_ops_say_so() -> Result<()> {
    let mut graph = TileGraph::new(4);
    let (x, y) = (graph.add_input("x", f32s([2, 2])), graph.add_output("y", f32s([2, 2])));
    graph.copy(&x, &y);
    let is_small = |graph: &mut TileGraph| graph.call_ops([&y], |[y]| [ops::less(sum(y), 100.0)]);
    let [goes_on] = is_small(&mut graph);
    graph.repeat_while(&goes_on, |graph| {
        let [product] = graph.call_ops([&y, &x.transpose([1, 0])], |[a, b]| [matmul(a, b)]);
        graph.copy(&product, &y);
        let [next] = is_small(graph);
        graph.copy(&next, &goes_on);
    });
    let model = graph.finish()?;
    for x in [array![[1f32, 2.], [0., 1.]], array![[100., 0.], [0., 1.]]] {
        let mut expected = x.clone();
        while expected.sum() < 100.0 {
            expected = expected.dot(&x.t());
        }
        assert_eq!(run::<Array2<f32>>(model.clone(), &x)?, expected);
    }
    Ok(())
}

const LENGTH: usize = 6;

/// A statement on a few variables of [`LENGTH`] elements, each part of which is a variable and a range.
enum Statement {
    Copy(Part, Part),
    Double(Part, Part),
    Negate(Part, Part),
    Repeat(usize, Vec<Statement>),
    IfPositive(Part, Vec<Statement>, Vec<Statement>),
}

type Part = (usize, Range<usize>);

fn random_block(random: &mut fastrand::Rng, depth: usize) -> Vec<Statement> {
    let statement = |random: &mut fastrand::Rng| {
        let (length, first) = (if random.bool() { LENGTH } else { random.usize(1..LENGTH) }, random.usize(..4));
        let [a, b] = [first, (first + random.usize(1..4)) % 4].map(|variable| {
            let start = random.usize(..=LENGTH - length);
            (variable, start..start + length)
        });
        match random.usize(..if depth == 0 { 4 } else { 6 }) {
            0 => Statement::Copy(a, b),
            1 => Statement::Copy(a.clone(), (a.0, b.1)),
            2 => Statement::Double(a, b),
            3 => Statement::Negate(a, b),
            4 => Statement::Repeat(random.usize(..3), random_block(random, depth - 1)),
            _ => Statement::IfPositive(a, random_block(random, depth - 1), random_block(random, depth - 1)),
        }
    };
    (0..random.usize(..=depth + 3)).map(|_| statement(random)).collect()
}

fn interpret(block: &[Statement], values: &mut [Vec<f32>]) {
    for statement in block {
        let (from, to, factor) = match statement {
            Statement::Copy(from, to) => (from, to, 1.0),
            Statement::Double(from, to) => (from, to, 2.0),
            Statement::Negate(from, to) => (from, to, -1.0),
            Statement::Repeat(count, body) => {
                (0..*count).for_each(|_| interpret(body, values));
                continue;
            }
            Statement::IfPositive((variable, range), then, otherwise) => {
                interpret(if values[*variable][range.start] > 0.0 { then } else { otherwise }, values);
                continue;
            }
        };
        let results: Vec<_> = values[from.0][from.1.clone()].iter().map(|value| value * factor).collect();
        values[to.0][to.1.clone()].copy_from_slice(&results);
    }
}

fn record(block: &[Statement], graph: &mut TileGraph, views: &[View]) {
    let view = |(variable, range): &Part| views[*variable].slice(range.clone());
    for statement in block {
        match statement {
            Statement::Copy(from, to) => graph.copy(&view(from), &view(to)),
            Statement::Double(from, to) => graph.spread(Scale::vertex().x(view(from)).out(view(to)).factor(2.0)),
            Statement::Negate(from, to) => {
                let [negated] = graph.call_ops([&view(from)], |[x]| [-x]);
                graph.copy(&negated, &view(to));
            }
            Statement::Repeat(count, body) => graph.repeat(*count, |graph| record(body, graph, views)),
            Statement::IfPositive(part, then, otherwise) => {
                let [holds] = graph.call_ops([&view(part).index(0)], |[x]| [ops::greater(x, 0.0)]);
                graph.if_else(&holds, |graph| record(then, graph, views), |graph| record(otherwise, graph, views));
            }
        }
    }
}

#[test]
fn random_programs_agree_with_an_interpreter() -> Result<()> {
    let x = counting(LENGTH) - 2.5;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut graph, block) = (TileGraph::new(3), random_block(&mut random, 2));
        let (input, output) = (graph.add_input("x", f32s([LENGTH])), graph.add_output("y", f32s([LENGTH])));
        let [a, b] = ["a", "b"].map(|name| graph.add_variable(name, f32s([LENGTH])));
        graph.map_linearly(&a);
        (0..LENGTH).for_each(|index| graph.set_tile_mapping(&b.index(index), random.usize(..3)));
        let views = [input, output, a, b];
        views[1..].iter().for_each(|view| graph.copy(&views[0], view));
        record(&block, &mut graph, &views);

        let mut values = vec![x.to_vec(); 4];
        interpret(&block, &mut values);
        assert_eq!(run::<Array1<f32>>(graph.finish()?, &x)?.to_vec(), values[1], "seed {seed}");
    }
    Ok(())
}

#[test]
fn what_a_skipped_branch_would_have_written_reads_as_zeros() -> Result<()> {
    let mut graph = TileGraph::new(1);
    let (flag, x) = (graph.add_input("flag", TensorInfo::new(DataType::Bool, [])), graph.add_input("x", f32s([2])));
    let (v, y) = (graph.add_variable("v", f32s([2])), graph.add_output("y", f32s([2])));
    graph.map_linearly(&v);
    graph.if_else(&flag, |graph| graph.copy(&x, &v), |_| {});
    graph.copy(&v, &y);
    let model = graph.finish()?;
    for device in crate::common::devices() {
        let mut session = InferenceSession::new(&model, &device)?;
        for (flag, expected) in [(true, array![1f32, 2.]), (false, array![0., 0.])] {
            assert_eq!(session.call::<Array1<f32>>((arr0(flag), array![1f32, 2.]))?, expected);
        }
    }
    Ok(())
}
