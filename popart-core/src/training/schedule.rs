//! Learning rates that change with the number of updates.

use std::f64::consts::PI;
use std::fmt;
use std::sync::Arc;

/// What every learning rate is multiplied by, given the number of updates so far.
#[derive(Clone)]
pub struct Schedule(Arc<dyn Fn(u64) -> f64 + Send + Sync>);

impl Schedule {
    /// Any function, which is given 0 for the first update.
    pub fn from_fn(factor: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Self {
        Self(Arc::new(factor))
    }

    /// Always 1.
    pub fn constant() -> Self {
        Self::from_fn(|_| 1.0)
    }

    /// Half a cosine that falls from 1 to `floor` over this many updates, and then stays there.
    pub fn cosine(steps: u64, floor: f64) -> Self {
        Self::falling(steps, floor, |progress| 0.5 + 0.5 * (PI * progress).cos())
    }

    /// A line that falls from 1 to `floor` over this many updates, and then stays there.
    pub fn linear(steps: u64, floor: f64) -> Self {
        Self::falling(steps, floor, |progress| 1.0 - progress)
    }

    /// The same, after this many updates that rise evenly to its first value. The first of those isn't zero.
    #[must_use]
    pub fn warm_up(self, steps: u64) -> Self {
        Self::from_fn(move |step| match step.checked_sub(steps) {
            Some(later) => self.factor(later),
            None => self.factor(0) * (step + 1) as f64 / steps as f64,
        })
    }

    /// The factor after this many updates.
    pub fn factor(&self, step: u64) -> f64 {
        (self.0)(step)
    }

    fn falling(steps: u64, floor: f64, curve: fn(f64) -> f64) -> Self {
        Self::from_fn(
            move |step| if step < steps { floor + (1.0 - floor) * curve(step as f64 / steps as f64) } else { floor },
        )
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Schedule")
    }
}
