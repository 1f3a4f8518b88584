//! Runs the work of requests that needs a core, off the threads that serve connections.
//!
//! Each kind of work has a queue for light jobs and one for heavy jobs, so no job waits for one of
//! another kind or weight. Queues are first come, first served, and one request has only a few jobs
//! in them at a time, so requests take turns however many choices they have.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use cpu_time::ThreadTime;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, oneshot};

/// A job that reads or writes more than this is heavy.
const MAX_LIGHT_BYTES: usize = 64 << 10;
/// This is what about 16 KiB of schemas may take.
const MAX_LIGHT_COMPILE_STEPS: usize = 1 << 20;
/// A request's masks are heavy once they have taken more CPU time than this on average.
const MAX_LIGHT_MASK_TIME: Duration = Duration::from_millis(5);
/// The masks of larger schemas always run at low priority. One of them can take as long as a step
/// while their average is still light.
const MAX_SMALL_SCHEMA_BYTES: usize = 16 << 10;
const MIN_LIGHT_WORKERS: usize = 16;
/// Added to the nice value of jobs that may take long. Beside a busy thread of the engine, such a job
/// gets 3% of the core. It has to be that little: a whole step waits while one thread is held up.
const NICENESS: i32 = 15;

/// Threads of low priority are reused. Linux gives a new thread a full time slice whatever its nice
/// value, so short jobs that each had their own would take as much of a core as the engine.
static NICE_THREADS: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_current_thread()
        .thread_name("low-priority")
        .on_thread_start(lower_priority)
        .build()
});

#[derive(Debug, Clone, Copy)]
pub enum Work {
    /// Parsing a body of this size, and rendering and tokenizing its prompts.
    Tokenize { bytes: usize },
    /// Compiling a grammar that may take this many steps.
    Compile { max_steps: usize },
    /// Making the engine's requests, or the JSON of a reply, of about this size.
    Build { bytes: usize },
    /// Advancing a grammar of this size by one token, and computing the next mask.
    Mask { schema_bytes: usize },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Weight {
    Light,
    Heavy,
}

pub struct Workers {
    cores: usize,
    tokenize: Queues,
    compile: Queues,
    build: Queues,
    mask: Queues,
}

struct Queues {
    light: Arc<Semaphore>,
    heavy: Arc<Semaphore>,
}

impl Workers {
    pub fn new(cores: usize) -> Self {
        let queues = || Queues {
            light: Arc::new(Semaphore::new(cores.max(MIN_LIGHT_WORKERS))),
            heavy: Arc::new(Semaphore::new(cores)),
        };
        Self { cores, tokenize: queues(), compile: queues(), build: queues(), mask: queues() }
    }

    /// For one request. It may use half of the cores at once, so it cannot fill a queue alone.
    pub fn share(self: &Arc<Self>) -> Share {
        Share {
            workers: Arc::clone(self),
            turns: Arc::new(Semaphore::new(self.cores.div_ceil(2))),
            masks: Arc::default(),
        }
    }

    fn queue(&self, work: Work, weight: Weight) -> &Arc<Semaphore> {
        let queues = match work {
            Work::Tokenize { .. } => &self.tokenize,
            Work::Compile { .. } => &self.compile,
            Work::Build { .. } => &self.build,
            Work::Mask { .. } => &self.mask,
        };
        match weight {
            Weight::Light => &queues.light,
            Weight::Heavy => &queues.heavy,
        }
    }
}

/// One request's share of the workers.
#[derive(Clone)]
pub struct Share {
    workers: Arc<Workers>,
    turns: Arc<Semaphore>,
    masks: Arc<Mutex<MaskTimes>>,
}

#[derive(Default)]
struct MaskTimes {
    count: u32,
    total: Duration,
}

impl Share {
    /// Dropping the future gives up the place in the queue. A job that has begun runs to its end.
    /// It is an error if the job panics, or if there is no thread for it.
    pub async fn run<T: Send + 'static>(
        &self,
        work: Work,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let turn = Arc::clone(&self.turns).acquire_owned().await?;
        let weight = self.weight(work);
        let worker = Arc::clone(self.workers.queue(work, weight)).acquire_owned().await?;
        let masks = matches!(work, Work::Mask { .. }).then(|| Arc::clone(&self.masks));
        let (sender, output) = oneshot::channel();
        spawn(work, weight, move || {
            let output = match masks {
                Some(masks) => time_mask(&masks, job),
                None => job(),
            };
            drop((worker, turn));
            _ = sender.send(output);
        })?;
        output.await.ok().context("the request could not be processed")
    }

    fn weight(&self, work: Work) -> Weight {
        let is_heavy = match work {
            Work::Tokenize { bytes } | Work::Build { bytes } => bytes > MAX_LIGHT_BYTES,
            Work::Compile { max_steps } => max_steps > MAX_LIGHT_COMPILE_STEPS,
            Work::Mask { .. } => {
                let masks = lock(&self.masks);
                masks.total > MAX_LIGHT_MASK_TIME * masks.count
            }
        };
        if is_heavy { Weight::Heavy } else { Weight::Light }
    }
}

fn spawn(work: Work, weight: Weight, job: impl FnOnce() + Send + 'static) -> Result<()> {
    let may_take_long = weight == Weight::Heavy
        || matches!(work, Work::Mask { schema_bytes } if schema_bytes > MAX_SMALL_SCHEMA_BYTES);
    match work {
        // The tokenizer keeps up to 80 MB of words for as long as a thread lives.
        Work::Tokenize { .. } => {
            thread::Builder::new().name("tokenize".to_owned()).spawn(move || {
                if may_take_long {
                    lower_priority();
                }
                job();
            })?;
        }
        _ if may_take_long => drop(NICE_THREADS.as_ref()?.spawn_blocking(job)),
        _ => drop(tokio::task::spawn_blocking(job)),
    }
    Ok(())
}

