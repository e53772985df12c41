//! The binary contract between a guest and its tender, defined once.
//!
//! [`note`] and [`manifest`] are Solo5's formats. [`nabla`] is our own ABI, with its parts for
//! protection domains in [`domain`] and for the library OS in [`linux`], [`fork`] and [`cores`].
//! [`key_instruction`] says what guest code may not hold.

#![no_std]

pub mod cores;
pub mod domain;
pub mod fork;
pub mod key_instruction;
pub mod linux;
pub mod manifest;
pub mod nabla;
pub mod note;
