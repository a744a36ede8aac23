//! Measures a domain's energy over a stretch of time.
//!
//! Both ends wait for the counter to move. So the reading holds all the work done in between, however the ticks
//! fall, and a counter that is frozen at either end cannot go unnoticed.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::cpu_time::CpuTime;
use crate::sensor::Sensor;
use crate::tally::Tally;
use crate::{MeterError, Source};

/// All the energy that a domain drew in a window, idle power and other processes included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    /// The energy. Never 0.
    pub energy_uj: u64,
    /// The time that `energy_uj` covers, which includes the wait for the last tick.
    pub duration_ns: u64,
    /// Half the width of a 90% interval, from the sensor's accuracy and from where its ticks fell.
    pub uncertainty_uj: u64,
    /// CPU time that other processes used meanwhile, to about 10 ms per core. It is 0 for a GPU.
    pub other_load_cpu_ns: u64,
}

/// A measurement in progress. A thread polls the sensor until the window is finished or dropped.
#[derive(Debug)]
#[must_use = "a window yields its reading only through `finish`"]
pub struct Window {
    /// Nothing is sent. Dropping it wakes the poller and ends it.
    keep_polling: Sender<()>,
    poller: JoinHandle<Result<Recording, MeterError>>,
    requested: Instant,
    shortest: Duration,
}

impl Window {
    pub(crate) fn start(sensor: Arc<Sensor>) -> Result<Self, MeterError> {
        let (requested, shortest) = (Instant::now(), sensor.shortest_window());
        let recording = Recording::begin(sensor)?;
        let (keep_polling, stop) = mpsc::channel();
        let poller = thread::Builder::new()
            .name("meter".to_owned())
            .spawn(move || recording.poll_until(&stop))
            .map_err(|error| MeterError::NoThread(error.to_string()))?;
        Ok(Self { keep_polling, poller, requested, shortest })
    }

    /// Ends the window at the counter's next tick. Wait for the device to finish its work first.
    ///
    /// It fails if the window was too short, or if at any time in it the counter was reset, froze, vanished or
    /// gave an impossible value.
    pub fn finish(self) -> Result<Reading, MeterError> {
        let (actual, shortest) = (self.requested.elapsed(), self.shortest);
        if actual < shortest {
            return Err(MeterError::TooShort { actual, shortest });
        }
        drop(self.keep_polling);
        self.poller.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?.end()
    }
}

struct Recording {
    sensor: Arc<Sensor>,
    /// One for each of the sensor's channels.
    tallies: Vec<Tally>,
    began: Instant,
    cpu_time: Option<CpuTime>,
}

impl Recording {
    fn begin(sensor: Arc<Sensor>) -> Result<Self, MeterError> {
        let requested = Instant::now();
        let tallies = sensor
            .channels
            .iter()
            .map(|channel| Ok(Tally::new(&channel.name, channel.quantity, sensor.tick, channel.sample()?)))
            .collect::<Result<_, MeterError>>()?;
        let mut recording = Self { sensor, tallies, began: requested, cpu_time: None };
        recording.began = recording.poll_past(requested)?;
        recording.tallies.iter_mut().for_each(Tally::begin);
        recording.cpu_time = (recording.sensor.source == Source::Rapl).then(CpuTime::now).transpose()?;
        Ok(recording)
    }

    fn poll_until(mut self, stop: &Receiver<()>) -> Result<Self, MeterError> {
        while stop.recv_timeout(self.sensor.poll_interval) == Err(RecvTimeoutError::Timeout) {
            self.poll()?;
        }
        Ok(self)
    }

    fn end(mut self) -> Result<Reading, MeterError> {
        // A caller who counted the wait for the first tick as part of the window still gets a full one.
        let ended = self.poll_past(Instant::now().max(self.began + self.sensor.shortest_window()))?;
        let other_load_cpu_ns = match self.cpu_time {
            Some(earlier) => CpuTime::now()?.others_since_ns(earlier),
            None => 0,
        };
        let (mut energy_uj, mut alignment_uj) = (0, 0);
        for tally in &self.tallies {
            let total = tally.total()?;
            energy_uj += total.energy_uj;
            alignment_uj += total.alignment_uj;
        }
        Ok(Reading {
            energy_uj,
            duration_ns: (ended - self.began).as_nanos() as u64,
            uncertainty_uj: alignment_uj + (energy_uj * self.sensor.accuracy_percent).div_ceil(100),
            other_load_cpu_ns,
        })
    }

    /// Polls until every channel has moved after `instant`, and returns when that was. The wait is bounded,
    /// because a counter that does not move is soon reported as frozen.
    fn poll_past(&mut self, instant: Instant) -> Result<Instant, MeterError> {
        loop {
            self.poll()?;
            let now = Instant::now();
            if now >= instant && self.tallies.iter().all(|tally| tally.covers(instant)) {
                return Ok(now);
            }
            thread::sleep(Duration::from_millis(1).max(self.sensor.tick / 10));
        }
    }

    fn poll(&mut self) -> Result<(), MeterError> {
        self.sensor.channels.iter().zip(&mut self.tallies).try_for_each(|(channel, tally)| tally.add(channel.sample()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sensor::{Channel, Quantity};

    #[test]
    fn dropping_a_window_ends_its_thread() {
        let (alive, sensor_dropped) = mpsc::channel::<()>();
        let read = Box::new(move || {
            let _held_by_the_sensor = &alive;
            Ok(1_000)
        });
        let sensor = Sensor {
            source: Source::NvmlPower,
            scope: String::new(),
            channels: vec![Channel { name: String::new(), quantity: Quantity::Power { lag: Duration::ZERO }, read }],
            tick: Duration::from_millis(1),
            poll_interval: Duration::from_secs(3_600),
            accuracy_percent: 0,
        };
        let window = Window::start(Arc::new(sensor)).unwrap();
        assert_eq!(sensor_dropped.try_recv(), Err(mpsc::TryRecvError::Empty));
        drop(window);
        assert_eq!(sensor_dropped.recv_timeout(Duration::from_secs(60)), Err(RecvTimeoutError::Disconnected));
    }
}
