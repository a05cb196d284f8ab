//! Who is at the other end of a connection, and what it may use.

use std::sync::{Arc, Mutex};

use slipring_policy::{Account, Tenants};

use super::Limits;
use super::quota::{Permit, Quota};

/// What all sessions share.
#[derive(Debug)]
pub(super) struct Shared<A> {
    pub(super) adapters: A,
    pub(super) limits: Limits,
    pub(super) tenants: Mutex<Tenants>,
}

/// One connection of a tenant that has been admitted.
#[derive(Debug)]
pub(super) struct Session<A> {
    pub(super) shared: Arc<Shared<A>>,
    pub(super) pid: u32,
    pub(super) account: Account,
    pub(super) quota: Arc<Quota>,
    pub(super) _connection_permit: Permit,
}
