//! What is counted, and what the options do to it.

use popart::DataType::{F16, F32, I32};
use popart::ndarray::{Array1, Array2, Array3, arr0};
use popart::ops::{self, AvgPool2d, Conv2d, MaxPool2d, matmul, relu, transpose};
use popart::{
    Chip, DataFlow, Device, ErrorKind, InferenceSession, IpuModel, Model, Op, Profile, SessionOptions, StepIo, cond,
    grad, on_ipu, repeat, while_loop,
};

use super::{chip, engine_options, model, product_options, profile, session};
use crate::common::{assert_fails, devices};

fn plain(model: &Model, device: &Device) -> Profile {
    profile(model, device, SessionOptions::default())
}

#[test]
fn an_addition_is_counted_as_by_hand() {
    let found = plain(&model(F32, &[&[4, 1024], &[4, 1024]], |x| vec![x[0] + x[1]]), &chip(4));
    // The link has a latency of 8.81 µs each way, and carries 8 bytes a nanosecond.
    assert_eq!((found.cycles.sync, found.cycles.exchange, found.cycles.compute), (120, 0, 1733));
    assert_eq!(found.cycles.host, 2 * 11_717 + 3 * 2724);
    assert_eq!(found.cycles.total, found.cycles.sync + found.cycles.compute + found.cycles.host);
    assert!(found.memory.tiles.iter().all(|tile| (tile.temporaries, tile.exchange_buffers) == (3 * 4096, 0)));
    assert_eq!(found.memory.total_bytes, 4 * found.memory.max_tile_bytes);
}

#[test]
fn memory_follows_liveness() {
    let chain = |length| model(F32, &[&[64, 64]], |x| vec![(0..length).fold(x[0], |x, _| matmul(x, x))]);
    let [short, long] = [3, 30].map(|length| plain(&chain(length), &chip(1)).memory.tiles[0].temporaries);
    assert_eq!(short, long);
}

#[test]
fn an_operand_is_laid_out_for_its_first_user_and_another_pays() {
    let shapes = [&[256, 256][..]; 3];
    let rearranges =
        |model: &Model| plain(model, &chip(64)).steps.iter().filter(|step| step.name.starts_with("Rearrange")).count();
    assert_eq!(rearranges(&model(F32, &shapes, |x| vec![matmul(x[0], transpose(x[1]))])), 0);
    assert_eq!(rearranges(&model(F32, &shapes, |x| vec![matmul(x[0], x[1]), matmul(x[2], transpose(x[1]))])), 1);
}

#[test]
fn a_depth_that_needs_padding_costs_more_than_a_longer_one() {
    let cycles = |depth| {
        let product = model(F16, &[&[512, depth], &[depth, 512]], |x| vec![matmul(x[0], x[1])]);
        plain(&product, &chip(64)).cycles.compute
    };
    assert!(cycles(250) > cycles(256));
}

#[test]
fn a_depthwise_convolution_of_halves_has_a_vertex_of_its_own() {
    let [halves, floats] = [F16, F32].map(|data_type| {
        let op = Conv2d::new().padding(1).groups(64);
        plain(&model(data_type, &[&[1, 64, 56, 56], &[64, 1, 3, 3]], |x| vec![op.apply((x[0], x[1], None))]), &chip(16))
    });
    assert!(halves.steps.iter().any(|step| step.name.starts_with("Slic")));
    assert!(2 * halves.cycles.compute < floats.cycles.compute);
}

/// Looks `count` rows up in a table of 256 columns, and gives the table's gradient too.
fn look_ups(rows: usize, count: usize) -> Model {
    model(F16, &[&[rows, 256], &[count], &[count, 256]], |x| {
        let found = ops::embedding(x[0], ops::cast(x[1], I32));
        vec![found, grad(ops::sum(found * x[2]), x[0])]
    })
}

#[test]
fn a_large_table_stays_where_it_is_and_a_small_one_is_copied() {
    let memory = plain(&look_ups(100_000, 64), &chip(256)).memory;
    let (tile, share) = (memory.tiles[memory.fullest_tile], 100_000 * 256 * 2 / 256);
    // The table and its gradient, which starts as zeros.
    assert!(tile.temporaries + tile.exchange_buffers < share * 21 / 10, "{tile:?}");

    let [few, many] = [128, 1024].map(|tiles| plain(&look_ups(16, 8192), &chip(tiles)).cycles.compute);
    assert!(many < few / 4, "{few} and {many} cycles");
}

