//! The session's threads, as users' host code sees them.

use std::fmt;
use std::panic::Location;
use std::sync::OnceLock;

use popart_kernels::{AdaptiveLoop, ThreadPool, multiversion};

use super::scratch::{Lender, Scratch};
use crate::types::{Element, Error, Result, bail, catch_panic, ensure};

/// How many items are taken from an iterator at once.
const WINDOW: usize = 4096;

/// The session's threads, and the op's scratch memory. Each operand has them.
///
/// A loop's body is compiled for the processor's vector instructions. It runs on several threads if it last took long
/// enough for that to pay. A panic in it is an error, and of several errors the first item's is returned.
#[derive(Clone, Copy)]
pub struct Threads<'a> {
    pub(super) pool: &'a ThreadPool,
    pub(super) loops: &'a Loops,
    pub(super) scratch: Scratch,
    pub(super) space: &'a dyn Lender,
}

/// How long each of an op's loops takes, by its place in the source. Any beyond these share the last.
#[derive(Default)]
pub(super) struct Loops([(OnceLock<&'static Location<'static>>, AdaptiveLoop); 8]);

/// What the body of a parallel loop gives: `()`, or a `Result<()>`.
pub trait Outcome: sealed::IntoResult {}

impl Outcome for () {}
impl Outcome for Result<()> {}

mod sealed {
    use crate::types::Result;

    pub trait IntoResult {
        fn into_result(self) -> Result<()>;
    }

    impl IntoResult for () {
        #[inline(always)]
        fn into_result(self) -> Result<()> {
            Ok(())
        }
    }

    impl IntoResult for Result<()> {
        #[inline(always)]
        fn into_result(self) -> Self {
            self
        }
    }
}

impl<'a> Threads<'a> {
    /// Calls `body` on each item, in parallel: `threads.for_each(y.chunks_mut(n).zip(x.chunks(n)), |(y, x)| …)`.
    ///
    /// An item should be a row or a chunk, and not one element.
    #[track_caller]
    pub fn for_each<T: Send, R: Outcome>(
        self,
        items: impl IntoIterator<Item = T>,
        body: impl Fn(T) -> R + Sync,
    ) -> Result<()> {
        self.run(
            Location::caller(),
            items,
            (&mut [], 0),
            #[inline(always)]
            |item, _| body(item).into_result(),
        )
    }

    /// As [`for_each`](Self::for_each), and gives `body` the scratch memory that the op asks for
    /// [`per_thread`](Scratch::per_thread). That is zeros for each item.
    #[track_caller]
    pub fn for_each_with_scratch<T: Send, S: Element, R: Outcome>(
        self,
        items: impl IntoIterator<Item = T>,
        body: impl Fn(T, &mut [S]) -> R + Sync,
    ) -> Result<()> {
        let (location, bytes) = (Location::caller(), asked_for::<S>(self.scratch.per_thread, "per_thread")?);
        let (mut items, mut outcome) = (Some(items), None);
        self.space.lend_parts(&mut |parts| {
            let items = items.take().into_iter().flatten();
            let scratch = (parts, self.scratch.stride());
            outcome = Some(self.run(
                location,
                items,
                scratch,
                #[inline(always)]
                |item, part| body(item, zeroed(&mut part[..bytes])).into_result(),
            ));
        });
        outcome.unwrap_or_else(|| Err(Error::new("the threads' scratch memory is in use by a loop around this one")))
    }

    /// The scratch memory that the op asks for as [`shared`](Scratch::shared), as zeros. It can be taken once in a run.
    pub fn scratch<S: Element>(self) -> Result<&'a mut [S]> {
        asked_for::<S>(self.scratch.shared, "shared")?;
        let Some(bytes) = self.space.take_shared() else { bail!("its shared scratch memory has been taken already") };
        Ok(zeroed(bytes))
    }

    /// The pool, and the op's one kind of scratch memory as the last task left it, for a kernel that shares out its own work.
    pub(crate) fn for_kernel(self) -> (&'a ThreadPool, &'a mut [u8]) {
        let shared = self.scratch.shared.and_then(|_| self.space.take_shared());
        (self.pool, shared.unwrap_or_else(|| self.space.take_parts()))
    }

    /// The loop that is written at this place.
    pub(super) fn loop_at(self, location: &'static Location<'static>) -> &'a AdaptiveLoop {
        let [first @ .., last] = &self.loops.0;
        &first.iter().find(|(own, _)| *own.get_or_init(|| location) == location).unwrap_or(last).1
    }

    fn run<T: Send>(
        self,
        location: &'static Location<'static>,
        items: impl IntoIterator<Item = T>,
        (scratch, stride): (&mut [u8], usize),
        body: impl Fn(T, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (schedule, mut items, mut window) = (self.loop_at(location), items.into_iter().map(Some), Vec::new());
        loop {
            window.clear();
            window.extend(items.by_ref().take(WINDOW));
            schedule.chunks(self.pool, (&mut window, 1), (scratch, stride), |_, items, part| {
                let mut items = items.iter_mut();
                self.vectorised(
                    #[inline(always)]
                    || {
                        while let Some(item) = items.next().and_then(Option::take) {
                            body(item, part)?;
                        }
                        Ok(())
                    },
                )
            })?;
            if window.len() < WINDOW {
                return Ok(());
            }
        }
    }

    /// Runs users' code as it is compiled for the pool's instruction set.
    #[inline(always)]
    pub(super) fn vectorised(self, body: impl FnMut() -> Result<()>) -> Result<()> {
        catch_panic(|| multiversion(self.pool.isa(), body))
    }
}

/// The bytes of one kind of scratch memory, if they make whole elements.
fn asked_for<S: Element>(bytes: Option<usize>, kind: &str) -> Result<usize> {
    let Some(bytes) = bytes else {
        bail!("it has no scratch memory: have `Compute::scratch` ask for `{kind}` elements")
    };
    ensure!(bytes.is_multiple_of(size_of::<S>()), "{bytes} bytes of scratch memory are asked for as {}", S::DATA_TYPE);
    Ok(bytes)
}

#[inline(always)]
pub(super) fn zeroed<T: Element>(bytes: &mut [u8]) -> &mut [T] {
    bytes.fill(0);
    T::from_bytes_mut(bytes)
}

impl fmt::Debug for Threads<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Threads").field("pool", self.pool).field("scratch", &self.scratch).finish_non_exhaustive()
    }
}
