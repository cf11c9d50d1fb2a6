//! Pipelines give what the same micro-batches give one after another, sooner.

use popart::ndarray::Axis;
use popart::ops::{all_reduce, host_load, remote_load, remote_store};
use popart::prelude::*;
use popart::{Arrays, Chip, IpuModel, LossScaling, Model, Profile, Recomputation, RemoteBuffer};

use crate::common::assert_fails;

const ROWS: usize = 6;
const WIDTH: usize = 32;

graph! {
    fn layer(x: f32[ROWS, WIDTH]) -> f32[ROWS, WIDTH] {
        var w: f32[WIDTH, WIDTH] = init::lecun_normal();
        var b: f32[WIDTH] = init::zeros();
        tanh(x @ w + b)
    }

    /// A layer on each of these chips in turn.
    fn chain(mut x: f32[ROWS, WIDTH], chips: &[usize]) -> f32[ROWS, WIDTH] {
        for (index, &chip) in chips.iter().enumerate() {
            #[ipu(chip)]
            {
                #[recompute]
                {
                    x = layer(layer(x) as "{index}.a") as "{index}.b";
                }
            }
        }
        x
    }

    fn chain_loss(x: f32[ROWS, WIDTH], y: f32[ROWS, WIDTH], chips: &[usize]) -> f32[] {
        mean(square(chain(x, chips) - y))
    }

    /// A tied weight, a skip connection, an input for two chips, dropout, running statistics and a loop.
    fn tangle(x: f32[ROWS, WIDTH], y: f32[ROWS, WIDTH]) -> (f32[], f32[ROWS, WIDTH]) {
        var tied: f32[WIDTH, WIDTH] = init::lecun_normal();
        #[ipu(0)]
        let first = dropout(tanh(x @ tied), p = 0.25);
        #[ipu(1)]
        let second = {
            buffer average: f32[WIDTH] = init::zeros();
            let hidden = layer(first) as "inner";
            average = 0.5 * average + mean(hidden, axis = 0);
            dropout(hidden - average, p = 0.25)
        };
        #[ipu(2)]
        let third = {
            var w: f32[WIDTH, WIDTH] = init::lecun_normal();
            repeat(2, second, |h| tanh(h @ w))
        };
        #[ipu(3)]
        let last = dropout(third + first + x, p = 0.25) @ transpose(tied);
        (mean(square(last - y)), second.named("second"))
    }
}

fn four_chips() -> Device {
    Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(8).with_ipus(4))
}

fn options(enable_pipelining: bool, accumulation_factor: usize) -> SessionOptions {
    let mut options = SessionOptions::default();
    (options.enable_pipelining, options.training.accumulation_factor) = (enable_pipelining, accumulation_factor);
    options
}

fn random(leading: &[usize], seed: u64) -> ArrayD<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    ArrayD::from_shape_simple_fn([leading, &[ROWS, WIDTH]].concat(), || random.f32() - 0.5)
}

fn trainer(model: Model, device: &Device, options: SessionOptions, flow: DataFlow) -> TrainingSession {
    let optimizer = Adam::new(0.01).clip_norm(0.05);
    TrainingSession::builder(model, optimizer, device).options(options).data_flow(flow).build().unwrap()
}

/// The results of two runs of two updates each, and then the weights.
fn train(model: &Model, device: &Device, options: SessionOptions, flow: &DataFlow) -> Vec<Arrays> {
    let leading = [2, options.training.accumulation_factor];
    let mut session = trainer(model.clone(), device, options, flow.clone());
    let mut run =
        |seed| session.run(StepIo::new().input("x", &random(&leading, seed)).input("y", &random(&leading, 9)));
    let results = [run(1).unwrap(), run(2).unwrap()];
    assert_eq!(session.step_count(), 4);
    results.into_iter().chain(session.read_weights()).collect()
}

