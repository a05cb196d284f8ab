//! Which policy a new connection gets.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use slipring_fabric::{Policy, Result};
use slipring_policy::Account;

type Make = dyn Fn(IpAddr) -> Box<dyn Policy> + Send + Sync;

/// Makes a policy for each sender. The default gives the host's.
#[derive(Clone, Default)]
pub struct Policies(Option<Arc<Make>>);

impl Policies {
    /// Those that `make` gives for a peer's address.
    pub fn new<P: Policy + 'static>(make: impl Fn(IpAddr) -> P + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(move |peer| Box::new(make(peer)))))
    }

    /// `host` gives the account to use if the user has chosen nothing.
    pub(crate) fn make(
        &self,
        peer: IpAddr,
        host: impl FnOnce() -> Result<Option<Account>>,
    ) -> Result<Option<Box<dyn Policy>>> {
        Ok(match &self.0 {
            Some(make) => Some(make(peer.to_canonical())),
            None => host()?.map(|account| Box::new(account.gate(peer)) as _),
        })
    }
}

impl PartialEq for Policies {
    fn eq(&self, other: &Self) -> bool {
        let address = |policies: &Self| policies.0.as_ref().map(|make| Arc::as_ptr(make).addr());
        address(self) == address(other)
    }
}

impl fmt::Debug for Policies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "the program's own" } else { "the host's" })
    }
}
