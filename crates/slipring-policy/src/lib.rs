//! Policy on the data path, after CoRD: accounting, rate limits, allowed peers and send delay.
//!
//! An operator keeps [`Rules`] for cgroups in a [`Store`]. Each process has an [`Account`] that follows the rules of its
//! cgroup and of those above, and each of its senders has a [`Gate`] on that account. A gate is a [`Policy`], so a
//! program can wrap it, or use one with rules of its own:
//!
//! ```
//! use slipring_policy::{Account, Batch, Policy, Rule, Verdict};
//!
//! let mut rule = Rule::default();
//! rule.rate = Some("8Mbit".parse()?);
//! let mut gate = Account::fixed(rule).gate(None);
//! assert_eq!(gate.admit(Batch::new(1, 1000)), Verdict::Allow);
//! assert!(matches!(gate.admit(Batch::new(1, 1_000_000)), Verdict::NotBefore(_)));
//! # Ok::<(), slipring_policy::Error>(())
//! ```
//!
//! A gate never blocks. Under a limit it takes its process's lock once in about 64 batches, and the process makes
//! four system calls for each 5 ms of a shared budget that it uses, and one more for each other user that shares it.
#![forbid(unsafe_code)]

mod account;
mod budget;
mod cgroup;
mod follower;
mod gate;
mod pacer;
mod peers;
mod rate;
mod rules;
mod rules_file;
mod slots;
mod store;
mod tenants;
pub mod traffic;

use slipring_fabric::lock;

pub use account::Account;
pub use cgroup::Cgroup;
pub use gate::Gate;
pub use peers::Peers;
pub use rate::Rate;
pub use rules::{Delay, Rule, Rules};
pub use slipring_fabric::{Batch, Error, Policy, Verdict};
pub use store::Store;
#[doc(hidden)]
pub use tenants::Tenants;
