//! Agreeing on a ring over a fresh link.
//!
//! Three exchanges: the offers, the keys, and "ready". An end that fails says why in the next one.

use slipring_fabric::{self as fabric, Access, Memory, Placement, Region, Remote, numa};
use slipring_link::Link;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::endpoint::{self, CONTROL_BYTES, Endpoint, Reach};
use crate::layout::{Layout, Plan};
use crate::protocol::{Route, Routes, Shape};
use crate::{Config, Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Sender,
    Receiver,
}

const TAG: [u8; 4] = *b"RING";
const SENDER: u32 = 1;
const UNORDERED: u32 = 1 << 1;
const NO_IMMEDIATE: u32 = 1 << 2;
const TAIL_BY_COMPLETION: u32 = 1 << 3;
const HEAD_BY_PULL: u32 = 1 << 4;
const ELASTIC: u32 = 1 << 5;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Offer {
    tag: [u8; 4],
    flags: U32,
    /// The fields of the sender's plan, in the order of [`Offer::new`]. A receiver's are zero.
    plan: [U32; 7],
}

impl Offer {
    fn new(link: &Link, config: &Config, plan: Option<Plan>) -> Self {
        let capabilities = link.domain().capabilities();
        let flags = [
            (SENDER, plan.is_some()),
            // Pointers that are written need a READ before a sleep.
            (UNORDERED, !capabilities.ordered_placement || !capabilities.remote_reads),
            (NO_IMMEDIATE, !capabilities.immediate_data),
            (TAIL_BY_COMPLETION, config.tail_by_completion),
            (HEAD_BY_PULL, config.head_by_pull),
            (ELASTIC, plan.is_some_and(|plan| plan.elastic)),
        ];
        let flags: u32 = flags.into_iter().filter_map(|(flag, set)| set.then_some(flag)).sum();
        let fields = plan.map_or([0; 7], |plan| {
            [
                plan.slots,
                plan.slot_bytes,
                plan.max_message_bytes,
                plan.publish_every,
                plan.transmit_every,
                plan.release_every,
                plan.start as usize,
            ]
        });
        Self { tag: TAG, flags: flags.into(), plan: fields.map(|field| U32::new(field as u32)) }
    }

    fn plan(&self) -> Plan {
        let [
            slots,
            slot_bytes,
            max_message_bytes,
            publish_every,
            transmit_every,
            release_every,
            start,
        ] = self.plan.map(|field| field.get() as usize);
        Plan {
            slots,
            slot_bytes,
            max_message_bytes,
            publish_every,
            transmit_every,
            release_every,
            elastic: self.flags.get() & ELASTIC != 0,
            start: start as u32,
        }
    }
}

/// The keys of the control block and the slots, and then their addresses.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Keys([U32; 2], [U64; 2]);

/// This end's memory, before the peer's is known.
struct Own {
    control: Region,
    /// A sender's slots in shared memory.
    shared_slots: Option<Memory>,
    /// Either end's slots on a network.
    registered_slots: Option<Region>,
}

fn invalid(why: &'static str) -> Error {
    fabric::Error::Invalid(why).into()
}

/// One exchange. If this end has failed, the peer gets the reason.
fn step<T>(
    link: &mut Link,
    ours: Result<T>,
    bytes: impl Fn(&T) -> Vec<u8>,
) -> Result<(T, Vec<u8>)> {
    match ours {
        Ok(made) => {
            let theirs = link.exchange(&bytes(&made))?;
            Ok((made, theirs))
        }
        Err(error) => {
            link.decline(&error.to_string());
            Err(error)
        }
    }
}

pub(crate) fn agree(
    mut link: Link,
    config: &Config,
    role: Role,
) -> Result<(Endpoint, Shape, Routes)> {
    let capabilities = link.domain().capabilities().clone();
    let direct = capabilities.direct_mapping;
    if role == Role::Receiver {
        // All that it sends is acknowledgement.
        link.domain_mut().replace_policy(None);
    }

    let plan = match link.domain().is_idle(link.queue()) {
        true => (role == Role::Sender).then(|| config.plan(direct)).transpose(),
        // Its completions would be taken for ours.
        false => Err(invalid("the link has other work in flight")),
    };
    let offer = plan.map(|plan| Offer::new(&link, config, plan));
    let (ours, theirs) = step(&mut link, offer, |offer| offer.as_bytes().to_vec())?;

    let prepared = settle(&ours, &theirs).and_then(|(plan, flags)| {
        plan.check(direct, config.limit(direct))?;
        let layout = Layout::new(&plan, direct);
        Ok((plan, flags, layout, allocate(&mut link, config, role, &plan, &layout)?))
    });
    let ((plan, flags, layout, own), keys) = step(&mut link, prepared, |(.., own)| {
        let slots = own.registered_slots.as_ref().filter(|_| role == Role::Receiver);
        let places = [own.control.remote(), slots.map(Region::remote).unwrap_or_default()];
        Keys(places.map(|at| at.key.into()), places.map(|at| at.address.into())).as_bytes().to_vec()
    })?;

    let reached = reach(&mut link, &own, &keys, &layout);
    let ((reach, slots), _) = step(&mut link, reached, |_| Vec::new())?;

    let has = |flag| flags & flag != 0;
    let (tail, head) = match (direct, has(UNORDERED)) {
        (true, _) => (Route::Direct, Route::Direct),
        (_, true) => (Route::Notice, Route::Notice),
        _ => (
            if has(TAIL_BY_COMPLETION) { Route::Notice } else { Route::Write },
            if has(HEAD_BY_PULL) { Route::Pull } else { Route::Write },
        ),
    };
    let (outgoing, incoming) = if role == Role::Sender { (tail, head) } else { (head, tail) };
    let (polled, window) = (capabilities.polled_target, Link::RECEIVE_DEPTH as u8);
    let mut shape = plan.shape(&layout);
    if head == Route::Pull {
        // Exposing costs nothing, and a READ should find the freshest head.
        shape.release_every = 1;
    }
    let endpoint = Endpoint::new(link, (slots, layout), own.control, reach, !has(NO_IMMEDIATE));
    Ok((endpoint, shape, Routes { outgoing, incoming, polled, window }))
}

