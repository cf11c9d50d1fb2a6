//! Every tile of every instruction set, against loops that follow the definitions.

use fastrand::Rng;

use super::*;
use crate::conv::ConvSpec;
use crate::conv::nhwc::{BytePooling, IntegerConv, IntegerDepthwise};
use crate::layout::tests::{any_view, places};
use crate::matmul::{Epilogue, Operand};
use crate::testing::{Aligned, fractions};
use crate::{DataType, Isa, Layout, ThreadPool, WindowAxis};

/// Pools for each instruction set, with its dot product and without.
fn pools() -> Vec<ThreadPool> {
    let mut sets: Vec<_> = Isa::available().flat_map(|isa| [isa, isa.without_dot()]).collect();
    sets.dedup();
    sets.into_iter().flat_map(|isa| [1, 3].map(|threads| ThreadPool::new(threads, isa))).collect()
}

/// Any codes, or only the extreme ones, which would saturate a sum of 16 bits.
fn codes(rng: &mut Rng, code: CodeType, count: usize) -> Vec<i32> {
    let (most, is_extreme) = ((1 << code.bits) - 1, rng.u8(..4) == 0);
    let mut any = || if is_extreme { most * rng.i32(0..=1) } else { rng.i32(0..=most) };
    (0..count).map(|_| any() - code.bias()).collect()
}

fn stored(code: CodeType, codes: &[i32]) -> Aligned {
    let mut bytes = Aligned::dirty(codes.len().div_ceil(code.per_byte()));
    for (byte, codes) in bytes.iter_mut().zip(codes.chunks(code.per_byte())) {
        *byte = codes.iter().rfold(0, |byte, it| byte << code.bits | it & ((1 << code.bits) - 1)) as u8;
    }
    bytes
}

fn packed(pool: &ThreadPool, packing: &PackCodes, buffer: &[u8]) -> Aligned {
    let mut packed = Aligned::dirty(packing.bytes());
    packing.run(pool, buffer, &mut packed);
    packed
}

fn any_code(rng: &mut Rng) -> CodeType {
    CodeType { bits: [2, 4, 4, 8, 8][rng.usize(..5)], is_signed: rng.bool(), shares_bytes: rng.bool() }
}

fn any_bytes(rng: &mut Rng) -> (DataType, CodeType) {
    let is_signed = rng.bool();
    (if is_signed { DataType::I8 } else { DataType::U8 }, CodeType { bits: 8, is_signed, shares_bytes: false })
}

/// The pixel that each tap reads at each position, unless that is padding.
fn windows(spec: &ConvSpec) -> Vec<Vec<Option<usize>>> {
    let images = (0..spec.batch).map(|image| vec![Some(image)]).collect();
    spec.window.iter().zip(&spec.spatial).fold(images, |outer: Vec<Vec<_>>, (axis, &length)| {
        let pixel = move |outer: Option<usize>, position, tap| {
            let at = usize::try_from((position * axis.stride + tap * axis.dilation) as isize - axis.before).ok();
            Some(outer? * length + at.filter(|&at| at < length)?)
        };
        let window = move |taps: &[_], position| {
            taps.iter().flat_map(|&outer| (0..axis.size).map(move |tap| pixel(outer, position, tap))).collect()
        };
        outer.iter().flat_map(|taps| (0..axis.positions(length)).map(move |position| window(taps, position))).collect()
    })
}

fn any_convolution(rng: &mut Rng) -> ConvSpec {
    let mut axis = |_| {
        let (size, stride, dilation) = (rng.usize(1..4), rng.usize(1..3), rng.usize(1..3));
        (rng.usize(5..9), WindowAxis { size, stride, dilation, before: rng.isize(0..3), after: rng.isize(0..3) })
    };
    let (mut spatial, mut window): (Vec<_>, crate::Window) = (0..2).map(&mut axis).unzip();
    if rng.bool() {
        (spatial, window) = (spatial[1..].into(), window[1..].into());
    }
    let (groups, channels) = ([1, 1, 3][rng.usize(..3)], [1, 3, 4, 6, 8, 12][rng.usize(..6)]);
    let (channels, filters) = (groups * channels, groups * rng.usize(1..20));
    ConvSpec { data_type: DataType::U8, batch: rng.usize(1..3), channels, filters, groups, spatial, window }
}

