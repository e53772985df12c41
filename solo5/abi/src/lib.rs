//! The binary contract between a guest and its tender, defined once.
//!
//! [`note`] and [`manifest`] are Solo5's formats. [`nabla`] is our own ABI, and [`linux`] its part for the library OS.

#![no_std]

pub mod linux;
pub mod manifest;
pub mod nabla;
pub mod note;
