//! The transforms of F(4, 4) and F(4, 5), by the Toom–Cook construction.
//!
//! Both interpolate at zero and at each of the [`POINTS`] and its negative. A fifth tap adds the point at infinity.

use crate::vector::Vector;

/// The outputs in a tile, and the taps in a group.
pub const M: usize = 4;
/// The components of the finite points: zero, and then each pair of opposites.
pub const FINITE: usize = 7;
/// The most components that a tile has, and the most pixels that it reads.
pub const ALPHA: usize = FINITE + 1;

const POINTS: [f32; 3] = [1.0, 2.0, 0.5];

/// The squares of the points but one.
const fn other_squares(pair: usize) -> [f32; 2] {
    let [a, b] = [POINTS[(pair + 1) % 3], POINTS[(pair + 2) % 3]];
    [a * a, b * b]
}

/// `vector * factor + addend`.
#[inline(always)]
fn scale_add<V: Vector>(vector: V, factor: f32, addend: V) -> V {
    vector.mul_add(vector.constant(factor), addend)
}

/// Bᵀ: from pixels to components. Each point's row is the polynomial whose roots are the other finite points.
///
/// Only the last component reads the last pixel.
#[inline(always)]
pub fn transform_input<V: Vector>(x: [V; ALPHA]) -> [V; ALPHA] {
    let mut components = x;
    for (pair, point) in POINTS.into_iter().enumerate() {
        let [a, b] = other_squares(pair);
        // From pixel `first` on, the coefficients of (z² - a)(z² - b).
        macro_rules! quartic {
            ($first:literal) => {
                scale_add(x[$first], a * b, scale_add(x[$first + 2], -a - b, x[$first + 4]))
            };
        }
        let (odd, even) = (quartic!(1), quartic!(2));
        components[1 + 2 * pair] = scale_add(odd, point, even);
        components[2 + 2 * pair] = scale_add(odd, -point, even);
        if pair == 0 {
            components[0] = scale_add(quartic!(0), -point * point, even);
            components[FINITE] = scale_add(odd, -point * point, quartic!(3));
        }
    }
    components
}

/// G: what a tap of a group is multiplied by in a finite point's component. That of infinity is the fifth tap itself.
pub fn filter_weight(component: usize, tap: usize) -> f64 {
    let point = |component: usize| match component.checked_sub(1) {
        Some(index) => f64::from(POINTS[index / 2]) * if index % 2 == 0 { 1.0 } else { -1.0 },
        None => 0.0,
    };
    let distances = (0..FINITE).filter(|&other| other != component).map(|other| point(component) - point(other));
    point(component).powi(tap as i32) / distances.product::<f64>()
}

/// Aᵀ: from components to output pixels.
#[inline(always)]
pub fn transform_output<V: Vector>(components: [V; ALPHA]) -> [V; M] {
    let (even, odd) = (components[1] + components[2], components[1] - components[2]);
    // The first point is 1, and so are its powers.
    let mut y = [components[0] + even, odd, even, odd + components[FINITE]];
    for pair in 1..POINTS.len() {
        let (plus, minus, point) = (components[1 + 2 * pair], components[2 + 2 * pair], POINTS[pair]);
        let (even, odd) = (plus + minus, plus - minus);
        y = [
            y[0] + even,
            scale_add(odd, point, y[1]),
            scale_add(even, point * point, y[2]),
            scale_add(odd, point * point * point, y[3]),
        ];
    }
    y
}
