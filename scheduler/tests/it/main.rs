//! The cost model and the routing rule.
