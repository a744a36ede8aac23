//! Energy counters and the power model of joulemux.
