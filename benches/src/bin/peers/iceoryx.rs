//! iceoryx2's publish and subscribe, through its shared memory, with no message dropped.

use std::hint::{black_box, spin_loop};
use std::sync::{Barrier, mpsc};
use std::time::Instant;

use anyhow::Result;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use slipring_ring::numa::pin_to_cpu;

use crate::{Line, per_second, sum};

/// One thread's ports. It sends on the service with its own number.
struct End {
    publisher: Publisher<ipc::Service, [Line], ()>,
    subscriber: Subscriber<ipc::Service, [Line], ()>,
    lines: usize,
}

// SAFETY: a line is plain numbers in a fixed layout.
unsafe impl ZeroCopySend for Line {}

impl End {
    fn new(number: usize, size: usize, slots: usize) -> Result<Self> {
        let node = NodeBuilder::new().create::<ipc::Service>()?;
        let service = |number| {
            let name = format!("slipring-peers-{}-{number}", std::process::id());
            let builder = node.service_builder(&name.as_str().try_into()?);
            let builder = builder.publish_subscribe::<[Line]>().enable_safe_overflow(false);
            let builder = builder.max_publishers(1).max_subscribers(1).history_size(0);
            anyhow::Ok(builder.subscriber_max_buffer_size(slots).open_or_create()?)
        };
        let (ours, lines) = (service(number)?, size / size_of::<Line>());
        let publisher = ours.publisher_builder().initial_max_slice_len(lines);
        Ok(Self {
            publisher: publisher
                .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
                .create()?,
            subscriber: service(1 - number)?.subscriber_builder().create()?,
            lines,
        })
    }

    fn send(&self, number: u64) {
        let sample = self.publisher.loan_slice_uninit(self.lines).expect("a sample is free");
        sample.write_from_fn(|_| Line([number; 8])).send().expect("the subscriber is there");
    }

    fn receive(&self) {
        let sample = loop {
            match self.subscriber.receive().expect("the publisher is there") {
                Some(sample) => break sample,
                None => spin_loop(),
            }
        };
        black_box(sum(sample.payload()));
    }
}

/// Messages a second, or with `echo` round trips.
pub(crate) fn run(cpus: [usize; 2], size: usize, echo: bool, seconds: f64) -> Result<f64> {
    set_log_level(LogLevel::Error);
    // As many as the bare ring has.
    let slots = ((2 << 20) / size).clamp(8, if size > 64 { 2048 } else { 4096 });
    let (together, (orders, counts)) = (&Barrier::new(2), mpsc::channel());
    pin_to_cpu(cpus[0])?;
    let near = End::new(0, size, slots)?;
    std::thread::scope(move |scope| {
        scope.spawn(move || {
            pin_to_cpu(cpus[1]).expect("the CPU exists");
            let far = End::new(1, size, slots).expect("the services exist");
            for count in counts {
                together.wait();
                for number in 0..count {
                    far.receive();
                    echo.then(|| far.send(number));
                }
                together.wait();
            }
        });
        Ok(per_second(seconds, move |count| {
            orders.send(count).expect("the far thread runs");
            together.wait();
            let started = Instant::now();
            for number in 0..count {
                near.send(number);
                echo.then(|| near.receive());
            }
            together.wait();
            started.elapsed()
        }))
    })
}
