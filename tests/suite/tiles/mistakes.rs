//! What the simulator refuses.

use popart::prelude::*;
use popart::{IpuModel, Result};

use super::{RowSums, Scale, Shift, f32s, run};
use crate::common::{assert_fails, devices};

/// Checks that a program from `x` to `y`, both `f32[8]`, is refused with these words and a line of this file.
#[track_caller]
fn refuses(fragments: &[&str], body: impl FnOnce(&mut TileGraph, &View, &View)) {
    let mut graph = TileGraph::new(4);
    let (x, y) = (graph.add_input("x", f32s([8])), graph.add_output("y", f32s([8])));
    body(&mut graph, &x, &y);
    let text = assert_fails(graph.finish(), &[fragments, &[file!()]].concat());
    assert!(!text.contains("popart-core"), "{text}");
}

/// Adds and executes a compute set of these vertices.
macro_rules! execute {
    ($graph:ident: $($vertex:expr),*) => {{
        let set = $graph.add_compute_set("work");
        $($graph.add_vertex(set, $vertex);)*
        $graph.execute(set);
    }};
}

macro_rules! scale {
    ($tile:expr, $x:expr, $out:expr) => {
        Scale::vertex().on_tile($tile).x($x).out($out).factor(2.0)
    };
}

#[test]
fn a_vertex_needs_each_field_once_and_a_tile() {
    let start = || Scale::vertex().on_tile(3);
    refuses(&["vertex Scale on tile 3: field 'out' isn't connected"], |g, x, _| execute!(g: start().x(x).factor(1.0)));
    refuses(&["Scale on tile 3: field 'factor' isn't set"], |g, x, y| execute!(g: start().x(x).out(y)));
    refuses(&["field 'x' is given more than once"], |g, x, y| execute!(g: scale!(0, x, y).x(x)));
    refuses(&["vertex Scale isn't mapped to a tile"], |g, x, y| execute!(g: Scale::vertex().x(x).out(y).factor(1.0)));
    refuses(&["Scale on tile 4", "out of range: there are 4"], |g, x, y| execute!(g: scale!(4, x, y)));
}

#[test]
fn element_types_must_be_declared_and_agree() {
    let other = |g: &mut TileGraph, data_type| g.add_input("z", TensorInfo::new(data_type, [8]));
    refuses(&["Scale on tile 1: field 'x' takes f16 or f32, but is connected to i32[8]"], |g, _, y| {
        let z = other(g, DataType::I32);
        execute!(g: scale!(1, z, y));
    });
    refuses(&["field 'out' takes f16, but is connected to f32[8]"], |g, _, y| {
        let z = other(g, DataType::F16);
        execute!(g: scale!(1, z, y));
    });
    refuses(&["f16[8] can't be copied to f32[8]"], |g, _, y| {
        let z = other(g, DataType::F16);
        g.copy(&z, y);
    });
}

#[test]
fn what_is_used_must_be_mapped() {
    refuses(&["Scale<f32> on tile 2: field 'out' uses 'v'", "element [1, 0] of 'v' isn't mapped"], |g, x, _| {
        let v = g.add_variable("v", f32s([2, 4]));
        g.set_tile_mapping(&v.index(0), 1);
        execute!(g: scale!(2, x, v));
    });
    refuses(&["uses 'c'", "it isn't mapped"], |g, _, y| {
        let c = g.add_constant("c", arr0(1f32));
        g.copy(&c.broadcast([8]), y);
    });
    refuses(&["'x' is mapped to tile 4, which is out of range"], |g, x, _| g.set_tile_mapping(x, 4));
    refuses(&["element [0] of 'v' isn't mapped"], |g, _, _| {
        let v = g.add_variable("v", f32s([2]));
        assert!(g.tile_mapping(&v).is_empty());
    });
    refuses(&["a grain"], |g, x, _| g.map_linearly_with(x, 1, 0));
}

#[test]
fn vertices_of_one_compute_set_must_not_race() {
    refuses(
        &["on tile 1: field 'out' writes element [3] of 'y'", "field 'out' of vertex Scale<f32> on tile 0", "'work'"],
        |g, x, y| execute!(g: scale!(0, x, y.slice(..4)), scale!(1, x, y.slice(3..))),
    );
    refuses(
        &["on tile 0: field 'x' reads element [5] of 'y'", "field 'out' of vertex Scale<f32> on tile 1"],
        |g, x, y| execute!(g: scale!(0, y.slice(5..), y.slice(..3)), scale!(1, x, y.slice(3..))),
    );
    refuses(&["field 'by' reads element [0] of 'x'", "field 'x' of vertex Shift on tile 0"], |g, x, _| {
        let shift = |tile, part: View| Shift::vertex().on_tile(tile).x(part);
        execute!(g: shift(0, x.slice(..4)).by(x.index(7).reshape([1])), shift(1, x.slice(4..7)).by(x.index(0)));
    });
    refuses(&["make them one InOut field"], |g, x, _| execute!(g: scale!(0, x, x)));
    refuses(
        &["writes element [2] of 'y' more than once"],
        |g, x, y| execute!(g: scale!(0, x, y.index(2).broadcast([8]))),
    );
    refuses(&["more than once"], |g, x, y| g.copy(x, &y.index(2).broadcast([8])));
}

