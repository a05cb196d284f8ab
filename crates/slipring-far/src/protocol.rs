//! The methods by which clients reach a memory server.
//!
//! A client's extents belong to its account, which outlives any connection. The account's [`Secret`] reclaims them.

use std::net::IpAddr;

use slipring::remote::Grant;
use slipring::rpc::Method;

/// Random for each start of a server.
pub(crate) type Identity = [u8; 16];
/// Random for each account, and known only to its client and its server.
pub(crate) type Secret = [u8; 16];
/// A secret, and how often its client has tried to resume. A call that an old connection delivers late is refused.
pub(crate) type Ticket = (Secret, u64);
/// An extent's number in its account, which is never used again.
pub(crate) type ExtentId = u64;

/// Says which server this is.
pub(crate) const IDENTIFY: Method<(), Identity> = Method::new("slipring.far.identify");
/// Gives the bytes that are available.
pub(crate) const AVAILABLE: Method<(), u64> = Method::new("slipring.far.available");
/// Opens an account. Its first ticket has the count zero.
pub(crate) const OPEN: Method<(), Secret> = Method::new("slipring.far.open");
/// Revokes all of an account's grants, so that no earlier write can still land, and moves the account to this
/// connection. It grants the listed extents anew, and frees the others.
pub(crate) const RESUME: Method<(Ticket, Vec<ExtentId>), Vec<Grant>> =
    Method::new("slipring.far.resume");
/// Gives an extent of that many zeros.
pub(crate) const ALLOCATE: Method<(Ticket, u64), (ExtentId, Grant)> =
    Method::new("slipring.far.allocate");
/// Answers when the extent's capacity is available again.
pub(crate) const FREE: Method<(Ticket, ExtentId), ()> = Method::new("slipring.far.free");
/// Takes the server's address as the client dials it, and the client's port for a [sentinel](crate::sentinel). Gives
/// the port to connect that to.
pub(crate) const WATCH: Method<(Secret, IpAddr, u16), u16> = Method::new("slipring.far.watch");
/// Frees all of an account, and closes it.
pub(crate) const CLOSE: Method<Secret, ()> = Method::new("slipring.far.close");

/// The error codes of the methods above.
pub(crate) const FULL: u32 = 1;
pub(crate) const INVALID: u32 = 2;
pub(crate) const NO_ACCOUNT: u32 = 3;

/// Reserving and registering more at once would hold up the server's other clients.
pub(crate) const MAX_EXTENT_BYTES: u64 = 256 << 20;