#[test]
fn training_gives_the_bits_of_plain_accumulation() {
    // Fewer micro-batches than stages, as many, and more; and chips that come twice.
    let cases =
        [(vec![0, 1], 2), (vec![0, 1, 2, 3], 2), (vec![0, 1, 2, 3], 7), (vec![3, 1, 0], 9), (vec![0, 1, 2, 0], 8)];
    for (chips, depth) in cases {
        let model = chain_loss::model(&chips);
        let [plain, pipelined] =
            [false, true].map(|on| train(&model, &four_chips(), options(on, depth), &DataFlow::new(2)));
        assert_eq!(plain, pipelined, "{depth} micro-batches on {chips:?}");
    }
}

#[test]
fn state_skips_ties_and_anchors_come_through_a_pipeline() {
    let anchored = DataFlow::new(2)
        .anchor("second", AnchorReturnType::EveryN(2))
        .anchor("Gradient___tied", AnchorReturnType::Sum)
        .anchor("x", AnchorReturnType::Final)
        .anchor("average", AnchorReturnType::All);
    for (flow, is_mixed) in [(DataFlow::new(2), true), (anchored, false)] {
        let [plain, pipelined] = [false, true].map(|on| {
            let mut options = options(on, 9);
            options.training.mixed_precision = is_mixed.then_some(DataType::F16);
            options.training.loss_scaling = LossScaling::Dynamic { initial: 64.0, growth_interval: 2 };
            train(&tangle::model(), &four_chips(), options, &flow)
        });
        assert_eq!(plain, pipelined);
    }
}

#[test]
fn the_cpu_runs_a_pipeline_too() {
    let [plain, pipelined] =
        [false, true].map(|on| train(&tangle::model(), &Device::cpu(), options(on, 8), &DataFlow::new(2)));
    for name in plain[2].names() {
        let [expected, found]: [ArrayD<f32>; 2] = [&plain, &pipelined].map(|it| it[2].array(name).unwrap());
        assert!((expected - found).iter().all(|difference| difference.abs() < 1e-4), "{name}");
    }
}

#[test]
fn replicas_of_a_pipeline_give_the_bits_of_plain_replicas() {
    let (x, y) = (random(&[2, 8, 2], 1), random(&[2, 8], 2));
    for (shards, is_remote) in [(false, false), (true, false), (true, true)] {
        let [plain, pipelined] = [false, true].map(|on| {
            let mut options = options(on, 8);
            (options.replicas, options.broadcast_inputs) = (Replicas::new(2), ["y".into()].into());
            (options.training.shard_optimizer_state, options.training.remote_optimizer_state) = (shards, is_remote);
            let mut session = trainer(tangle::model(), &four_chips(), options, DataFlow::new(2));
            let results = session.run(StepIo::new().input("x", &x).input("y", &y)).unwrap();
            let [first, second] = [0, 1].map(|number| session.replica(number).unwrap().read_weights().unwrap());
            assert_eq!(first, second);
            (results, first)
        });
        assert_eq!(plain, pipelined);
        assert_eq!(plain.0["output_0"].shape(), [2, 8, 2]);
    }
}

#[test]
fn replicas_meet_within_a_stage() {
    let mut options = options(true, 1);
    options.replicas = Replicas::new(2);
    let builder = InferenceSession::builder(shared_sum::model(), &four_chips()).options(options);
    let x = array![[1f32, 2.], [3., 4.], [5., 6.]];
    let results = builder.data_flow(DataFlow::new(3)).build().unwrap().run(StepIo::new().input("x", &x)).unwrap();
    assert_eq!(results.array::<f32, _>("output_0").unwrap(), array![[7., 8.], [17., 18.], [27., 28.]]);
}

fn inference(model: Model, enable_pipelining: bool, flow: DataFlow) -> popart::Result<InferenceSession> {
    InferenceSession::builder(model, &four_chips()).options(options(enable_pipelining, 1)).data_flow(flow).build()
}

