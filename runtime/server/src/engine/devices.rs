//! The devices of one group, driven as one.
//!
//! A call into one of several may block until the others have had theirs, so each of those has a
//! thread to make its calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Context, Result, anyhow};
use inferrum_engine::{Sample, Step};
use inferrum_model::{Device, StepReport};

type Samples = Vec<Option<Sample>>;

pub enum Devices {
    Alone(Box<dyn Device>),
    /// The steps in flight bound the channels.
    Threads {
        calls: Vec<Sender<Call>>,
        replies: Receiver<Result<Reply>>,
    },
}

pub enum Call {
    Submit(Box<Step>),
    Wait,
}

/// The answer to a wait. A submit is answered only if it fails.
pub struct Reply {
    rank: usize,
    samples: Samples,
    report: StepReport,
}

impl Devices {
    pub fn start(mut devices: Vec<Box<dyn Device>>) -> Result<Self> {
        if devices.len() == 1 {
            return Ok(Self::Alone(devices.remove(0)));
        }
        let (outbox, replies) = channel();
        let spawn = |(rank, mut device): (usize, Box<dyn Device>)| {
            let ((calls, inbox), outbox) = (channel(), outbox.clone());
            thread::Builder::new().name(format!("rank-{rank}")).spawn(move || {
                let work = AssertUnwindSafe(|| worker_loop(rank, &mut *device, &inbox, &outbox));
                // Reported before the device is dropped, which a broken one may not survive.
                if let Err(error) = catch_unwind(work).unwrap_or(Err(anyhow!("it panicked"))) {
                    _ = outbox.send(Err(error.context(format!("rank {rank}"))));
                }
            })?;
            Ok(calls)
        };
        let calls = devices.into_iter().enumerate().map(spawn).collect::<Result<_>>()?;
        Ok(Self::Threads { calls, replies })
    }

    /// One step for each rank. An error may show only in the next `wait`.
    pub fn submit(&mut self, steps: &[Step]) -> Result<()> {
        match self {
            Self::Alone(device) => device.submit(&steps[0]),
            Self::Threads { calls, .. } => {
                for (rank, step) in calls.iter().zip(steps) {
                    // A thread that has gone has left its error among the replies.
                    _ = rank.send(Call::Submit(Box::new(step.clone())));
                }
                Ok(())
            }
        }
    }

    /// Each rank's results of the oldest step. The first error ends the wait, since the other ranks
    /// may be stuck in a collective with the one that failed.
    pub fn wait(&mut self, samples: &mut [Samples], reports: &mut [StepReport]) -> Result<()> {
        match self {
            Self::Alone(device) => reports[0] = device.wait(&mut samples[0])?,
            Self::Threads { calls, replies } => {
                calls.iter().for_each(|rank| _ = rank.send(Call::Wait));
                for _ in 0..calls.len() {
                    let reply = replies.recv().context("the ranks have stopped")??;
                    (samples[reply.rank], reports[reply.rank]) = (reply.samples, reply.report);
                }
            }
        }
        Ok(())
    }
}

/// Makes the calls that come, until one fails or the driver has gone.
fn worker_loop(
    rank: usize,
    device: &mut dyn Device,
    calls: &Receiver<Call>,
    replies: &Sender<Result<Reply>>,
) -> Result<()> {
    for call in calls {
        match call {
            Call::Submit(step) => device.submit(&step)?,
            Call::Wait => {
                let mut samples = Vec::new();
                let report = device.wait(&mut samples)?;
                _ = replies.send(Ok(Reply { rank, samples, report }));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier};

    use super::*;

    /// Does the same in every call.
    struct Fake<F>(F);

    impl<F: FnMut() -> Result<()> + Send> Device for Fake<F> {
        fn submit(&mut self, _: &Step) -> Result<()> {
            self.0()
        }

        fn wait(&mut self, _: &mut Samples) -> Result<StepReport> {
            self.0().map(|()| StepReport::default())
        }
    }

    fn waiting_at(barrier: &Arc<Barrier>) -> Box<dyn Device> {
        let barrier = Arc::clone(barrier);
        Box::new(Fake(move || {
            barrier.wait();
            Ok(())
        }))
    }

    fn step(pair: [Box<dyn Device>; 2]) -> Result<()> {
        let mut devices = Devices::start(pair.into())?;
        devices.submit(&[Step::default(), Step::default()])?;
        devices.wait(&mut [Vec::new(), Vec::new()], &mut [StepReport::default(); 2])
    }

    #[test]
    fn calls_may_wait_for_each_other_and_a_failure_waits_for_none() {
        let barrier = || Arc::new(Barrier::new(2));
        let shared = barrier();
        step([waiting_at(&shared), waiting_at(&shared)]).unwrap();

        let error = step([waiting_at(&barrier()), Box::new(Fake(|| Err(anyhow!("on fire"))))]);
        assert_eq!(format!("{:#}", error.unwrap_err()), "rank 1: on fire");
        let panic = step([waiting_at(&barrier()), Box::new(Fake(|| panic!()))]);
        assert_eq!(format!("{:#}", panic.unwrap_err()), "rank 1: it panicked");
    }
}
