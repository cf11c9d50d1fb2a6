//! GEMM, timed in turns with `matrixmultiply`: `cargo bench --bench matmul`.
//!
//! Both operands are inputs, so nothing is packed beforehand, and popart's time includes allocating its result. On two
//! threads, `matrixmultiply` gets half the rows on each. `POPART_ISA` forces popart's instruction set alone.

use std::hint::black_box;
use std::time::{Duration, Instant};

use popart::ndarray::Axis;
use popart::ndarray::linalg::general_mat_mul;
use popart::prelude::*;

/// Rows, inner dimension and columns.
const SIZES: [[usize; 3]; 5] = [[1024; 3], [1023, 1025, 1001], [128, 384, 1536], [3136, 64, 256], [1, 768, 3072]];
const TIME_PER_ROW: Duration = Duration::from_secs(2);

graph! {
    fn product(a: f32[m, k], b: f32[k, n]) -> f32[m, n] {
        a @ b
    }
}

fn main() -> popart::Result<()> {
    println!("{:>20} {:>7} {:>14} {:>14} {:>6}", "size", "threads", "popart GFLOP/s", "matrixmultiply", "ratio");
    let mut rng = fastrand::Rng::with_seed(0);
    for [rows, depth, columns] in SIZES {
        let [a, b] = [(rows, depth), (depth, columns)].map(|shape| Array2::from_shape_fn(shape, |_| rng.f32() - 0.5));
        for threads in [1, 2] {
            let mut session = InferenceSession::new(product::model(), &Device::cpu().with_threads(threads))?;
            let (found, mut expected): (Array2<f32>, _) = (session.call((&a, &b))?, Array2::zeros((rows, columns)));
            peer(&a, &b, &mut expected, threads);
            assert!(found.iter().zip(&expected).all(|(x, y)| (x - y).abs() < 1e-3), "the results differ");

            let (start, mut ours, mut theirs) = (Instant::now(), Vec::new(), Vec::new());
            while start.elapsed() < TIME_PER_ROW {
                ours.push(seconds(|| session.call::<Array2<f32>>((&a, &b))));
                theirs.push(seconds(|| peer(&a, &b, &mut expected, threads)));
            }
            let ratio = median(theirs.iter().zip(&ours).map(|(theirs, ours)| theirs / ours).collect());
            let [ours, theirs] = [ours, theirs].map(|times| 2e-9 * (rows * depth * columns) as f64 / median(times));
            let size = format!("{rows} x {depth} x {columns}");
            println!("{size:>20} {threads:>7} {ours:>14.1} {theirs:>14.1} {ratio:>6.2}");
        }
    }
    Ok(())
}

/// `general_mat_mul` is ndarray's safe way to call `matrixmultiply::sgemm`.
fn peer(a: &Array2<f32>, b: &Array2<f32>, result: &mut Array2<f32>, threads: usize) {
    let rows = a.nrows().div_ceil(threads);
    let mut parts = a.axis_chunks_iter(Axis(0), rows).zip(result.axis_chunks_iter_mut(Axis(0), rows));
    std::thread::scope(|scope| {
        let (own_rows, mut own_result) = parts.next().expect("there are rows");
        for (rows, mut result) in parts {
            scope.spawn(move || general_mat_mul(1.0, &rows, b, 0.0, &mut result));
        }
        general_mat_mul(1.0, &own_rows, b, 0.0, &mut own_result);
    });
}

/// The time of the second of two calls, so that neither side pays for the other's use of the caches and the cores.
fn seconds<R>(mut work: impl FnMut() -> R) -> f64 {
    black_box(work());
    let start = Instant::now();
    black_box(work());
    start.elapsed().as_secs_f64()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
