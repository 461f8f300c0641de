//! kernym.