fn product([rows, depth, columns]: [usize; 3]) -> ConvSpec {
    let window = [WindowAxis { size: 1, stride: 1, dilation: 1, before: 0, after: 0 }][..].into();
    ConvSpec {
        data_type: DataType::U8,
        batch: 1,
        channels: depth,
        filters: columns,
        groups: 1,
        spatial: vec![rows],
        window,
    }
}

/// Sizes that give every height and width of tile, several panels, and several tasks.
fn sizes() -> impl Iterator<Item = [usize; 2]> {
    let tiles = (1..=6).flat_map(|rows| [1, 4, 7, 12, 16, 29, 48, 64].map(|columns| [rows, columns]));
    tiles.chain([[1, 300], [13, 70], [19, 5], [30, 200], [150, 131]])
}

fn check_integers(rng: &mut Rng, pools: &[ThreadPool], spec: ConvSpec) {
    let ((data_type, left_code), (result_type, right_code)) = (any_bytes(rng), any_bytes(rng));
    let spec = ConvSpec { data_type, ..spec };
    let (windows, depth, columns) = (windows(&spec), spec.channels / spec.groups, spec.filters / spec.groups);
    let view = any_view(rng, &[spec.groups, windows[0].len(), depth, columns], false);
    let (images, buffer) =
        (codes(rng, left_code, spec.input_shape().iter().product()), codes(rng, right_code, view.extent()));
    let filters: Vec<_> = places(&view).into_iter().map(|at| buffer[at]).collect();
    let [zeros, biases, scales] = [0; 3].map(|_| if rng.bool() { 1 } else { spec.filters });
    let right_zeros = if rng.bool() { codes(rng, right_code, zeros) } else { vec![128 - right_code.bias()] };
    let bias: Vec<_> = (0..biases).map(|_| rng.i32(-9999..9999)).collect();
    // Halves make ties.
    let scales: Vec<_> = (0..scales).map(|_| if rng.bool() { rng.f32() / 300.0 } else { 0.5 }).collect();
    let others = codes(rng, right_code, windows.len() * spec.filters);
    let stored_others = stored(right_code, &others);
    let parameters = IntegerParameters {
        left_zero: codes(rng, left_code, 1)[0],
        right_zeros: &right_zeros,
        bias: &bias,
        scales: &scales,
        shifts: &[0.0],
        residual: &stored_others,
    };
    let (zero, least) = (codes(rng, right_code, 1)[0], rng.i32(0..9) - right_code.bias());
    let requantized = |residual| Sums::Requantized { data_type: result_type, zero, least, most: least + 240, residual };

    let sum = |window: &[Option<usize>], filter: usize| -> i32 {
        let (group, column) = (filter / columns, filter % columns);
        let terms =
            window.iter().zip(0..).filter_map(|(pixel, tap)| Some((pixel.as_ref()?, tap))).flat_map(|(pixel, tap)| {
                let (pixel, first) =
                    (&images[pixel * spec.channels + group * depth..], (group * window.len() + tap) * depth);
                (0..depth).map(move |at| (pixel[at], (first + at) * columns + column))
            });
        let terms =
            terms.map(|(x, at)| (x - parameters.left_zero) * (filters[at] - right_zeros[filter % right_zeros.len()]));
        terms.sum::<i32>() + bias[filter % bias.len()]
    };
    let exact: Vec<_> = windows.iter().flat_map(|window| (0..spec.filters).map(|filter| sum(window, filter))).collect();
    let (images, buffer) = (stored(left_code, &images), stored(right_code, &buffer));
    let [x, y, c] = [rng.f32(), rng.f32(), rng.f32() * 9.0];
    let residual = Residual { is_first: rng.bool(), numbers: [x, y, c].map(f32::to_bits), least: 3, most: 120 };
    for sums in [Sums::Exact, Sums::Scaled, requantized(None), requantized(Some(residual))] {
        let finish = |((&sum, scale), &other): ((&i32, &f32), &i32)| match sums {
            Sums::Exact => f64::from(sum),
            Sums::Scaled => f64::from((sum as f32 * scale).max(-50.0)),
            Sums::Requantized { residual, .. } => {
                let own = ((sum as f32 * scale).round_ties_even() as i32 + zero).clamp(least, least + 240);
                let Some(Residual { is_first, .. }) = residual else { return own.into() };
                let [a, b] = if is_first { [other, own] } else { [own, other] }.map(|code| code as f32);
                a.mul_add(x, b.mul_add(y, c)).round_ties_even().clamp(3.0, 120.0).into()
            }
        };
        let expected: Vec<_> = exact.iter().zip(scales.iter().cycle()).zip(&others).map(finish).collect();
        let epilogue =
            Epilogue { clamp: (sums == Sums::Scaled).then_some([-50.0, f32::INFINITY]), ..Epilogue::default() };
        for pool in pools {
            if IntegerDepthwise::suits(&spec) {
                let (taps, mut result) = (windows[0].len(), Aligned::dirty(expected.len() * sums.data_type().size()));
                let centred = |at: usize| {
                    filters[at % spec.filters * taps + at / spec.filters] - right_zeros[at % right_zeros.len()]
                };
                let centred =
                    Aligned::of(DataType::F32, &Vec::from_iter((0..filters.len()).map(|at| centred(at).into())));
                IntegerDepthwise::new(&spec, sums).run(pool, ([&images, &centred], parameters), &mut result, &epilogue);
                assert!(result.values(sums.data_type()) == expected, "{spec:?} to {sums:?} on {:?}", pool.isa());
            }
            let (packing, packs) = (PackCodes::new(right_code, &view, pool.isa()), rng.bool());
            let packed = packed(pool, &packing, &buffer);
            let plan = IntegerConv::new(&spec, packing, packs, sums, pool.threads());
            let (mut result, mut scratch) =
                (Aligned::dirty(expected.len() * sums.data_type().size()), Aligned::dirty(plan.scratch_bytes()));
            plan.run(
                pool,
                ([&images, if packs { &buffer } else { &packed }], parameters),
                &mut result,
                &mut scratch,
                &epilogue,
            );
            assert!(result.values(sums.data_type()) == expected, "{spec:?} to {sums:?} on {:?}", pool.isa());
        }
    }
}

