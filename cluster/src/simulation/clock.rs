//! A [`Clock`] in virtual time. Its threads are coroutines, of which one runs at a time, in an order that the seed picks.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};
use std::{io, ptr};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::clock::Clock;

thread_local! {
    /// That of the coroutine that is running.
    static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
    /// Mapping a stack costs more than most threads do.
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// The time, the threads and the randomness of one simulation.
pub(super) struct Scheduler {
    epoch: Instant,
    state: Mutex<State>,
}

struct State {
    now: Duration,
    random: fastrand::Rng,
    /// By process, the time until which it is stalled. A dead one is stalled for ever.
    stalled_until: Vec<Duration>,
    threads: Vec<Thread>,
    run_queue: BTreeSet<Wakeup>,
    running: usize,
}

struct Thread {
    process: usize,
    /// Until it has started.
    body: Option<Box<dyn FnOnce() + Send>>,
    wakeup: Option<Wakeup>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Wakeup {
    at: Duration,
    tie_break: u32,
    thread: usize,
}

impl State {
    fn schedule(&mut self, thread: usize, at: Duration) {
        let wakeup = Wakeup { at: at.max(self.now), tie_break: self.random.u32(..), thread };
        if let Some(earlier) = self.threads[thread].wakeup.replace(wakeup) {
            self.run_queue.remove(&earlier);
        }
        self.run_queue.insert(wakeup);
    }

    /// Moves the time on to the next thread that can run, and returns it.
    fn advance(&mut self) -> usize {
        loop {
            let Wakeup { at, thread, .. } = self.run_queue.pop_first().expect("every wait has a deadline");
            self.threads[thread].wakeup = None;
            let stalled_until = self.stalled_until[self.threads[thread].process];
            if stalled_until <= at {
                self.now = at;
                self.running = thread;
                return thread;
            }
            if stalled_until != Duration::MAX {
                self.schedule(thread, stalled_until);
            }
        }
    }
}

impl Scheduler {
    pub(super) fn new(seed: u64) -> Arc<Self> {
        let state = State {
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
            stalled_until: Vec::new(),
            threads: Vec::new(),
            run_queue: BTreeSet::new(),
            running: 0,
        };
        Arc::new(Self { epoch: Instant::now(), state: Mutex::new(state) })
    }

    /// Runs all threads until `main` returns. The others are then unwound.
    pub(super) fn run<T: Send + 'static>(self: &Arc<Self>, main: impl FnOnce(Arc<Process>) -> T + Send + 'static) -> T {
        let (sender, receiver) = std::sync::mpsc::channel();
        let process = self.new_process();
        let main_process = Arc::clone(&process);
        process.run_after(Duration::ZERO, move || sender.send(main(main_process)).unwrap());
        let main_thread = self.lock().threads.len() - 1;

        let mut coroutines = BTreeMap::new();
        loop {
            let thread = self.lock().advance();
            let body = self.lock().threads[thread].body.take();
            if let Some(body) = body {
                coroutines.insert(thread, new_coroutine(body));
            }
            if let CoroutineResult::Return(()) = coroutines.get_mut(&thread).unwrap().resume(()) {
                recycle(coroutines.remove(&thread).unwrap());
                if thread == main_thread {
                    break;
                }
            }
        }
        for coroutine in coroutines.into_values() {
            recycle(coroutine);
        }
        let unstarted: Vec<_> = self.lock().threads.iter_mut().filter_map(|thread| thread.body.take()).collect();
        drop(unstarted);
        receiver.recv().unwrap()
    }

    pub(super) fn new_process(self: &Arc<Self>) -> Arc<Process> {
        let mut state = self.lock();
        state.stalled_until.push(Duration::ZERO);
        Arc::new(Process { scheduler: Arc::clone(self), id: state.stalled_until.len() - 1 })
    }

    /// Since the simulation began.
    pub(super) fn time(&self) -> Duration {
        self.lock().now
    }

    pub(super) fn chance(&self, percent: u32) -> bool {
        self.lock().random.u32(..100) < percent
    }

    pub(super) fn pick<'a, T>(&self, choices: &'a [T]) -> &'a T {
        &choices[self.lock().random.usize(..choices.len())]
    }

    pub(super) fn random_duration(&self, range_ms: Range<u64>) -> Duration {
        Duration::from_micros(self.lock().random.u64(range_ms.start * 1000..range_ms.end * 1000))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn new_coroutine(body: Box<dyn FnOnce() + Send>) -> Coroutine<(), (), ()> {
    let stack = SPARE_STACKS.with_borrow_mut(Vec::pop).unwrap_or_default();
    Coroutine::with_stack(stack, move |yielder, ()| {
        YIELDER.set(yielder);
        body();
        YIELDER.set(ptr::null());
    })
}

fn recycle(mut coroutine: Coroutine<(), (), ()>) {
    coroutine.force_unwind();
    SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(coroutine.into_stack()));
}

/// Threads that stall and die together.
pub(super) struct Process {
    scheduler: Arc<Scheduler>,
    id: usize,
}

impl Process {
    pub(super) fn run_after(&self, delay: Duration, body: impl FnOnce() + Send + 'static) {
        let mut state = self.scheduler.lock();
        state.threads.push(Thread { process: self.id, body: Some(Box::new(body)), wakeup: None });
        let thread = state.threads.len() - 1;
        let at = state.now + delay;
        state.schedule(thread, at);
    }

    pub(super) fn stall(&self, duration: Duration) {
        let mut state = self.scheduler.lock();
        state.stalled_until[self.id] = state.stalled_until[self.id].max(state.now + duration);
    }

    /// Its threads never run again, so no destructor does either.
    pub(super) fn kill(&self) {
        self.scheduler.lock().stalled_until[self.id] = Duration::MAX;
    }

    pub(super) fn is_dead(&self) -> bool {
        self.scheduler.lock().stalled_until[self.id] == Duration::MAX
    }
}

struct CoroutineWaker {
    scheduler: Arc<Scheduler>,
    thread: usize,
}

impl Wake for CoroutineWaker {
    fn wake(self: Arc<Self>) {
        let mut state = self.scheduler.lock();
        // No other thread runs between one's taking its waker and its parking, so only a parked one needs this.
        if state.threads[self.thread].wakeup.is_some() {
            state.schedule(self.thread, Duration::ZERO);
        }
    }
}

impl Clock for Process {
    fn now(&self) -> Instant {
        self.scheduler.epoch + self.scheduler.time()
    }

    fn spawn(&self, _name: &str, run: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        self.run_after(Duration::ZERO, run);
        Ok(())
    }

    fn park_until(&self, deadline: Instant) {
        let mut state = self.scheduler.lock();
        let thread = state.running;
        state.schedule(thread, deadline - self.scheduler.epoch);
        drop(state);
        let yielder = YIELDER.replace(ptr::null());
        // SAFETY: a coroutine sets this to its own yielder whenever it starts or resumes, and clears it before it
        // suspends or ends. The yielder lives for as long as the coroutine's body runs.
        unsafe { yielder.as_ref() }.expect("only a simulated thread waits").suspend(());
        YIELDER.set(yielder);
    }

    fn waker(&self) -> Waker {
        let thread = self.scheduler.lock().running;
        Arc::new(CoroutineWaker { scheduler: Arc::clone(&self.scheduler), thread }).into()
    }
}
