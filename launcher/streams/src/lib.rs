//! A guest's standard streams as the host sees them: terminals, the relay, and processes started inside a guest.

pub mod exec;
pub mod relay;
pub mod terminal;