#[test]
fn what_is_read_must_have_been_written() {
    refuses(&["element [7] of 'y' is left unwritten"], |g, x, y| g.copy(&x.slice(1..), &y.slice(..7)));
    refuses(&["element [0] of 'y' is left unwritten"], |g, x, y| g.repeat(0, |g| g.copy(x, y)));
    refuses(&["'y' is left unwritten when a branch isn't taken"], |g, x, y| {
        let flag = g.add_input("flag", TensorInfo::new(DataType::Bool, []));
        g.if_else(&flag, |g| g.copy(x, y), |_| {});
    });
    refuses(&["Shift on tile 1: field 'x' reads element [0] of 'y', which nothing has written"], |g, x, y| {
        g.repeat(2, |g| execute!(g: Shift::vertex().on_tile(1).x(y).by(x.index(0))));
    });
    refuses(&["field 'out' writes 'c', which is constant"], |g, x, _| {
        let c = g.add_constant("c", array![1f32]);
        g.map_linearly(&c);
        execute!(g: scale!(0, x, c));
    });
}

#[test]
fn views_and_statements_are_checked() {
    refuses(&["4..9 is out of range for axis 0 of f32[8]"], |g, x, y| g.copy(&x.slice(4..9).flatten(), y));
    refuses(&["field 'x'", "can't be reshaped to [3]"], |g, x, y| execute!(g: scale!(0, x.reshape([3]), y)));
    refuses(&["has no axis 0"], |g, x, y| g.copy(&x.index(0).index(0), y));
    refuses(&["isn't an order"], |g, x, y| g.copy(&x.transpose([1]), y));
    refuses(&["can't be broadcast"], |g, x, y| g.copy(&x.broadcast([3]), y));
    refuses(&["separate pieces"], |g, x, y| g.copy(&x.broadcast([1 << 40, 8]), y));
    refuses(&["can't be joined"], |g, x, y| g.copy(&View::concat([x, &x.reshape([2, 4])], 0), y));
    refuses(&["too large"], |g, _, _| _ = g.add_variable("v", f32s([usize::MAX, 2])));
    refuses(&["called 'x' already"], |g, _, _| _ = g.add_output("x", f32s([])));
    refuses(&["one bool, not f32[8]"], |g, x, _| g.repeat_while(x, |_| {}));
    refuses(&["another graph"], |g, _, y| g.copy(&TileGraph::new(1).add_input("x", f32s([8])), y));
    refuses(&["another graph"], |g, _, _| g.execute(TileGraph::new(1).add_compute_set("")));
    refuses(&["matmul"], |g, x, _| _ = g.call_ops([x, &x.slice(1..)], |[a, b]| [matmul(a, b)]));
    refuses(&["can't use weights"], |g, x, _| _ = g.call_ops([x], |[x]| [grad(sum(x * x), x)]));
    assert_fails(TileGraph::new(0).finish(), &["not 0"]);
}

#[test]
fn spreading_needs_fields_that_can_be_cut_alike() {
    refuses(&["Scale: fields 'out' and 'x' can't be cut alike", "8 and 7"], |g, x, y| {
        g.spread(Scale::vertex().x(x.slice(1..)).out(y).factor(1.0));
    });
    refuses(&["field 'rows' is ragged"], |g, x, y| g.spread(RowSums::vertex().rows(x).sums(y)));
    refuses(&["chooses the tiles"], |g, x, y| g.spread(scale!(0, x, y)));
}

#[test]
fn a_program_needs_its_tiles() -> Result<()> {
    let device = Device::ipu(IpuModel::default().with_tiles(4));
    let mut session = InferenceSession::new(TileGraph::new(5).finish()?, &device)?;
    assert_fails(session.prepare_device(), &["for 5 tiles, but the device has 4", file!()]);
    Ok(())
}

#[test]
fn a_failed_run_names_the_vertex_and_leaves_the_session_usable() -> Result<()> {
    let mut graph = TileGraph::new(4);
    let (x, y) = (graph.add_input("x", f32s([2])), graph.add_output("y", f32s([])));
    graph.copy(&x.index(0), &y);
    let line = format!("{}:{}", file!(), line!() + 1);
    execute!(graph: Shift::vertex().on_tile(3).x(&y).by(x.index(1)));
    let model = graph.finish()?;
    assert_fails(
        run::<Array0<f32>>(model.clone(), &array![-1f32, 0.]),
        &["Shift on tile 3: compute returned false", &line],
    );
    for device in devices() {
        let mut session = InferenceSession::new(&model, &device)?;
        let outcome = session.call::<Array0<f32>>(array![f32::INFINITY, 0.]);
        assert_fails(outcome, &["Shift on tile 3: panicked: too large", &line]);
        assert_eq!(session.call::<Array0<f32>>(array![1f32, 2.])?, arr0(3.));
    }
    Ok(())
}
