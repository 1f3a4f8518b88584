//! The loop of one group: it schedules step N+1 while the devices run step N.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use inferrum_engine::Step;
use inferrum_model::StepReport;

use super::devices::Devices;
use super::requests::SharedRequests;
use super::watchdog::Watchdog;
use crate::metrics::{Iteration, Metrics, StepNumber};

/// After a step, the loop waits for the masks that follow from it for up to a quarter of that
/// step's time, and no longer than this. A mask that comes later costs its request a whole step.
const MAX_MASK_WAIT: Duration = Duration::from_millis(2);

pub struct Driver {
    pub devices: Devices,
    pub requests: Arc<SharedRequests>,
    pub watchdog: Arc<Watchdog>,
    pub metrics: Arc<Metrics>,
}

impl Driver {
    /// Returns when the requests are closed or a device fails.
    pub fn run(&mut self) -> Result<()> {
        let Self { devices, requests: shared, watchdog, metrics } = self;
        let ranks = shared.ranks();
        let mut steps = vec![Step::default(); ranks.len()];
        let mut samples = vec![Vec::new(); ranks.len()];
        let mut reports = vec![StepReport::default(); ranks.len()];
        let mut in_flight = VecDeque::new();
        let mut mask_timeout = Duration::ZERO;
        while let Some(mut requests) = shared.lock_with_masks(std::mem::take(&mut mask_timeout)) {
            let started = Instant::now();
            let number = StepNumber::default();
            let scheduled = requests.group.schedule(&mut steps).then(|| {
                let each = ranks.clone().zip(&steps).zip(requests.group.ranks());
                each.map(|((rank, step), scheduler)| Iteration::of(rank, step, scheduler.usage()))
                    .collect::<Vec<_>>()
            });
            requests.report(&number);
            if scheduled.is_none() && in_flight.is_empty() {
                shared.sleep(requests);
                continue;
            }
            drop(requests);

            if let Some(records) = scheduled {
                watchdog.guard(|| devices.submit(&steps))?;
                in_flight.push_back((records, number, started.elapsed()));
            } else if let Some((mut records, number, host_time)) = in_flight.pop_front() {
                watchdog.guard(|| devices.wait(&mut samples, &mut reports))?;
                let returned = Instant::now();
                let Some(mut requests) = shared.lock() else { break };
                requests.group.complete(&mut samples);
                let host_time = host_time + returned.elapsed();
                for (record, &report) in records.iter_mut().zip(&reports) {
                    record.finish(host_time, report);
                }
                metrics.iterations.push(&mut records, &number);
                metrics.engine.count_step(&records);
                requests.report(&number);
                mask_timeout = MAX_MASK_WAIT.min(reports[0].device_time / 4);
            }
        }
        Ok(())
    }
}
