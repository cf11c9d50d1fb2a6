//! The error for a program that doesn't fit.

use super::{Profile, TileMemory, grouped};
use crate::types::{Error, ErrorKind, Result};

/// How many of the largest things the error lists.
const MAX_LISTED: usize = 5;

impl Profile {
    /// The error that compiling gives unless the program [fits](Self::fits). It names the fullest tile, the step and
    /// the largest things alive there, and says what usually helps.
    pub fn check_memory(&self) -> Result<()> {
        if self.fits() {
            return Ok(());
        }
        let (machine, memory) = (&self.machine, &self.memory);
        let fullest = &memory.tiles[memory.fullest_tile];
        let overfull = memory.tiles.iter().filter(|tile| tile.total() > machine.tile_bytes).count();
        let mut lines = vec![format!(
            "out of memory on {}: it needs {} bytes and has {} ({overfull} of {} tiles are over)",
            machine.tile_name(memory.fullest_tile),
            memory.max_tile_bytes,
            machine.tile_bytes,
            memory.tiles.len(),
        )];
        lines.push(match memory.peak_step {
            Some(index) => {
                let (step, op) = (&self.steps[index], &self.ops[self.steps[index].op]);
                format!("  at step {index}, {} of {} ({})", step.name, op.label(), op.source)
            }
            None => "  at every step".into(),
        });
        let parts = fullest.parts().map(|(name, bytes)| format!("{name} {}", grouped(bytes)));
        lines.extend([format!("  it holds: {}", parts.join(", ")), "  the largest things alive there:".into()]);
        for thing in memory.alive_at_peak.iter().take(MAX_LISTED) {
            lines.push(format!("  {:>13} bytes  {} ({})", grouped(thing.tile_bytes), thing.name, thing.source));
        }
        if self.remedies.is_empty() {
            lines.push("  what usually helps:".into());
            lines.push(
                "  - set auto_fit, which searches for a placement, recomputation and memory proportions that fit"
                    .into(),
            );
            lines.extend(self.advice(fullest).into_iter().map(|advice| format!("  - {advice}")));
        } else {
            let over = 100.0 * (memory.max_tile_bytes as f64 / machine.tile_bytes as f64 - 1.0);
            lines.push(format!(
                "  this is the nearest that auto_fit came, {over:.1}% over. What would fit, by its estimate:"
            ));
            lines.extend(self.remedies.iter().map(|remedy| format!("  - {remedy}")));
        }
        Err(Error::of(ErrorKind::OutOfMemory, lines.join("\n")))
    }

    /// Remedies for whatever takes a tenth of the tile or more, from the largest.
    fn advice(&self, tile: &TileMemory) -> Vec<&'static str> {
        let mut remedies = [
            (
                tile.total().saturating_sub(2 * self.memory.total_bytes / self.memory.tiles.len()),
                "this tile has far more than the average: map tensors more evenly, or for many small streams set \
                 create_host_transferable_tensor_with_offset",
            ),
            (
                tile.variables,
                "keep weights in f16, place layers on several IPUs, or mark them #[remote]; in training, set \
                 remote_optimizer_state",
            ),
            (
                tile.temporaries,
                "use a smaller batch or f16; in training, accumulate gradients or recompute activations",
            ),
            (
                tile.exchange_buffers + tile.temporaries / 2,
                "lower availableMemoryProportion in matmul_options and convolution_options, or for f16 set \
                 partialsType to half",
            ),
            (
                tile.code + tile.vertex_state,
                "use fewer different ops and shapes, or loop on the device with `repeat`, so that layers share code",
            ),
        ];
        remedies.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
        remedies.into_iter().filter(|&(bytes, _)| bytes >= tile.total() / 10).map(|(_, remedy)| remedy).collect()
    }
}
