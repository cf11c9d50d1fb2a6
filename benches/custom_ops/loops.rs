//! The arithmetic, which the vertices and the loops by hand share.

pub const EPSILON: f32 = 1e-5;
pub const RATE: f32 = 0.2;

#[inline(always)]
pub fn elementwise(x: &[f32], y: &mut [f32]) {
    y.iter_mut().zip(x).for_each(|(y, &x)| *y = (x * 1.5 + 0.25).max(0.0));
}

#[inline(always)]
fn inverse_rms(x: &[f32]) -> f32 {
    (x.iter().map(|x| x * x).sum::<f32>() / x.len() as f32 + EPSILON).sqrt().recip()
}

#[inline(always)]
pub fn norm(x: &[f32], gain: &[f32], y: &mut [f32]) {
    let scale = inverse_rms(x);
    y.iter_mut().zip(x).zip(gain).for_each(|((y, x), gain)| *y = x * scale * gain);
}

#[inline(always)]
pub fn norm_backward(x: &[f32], gain: &[f32], dy: &[f32], dx: &mut [f32], dgain: &mut [f32]) {
    let (scale, width) = (inverse_rms(x), x.len());
    let (gain, dy, dx, dgain) = (&gain[..width], &dy[..width], &mut dx[..width], &mut dgain[..width]);
    let along = (0..width).map(|i| dy[i] * gain[i] * x[i]).sum::<f32>() * scale * scale / width as f32;
    for i in 0..width {
        (dx[i], dgain[i]) = ((dy[i] * gain[i] - x[i] * along) * scale, dy[i] * x[i] * scale);
    }
}

/// `row` has a cell more at each end than the others.
#[inline(always)]
pub fn stencil(above: &[f32], row: &[f32], below: &[f32], next: &mut [f32]) {
    for ((next, &[left, centre, right]), (above, below)) in
        next.iter_mut().zip(row.array_windows()).zip(above.iter().zip(below))
    {
        *next = centre + RATE * (above + below + left + right - 4.0 * centre);
    }
}
