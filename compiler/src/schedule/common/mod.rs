//! The templates, and the parts of templates, that suit every device.

pub(super) mod joint;
pub(super) mod map;
mod ordered;
pub(super) mod rows;
pub(super) mod scan;
pub(super) mod scatter;
pub(super) mod sort;
