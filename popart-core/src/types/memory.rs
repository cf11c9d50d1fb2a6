//! Asking how much memory is left. Linux promises more than it has, and kills the process that takes it at its word.

use std::fmt::Display;
use std::sync::atomic::{AtomicUsize, Ordering};

use popart_kernels::memory::Bytes;

use super::{Error, ErrorKind, Result};

/// Smaller requests aren't counted, so that small calls on many threads share no counter.
const MIN_COUNTED: usize = 1 << 16;
/// What may be taken before the system is first asked.
const FIRST_ALLOWANCE: usize = 16 << 20;
/// The most that may be taken between two questions, since other processes take memory too.
const MAX_ALLOWANCE: usize = 1 << 30;

/// Fails unless this process can have `bytes` more than it has. `what` is what they are for.
pub(crate) fn check_room(bytes: usize, what: impl Display) -> Result<()> {
    check(bytes, what, |memory| memory.available)
}

/// Fails unless this process can have `bytes` in all.
pub(crate) fn check_capacity(bytes: usize, what: impl Display) -> Result<()> {
    check(bytes, what, |memory| memory.available.saturating_add(memory.resident))
}

fn check(bytes: usize, what: impl Display, limit: fn(&Memory) -> usize) -> Result<()> {
    // Asking takes a fraction of a millisecond, so one answer serves until a part of what was left has been taken.
    static ALLOWANCE: AtomicUsize = AtomicUsize::new(FIRST_ALLOWANCE);
    let take = || ALLOWANCE.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes)).is_ok();
    let Some(memory) = (bytes >= MIN_COUNTED && !take()).then(Memory::read).flatten() else { return Ok(()) };
    ALLOWANCE.store(MAX_ALLOWANCE.min(memory.available.saturating_sub(bytes) / 4), Ordering::Relaxed);
    match limit(&memory) {
        limit if limit < bytes => Err(no_room(what, bytes).note(format_args!("the {} has {limit} left", memory.place))),
        _ => Ok(()),
    }
}

/// The error for memory that can't be had.
pub(crate) fn no_room(what: impl Display, bytes: usize) -> Error {
    Error::of(ErrorKind::OutOfMemory, format_args!("no room for {what}: {bytes} bytes"))
}

struct Memory {
    /// What sets the limit.
    place: &'static str,
    /// What is free, or holds only cached files.
    available: usize,
    /// What this process holds.
    resident: usize,
}

impl Memory {
    #[cfg(target_os = "linux")]
    fn read() -> Option<Self> {
        use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
        let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
        system.refresh_memory();
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, wanted);
        let process = system.process(own).filter(|_| system.total_memory() > 0)?;
        let machine = ("machine", system.available_memory() + system.free_swap());
        let container = process.cgroup_limits().filter(|limits| limits.total_memory < system.total_memory());
        let container = container.map(|limits| ("container", limits.total_memory.saturating_sub(limits.rss)));
        let (place, available) = container.filter(|container| container.1 < machine.1).unwrap_or(machine);
        let size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        Some(Self { place, available: size(available), resident: size(process.memory()) })
    }

    /// Windows refuses what it can't keep, and macOS grows its swap.
    #[cfg(not(target_os = "linux"))]
    fn read() -> Option<Self> {
        None
    }
}

/// A block, which is replaced by zeros if it has fewer than `bytes`.
pub(crate) fn at_least<'a>(block: &'a mut Bytes, bytes: usize, what: &str) -> Result<&'a mut [u8]> {
    if block.len() < bytes {
        // The old block goes first, so that both are never held.
        *block = Bytes::default();
        *block = Bytes::zeroed(bytes).ok_or_else(|| no_room(what, bytes))?;
    }
    Ok(block)
}