/// The sender's plan, and the flags that either end has set.
fn settle(ours: &Offer, theirs: &[u8]) -> Result<(Plan, u32)> {
    let theirs = Offer::read_from_prefix(theirs).ok().filter(|(offer, _)| offer.tag == TAG);
    let (theirs, _) = theirs.ok_or(invalid("the peer is not setting up a ring"))?;
    let flags = [ours.flags.get(), theirs.flags.get()];
    match flags.map(|flags| flags & SENDER != 0) {
        [true, true] => Err(invalid("both ends are senders")),
        [false, false] => Err(invalid("both ends are receivers")),
        [sending, _] => Ok((if sending { ours } else { &theirs }.plan(), flags[0] | flags[1])),
    }
}

fn allocate(
    link: &mut Link,
    config: &Config,
    role: Role,
    plan: &Plan,
    layout: &Layout,
) -> Result<Own> {
    let (queue, domain) = (link.queue(), link.domain_mut());
    let (direct, nearest) = (domain.capabilities().direct_mapping, domain.capabilities().numa_node);
    let placement = Placement { huge_pages: config.huge_pages, numa_node: config.numa_node };

    let own = if direct {
        let control = domain.share(queue, CONTROL_BYTES, Placement::default())?;
        let share = || domain.share(queue, layout.total_bytes, placement);
        let shared_slots = (role == Role::Sender).then(share).transpose()?;
        Own {
            control: domain.register(control, Access::LOCAL_WRITE)?,
            shared_slots,
            registered_slots: None,
        }
    } else {
        // The adapter's node is only a preference: a cpuset may forbid it.
        let numa_node = config.numa_node.or(nearest.filter(|_| numa::ENABLED));
        let (lends, reads) = (domain.capabilities().relayed, domain.capabilities().remote_reads);
        let map = |len, placement| {
            if lends { Memory::lendable(len) } else { Memory::placed(len, placement) }
        };
        let slots = if lends && role == Role::Sender {
            Memory::lendable_read_only(layout.total_bytes)?
        } else {
            map(layout.total_bytes, Placement { numa_node, ..placement })
                .or_else(|_| map(layout.total_bytes, placement))?
        };
        // Never relaxed ordering, since this memory is polled. Nobody can reach a sender's slots.
        let access = if role == Role::Sender { Access::empty() } else { Access::REMOTE_WRITE };
        let registered_slots = Some(domain.register(slots, access)?);
        let access =
            Access::REMOTE_WRITE | if reads { Access::REMOTE_READ } else { Access::empty() };
        let control = domain.register(map(CONTROL_BYTES, Placement::default())?, access)?;
        Own { control, shared_slots: None, registered_slots }
    };
    endpoint::initialize(own.control.memory(), plan.start.into());
    for index in 0..Link::RECEIVE_DEPTH {
        endpoint::post_receive(link, &own.control, index as u64)?;
    }
    Ok(own)
}

/// The way to the peer's memory, and the slots that this end works on.
fn reach(link: &mut Link, own: &Own, keys: &[u8], layout: &Layout) -> Result<(Reach, Memory)> {
    if let Some(own_slots) = own.registered_slots.clone() {
        let Ok((Keys(keys, addresses), _)) = Keys::read_from_prefix(keys) else {
            return Err(invalid("the peer's keys are malformed"));
        };
        let [control, slots] =
            [0, 1].map(|i| Remote { key: keys[i].get(), address: addresses[i].get() });
        let memory = own_slots.memory().clone();
        return Ok((Reach::Remote { control, slots, own_slots }, memory));
    }
    let (queue, domain) = (link.queue(), link.domain_mut());
    let control = domain.attach(queue, CONTROL_BYTES)?;
    let slots =
        own.shared_slots.clone().map_or_else(|| domain.attach(queue, layout.total_bytes), Ok)?;
    Ok((Reach::Direct { control }, slots))
}
