//! The cost model, prices, the routing rule and its budget. The simulator's tests are beside it, in `examples`.

mod costs;
mod explore;
mod generation;
mod price;
mod repeat;
mod route;
mod support;
