//! The tokio layer, as a service uses it.

#[macro_use]
mod common;

mod bulk;
mod busy;
mod messages;
mod migration;
mod policy;
mod remote;
mod rpc;
mod rpc_faulty;
mod runtime;
mod surface;
mod upload;
mod web;

/// One suite of behaviour runs against tokio's TCP types, which show what is right, and against ours.
#[path = "."]
#[expect(clippy::duplicate_mod, reason = "the same source is compiled for each kind of stream")]
mod streams {
    use tokio::net::ToSocketAddrs;

    macro_rules! ours {
        ($name:ident, $builder:expr, $(#[$attribute:meta])*) => {
            #[path = "."]
            mod $name {
                use slipring::{Listener, Stream};

                async fn bind(address: impl super::ToSocketAddrs) -> std::io::Result<Listener> {
                    $builder.bind(address).await
                }

                async fn connect(address: impl super::ToSocketAddrs) -> std::io::Result<Stream> {
                    $builder.connect(address).await
                }

                macro_rules! test {
                    ($test:ident) => {
                        #[test]
                        $(#[$attribute])*
                        fn $test() {
                            crate::common::on_each_runtime(super::$test);
                        }
                    };
                }
                mod like_tcp;
            }
        };
    }
    ours!(shm, crate::common::on(slipring::Transport::Shm),);
    ours!(tcp, crate::common::on(slipring::Transport::Tcp),);
    ours!(verbs, crate::common::on(slipring::Transport::Verbs), #[ignore = "needs an RDMA device"]);

    #[path = "."]
    mod tokio_tcp {
        use tokio::net::{TcpListener as Listener, TcpStream as Stream};

        async fn bind(address: impl super::ToSocketAddrs) -> std::io::Result<Listener> {
            Listener::bind(address).await
        }

        async fn connect(address: impl super::ToSocketAddrs) -> std::io::Result<Stream> {
            Stream::connect(address).await
        }

        macro_rules! test {
            ($test:ident) => {
                #[test]
                fn $test() {
                    crate::common::on_each_runtime(super::$test);
                }
            };
        }
        mod like_tcp;
    }
}
