//! The cost model, prices, the routing rule and its budget. The simulator's tests are beside it, in `examples`.

mod cost_model;
mod costs;
mod explore;
mod generation;
mod repeat;
mod route;
mod rules;
mod support;
