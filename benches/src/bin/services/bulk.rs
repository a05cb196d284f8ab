//! Bulk data on calls, against a server in another process. Each run prints its transfers a second.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use slipring::remote::{Grant, Pages, Pool, Rights, Shared};
use slipring::rpc::{self, Call, Client, Method, Router, Server};
use slipring::{Builder, Listener, Transport};

use crate::child::{Child, ready};

/// The handler reads the call's attachment into its own pages, and gives their last word. A call names its slot and its round.
const PUT: Method<(usize, usize), u64> = Method::new("put");
/// It stamps its own pages with the round, and attaches them.
const GET: Method<(usize, usize), ()> = Method::new("get");
/// It lends a slot's memory for good.
const LEND: Method<usize, Grant> = Method::new("lend");

/// How many random choices of pages take turns.
const CHOICES: usize = 8;

/// What one transfer moves.
#[derive(Debug, Clone, Copy)]
struct Shape {
    count: usize,
    page_bytes: usize,
}

/// The memory for one transfer at a time, from a default pool.
#[derive(Debug)]
struct Slot {
    cache: Shared,
    page_bytes: usize,
    choices: Vec<Vec<usize>>,
}

impl Slot {
    /// Several pages are a random half of a cache.
    fn new(Shape { count, page_bytes }: Shape) -> Result<Self> {
        let total = if count == 1 { 1 } else { 2 * count };
        let mut region = Pool::new(total * page_bytes)?
            .take(total * page_bytes)
            .context("a new pool is full")?;
        region.fill(1);
        let choose = |_| {
            let mut numbers = Vec::from_iter(0..total);
            fastrand::shuffle(&mut numbers);
            numbers[..count].to_vec()
        };
        Ok(Self { cache: region.share(), page_bytes, choices: (0..CHOICES).map(choose).collect() })
    }

    /// The list is made and checked anew for each transfer.
    fn pages(&self, round: usize) -> rpc::Result<Pages> {
        Ok(self.cache.pages(self.page_bytes, self.choices[round % CHOICES].iter().copied())?)
    }
}

/// Only the last word of a transfer is written and checked.
fn stamp(pages: &Pages, round: usize) {
    pages.write(pages.len() - 8, &(round as u64).to_le_bytes());
}

fn stamp_of(pages: &Pages) -> u64 {
    let mut word = [0; 8];
    pages.copy_to(pages.len() - 8, &mut word);
    u64::from_le_bytes(word)
}

pub(crate) async fn serve(count: usize, page_bytes: usize, slots: usize) -> Result<()> {
    let slots = (0..slots).map(|_| Slot::new(Shape { count, page_bytes }));
    let slots: &[Slot] = slots.collect::<Result<Vec<_>>>()?.leak();
    let leases = Arc::new(Mutex::new(Vec::new()));
    let router = Router::new()
        .method(PUT, async move |(slot, round): (usize, usize), call: Call| {
            let pages = slots[slot].pages(round)?;
            call.attachment()?.fetch_into_pages(&pages).await?;
            Ok(stamp_of(&pages))
        })
        .method(GET, async move |(slot, round): (usize, usize), call: Call| {
            let pages = slots[slot].pages(round)?;
            stamp(&pages, round);
            call.attach(pages).await
        })
        .method(LEND, move |slot, call| {
            let lease = call.remote().and_then(|peer| {
                peer.lend_shared(&slots[slot].cache, Rights::READ | Rights::WRITE)
            });
            let grant = lease.map(|lease| {
                (lease.grant(), leases.lock().expect("no handler panics").push(lease)).0
            });
            async { Ok(grant?) }
        });
    let listener = Listener::bind("127.0.0.1:0").await?;
    ready(listener.local_addr()?);
    Server::new(router).serve(listener).await;
    Ok(())
}

/// Keeps one transfer under way until `end`, and returns how many there were.
async fn repeat(
    client: &Client,
    way: &str,
    (index, slot): (usize, &Slot),
    end: Instant,
) -> Result<usize> {
    let is_bare = way.starts_with("bare");
    let bare = if is_bare {
        Some((client.remote().await?, client.call(LEND, &index).await?))
    } else {
        None
    };
    let mut round = 0;
    while round == 0 || Instant::now() < end {
        round += 1;
        let pages = slot.pages(round)?;
        match (way, &bare) {
            ("read", _) => {
                stamp(&pages, round);
                let reply = client.bulk(PUT, &(index, round)).attach(&pages).await?;
                ensure!(reply.value == round as u64, "the server has read something else");
            }
            ("write", _) => {
                client.bulk(GET, &(index, round)).reply_into(&pages).await?;
                ensure!(stamp_of(&pages) == round as u64, "something else has landed");
            }
            ("bare-read", Some((peer, grant))) => peer.read_pages(*grant, 0, &pages).await?,
            ("bare-write", Some((peer, grant))) => peer.write_pages(*grant, 0, &pages).await?,
            _ => bail!("expected read, write, bare-read or bare-write"),
        }
    }
    Ok(round)
}

/// `read` and `write` are calls whose handler does that to the caller's pages, which are lent and revoked each time. The bare ways use one lasting grant.
pub(crate) async fn measure(
    transport: Transport,
    way: &str,
    sizes: [&str; 3],
    seconds: f64,
) -> Result<()> {
    let server = Child::start(&[&["bulk-server"], &sizes[..]].concat())?;
    let [count, page_bytes, in_flight] = [sizes[0].parse()?, sizes[1].parse()?, sizes[2].parse()?];
    let slots = (0..in_flight)
        .map(|_| Slot::new(Shape { count, page_bytes }))
        .collect::<Result<Vec<_>>>()?;
    let client = Client::lazy(&server.address, Builder::new().transport(transport));
    let mut rate = 0.0;
    // The first pass only warms up.
    for seconds in [seconds / 2.0, seconds] {
        let started = Instant::now();
        let end = started + Duration::from_secs_f64(seconds);
        let counts =
            try_join_all(slots.iter().enumerate().map(|slot| repeat(&client, way, slot, end)))
                .await?;
        rate = counts.iter().sum::<usize>() as f64 / started.elapsed().as_secs_f64();
    }
    println!("{rate}");
    Ok(())
}