#[test]
fn products_of_bytes_are_exact_in_every_tile() {
    let (mut rng, pools) = (Rng::with_seed(1), pools());
    for [rows, columns] in sizes() {
        let depth = [1, 7, 16, 37, 72][rng.usize(..5)];
        check_integers(&mut rng, &pools, product([rows, depth, columns]));
    }
    check_integers(&mut rng, &pools, product([7, 2500, 20]));
    // The copy of a long signal is shared out within its one row.
    check_integers(&mut rng, &pools, product([9000, 7, 1]));
}

#[test]
fn convolutions_of_bytes_are_exact() {
    let (mut rng, pools) = (Rng::with_seed(2), pools());
    for _ in 0..30 {
        let spec = any_convolution(&mut rng);
        check_integers(&mut rng, &pools, spec);
    }
}

#[test]
fn depthwise_convolutions_of_bytes_are_exact() {
    let (mut rng, pools) = (Rng::with_seed(6), pools());
    for (size, stride) in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (4, 3), (16, 1)] {
        let (channels, padding) = ([4, 21, 70][rng.usize(..3)], size as isize / 2);
        let window = [WindowAxis { size, stride, dilation: 1, before: padding, after: padding }; 2][..].into();
        let depthwise = ConvSpec { groups: channels, spatial: vec![3, 17], window, ..product([1, channels, channels]) };
        assert!(IntegerDepthwise::suits(&depthwise));
        check_integers(&mut rng, &pools, depthwise);
    }
}

