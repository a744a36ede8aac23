//! The cost model, the bill and the routing rule.

mod costs;
mod route;