#[test]
fn inference_gives_each_batch_its_own_result_in_fewer_cycles() {
    let (model, x) = (chain::model(&[0, 1, 2, 3]), random(&[24], 0));
    let [mut plain, mut pipelined] = [false, true].map(|on| inference(model.clone(), on, DataFlow::new(24)).unwrap());
    let (slow, fast) = (plain.profile().unwrap(), pipelined.profile().unwrap());
    assert!(fast.cycles.compute * 3 < slow.cycles.compute && fast.cycles.total < slow.cycles.total);

    let all: ArrayD<f32> = pipelined.run(StepIo::new().input("x", &x)).unwrap().array("output_0").unwrap();
    assert_eq!(pipelined.profile().unwrap(), fast);
    for (batch, found) in x.axis_iter(Axis(0)).zip(all.axis_iter(Axis(0))) {
        assert_eq!(plain.call::<ArrayD<f32>>(&batch).unwrap(), found);
        assert_eq!(pipelined.call::<ArrayD<f32>>(&batch).unwrap(), found);
    }
    let mut sparse = inference(model, true, DataFlow::new(24).anchor("output_0", AnchorReturnType::EveryN(8))).unwrap();
    let some: ArrayD<f32> = sparse.run(StepIo::new().input("x", &x)).unwrap().array("output_0").unwrap();
    assert_eq!(some, all.select(Axis(0), &[7, 15, 23]));
}

fn training_profile(depth: usize, recomputation: Recomputation) -> Profile {
    let mut options = options(true, depth);
    options.training.recomputation = recomputation;
    trainer(chain_loss::model(&[0, 1, 2, 3]), &four_chips(), options, DataFlow::new(1)).profile().unwrap()
}

#[test]
fn the_profile_has_every_stage_of_every_micro_batch() {
    let profile = training_profile(10, Recomputation::Off);
    let run = |stage, batch| *profile.stages.iter().find(|run| (run.stage, run.micro_batch) == (stage, batch)).unwrap();
    assert_eq!(profile.stages.len(), 7 * 10);
    assert_eq!(Vec::from_iter((0..7).map(|stage| run(stage, 9).ipu)), [0, 1, 2, 3, 2, 1, 0]);
    for (at, a) in profile.stages.iter().enumerate() {
        assert!(a.start < a.end && a.end <= profile.cycles.total);
        assert!(a.stage == 0 || run(a.stage - 1, a.micro_batch).end <= a.start, "a stage waits for the one before");
        assert!(
            profile.stages[..at].iter().all(|b| b.ipu != a.ipu || b.end <= a.start),
            "a chip does one thing at a time"
        );
    }
    // In round 8, which is one of the loop's later ones, all four chips start together.
    assert!((4..7).all(|stage| run(stage, 8 - stage).start == run(3, 5).start));
    assert!(
        profile.to_string().contains("Pipeline of 10 micro-batches") && profile.to_chrome_trace().contains("stage 6")
    );
    assert_eq!(Profile::from_json(&profile.to_json()).unwrap().stages, profile.stages);
}

#[test]
fn the_chips_update_their_weights_side_by_side() {
    let profile = training_profile(10, Recomputation::Off);
    let roots = |ipu| profile.steps.iter().filter(move |step| step.ipu == ipu && step.name.contains("Sqrt"));
    let first_end = (0..4).map(|ipu| roots(ipu).next_back().unwrap().start).min().unwrap();
    assert!((0..4).all(|ipu| roots(ipu).next().unwrap().start < first_end));
}

graph! {
    /// Its weights have 4, 8 and 16 KiB.
    fn scattered(x: f32[ROWS, WIDTH]) -> f32[] {
        var early: f32[WIDTH, WIDTH] = init::lecun_normal();
        #[ipu(0)]
        var apart: f32[WIDTH, 64] = init::lecun_normal();
        #[ipu(1)]
        let first = x @ early;
        #[ipu(2)]
        let second = first @ apart;
        #[ipu(3)]
        let third = tanh(second);
        var last: f32[64, 64] = init::lecun_normal();
        mean(square(third @ last))
    }
}

