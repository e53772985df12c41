//! A guest's standard streams as the host sees them: terminals, and processes that are started inside a guest.

pub mod exec;
pub mod terminal;
