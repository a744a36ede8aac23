//! Each limit is one row here, which gives its flag, its variable, its key under `[limits]` and its help.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use anyhow::{Result, bail, ensure};
use clap::{Arg, ArgMatches, Command};

use crate::http;

pub(in crate::cli) struct Limit<T> {
    /// A key that ends in `_mib` sets a field that counts bytes.
    key: &'static str,
    help: &'static str,
    max: u64,
    field: fn(&mut T) -> &mut u64,
}

pub(in crate::cli) trait Table: Default + 'static {
    const LIMITS: &[Limit<Self>];
    /// Whether every command takes the flags.
    const IS_GLOBAL: bool;
}

const MAX_MIB: u64 = 1 << 30;
const MAX_COUNT: u64 = 1 << 20;
const MAX_S: u64 = 1 << 32;

const fn limit<T>(key: &'static str, max: u64, field: fn(&mut T) -> &mut u64, help: &'static str) -> Limit<T> {
    Limit { key, help, max, field }
}

#[rustfmt::skip]
impl Table for http::Limits {
    const IS_GLOBAL: bool = false;
    const LIMITS: &[Limit<Self>] = &[
        limit("max_body_mib", MAX_MIB, |all| &mut all.body_bytes, "One request's body"),
        limit("max_body_memory_mib", MAX_MIB, |all| &mut all.body_memory_bytes, "All large requests and answers in transit"),
        limit("max_json_depth", 128, |all| &mut all.json_depth, "Nesting of a JSON body"),
        limit("max_connections", MAX_COUNT, |all| &mut all.connections, "Open connections"),
        limit("max_requests", MAX_COUNT, |all| &mut all.requests, "Requests being worked on"),
        limit("client_timeout_s", MAX_S, |all| &mut all.client_timeout_s, "How long a client may idle or stall"),
        limit("drain_timeout_s", MAX_S, |all| &mut all.drain_timeout_s, "How long a stopping service waits for jobs"),
    ];
}

#[rustfmt::skip]
impl Table for joulemux_jobs::Limits {
    const IS_GLOBAL: bool = true;
    const LIMITS: &[Limit<Self>] = &[
        limit("max_tensor_mib", 1024, |all| &mut all.tensor_bytes, "One operand or result"),
        limit("max_multiply_adds", 1 << 62, |all| &mut all.multiply_adds, "B × M × K × N of one GEMM"),
        limit("max_job_memory_mib", MAX_MIB, |all| &mut all.in_flight_bytes, "Operands, results and KV rows in use"),
        limit("max_stored_mib", MAX_MIB, |all| &mut all.stored_bytes, "One caller's stored tensors"),
        limit("tensor_cache_mib", MAX_MIB, |all| &mut all.tensor_cache_bytes, "Stored operands kept in memory"),
        limit("tensor_lifetime_s", MAX_S, |all| &mut all.tensor_lifetime_s, "How long an unused tensor is stored"),
        limit("max_queued_jobs", MAX_COUNT, |all| &mut all.queued_jobs, "One caller's waiting asynchronous jobs"),
        limit("max_queued_mib", MAX_MIB, |all| &mut all.queued_bytes, "The requests of those jobs"),
        limit("max_running_jobs", 1024, |all| &mut all.running_jobs, "One caller's asynchronous jobs of one operation"),
        limit("max_answers_mib", MAX_MIB, |all| &mut all.answer_bytes, "One caller's stored answers and transcripts"),
        limit("job_lifetime_s", MAX_S, |all| &mut all.job_lifetime_s, "How long an answer and transcript are kept"),
    ];
}

impl<T: Table> Limit<T> {
    fn unit(&self) -> u64 {
        if self.key.ends_with("_mib") { 1 << 20 } else { 1 }
    }

    fn flag(&self) -> Arg {
        let default = *(self.field)(&mut T::default()) / self.unit();
        Arg::new(self.key)
            .long(&*self.key.replace('_', "-").leak())
            .env(&*format!("JOULEMUX_{}", self.key.to_uppercase()).leak())
            .value_name("N")
            .value_parser(clap::value_parser!(u64).range(1..=self.max))
            .help(format!("{} [default: {default}]", self.help))
            .help_heading("Limits")
            .hide_short_help(true)
            .global(T::IS_GLOBAL)
    }
}

/// The limits that flags and variables set, in the order of the table.
pub(in crate::cli) struct LimitFlags<T>(Vec<Option<u64>>, PhantomData<T>);

impl<T: Table> LimitFlags<T> {
    pub(in crate::cli) fn resolve(&self, file: &BTreeMap<String, u64>) -> T {
        let mut limits = T::default();
        for (limit, flag) in T::LIMITS.iter().zip(&self.0) {
            if let Some(value) = flag.as_ref().or(file.get(limit.key)) {
                *(limit.field)(&mut limits) = value * limit.unit();
            }
        }
        limits
    }
}

impl<T: Table> clap::Args for LimitFlags<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::LIMITS.iter().map(Limit::flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Table> clap::FromArgMatches for LimitFlags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(T::LIMITS.iter().map(|limit| matches.get_one(limit.key).copied()).collect(), PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

pub(super) fn check_keys(file: &BTreeMap<String, u64>) -> Result<()> {
    fn ranges<T: Table>() -> impl Iterator<Item = (&'static str, u64)> {
        T::LIMITS.iter().map(|limit| (limit.key, limit.max))
    }
    let known: BTreeMap<_, _> = ranges::<http::Limits>().chain(ranges::<joulemux_jobs::Limits>()).collect();
    for (key, value) in file {
        let Some(&max) = known.get(key.as_str()) else {
            bail!("there is no limit `{key}`, only {}", Vec::from_iter(known.into_keys()).join(", "));
        };
        ensure!((1..=max).contains(value), "`{key}` is {value}, but must be from 1 to {max}");
    }
    Ok(())
}
