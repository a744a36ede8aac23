//! The one thread that reads every sensor, so that no request waits for a driver.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use joulemux_util::spawn_named;

use crate::clock::{MILLISECOND_US, now_us};
use crate::poller::{PollRate, Poller};
use crate::sensor::Sensor;
use crate::sensor_state::SensorState;

/// The poll rate stays up this long after a job, so that a stream of short ones need not wake the thread each time.
const LINGER_US: u64 = 200 * MILLISECOND_US;

/// It has no thread until it has a sensor, and ends the thread when dropped.
#[derive(Debug, Default)]
pub(crate) struct SamplerThread(Option<(Sender<PolledSensor>, JoinHandle<()>)>);

/// A sensor as the thread sees it.
struct PolledSensor {
    sensor: Sensor,
    state: Arc<SensorState>,
    poller: Poller,
    rate: PollRate,
    next_poll_us: u64,
    last_active_us: u64,
}

impl SamplerThread {
    pub(crate) fn watch(&mut self, sensor: Sensor, rated_core_mw: u64) -> io::Result<Arc<SensorState>> {
        let running = match self.0.take() {
            Some(running) => running,
            None => {
                let (sensors, new_sensors) = mpsc::channel();
                (sensors, spawn_named("meter", move || sample(&new_sensors))?)
            }
        };
        let (sensors, handle) = self.0.insert(running);
        let state = Arc::new(SensorState::new(sensor.spec.clone(), rated_core_mw, handle.thread().clone()));
        let poller = Poller::new(&sensor.spec);
        let polled = PolledSensor {
            sensor,
            state: Arc::clone(&state),
            poller,
            rate: PollRate::Idle,
            next_poll_us: 0,
            last_active_us: 0,
        };
        sensors.send(polled).map_err(|_| io::Error::other("it has ended"))?;
        handle.thread().unpark();
        Ok(state)
    }
}

impl Drop for SamplerThread {
    fn drop(&mut self) {
        if let Some((sensors, handle)) = self.0.take() {
            drop(sensors);
            handle.thread().unpark();
            // A panic in the thread has been printed, and its sensors are marked as stopped.
            let _ = handle.join();
        }
    }
}

fn sample(new_sensors: &Receiver<PolledSensor>) {
    let mut sensors = Vec::new();
    loop {
        match new_sensors.try_recv() {
            Ok(polled) => sensors.push(polled),
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => match sensors.iter_mut().map(PolledSensor::poll_if_due).min() {
                Some(next_us) => thread::park_timeout(Duration::from_micros(next_us.saturating_sub(now_us()))),
                None => thread::park(),
            },
        }
    }
}

impl PolledSensor {
    /// Polls if it is time, or if the poll rate has changed. Returns the time of the next poll.
    fn poll_if_due(&mut self) -> u64 {
        let rate = self.current_rate();
        if mem::replace(&mut self.rate, rate) != rate || now_us() >= self.next_poll_us {
            let samples = self.sensor.sample();
            let snapshot = self.poller.poll(samples, now_us(), rate, &mut self.sensor.load);
            if let Some(snapshot) = snapshot {
                // Asked again, since a job that began during the reads is in this snapshot.
                self.rate = self.current_rate();
                self.state.highest_mw.store(self.poller.highest_mw(), Relaxed);
                self.state.publish(snapshot, self.last_active_us);
            }
            let now_us = now_us();
            self.next_poll_us = now_us + self.poller.wait_us(now_us, self.rate);
        }
        if self.rate == PollRate::Idle && !self.state.try_sleep() { 0 } else { self.next_poll_us }
    }

    fn current_rate(&mut self) -> PollRate {
        if self.state.take_activity() {
            self.last_active_us = now_us();
        }
        if self.state.is_awaited() {
            PollRate::Urgent
        } else if now_us() < self.last_active_us + LINGER_US {
            PollRate::Active
        } else {
            PollRate::Idle
        }
    }
}

impl Drop for PolledSensor {
    fn drop(&mut self) {
        self.state.stop();
    }
}