#[test]
fn a_weight_and_its_state_lie_where_it_is_placed_or_else_first_read() {
    for is_pipelined in [false, true] {
        let builder = TrainingSession::builder(scattered::model(), Adam::new(0.01), &four_chips());
        let profile = builder.options(options(is_pipelined, 8)).build().unwrap().profile().unwrap();
        let kibibytes =
            profile.memory.tiles.chunks(8).map(|chip| chip.iter().map(|it| it.variables).sum::<usize>() >> 10);
        // Each has two moments, and outside a pipeline its accumulated gradient is a variable too.
        let copies = if is_pipelined { 3 } else { 4 };
        assert_eq!(Vec::from_iter(kibibytes), [8, 4, 0, 16].map(|size| size * copies), "{is_pipelined}");
    }
}

/// The bytes of the stashes on the chip with the fullest tile.
fn stashed(profile: &Profile) -> usize {
    let stashes = profile.memory.alive_at_peak.iter().filter(|it| it.name.starts_with("result of stash"));
    stashes.map(|it| it.bytes).sum()
}

#[test]
fn stashes_grow_with_the_stages_and_not_with_the_micro_batches() {
    let [few, many] = [8, 800].map(|depth| training_profile(depth, Recomputation::Off));
    assert_eq!(few.memory, many.memory);
    // The first chip keeps its input and its two layers' results, for six rounds.
    let (activation, first_chip) = (ROWS * WIDTH * 4, |profile: &Profile| {
        profile.memory.tiles[..8].iter().map(|tile| tile.temporaries).sum::<usize>()
    });
    assert_eq!(stashed(&few), 3 * 6 * activation);
    // With recomputation the first layer's result needs no stash.
    let recomputed = training_profile(8, Recomputation::Marked);
    assert!(stashed(&recomputed) <= 2 * 6 * activation);
    assert!(first_chip(&recomputed) + 6 * activation <= first_chip(&few));
}

graph! {
    /// The first chip has a table for both ends, and the second these many layers.
    fn tied(ids: i32[ROWS], words: usize, layers: usize) -> f32[] {
        var table: f32[words, WIDTH] = init::lecun_normal();
        #[ipu(0)]
        let mut x = embedding(table, ids);
        for index in 0..layers {
            #[ipu(1)]
            {
                x = layer(x) as "{index}";
            }
        }
        #[ipu(0)]
        { cross_entropy(x @ transpose(table), ids) }
    }
}

#[test]
fn a_stage_holds_one_gradient_at_a_time_and_stashes_none() {
    let profile = |words, layers| {
        let builder = TrainingSession::builder(tied::model(words, layers), Sgd::new(0.1), &four_chips());
        builder.options(options(true, 8)).build().unwrap().profile().unwrap()
    };
    let [few, many] =
        [12, 18].map(|layers| profile(8, layers).memory.tiles[8..16].iter().map(|it| it.temporaries).sum::<usize>());
    // Each further layer adds the sums of its gradients, and its result for two rounds.
    let (sums, stash) = ((WIDTH + 1) * WIDTH * 4, 2 * ROWS * WIDTH * 4);
    assert!(many - few < 6 * (sums + stash) + sums, "{few} and {many}");

    // The head's part of the table's gradient waits for two rounds as what it is made from.
    let (table, logits) = (2048 * WIDTH * 4, ROWS * 2048 * 4);
    assert!((2 * logits..table).contains(&stashed(&profile(2048, 1))));
}

graph! {
    fn widening(x: f16[ROWS, WIDTH]) -> f16[] {
        var gain: f16[WIDTH] = init::ones();
        #[ipu(0)]
        let hidden = gelu(x * gain);
        #[ipu(1)]
        { mean(square(hidden)) }
    }
}

#[test]
fn what_is_widened_is_stashed_narrow() {
    let builder = TrainingSession::builder(widening::model(), Sgd::new(0.1), &four_chips());
    let profile = builder.options(options(true, 8)).build().unwrap().profile().unwrap();
    // The input and the activation's input, as halves, for two rounds.
    assert_eq!(stashed(&profile), 2 * 2 * ROWS * WIDTH * 2);
}