#[test]
fn less_memory_for_a_product_costs_cycles() {
    let product = model(F16, &[&[2048, 2048], &[2048, 2048]], |x| vec![matmul(x[0], x[1])]);
    let within =
        |proportion| profile(&product, &chip(1472), product_options(&[("availableMemoryProportion", proportion)]));
    let (roomy, tight) = (within("0.6"), within("0.05"));
    assert!(tight.memory.max_tile_bytes < roomy.memory.max_tile_bytes / 2);
    assert!(tight.cycles.compute + tight.cycles.exchange > roomy.cycles.compute + roomy.cycles.exchange);
    let half = profile(&product, &chip(1472), product_options(&[("partialsType", "half")]));
    assert!(half.cycles.compute < roomy.cycles.compute * 2 / 3);
}

#[test]
fn a_program_that_does_not_fit_is_refused_and_still_profiled() {
    let (large, line) = (model(F32, &[&[512, 1]], |x| vec![ops::sum(relu(x[0] * transpose(x[0])))]), line!());
    let (mut refused, input) = (session(&large, &chip(1), SessionOptions::default()), Array2::<f32>::ones([512, 1]));
    assert_eq!(refused.prepare_device().unwrap_err().kind(), ErrorKind::OutOfMemory);
    let found = refused.profile().unwrap();
    let (needs, place) = (format!("needs {} bytes", found.memory.max_tile_bytes), format!("costs.rs:{line}"));
    let fragments =
        ["tile 0", &needs, "638976", "at step", "1,048,576 bytes", "f32[512, 512]", &place, "smaller batch"];
    assert_fails(refused.call::<f32>(&input), &fragments);
    assert!(!found.fits() && plain(&large, &chip(4)).fits());

    let mut allowed = session(&large, &chip(1), engine_options(&[("debug.allowOutOfMemory", "true")]));
    assert_eq!(allowed.call::<f32>(&input).unwrap(), 512. * 512.);
}

#[test]
fn large_windows_are_spread_over_tiles_and_passes() {
    // Side and stride of the windows: one to a plane, a few, and a few that overlap.
    for (shape, side, stride) in
        [([1, 3, 512, 512], 512, 512), ([8, 64, 112, 112], 56, 56), ([1, 1, 600, 600], 500, 50)]
    {
        let pools = model(F32, &[&shape], |x| {
            let largest = MaxPool2d::new(side).stride(stride).apply(x[0]);
            let y = largest + AvgPool2d::new(side).stride(stride).apply(x[0]);
            if side == stride { vec![y, grad(ops::sum(y * y), x[0])] } else { vec![y] }
        });
        let bytes = plain(&pools, &Device::ipu_model()).memory.max_tile_bytes;
        assert!(bytes < Chip::Gc200.tile_bytes() / 2, "{bytes} bytes for {shape:?}");
    }
}

#[test]
fn an_input_is_not_laid_out_for_windows_that_no_tile_could_hold() {
    let halves = model(F32, &[&[1, 1, 2, 1_000_000]], |x| vec![MaxPool2d::new([1, 1_000_000]).apply(x[0])]);
    assert!(plain(&halves, &Device::ipu_model()).fits());
}

#[test]
fn loops_multiply_cycles_and_not_memory() {
    let rounds = |count| plain(&model(F32, &[&[4096]], |x| vec![repeat(count, x[0], ops::tanh)]), &chip(8));
    let (few, many) = (rounds(10), rounds(1_000_000));
    let round = few.steps.iter().find(|step| step.name == "Tanh<f32>").unwrap().cycles;
    assert_eq!(many.cycles.total - few.cycles.total, 999_990 * round.total);
    assert_eq!(many.memory, few.memory);
    assert!(!many.guesses_control_flow);
}

#[test]
fn control_flow_on_data_is_counted_from_the_run() {
    let counting = model(F32, &[&[], &[64, 64]], |x| {
        let step = |(left, y)| (left - 1.0, cond(ops::greater(left, 3.0), || matmul(y, y), || y));
        vec![while_loop((x[0], x[1]), |(left, _)| ops::greater(left, 0.0), step).1]
    });
    let mut options = SessionOptions::default();
    options.instrument_with_hardware_cycle_counter = true;
    let mut session = session(&counting, &chip(4), options);
    assert!(session.profile().unwrap().guesses_control_flow);
    assert_fails(session.cycle_count(), &["needs a run"]);
    for (rounds, products) in [(10f32, 7), (2., 0), (0., 0)] {
        session.call::<Array2<f32>>((arr0(rounds), Array2::<f32>::eye(64))).unwrap();
        let found = session.profile().unwrap();
        assert_eq!(found.steps.iter().find(|step| step.name.starts_with("Amp")).unwrap().runs, products);
        let compute: u64 = found.steps.iter().map(|step| step.cycles.compute * step.runs).sum();
        assert!(found.cycles.compute.abs_diff(compute) <= 10 && !found.guesses_control_flow);
        assert_eq!(session.cycle_count().unwrap(), found.cycles.total);
    }
}