#[test]
fn bytes_are_pooled() {
    let (mut rng, pools) = (Rng::with_seed(3), pools());
    for channels in [4, 63, 64, 130].repeat(4) {
        let ((data_type, code), spec) = (any_bytes(&mut rng), ConvSpec { channels, ..any_convolution(&mut rng) });
        let images = codes(&mut rng, code, spec.input_shape().iter().product());
        let largest = |window: &[Option<usize>], channel| {
            window.iter().flatten().map(|pixel| images[pixel * channels + channel]).fold(-code.bias(), i32::max).into()
        };
        let expected: Vec<f64> = windows(&spec).iter().flat_map(|it| (0..channels).map(|at| largest(it, at))).collect();
        for pool in &pools {
            let mut result = Aligned::dirty(expected.len());
            BytePooling::new(data_type, &spec.input_shape(), &spec.window).run(
                pool,
                &stored(code, &images),
                &mut result,
            );
            assert_eq!(result.values(data_type), expected);
        }
    }
}

/// What a block stands for once it is quantised, by the definition.
fn quantized(block: &[f64]) -> Vec<f64> {
    let largest = block.iter().fold(0.0, |largest: f32, &x| largest.max(x.abs() as f32));
    let code = |x: f64| if largest == 0.0 { 0.0 } else { (x as f32 * (127.0 / largest)).round_ties_even() };
    block.iter().map(|&x| f64::from(code(x)) * f64::from(largest) / 127.0).collect()
}

fn check_blocks(rng: &mut Rng, pools: &[ThreadPool], spec: BlockSpec) {
    let BlockSpec { rows, depth, columns, block_size, code, scale_type, .. } = spec;
    let (blocks, mut left) = (spec.blocks(), fractions(rng, rows * depth));
    left[..block_size.min(depth)].iter_mut().filter(|_| rows > 2).for_each(|x| *x = 0.0);
    let view = match rng.bool() {
        true => Layout::contiguous(&[1, columns, blocks * block_size]).transposed(&[0, 2, 1]),
        false => any_view(rng, &[1, blocks * block_size, columns], false),
    };
    let (buffer, places) = (codes(rng, code, view.extent()), places(&view));
    let (shared, zero_type) = match spec.zeros {
        Zeros::Shared(zero) => (Some(zero), DataType::F32),
        Zeros::PerBlock(data_type) => (None, data_type),
    };
    let scales = Aligned::of(scale_type, &fractions(rng, blocks * columns));
    let zeros: Vec<_> = fractions(rng, blocks * columns)
        .iter()
        .map(|it| shared.map_or((it * 64.0).round() / 16.0, f64::from))
        .collect();
    let (bias, scale_values) = (Aligned::of(DataType::F32, &fractions(rng, columns)), scales.values(scale_type));

    let seen: Vec<_> = left.chunks(depth).flat_map(|row| row.chunks(block_size)).flat_map(quantized).collect();
    let element = |row: &[f64], column: usize| {
        let weight = |at: usize| {
            let block = at / block_size * columns + column;
            (f64::from(buffer[places[at * columns + column]]) - zeros[block]) * scale_values[block]
        };
        (0..depth).map(|at| row[at] * weight(at)).sum::<f64>() + f64::from(bias.floats()[column])
    };
    let seen = if spec.quantizes_left { &seen } else { &left };
    let expected: Vec<_> = seen.chunks(depth).flat_map(|row| (0..columns).map(|column| element(row, column))).collect();
    let (left, buffer, zeros) =
        (Aligned::of(DataType::F32, &left), stored(code, &buffer), Aligned::of(zero_type, &zeros));
    let run = |pool: &ThreadPool| {
        let [scales, zeros] = [(&scales, scale_type), (&zeros, zero_type)].map(|(matrix, data_type)| {
            let packing = spec.packing(Operand::contiguous(data_type, &[blocks, columns], 0), pool.isa());
            let mut packed = Aligned::dirty(packing.bytes());
            packing.run(pool, matrix, &mut packed);
            packed
        });
        let (codes, plan) = (
            packed(pool, &PackCodes::new(code, &view, pool.isa()), &buffer),
            BlockMatMul::new(&spec, pool.isa(), pool.threads()),
        );
        let operands =
            BlockOperands { left: &left, codes: &codes, scales: &scales, zeros: shared.is_none().then_some(&zeros) };
        let (mut result, mut scratch) = (Aligned::dirty(4 * expected.len()), Aligned::dirty(plan.scratch_bytes()));
        plan.run(
            pool,
            operands,
            &mut result,
            &mut scratch,
            &Epilogue { bias: Some(bias.floats()), ..Epilogue::default() },
        );
        result.values(DataType::F32)
    };
    let tolerance = f64::from(f32::EPSILON) * (depth << code.bits) as f64;
    for [alone, threaded] in pools.as_chunks().0 {
        let found = run(alone);
        assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < tolerance), "{spec:?} on {:?}", alone.isa());
        assert!(found == run(threaded), "threads change {spec:?}");
    }
}

