//! Standing in for a provider's function.
//!
//! Providers have few functions for each purpose, however many objects there are. So each gets a stand-in of its own,
//! and a call needs no look-up by object, nor an object's end any care.

use std::sync::OnceLock;

/// How many different functions one entry of a table can have in a process.
pub(crate) const VARIANTS: usize = 8;

/// The functions that have been replaced, each at the index of its stand-in.
pub(crate) struct Originals<F>([OnceLock<F>; VARIANTS]);

impl<F: Copy + PartialEq> Originals<F> {
    pub(crate) const fn new() -> Self {
        Self([const { OnceLock::new() }; VARIANTS])
    }

    pub(crate) fn get(&self, index: usize) -> F {
        *self.0[index].get().expect("a stand-in is handed out after its original is known")
    }

    /// The stand-in for `function`, unless it is one already.
    pub(crate) fn stand_in(&self, function: F, stand_ins: &[F; VARIANTS]) -> Option<F> {
        if stand_ins.contains(&function) {
            return None;
        }
        let index = self.0.iter().position(|slot| *slot.get_or_init(|| function) == function);
        if index.is_none() {
            eprintln!("slipring: too many kinds of queue pair, so one posts outside the policy");
        }
        Some(stand_ins[index?])
    }
}

/// Defines a module `$name`, whose `install` replaces an entry of a table by a function with this body. There `$original`
/// is the function that was replaced.
macro_rules! hook {
    ($name:ident($original:ident; $($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block) => {
        mod $name {
            use super::*;
            use crate::hook::{Originals, VARIANTS};

            type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
            static ORIGINALS: Originals<Function> = Originals::new();
            static STAND_INS: [Function; VARIANTS] = [
                stand_in::<0>, stand_in::<1>, stand_in::<2>, stand_in::<3>,
                stand_in::<4>, stand_in::<5>, stand_in::<6>, stand_in::<7>,
            ];

            unsafe extern "C" fn stand_in<const INDEX: usize>($($argument: $type),*) $(-> $result)? {
                let $original = ORIGINALS.get(INDEX);
                $body
            }

            /// # Safety
            /// `entry` must be valid, and unless it has been replaced already, nobody may be using it.
            pub(super) unsafe fn install(entry: *mut Option<Function>) {
                // SAFETY: the caller's promise. An entry that others may be reading is not written.
                unsafe {
                    if let Some(stand_in) = (*entry).and_then(|old| ORIGINALS.stand_in(old, &STAND_INS)) {
                        *entry = Some(stand_in);
                    }
                }
            }
        }
    };
}

pub(crate) use hook;
