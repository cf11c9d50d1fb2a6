//! What a file says beside its arithmetic: PopART's annotations, names and metadata. Exports say it again.

use popart::prelude::*;
use popart::{Chip, IpuModel, Model, Recomputation, Result, TensorData, onnx};

use super::message::{Message, fields, graph, hollow, model, node, tensor};
use super::session;
use crate::common::assert_fails;

fn product(annotate: impl FnOnce(Message) -> Message) -> Message {
    let main = graph(&["x: f16[1, 4096]"], [annotate(node("y = MatMul(x, w)"))], &["y"]);
    model(main.holding(tensor("w", Array2::from_elem((4096, 1), f16::from_f32(32.)))))
}

#[test]
fn hints_are_passed_over_and_unknown_annotations_are_not() -> Result<()> {
    let x = Array2::from_elem((1, 4096), f16::from_f32(0.25));
    let hinted =
        product(|it| it.with("__debug_info_id", 7).with("__inplace_op_priorities", [1f32]).with("__pipeline_stage", 3));
    assert_eq!(session(&hinted)?.call::<f16>(&x)?.to_f32(), 32768.);
    assert_fails(session(&product(|it| it.with("__negate", 1))), &["unknown attribute '__negate'"]);
    assert_fails(session(&product(|it| it.with("__ipu_number", -1))), &["attribute '__ipu_number'"]);
    Ok(())
}

#[test]
fn a_product_takes_its_output_type_and_its_partials() -> Result<()> {
    let x = Array2::from_elem((1, 4096), f16::ONE);
    let on_ipu = |file: Message| InferenceSession::new(onnx::from_bytes(file.as_ref())?, &Device::ipu_model());
    for mut session in [
        session(&product(|it| it.with("__output_type", "FLOAT")))?,
        on_ipu(product(|it| it.with("__output_type", "FLOAT")))?,
    ] {
        assert_eq!(session.call::<f32>(&x)?, 131_072.);
    }
    let steps = |partials| {
        Ok::<_, popart::Error>(on_ipu(product(|it| it.with("__partials_type", partials)))?.profile()?.to_json())
    };
    assert!(steps("half")?.contains("<f16, f16>") && !steps("FLOAT")?.contains("<f16, f16>"));
    Ok(())
}

#[test]
fn lists_that_popart_packs_are_read() -> Result<()> {
    let read = |stored: Message| {
        session(&model(graph(&[], [node("y = Identity(w)")], &["y"]).holding(stored)))?.call::<TensorData>(())
    };
    let halves = hollow("w", "f16", &[3]).int(5, 0x4000_3C00).int(5, 0x4200);
    assert_eq!(read(halves)?, array![1., 2., 3.].mapv(f16::from_f32).into());
    assert_eq!(read(hollow("w", "u8", &[2]).int(5, 0x0201).int(5, 0))?, array![1u8, 2].into());
    assert_eq!(read(hollow("w", "u8", &[2]).int(5, 1).int(5, 0))?, array![1u8, 0].into());
    Ok(())
}

graph! {
    fn layer(x: f32[256, 64]) -> f32[256, 64] {
        var w: f32[64, 64] = init::lecun_normal();
        sin(sin(sin(x @ w)))
    }

    fn placed(mut x: f32[256, 64]) -> f32[] {
        for index in 0..6 {
            x = #[ipu(index / 3)] #[recompute] { layer(x) as "{index}" };
        }
        mean(x)
    }

    fn headed(x: f32[2], body: &Model) -> f32[] {
        sum(body(x = x)[0])
    }
}

#[test]
fn placement_and_recomputation_survive_an_export() -> Result<()> {
    let bytes = InferenceSession::new(placed::model(), &Device::cpu())?
        .model_proto(&[TensorInfo::new(DataType::F32, [256, 64])])?;
    let loaded = onnx::from_bytes(&bytes)?;
    let profile = |model: &Model, ipus, recomputation| {
        let mut options = SessionOptions::default();
        options.training.recomputation = recomputation;
        let device = Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(8).with_ipus(ipus));
        TrainingSession::builder(model, Sgd::new(0.1), &device).options(options).build()?.profile()
    };
    assert_fails(profile(&loaded, 1, Recomputation::Marked), &["IPU"]);
    let (marked, off) = (profile(&loaded, 2, Recomputation::Marked)?, profile(&loaded, 2, Recomputation::Off)?);
    assert!(marked.cycles.inter_ipu > 0 && marked.memory.max_tile_bytes < off.memory.max_tile_bytes);
    Ok(())
}

#[test]
fn an_export_keeps_metadata_and_the_names_of_nodes() -> Result<()> {
    let nodes = [node("h = Mul(x, w)").bytes(3, "/layer/Mul"), node("y = Softplus(h)").bytes(3, "/layer/Softplus")];
    let property = Message::default().bytes(1, "labels").bytes(2, "cat,dog");
    let file = model(graph(&["x: f32[2]"], nodes, &["y"]).holding(tensor("w", array![2f32, 3.])));
    let body = onnx::from_bytes(file.bytes(14, &property).bytes(6, "Tells pets apart.").as_ref())?;
    for model in [headed::model(&body), body] {
        let exported =
            InferenceSession::new(model, &Device::cpu())?.model_proto(&[TensorInfo::new(DataType::F32, [2])])?;
        assert_eq!(
            (fields(&exported, 14), fields(&exported, 6)),
            (vec![property.as_ref()], vec![&b"Tells pets apart."[..]])
        );
        let mut names: Vec<_> =
            fields(fields(&exported, 7)[0], 1).into_iter().flat_map(|node| fields(node, 3)).collect();
        names.sort_unstable();
        assert!(names.contains(&&b"/layer/Mul"[..]) && names.contains(&&b"/layer/Softplus"[..]));
        assert!(names.array_windows().all(|[a, b]| a != b));
    }
    Ok(())
}
