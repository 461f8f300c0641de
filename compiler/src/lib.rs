//! The stages of the kernym compiler; use the kernym crate instead.
