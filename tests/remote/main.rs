//! Remote memory in the channel layer. Each test runs on simulated adapters and on every real transport.

mod budget;
mod failover;
mod field;
mod mirrors;
mod model;
mod pages;
mod policy;
mod posting;
mod rails;
mod rig;

/// Makes four tests of each function that takes a [`rig::Bed`].
#[macro_export]
macro_rules! on_each_bed {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use slipring_channel::Transport;
            use $crate::rig::Bed;

            #[test]
            fn sim() {
                Bed::simulated(0..4).for_each(super::$test);
            }

            #[test]
            fn shm() {
                super::$test(Bed::Real(Transport::Shm));
            }

            #[test]
            fn tcp() {
                super::$test(Bed::Real(Transport::Tcp));
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn verbs() {
                super::$test(Bed::Real(Transport::Verbs));
            }
        }
    )*};
}
