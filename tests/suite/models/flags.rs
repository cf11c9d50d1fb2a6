//! The flags of `popart profile` for several chips, pipelines, IO tiles, training and fitting.

use popart::prelude::*;
use popart::{Profile, Result};

use super::command::Folder;
use super::message::{Message, graph, model, node, tensor};
use crate::common::assert_fails;

const WIDTH: usize = 64;
const LAYERS: usize = 4;

/// Dense layers that give `h4`, on two chips if they are `placed`.
fn layers(placed: bool, rest: Option<Message>, output: &str) -> Message {
    let layer = |at: usize| {
        let nodes = [format!("p{at} = MatMul(h{at}, w{at})"), format!("h{} = Tanh(p{at})", at + 1)];
        nodes.map(|text| node(&text).bytes(3, format!("/layer.{at}/{}", &text[..2]))).map(|node| match placed {
            true => node.with("__ipu_number", (2 * at / LAYERS) as i64),
            false => node,
        })
    };
    let weight = |at| {
        let value = |(row, column): (usize, usize)| ((row * row + 7 * column + at) as f32).sin() / 9.;
        tensor(&format!("w{at}"), Array2::from_shape_fn((WIDTH, WIDTH), value))
    };
    let main = graph(&["h0: f32[batch, 64]"], (0..LAYERS).flat_map(layer).chain(rest), &[output]);
    model((0..LAYERS).map(weight).fold(main, Message::holding))
}

fn folder() -> Result<Folder> {
    let folder = Folder::new()?;
    folder.write("m.onnx", layers(false, None, "h4"))?;
    folder.write("placed.onnx", layers(true, None, "h4"))?;
    folder.write("loss.onnx", layers(false, Some(node("loss = ReduceMean(h4)").with("keepdims", 0)), "loss"))?;
    folder.write("classes.onnx", layers(false, Some(node("class = ArgMax(h4)")), "class"))?;
    Ok(folder)
}

fn profile(folder: &Folder, arguments: &str) -> Result<Profile> {
    Profile::from_json(&folder.popart(&format!("profile {arguments} --json --dim batch=16"))?)
}

fn micro_batches(profile: &Profile) -> usize {
    profile.stages.iter().filter(|run| run.stage == 0).count()
}

#[test]
fn a_file_keeps_its_own_placement_in_a_pipeline() -> Result<()> {
    let folder = folder()?;
    for (arguments, ipus, stages, count) in [
        ("placed.onnx", 2, 0, 0),
        ("placed.onnx --ipus 4", 4, 0, 0),
        ("--pipeline placed.onnx", 2, 2, 8),
        ("--pipeline 3 placed.onnx", 2, 2, 3),
        ("placed.onnx --pipeline --batches 5", 2, 2, 5),
        ("placed.onnx --pipeline=6 --train", 2, 3, 6),
        ("placed.onnx --pipeline --train --accumulate 4 --accumulation-type f16", 2, 3, 4),
    ] {
        let found = profile(&folder, arguments)?;
        assert_eq!((found.machine.ipus, found.stages.len(), micro_batches(&found)), (ipus, stages * count, count));
        assert!(found.choices.is_empty() && found.cycles.inter_ipu > 0, "{arguments}");
    }
    assert!(folder.popart("profile placed.onnx --ipus 4")?.contains("the others are idle"));
    Ok(())
}

#[test]
fn several_chips_or_a_pipeline_imply_the_fit_and_say_so() -> Result<()> {
    let folder = folder()?;
    for (flags, is_implied) in [("--pipeline", true), ("--pipeline --ipus 2 --fit", false), ("--ipus 2", true)] {
        let text = folder.popart(&format!("profile m.onnx {flags}"))?;
        assert!(text.contains("Target: 2 ×") && text.contains("--auto-fit is implied") == is_implied, "{text}");
        assert_eq!(text.contains("it is fastest on 1 of the 2"), flags == "--ipus 2", "{text}");
        if flags.contains("--pipeline") {
            assert!(["Pipeline of 8", "Chosen by auto_fit", "#[ipu(1)]"].iter().all(|it| text.contains(it)), "{text}");
        }
    }
    Ok(())
}

#[test]
fn io_tiles_hide_the_transfers_of_several_batches() -> Result<()> {
    let folder = folder()?;
    let (plain, overlapped) = (profile(&folder, "m.onnx --batches 16")?, profile(&folder, "m.onnx --io-tiles 32")?);
    let runs = |profile: &Profile| profile.steps.iter().map(|step| step.runs).max();
    assert_eq!((overlapped.machine.io_tiles, runs(&overlapped), runs(&plain)), (32, Some(16), Some(16)));
    assert!(overlapped.cycles.host < plain.cycles.host);
    Ok(())
}