#[test]
fn products_by_blocks_are_right_in_every_tile() {
    let (mut rng, pools) = (Rng::with_seed(4), pools());
    for ([rows, columns], kind) in sizes().flat_map(|size| (0..4).map(move |kind| (size, kind))) {
        let (block_size, depth) =
            [(8, 24), (16, 37), (32, 64), (32, 20), (13, 13), (128, 130), (24, 700)][rng.usize(..7)];
        let code = CodeType { bits: if kind < 2 { 8 } else { [2, 4, 4][rng.usize(..3)] }, ..any_code(&mut rng) };
        let [scale_type, zero_type] = [0; 2].map(|_| [DataType::F32, DataType::F16, DataType::BF16][rng.usize(..3)]);
        let zeros = if rng.bool() { Zeros::Shared(codes(&mut rng, code, 1)[0]) } else { Zeros::PerBlock(zero_type) };
        let spec =
            BlockSpec { rows, depth, columns, block_size, code, scale_type, zeros, quantizes_left: kind % 2 == 0 };
        check_blocks(&mut rng, &pools, spec);
    }
}

#[test]
fn packing_is_undone() {
    let mut rng = Rng::with_seed(5);
    for pool in (0..12).flat_map(|_| Isa::available()).map(|isa| ThreadPool::new(1, isa)) {
        let (code, [depth, columns]) = (any_code(&mut rng), [4 * rng.usize(1..12), rng.usize(1..150)]);
        let filters = Layout::contiguous(&[2, columns, depth - 1, 4]).transposed(&[0, 3, 2, 1]);
        let table = Layout::contiguous(&[1, columns, depth]).transposed(&[0, 2, 1]);
        for view in [filters, Layout::contiguous(&[1, depth, columns]), table.clone()] {
            let (packing, buffer) =
                (PackCodes::new(code, &view, pool.isa()), stored(code, &codes(&mut rng, code, view.count())));
            let (packed, mut restored) = (packed(&pool, &packing, &buffer), Aligned::dirty(buffer.len()));
            packing.unpack(&packed, &mut restored);
            assert!(*restored == *buffer && !packing.is_lossless(buffer.len() + 1), "{code:?} at {view:?}");

            let row = depth / code.per_byte();
            assert_eq!(packing.has_rows_of(row), view == table || (columns == 1 && view.axes.len() == 3));
            for column in (0..columns).filter(|_| view == table) {
                let mut found = Aligned::dirty(row);
                packing.unpack_column(&packed, column, &mut found);
                assert_eq!(*found, buffer[column * row..][..row]);
            }
        }
    }
}
