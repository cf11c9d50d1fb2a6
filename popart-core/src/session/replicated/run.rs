//! One batch on every replica.

use std::iter::once;
use std::sync::Arc;

use super::{Division, stacked};
use crate::compile::Variant;
use crate::program::{Collective, Groups};
use crate::replicas::{Link, side_by_side};
use crate::session::arrays::LentList;
use crate::session::{Lent, Linked, Session, StepIo};
use crate::types::{Result, TensorData, ensure};

/// What one replica is about to do.
struct Job<'a> {
    linked: Arc<Linked>,
    inputs: LentList<'a>,
    outputs: Vec<TensorData>,
}

/// The first replica's program, and the [`stacked`] outputs of all the replicas that this process sees.
type Outcome = (Arc<Linked>, Vec<TensorData>);

impl Session {
    /// Runs a batch.
    pub(in crate::session) fn run_replicas(
        &mut self,
        variant: Variant,
        inputs: &[Option<Lent<'_>>],
        division: Division,
        io: Option<&mut StepIo<'_>>,
    ) -> Result<Outcome> {
        let replicas = self.options().replicas.clone();
        let jobs = self.jobs(variant, inputs, division, io.as_deref());
        let mut jobs = replicas.agree_after(jobs, |jobs| self.plan(&jobs[0].linked, inputs))?;
        match replicas.processes() {
            Some(link) => self.run_as_rank(jobs.remove(0), link, io).inspect_err(|error| link.transport.abandon(error)),
            None => self.run_on_threads(jobs, io),
        }
    }

    /// A job for each replica of this process.
    fn jobs<'a>(
        &mut self,
        variant: Variant,
        inputs: &'a [Option<Lent<'_>>],
        division: Division,
        io: Option<&StepIo<'_>>,
    ) -> Result<Vec<Job<'a>>> {
        let mut jobs = vec![self.job(variant, inputs, division)?];
        io.map_or(Ok(()), |io| self.check_names(&jobs[0].linked, io))?;
        self.fill_store()?;
        self.share_writes()?;
        for other in &mut self.others {
            let job = other.job(variant, inputs, division)?;
            let (first, own) = (&jobs[0].linked.output_infos, &job.linked.output_infos);
            ensure!(first == own, "one replica gives {first:?} and another {own:?}, which make no arrays");
            jobs.push(job);
        }
        Ok(jobs)
    }

    fn job<'a>(&mut self, variant: Variant, inputs: &'a [Option<Lent<'_>>], division: Division) -> Result<Job<'a>> {
        let (options, mut shares) = (self.options(), LentList::new());
        let seen = options.seen_replicas();
        let position = self.store.replica.unwrap_or(0) - seen.start;
        // A pipeline has a list of inputs for each micro-batch.
        for (spec, input) in self.model().inputs().iter().cycle().zip(inputs) {
            let count = if options.broadcast_inputs.contains(&spec.name) { 1 } else { seen.len() };
            let share = input.as_ref().map(|input| division.share(input, position, count)).transpose();
            shares.push(share.map_err(|error| error.context(format_args!("input '{}'", spec.name)))?);
        }
        let linked = self.specialise(variant, &shares)?;
        self.check_runnable(&linked)?;
        let outputs = linked.output_infos.iter().cloned().map(TensorData::zeros).collect::<Result<_>>()?;
        Ok(Job { linked, inputs: shares, outputs })
    }

    fn work(&mut self, job: &mut Job<'_>, link: Link<'_>, io: Option<&mut StepIo<'_>>) -> Result<()> {
        let mut outputs = job.outputs.iter_mut().map(TensorData::bytes_mut).collect::<Result<Vec<_>>>()?;
        self.lend_and_run(&job.linked, &job.inputs, &mut outputs, io, link)
    }

    fn run_on_threads(&mut self, mut jobs: Vec<Job<'_>>, mut io: Option<&mut StepIo<'_>>) -> Result<Outcome> {
        let mut others = std::mem::take(&mut self.others);
        others.iter_mut().for_each(|other| other.watch.begin_step());
        let replicas =
            once(&mut *self).chain(&mut others).zip(&mut jobs).map(|(session, job)| (session, job, io.take()));
        let outcome = side_by_side(replicas.collect(), |(session, job, io), link| session.work(job, link, io));
        self.others = others;
        let linked = jobs[0].linked.clone();
        self.conclude(&linked, outcome)?;

        let join = |(index, info)| {
            let parts: Vec<_> = jobs.iter().map(|job| TensorData::bytes(&job.outputs[index])).collect();
            TensorData::from_bytes(stacked(info, jobs.len()), &parts.concat())
        };
        let outputs = linked.output_infos.iter().enumerate().map(join).collect::<Result<_>>()?;
        Ok((linked, outputs))
    }

    fn run_as_rank(&mut self, mut job: Job<'_>, link: Link<'_>, io: Option<&mut StepIo<'_>>) -> Result<Outcome> {
        self.broadcast_writes(link)?;
        let outcome = self.work(&mut job, link, io);
        self.conclude(&job.linked, outcome)?;

        let seen = Groups::whole(self.options().seen_replicas().len());
        let gather = |own: &TensorData| {
            let mut all = TensorData::zeros(stacked(own.info(), seen.size))?;
            link.collect("output", Collective::AllGather, seen, own.bytes(), all.bytes_mut()?).map(|()| all)
        };
        Ok((job.linked, job.outputs.iter().map(gather).collect::<Result<_>>()?))
    }
}
