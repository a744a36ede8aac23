//! `joulemux bench`.