graph! {
    fn late(x: f32[2]) -> f32[2] {
        state last: f32[2] = init::zeros();
        #[ipu(0)]
        let sum = x + last;
        #[ipu(1)]
        let doubled = sum * 2.0;
        last = doubled;
        doubled
    }

    fn shared_buffer(x: f32[2], table: &RemoteBuffer) -> f32[2] {
        #[ipu(0)]
        let sum = x + remote_load(table, 0);
        #[ipu(1)]
        {
            remote_store(table, 0, sum * 2.0);
        }
        sum
    }

    fn streaming(x: f32[2]) -> f32[2] {
        #[ipu(0)]
        let doubled = x * 2.0;
        #[ipu(1)]
        { doubled + host_load("extra", x.info()) }
    }

    fn shared_sum(x: f32[]) -> f32[] {
        #[ipu(0)]
        let sum = all_reduce(x * 2.0);
        #[ipu(1)]
        { sum + x }
    }

    fn labelled(x: f32[ROWS, WIDTH], labels: i32[ROWS]) -> f32[] {
        cross_entropy(chain(x, &[0, 1]), labels)
    }
}

#[test]
fn a_stage_reads_its_own_stream_in_order() {
    let (x, extra) = (array![[1f32, 2.], [3., 4.], [5., 6.]], array![[10f32, 20.], [30., 40.], [50., 60.]]);
    let mut session = inference(streaming::model(), true, DataFlow::new(3)).unwrap();
    let found: Array2<f32> =
        session.run(StepIo::new().input("x", &x).input("extra", &extra)).unwrap().array("output_0").unwrap();
    assert_eq!(found, x * 2.0 + extra);
}

#[test]
fn what_a_pipeline_would_get_wrong_is_refused() {
    let prepare = |model, batches| inference(model, true, DataFlow::new(batches))?.prepare_device();
    assert_fails(prepare(late::model(), 4), &["pipelines.rs", "'last' is read in stage 0", "until stage 1"]);
    let table = RemoteBuffer::new("table", TensorInfo::new(DataType::F32, [2]), 1).unwrap();
    assert_fails(prepare(shared_buffer::model(&table), 4), &["pipelines.rs", "can't share 'table'"]);
    assert_fails(prepare(chain::model(&[1, 1]), 4), &["at least two IPUs"]);
    assert_fails(prepare(chain::model(&[0, 4]), 4), &["IPU 4", "only 4"]);
    assert_fails(prepare(chain::model(&[0, 1]), 1), &["at least 2 micro-batches", "batches per step"]);

    let mut lengths = [2, 3].into_iter();
    let ragged = StepIo::new().input_with("x", move || Ok(Array1::<f32>::zeros(lengths.next().unwrap())));
    assert_fails(inference(streaming::model(), true, DataFlow::new(2)).unwrap().run(ragged), &["f32[2]", "f32[3]"]);
}

#[test]
fn a_run_that_fails_leaves_the_weights() {
    let mut session = trainer(labelled::model(), &four_chips(), options(true, 4), DataFlow::new(1));
    let (before, x, mut labels) = (session.read_weights().unwrap(), random(&[4], 0), Array2::<i32>::zeros((4, ROWS)));
    assert_fails(session.step((&random(&[], 0), &labels.row(0))), &["`run`"]);
    labels[[3, 0]] = 99;
    assert_fails(session.run(StepIo::new().input("x", &x).input("labels", &labels)), &["99", "unchanged"]);
    assert_eq!(session.read_weights().unwrap(), before);
    labels.fill(1);
    session.run(StepIo::new().input("x", &x).input("labels", &labels)).unwrap();
    assert_ne!(session.read_weights().unwrap(), before);
}

#[test]
fn a_run_that_fails_on_one_replica_leaves_the_weights_of_all() {
    let mut options = options(true, 4);
    options.replicas = Replicas::new(2);
    let mut session = trainer(labelled::model(), &four_chips(), options, DataFlow::new(1));
    let (before, x, mut labels) = (session.read_weights().unwrap(), random(&[4, 2], 0), Array3::zeros((4, 2, ROWS)));
    labels[[3, 1, 0]] = 99i32;
    assert_fails(session.run(StepIo::new().input("x", &x).input("labels", &labels)), &["99", "unchanged"]);
    assert!((0..2).all(|number| session.replica(number).unwrap().read_weights().unwrap() == before));
}