#[test]
fn io_tiles_hide_transfers_behind_compute() {
    let layers = model(F32, &[&[256, 256]], |x| vec![(0..6).fold(x[0], |x, _| matmul(x, x))]);
    let with_io_tiles = |count| {
        let mut options = SessionOptions::default();
        (options.num_io_tiles, options.instrument_with_hardware_cycle_counter) = (count, true);
        let builder = InferenceSession::builder(layers.clone(), &Device::ipu_model()).options(options);
        let mut session = builder.data_flow(DataFlow::new(10)).build().unwrap();
        session.run(StepIo::new().input("x0", &Array3::<f32>::zeros([10, 256, 256]))).unwrap();
        assert_eq!(session.cycle_count().unwrap(), session.profile().unwrap().cycles.total);
        session.profile().unwrap()
    };
    let (without, with) = (with_io_tiles(0), with_io_tiles(64));
    let on_chip = with.cycles.total - with.cycles.host;
    assert!(with.cycles.host.abs_diff(without.cycles.host - on_chip * 9 / 10) < on_chip / 20, "{:?}", with.cycles);
    assert!(with.cycles.total < without.cycles.total);
    assert!(with.memory.tiles[1472 - 64..].iter().all(|tile| tile.temporaries == 0 && tile.variables == 2 * 4096));
}

#[test]
fn offsets_keep_small_streams_from_piling_up() {
    let streams = model(F32, &[&[16][..]; 100], |x| x.iter().map(|&x| relu(x)).collect());
    let fullest = |has_offsets| {
        let mut options = SessionOptions::default();
        options.experimental_settings.create_host_transferable_tensor_with_offset = has_offsets;
        profile(&streams, &chip(100), options).memory.tiles.iter().map(|tile| tile.temporaries).max().unwrap()
    };
    assert!(fullest(false) >= 100 * 64 && fullest(true) <= 3 * 64);
}

#[test]
fn copies_between_chips_are_made_once_and_costed() {
    let stages = model(F32, &[&[1000]], |x| {
        let first = on_ipu(0, || x[0] + 1.0);
        vec![on_ipu(1, || first * first + first)]
    });
    let mut session =
        session(&stages, &Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(8).with_ipus(2)), Default::default());
    assert_eq!(session.call::<Array1<f32>>(Array1::<f32>::ones(1000)).unwrap(), Array1::from_elem(1000, 6.));
    let found = session.profile().unwrap();
    // 520 ns, and then each tile takes its 500 bytes or so at 4 in a cycle.
    assert_eq!(found.cycles.inter_ipu, 692 + 126);
    assert!(found.memory.tiles.iter().all(|tile| tile.temporaries > 0));
    assert_fails(InferenceSession::new(stages, &chip(8)).unwrap().prepare_device(), &["costs.rs", "IPU 1", "only 1"]);
}

#[test]
fn bad_options_are_refused_on_every_device() {
    let nothing = model(F32, &[&[1]], |x| vec![x[0]]);
    let build = |device: &Device, options| InferenceSession::builder(nothing.clone(), device).options(options).build();
    for device in devices() {
        let text =
            assert_fails(build(&device, product_options(&[("partialType", "half")])), &["did you mean 'partialsType'"]);
        assert!(text.ends_with("Unrecognised option 'partialType'"));
        assert_fails(build(&device, product_options(&[("partialsType", "f16")])), &["'float' or 'half'", "'f16'"]);
        assert_fails(build(&device, product_options(&[("availableMemoryProportion", "NaN")])), &["0 to 1"]);
        assert_fails(build(&device, engine_options(&[("autoReport.all", "yes")])), &["'true' or 'false'"]);
        for (count, fragment) in [(30, "at least 32"), (33, "even"), (1472, "should exceed")] {
            let mut options = SessionOptions::default();
            options.num_io_tiles = count;
            assert_fails(build(&device, options), &[fragment]);
        }
    }
    assert_fails(build(&chip(0), SessionOptions::default()), &["tiles, not 0"]);
    assert_fails("gc3".parse::<Chip>(), &["gc3", "gc200"]);
    assert_fails(build(&Device::cpu(), SessionOptions::default()).unwrap().profile(), &["IPU model"]);
}
