//! Protection domains that share one provider are strangers to each other.
#![expect(missing_docs, reason = "each name states its test")]

use std::sync::Arc;

use super::{DEPTHS, End, Pair, connect, contents, pattern};
use crate::setup::MakeQueue;
use crate::{
    Access, Depths, Domain, Error, Event, Failure, Op, ProtectionDomainId, Provider, QueueId,
    Region, Work,
};

const SHARING: Depths = Depths { receive: 0, ..DEPTHS };
const EVERY_RIGHT: Access =
    Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);

/// Two providers with no queue pair, and two added protection domains of the far one.
fn open<P: Provider>(providers: [P; 2]) -> (Pair<P>, [ProtectionDomainId; 2]) {
    let [near, mut far] = providers.map(|provider| End {
        domain: Domain::new(provider),
        queue: QueueId::default(),
        events: Vec::new(),
    });
    let ids = [(); 2].map(|()| far.domain.add_protection_domain().unwrap());
    (Pair { near, far }, ids)
}

fn makers<P: Provider>(pair: &Pair<P>, id: ProtectionDomainId) -> [Arc<dyn MakeQueue>; 2] {
    [(&pair.near, ProtectionDomainId::FIRST), (&pair.far, id)]
        .map(|(end, id)| end.domain.provider().queue_maker(id).unwrap())
}

/// Gives the pair a new queue pair, whose far end is in the protection domain `id`.
fn join<P: Provider>(pair: &mut Pair<P>, id: ProtectionDomainId, depths: Depths) {
    let queues = connect(&makers(pair, id), depths).unwrap();
    for (end, queue) in [&mut pair.near, &mut pair.far].into_iter().zip(queues) {
        end.queue = end.domain.provider_mut().add_queue(queue).unwrap();
        end.domain.adopt(end.queue, depths);
        end.drain();
        end.events.clear();
    }
}

fn shares_receives<P: Provider>(pair: &Pair<P>) -> bool {
    pair.far.domain.capabilities().shared_receives
}

/// Joins the pair in the protection domain `id`, and posts `inbox` `count` times: as shared receives if the provider has those.
fn join_with_receives<P: Provider>(
    pair: &mut Pair<P>,
    (id, inbox): (ProtectionDomainId, &Region),
    count: usize,
    token: u64,
) {
    let (buffer, is_shared) = (inbox.local(0, 8), shares_receives(pair));
    join(pair, id, if is_shared { SHARING } else { Depths { receive: count, ..DEPTHS } });
    let End { domain, queue, .. } = &mut pair.far;
    for _ in 0..count {
        if is_shared {
            domain.post_shared_receive_in(id, buffer, token).unwrap();
        } else {
            domain.post_receive(*queue, buffer, token).unwrap();
        }
    }
}

fn received(events: &[Event]) -> Vec<u64> {
    let tokens = events.iter().filter_map(|event| match *event {
        Event::Received { token, .. } => Some(token),
        _ => None,
    });
    tokens.collect()
}

pub fn key_works_only_in_its_own_domain<P: Provider>(providers: [P; 2]) {
    let (mut pair, [ours, theirs]) = open(providers);
    let local = pair.near.region(&[0; 8], Access::REMOTE_WRITE);
    let first = ProtectionDomainId::FIRST;
    for (region_in, queue_in) in [(theirs, ours), (first, ours), (ours, first)] {
        let target = pair.far.region_in(region_in, &pattern(8), EVERY_RIGHT);
        let mut ops = vec![Op::Write(target.remote()), Op::Read(target.remote())];
        if pair.near.domain.capabilities().atomics {
            ops.push(Op::FetchAdd(target.remote(), 1));
        }
        for op in ops {
            join(&mut pair, queue_in, DEPTHS);
            pair.assert_refused(Work::new(op, local.local(0, 8)), Failure::RemoteAccess);
            assert_eq!((contents(&target), contents(&local)), (pattern(8), vec![0; 8]), "{op:?}");
        }
        join(&mut pair, region_in, DEPTHS);
        assert_eq!(pair.run(Work::new(Op::Write(target.remote()), local.local(0, 8))), Ok(()));
        pair.poll_until(|_| contents(&target) == [0; 8]);
    }
}

pub fn buffer_of_another_domain_posts_nothing<P: Provider>(providers: [P; 2]) {
    let (mut pair, [ours, theirs]) = open(providers);
    join(&mut pair, ours, DEPTHS);
    let foreign = pair.far.region_in(theirs, &[1; 8], Access::LOCAL_WRITE | Access::BIND);
    let (End { domain, queue, .. }, foreign) = (&mut pair.far, foreign.local(0, 8));
    for result in [
        domain.post(*queue, &[Work::new(Op::Send, foreign)]).map(drop),
        domain.post_receive(*queue, foreign, 0),
        domain.post_shared_receive_in(ours, foreign, 0),
        domain.post_shared_receive(foreign, 0),
        domain.bind(*queue, foreign, Access::REMOTE_WRITE, 0).map(drop),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("another protection domain"), "{error}");
    }
    assert_eq!(pair.run(Work::new(Op::Write(Default::default()), None)), Ok(()));
}