/// On Linux each thread has a nice value of its own, which it cannot take back.
fn lower_priority() {
    _ = rustix::process::nice(NICENESS);
}

/// It reads the thread's CPU time, so a cheap mask on a busy machine does not look heavy.
fn time_mask<T>(masks: &Mutex<MaskTimes>, job: impl FnOnce() -> T) -> T {
    let started = ThreadTime::now();
    let output = job();
    let took = started.elapsed();
    let mut masks = lock(masks);
    masks.count += 1;
    masks.total += took;
    output
}

fn lock(masks: &Mutex<MaskTimes>) -> MutexGuard<'_, MaskTimes> {
    masks.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::RwLock;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use tokio::task::{JoinHandle, yield_now};

    use super::*;

    const CORES: usize = 4;
    const LARGE: usize = MAX_LIGHT_BYTES + 1;
    const SMALL_MASK: Work = Work::Mask { schema_bytes: 1 };

    /// Jobs that run until the test lets them end.
    #[derive(Clone, Default)]
    struct Jobs {
        gate: Arc<RwLock<()>>,
        started: Arc<AtomicUsize>,
    }

    impl Jobs {
        fn submit(&self, share: Share, work: Work) -> JoinHandle<Result<()>> {
            let jobs = self.clone();
            let job = move || {
                jobs.started.fetch_add(1, SeqCst);
                drop(jobs.gate.read());
            };
            tokio::spawn(async move { share.run(work, job).await })
        }

        async fn wait_until_started(&self, count: usize) {
            let started = async {
                while self.started.load(SeqCst) < count {
                    yield_now().await;
                }
            };
            soon(started).await;
        }
    }

    fn niceness() -> i32 {
        rustix::process::getpriority_process(None).unwrap()
    }

    fn lowered_niceness() -> i32 {
        (niceness() + NICENESS).min(19)
    }

    async fn soon<T>(work: impl Future<Output = T>) -> T {
        tokio::time::timeout(Duration::from_secs(60), work).await.expect("it waits for other jobs")
    }

    #[tokio::test]
    #[expect(clippy::await_holding_lock, reason = "the lock keeps the jobs running")]
    async fn large_bodies_run_one_on_each_core_and_hold_up_no_other_work() {
        let workers = Arc::new(Workers::new(CORES));
        let jobs = Jobs::default();
        let gate = jobs.gate.write().unwrap();
        let submit = |_| jobs.submit(workers.share(), Work::Tokenize { bytes: LARGE });
        let mut large: Vec<_> = (0..3 * CORES).map(submit).collect();
        jobs.wait_until_started(CORES).await;
        for work in [Work::Tokenize { bytes: 1 }, Work::Build { bytes: LARGE }, SMALL_MASK] {
            soon(workers.share().run(work, || ())).await.unwrap();
        }
        assert_eq!(jobs.started.load(SeqCst), CORES);

        // The clients of some that wait leave.
        for left in large.split_off(2 * CORES) {
            left.abort();
            assert!(left.await.is_err());
        }
        drop(gate);
        for job in large {
            job.await.unwrap().unwrap();
        }
        assert_eq!(jobs.started.load(SeqCst), 2 * CORES);
    }

    #[tokio::test]
    #[expect(clippy::await_holding_lock, reason = "the lock keeps the jobs running")]
    async fn the_masks_of_one_request_with_many_choices_hold_up_no_other_request() {
        let workers = Arc::new(Workers::new(CORES));
        let jobs = Jobs::default();
        let _gate = jobs.gate.write().unwrap();
        let many = workers.share();
        (0..48).for_each(|_| drop(jobs.submit(many.clone(), SMALL_MASK)));
        jobs.wait_until_started(CORES / 2).await;
        soon(workers.share().run(SMALL_MASK, || ())).await.unwrap();
        assert_eq!(jobs.started.load(SeqCst), CORES / 2);
    }

    #[tokio::test]
    async fn masks_that_use_much_cpu_time_lose_priority_and_those_that_only_wait_do_not() {
        let workers = Arc::new(Workers::new(CORES));
        let waiting = workers.share();
        waiting.run(SMALL_MASK, || thread::sleep(4 * MAX_LIGHT_MASK_TIME)).await.unwrap();
        assert_eq!(waiting.weight(SMALL_MASK), Weight::Light);

        let busy = workers.share();
        let spin = || {
            let started = ThreadTime::now();
            while started.elapsed() < 2 * MAX_LIGHT_MASK_TIME {}
        };
        busy.run(SMALL_MASK, spin).await.unwrap();
        assert_eq!(busy.weight(SMALL_MASK), Weight::Heavy);
        assert_eq!(busy.run(SMALL_MASK, niceness).await.unwrap(), lowered_niceness());
    }

    #[tokio::test]
    async fn the_cheap_masks_of_a_large_grammar_have_low_priority_but_wait_for_no_heavy_mask() {
        let share = Arc::new(Workers::new(CORES)).share();
        assert_eq!(share.run(SMALL_MASK, niceness).await.unwrap(), niceness());
        let large = Work::Mask { schema_bytes: MAX_SMALL_SCHEMA_BYTES + 1 };
        assert_eq!(share.run(large, niceness).await.unwrap(), lowered_niceness());
        assert_eq!(share.weight(large), Weight::Light);
    }
}
