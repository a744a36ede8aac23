//! The one thread that reads every sensor, so that no request waits for a driver.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use crate::clock::{MILLISECOND_US, now_us};
use crate::gauge::Gauge;
use crate::poller::{Pace, Poller};
use crate::sensor::Sensor;

/// The pace stays up this long after a job, so that a stream of short ones need not wake the thread each time.
const LINGER_US: u64 = 200 * MILLISECOND_US;

/// It has no thread until it has a sensor, and ends the thread when dropped.
#[derive(Debug, Default)]
pub(crate) struct Sampler(Option<(Sender<Station>, JoinHandle<()>)>);

/// A sensor as the thread sees it.
struct Station {
    sensor: Sensor,
    gauge: Arc<Gauge>,
    poller: Poller,
    pace: Pace,
    next_poll_us: u64,
    last_held_us: u64,
}

impl Sampler {
    pub(crate) fn watch(&mut self, sensor: Sensor, rated_core_mw: u64) -> io::Result<Arc<Gauge>> {
        let running = match self.0.take() {
            Some(running) => running,
            None => {
                let (stations, arrivals) = mpsc::channel();
                (stations, thread::Builder::new().name("meter".to_owned()).spawn(move || sample(&arrivals))?)
            }
        };
        let (stations, handle) = self.0.insert(running);
        let gauge = Arc::new(Gauge::new(sensor.spec.clone(), rated_core_mw, handle.thread().clone()));
        let poller = Poller::new(&sensor.spec);
        let station = Station {
            sensor,
            gauge: Arc::clone(&gauge),
            poller,
            pace: Pace::Resting,
            next_poll_us: 0,
            last_held_us: 0,
        };
        stations.send(station).map_err(|_| io::Error::other("it has ended"))?;
        handle.thread().unpark();
        Ok(gauge)
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        if let Some((stations, handle)) = self.0.take() {
            drop(stations);
            handle.thread().unpark();
            // A panic in the thread has been printed, and its gauges have been stopped.
            let _ = handle.join();
        }
    }
}

fn sample(arrivals: &Receiver<Station>) {
    let mut stations = Vec::new();
    loop {
        match arrivals.try_recv() {
            Ok(station) => stations.push(station),
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => match stations.iter_mut().map(Station::serve).min() {
                Some(next_us) => thread::park_timeout(Duration::from_micros(next_us.saturating_sub(now_us()))),
                None => thread::park(),
            },
        }
    }
}

impl Station {
    /// Polls if it is time, or if the pace has changed. Returns when it is next time.
    fn serve(&mut self) -> u64 {
        let pace = self.current_pace();
        if mem::replace(&mut self.pace, pace) != pace || now_us() >= self.next_poll_us {
            let samples = self.sensor.sample();
            let mark = self.poller.poll(samples, now_us(), pace, &mut self.sensor.load);
            if let Some(mark) = mark {
                // Asked again, since a job that began during the reads is in this mark.
                self.pace = self.current_pace();
                self.gauge.highest_mw.store(self.poller.highest_mw(), Relaxed);
                self.gauge.publish(mark, self.last_held_us);
            }
            let now_us = now_us();
            self.next_poll_us = now_us + self.poller.wait_us(now_us, self.pace);
        }
        if self.pace == Pace::Resting && !self.gauge.try_rest() { 0 } else { self.next_poll_us }
    }

    fn current_pace(&mut self) -> Pace {
        if self.gauge.take_held() {
            self.last_held_us = now_us();
        }
        if self.gauge.is_awaited() {
            Pace::Urgent
        } else if now_us() < self.last_held_us + LINGER_US {
            Pace::Working
        } else {
            Pace::Resting
        }
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        self.gauge.stop();
    }
}