pub fn shared_receives_serve_only_their_own_domain_or_are_refused<P: Provider>(providers: [P; 2]) {
    let (mut pair, ids) = open(providers);
    let is_offered = shares_receives(&pair);
    let source = pair.near.region(&pattern(8), Access::empty());
    let inboxes = [0, 1].map(|index| {
        let inbox = pair.far.region_in(ids[index], &[0; 8], Access::LOCAL_WRITE);
        let buffer = inbox.local(0, 8);
        let posted = pair.far.domain.post_shared_receive_in(ids[index], buffer, index as u64);
        assert_eq!(posted.is_ok(), is_offered, "{posted:?}");
        inbox
    });
    let send = Work::new(Op::Send, source.local(0, 8));
    for index in [1, 0] {
        join(&mut pair, ids[index], SHARING);
        assert_eq!(contents(&inboxes[index]), [0; 8]);
        if is_offered {
            assert_eq!(pair.run(send), Ok(()));
            pair.poll_until(|pair| !received(&pair.far.events).is_empty());
            assert_eq!(received(&pair.far.events), [index as u64]);
            assert_eq!(contents(&inboxes[index]), pattern(8));
        }
        pair.assert_refused(send, Failure::ReceiverNotReady);
    }
}

pub fn recycled_queue_pair_stays_in_its_domain<P: Provider>(providers: [P; 2]) {
    let (mut pair, [old, new]) = open(providers);
    let source = pair.near.region(&[1; 8], Access::empty());
    let target = pair.far.region_in(old, &[0; 8], EVERY_RIGHT);
    let write = Work::new(Op::Write(target.remote()), source.local(0, 8));
    join(&mut pair, old, DEPTHS);
    pair.far.domain.recycle(pair.far.queue);
    join(&mut pair, new, DEPTHS);
    pair.assert_refused(write, Failure::RemoteAccess);
    join(&mut pair, old, DEPTHS);
    assert_eq!(pair.run(write), Ok(()));
}

/// The rounds together post more receives than the completion queue has room for.
pub fn removal_frees_all_that_a_domain_had_and_spares_the_others<P: Provider>(providers: [P; 2]) {
    let (mut pair, [kept, _]) = open(providers);
    let inbox = pair.far.region_in(kept, &[0; 8], Access::LOCAL_WRITE);
    let is_shared = shares_receives(&pair);
    for round in 0..4 {
        let id = pair.far.domain.add_protection_domain().unwrap();
        let region = pair.far.region_in(id, &[0; 8], EVERY_RIGHT);
        join_with_receives(&mut pair, (id, &region), 100, 99);
        // The far end leaves this message's event unpolled.
        pair.near.post(&[Work::new(Op::Send, None).signaled(1)]);
        pair.near.poll_until_event();

        let End { domain, queue, .. } = &mut pair.far;
        domain.remove_protection_domain(id);
        // This receive may take the place of the one whose event is unpolled.
        if is_shared {
            domain.post_shared_receive_in(kept, inbox.local(0, 8), round).unwrap();
        }
        assert!(matches!(domain.post(*queue, &[]), Err(Error::Invalid(_))));
        assert!(domain.deregister(&region).is_err());
        assert!(domain.register_in(id, region.memory().clone(), Access::empty()).is_err());
        pair.far.drain();
        assert_eq!(pair.far.events, []);

        join_with_receives(&mut pair, (kept, &inbox), usize::from(!is_shared), round);
        assert_eq!(pair.run(Work::new(Op::Send, None)), Ok(()));
        pair.poll_until(|pair| !pair.far.events.is_empty());
        assert_eq!(received(&pair.far.events), [round]);
    }
}

pub fn maker_and_queue_pair_that_outlive_their_domain_are_refused<P: Provider>(providers: [P; 2]) {
    let (mut pair, [id, _]) = open(providers);
    let source = pair.near.region(&[1; 8], Access::empty());
    let target = pair.far.region_in(id, &[0; 8], EVERY_RIGHT);
    if shares_receives(&pair) {
        pair.far.domain.post_shared_receive_in(id, target.local(0, 8), 0).unwrap();
    }
    let makers = makers(&pair, id);
    let [near, far] = connect(&makers, SHARING).unwrap();
    pair.near.queue = pair.near.domain.provider_mut().add_queue(near).unwrap();
    pair.near.domain.adopt(pair.near.queue, SHARING);

    pair.far.domain.remove_protection_domain(id);
    pair.far.domain.add_protection_domain().unwrap();
    assert!(pair.run(Work::new(Op::Write(target.remote()), source.local(0, 8))).is_err());
    assert_eq!(contents(&target), [0; 8]);
    assert!(pair.far.domain.provider_mut().add_queue(far).is_err());
    assert!(connect(&makers, DEPTHS).is_err());
    assert!(pair.far.domain.provider().queue_maker(id).is_err());
}
