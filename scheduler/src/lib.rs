//! The cost model and routing rule of joulemux.
