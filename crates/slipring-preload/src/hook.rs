//! Replacing a provider's function with a trampoline that calls it.
//!
//! Providers have few functions for each purpose, however many objects there are. So each gets a trampoline of its own.
//! A call then needs no look-up by object, and destroying an object needs no clean-up.

use std::sync::OnceLock;

/// How many different functions one entry of a table can have in a process.
pub(crate) const VARIANTS: usize = 8;

/// The functions that have been replaced, each at the index of its trampoline.
pub(crate) struct Originals<F>([OnceLock<F>; VARIANTS]);

impl<F: Copy + PartialEq> Originals<F> {
    pub(crate) const fn new() -> Self {
        Self([const { OnceLock::new() }; VARIANTS])
    }

    pub(crate) fn get(&self, index: usize) -> F {
        *self.0[index].get().expect("a stand-in is handed out after its original is known")
    }

    /// The trampoline for `function`, unless it is one already.
    pub(crate) fn trampoline(&self, function: F, trampolines: &[F; VARIANTS]) -> Option<F> {
        if trampolines.contains(&function) {
            return None;
        }
        let index = self.0.iter().position(|slot| *slot.get_or_init(|| function) == function);
        if index.is_none() {
            eprintln!("slipring: too many kinds of queue pair, so one posts outside the policy");
        }
        Some(trampolines[index?])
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
            static TRAMPOLINES: [Function; VARIANTS] = [
                trampoline::<0>, trampoline::<1>, trampoline::<2>, trampoline::<3>,
                trampoline::<4>, trampoline::<5>, trampoline::<6>, trampoline::<7>,
            ];

            unsafe extern "C" fn trampoline<const INDEX: usize>($($argument: $type),*) $(-> $result)? {
                let $original = ORIGINALS.get(INDEX);
                $body
            }

            /// # Safety
            /// `entry` must be valid, and unless it has been replaced already, nobody may be using it.
            pub(super) unsafe fn install(entry: *mut Option<Function>) {
                // SAFETY: the caller's promise. An entry that others may be reading is not written.
                unsafe {
                    if let Some(trampoline) = (*entry).and_then(|old| ORIGINALS.trampoline(old, &TRAMPOLINES)) {
                        *entry = Some(trampoline);
                    }
                }
            }
        }
    };
}

pub(crate) use hook;
