//! The job service on the reference fabric, with its executor paused and its files in the states that a crash leaves.

mod damage;
mod executor;
mod harness;
mod keys;
mod limits;
mod npy;
mod queue;
mod refusals;
mod requests;
mod scripted;
mod storage;