#[test]
fn training_takes_the_files_loss_or_a_stated_stand_in() -> Result<()> {
    let folder = folder()?;
    for (file, has_stand_in) in [("m.onnx", true), ("loss.onnx", false)] {
        let text = folder.popart(&format!("profile {file} --train"))?;
        assert_eq!(text.contains("a stand-in loss is trained: the mean magnitude"), has_stand_in, "{text}");
        let found = profile(&folder, &format!("{file} --train"))?;
        assert_eq!(found.model.contains("stand-in"), has_stand_in);
        assert_eq!(found.ops.iter().any(|op| op.source == "the stand-in loss"), has_stand_in);
        assert!(found.ops.iter().any(|op| op.backward) && found.ops.iter().any(|op| op.name == "update"));
    }
    assert_fails(folder.popart("profile classes.onnx --train"), &["classes.onnx", "--train needs an output of floats"]);
    Ok(())
}

#[test]
fn the_flags_for_training_decide_what_is_kept() -> Result<()> {
    let folder = folder()?;
    // How many bytes of variables the chip has for each element of a weight.
    let kept = |flags: &str| -> Result<usize> {
        let memory = profile(&folder, &format!("m.onnx --train {flags}"))?.memory;
        Ok(memory.tiles.iter().map(|tile| tile.variables).sum::<usize>() / (LAYERS * WIDTH * WIDTH))
    };
    assert_eq!([kept("--optimizer sgd")?, kept("--optimizer momentum")?, kept("")?], [4, 8, 12]);
    assert_eq!(kept("--optimizer LAMB --remote-optimizer-state")?, 4);
    assert_eq!(kept("--optimizer sgd --accumulate 4")?, 8);
    assert_eq!(kept("--optimizer sgd --accumulate 4 --accumulation-type f16")?, 6);

    let compute = |flags| {
        let json = folder.popart(&format!("profile m.onnx --train --json --dim batch=4096 {flags}"))?;
        Profile::from_json(&json).map(|profile| profile.cycles.compute)
    };
    assert!(compute("--recompute")? > compute("")?);

    let measured = profile(&folder, "m.onnx --train --accumulate 2 --device cpu --runs 1")?;
    assert!(measured.ops.iter().any(|op| op.name == "update"));
    assert_eq!(measured.measured.unwrap().bytes.optimizer_state / (LAYERS * WIDTH * WIDTH), 12);
    Ok(())
}

#[test]
fn flags_that_make_no_sense_are_refused_by_name() -> Result<()> {
    let folder = folder()?;
    for (arguments, words) in [
        ("m.onnx --ipus 0", ["--ipus", "0"]),
        ("m.onnx --ipus 100000", ["IPUs", "100000"]),
        ("placed.onnx --ipus 1", ["--ipus is 1", "2 chips"]),
        ("m.onnx --pipeline --ipus 1", ["--pipeline", "two chips"]),
        ("placed.onnx --pipeline 1", ["--pipeline", "two micro-batches"]),
        ("placed.onnx --pipeline 4 --train --accumulate 8", ["--pipeline 4", "--accumulate 8"]),
        ("placed.onnx --pipeline 4 --batches 8", ["--pipeline 4", "--batches 8"]),
        ("m.onnx --io-tiles 7", ["--io-tiles", "32"]),
        ("m.onnx --memory-proportion 2", ["--memory-proportion", "0 to 1"]),
        ("m.onnx --recompute", ["required", "--train"]),
        ("m.onnx --optimizer sgd", ["required", "--train"]),
        ("m.onnx --train --optimizer lion", ["--optimizer", "lamb"]),
        ("m.onnx --train --accumulation-type f16", ["--accumulation-type", "--accumulate"]),
        ("m.onnx --f16 --quantize 8", ["--f16", "--quantize"]),
        ("m.onnx --device cpu --ipus 2", ["--ipus", "--device ipu-model"]),
        ("m.onnx --device cpu --fit", ["--auto-fit", "--device ipu-model"]),
        ("m.onnx --device cpu --train --remote-optimizer-state", ["--remote-optimizer-state", "--device ipu-model"]),
    ] {
        assert_fails(folder.popart(&format!("profile {arguments}")), &words);
    }
    Ok(())
}

#[test]
fn the_advice_for_a_model_that_does_not_fit_names_flags() -> Result<()> {
    let folder = folder()?;
    for flags in ["", "--train", "--fit"] {
        let refusal = folder.popart(&format!("profile m.onnx --dim batch=4000000 {flags}")).unwrap_err().to_string();
        let advice = refusal.lines().filter(|line| line.starts_with("  - "));
        assert!(refusal.contains("--f16") && advice.clone().all(|line| !line.contains('_')), "{refusal}");
    }
    Ok(())
}
