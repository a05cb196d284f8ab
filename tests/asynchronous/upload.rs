//! Streams of requests, a connection's state, and what a client tells of its connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use slipring::rpc::{
    Call, Client, Duplex, Error, ErrorKind, Method, Requests, Router, Running, Server, Upload,
};
use slipring::{Builder, Key, Transport};
use tokio::sync::{mpsc, oneshot};

use crate::common::{bytes, drop_after, on, on_each_runtime, own_address, until};

on_each_transport!(
    requests_of_any_length_arrive_in_order_in_both_kinds_of_call,
    sender_waits_for_its_handler_and_holds_up_no_other_call,
    handler_never_takes_a_part_for_the_whole,
    sender_learns_how_the_call_has_ended,
    state_is_for_one_connection_and_goes_with_it,
);

const JOIN: Upload<Vec<u8>, Vec<u8>> = Upload::new("join");
const ECHO: Duplex<Vec<u8>, Vec<u8>> = Duplex::new("echo");
/// It hands its requests to the test, and gives the answer that it is told to.
const HAND_OVER: Upload<Vec<u8>, u32> = Upload::new("hand over");
/// It gives the number of such calls on its connection.
const COUNT: Method<(), usize> = Method::new("count");

type Handed = (Requests<Vec<u8>>, oneshot::Sender<Result<u32, Error>>);

#[derive(Default)]
struct Session(AtomicUsize);

struct Served {
    address: String,
    handed: mpsc::UnboundedReceiver<Handed>,
    /// Each call of [`COUNT`], with its state.
    counted: mpsc::UnboundedReceiver<(Call, std::sync::Weak<Session>)>,
    _server: Running,
}

async fn serve(builder: &Builder) -> (Client, Served) {
    let ((hand_over, handed), (count, counted)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let router = Router::new()
        .upload(JOIN, |requests, _| requests.try_concat())
        .duplex(ECHO, async |requests, _| Ok(requests))
        .upload(HAND_OVER, move |requests, _| {
            let (answer, answered) = oneshot::channel();
            hand_over.send((requests, answer)).unwrap();
            async { answered.await.unwrap() }
        })
        .method(COUNT, move |(), call| {
            let session = call.state::<Session>();
            count.send((call, Arc::downgrade(&session))).unwrap();
            async move { Ok(session.0.fetch_add(1, SeqCst) + 1) }
        });
    let listener = builder.bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (
        Client::lazy(&address, builder.clone()),
        Served { address, handed, counted, _server: Server::new(router).spawn(listener) },
    )
}

async fn requests_of_any_length_arrive_in_order_in_both_kinds_of_call(transport: Transport) {
    let (client, _served) = serve(&on(transport)).await;
    let lens = [0, 1, 1013, 1014, 1015, 5000, 32_768, 700_000, 3];
    let requests = lens.map(|len| bytes(len as u64, len));
    let mut upload = client.upload(JOIN).await.unwrap();
    for (index, request) in requests.iter().enumerate() {
        // Every request has been taken by its first wait, since the one before has then left.
        if drop_after(1 + index % 2, upload.send(request)).await.is_none() {
            upload.send(&Vec::new()).await.unwrap();
        }
    }
    assert!(upload.finish().await.unwrap() == requests.concat());
    assert_eq!(client.upload(JOIN).await.unwrap().finish().await.unwrap(), b"");

    let (mut sender, mut replies) = client.duplex(ECHO).await.unwrap();
    for request in &requests {
        sender.send(request).await.unwrap();
        assert!(replies.try_next().await.unwrap().as_ref() == Some(request));
    }
    sender.finish().await;
    assert!(replies.next().await.is_none());
}

async fn sender_waits_for_its_handler_and_holds_up_no_other_call(transport: Transport) {
    const COUNT_OF_REQUESTS: usize = 100;
    let (client, mut served) = serve(&on(transport)).await;
    let (mut upload, sent) =
        (client.upload(HAND_OVER).await.unwrap(), Arc::new(AtomicUsize::new(0)));
    let counter = sent.clone();
    let sending = tokio::spawn(async move {
        for seed in 0..COUNT_OF_REQUESTS {
            upload.send(&bytes(seed as u64, 16 << 10)).await.unwrap();
            counter.fetch_add(1, SeqCst);
        }
        upload.finish().await
    });
    let (mut requests, answer) = served.handed.recv().await.unwrap();
    for seed in 0..COUNT_OF_REQUESTS {
        if seed % 25 == 0 {
            client.call(COUNT, &()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        assert!(sent.load(SeqCst) <= seed + 33, "it runs more than 512 KiB ahead");
        assert!(requests.try_next().await.unwrap() == Some(bytes(seed as u64, 16 << 10)));
    }
    assert!(requests.next().await.is_none());
    answer.send(Ok(7)).unwrap();
    assert_eq!(sending.await.unwrap().unwrap(), 7);
}

async fn handler_never_takes_a_part_for_the_whole(transport: Transport) {
    let (client, mut served) = serve(&on(transport)).await;
    for way_out in ["drop", "deadline", "disconnect"] {
        let caller = match way_out {
            "deadline" => client.with_timeout(Duration::from_secs(2)),
            "disconnect" => Client::lazy(&served.address, on(transport)),
            _ => client.clone(),
        };
        let mut upload = caller.upload(HAND_OVER).await.unwrap();
        upload.send(&vec![1]).await.unwrap();
        let (mut requests, mut answer) = served.handed.recv().await.unwrap();
        assert_eq!(requests.try_next().await.unwrap(), Some(vec![1]));
        let kept = (way_out == "deadline").then_some(upload);
        drop(caller);
        assert!(requests.try_next().await.is_err());
        answer.closed().await;
        if let Some(upload) = kept {
            assert_eq!(upload.finish().await.unwrap_err().kind(), ErrorKind::TimedOut);
        }
    }
    let (sender, mut replies) = client.duplex(ECHO).await.unwrap();
    drop(sender);
    assert!(replies.try_next().await.unwrap_err().to_string().contains("cancelled"));
}

async fn sender_learns_how_the_call_has_ended(transport: Transport) {
    let (client, mut served) = serve(&on(transport).max_message_bytes(1 << 20)).await;
    for result in [Ok(7), Err(Error::new(3, "no room"))] {
        let mut upload = client.upload(HAND_OVER).await.unwrap();
        assert_eq!(upload.send(&vec![0; 1 << 20]).await.unwrap_err().kind(), ErrorKind::TooLong);
        served.handed.recv().await.unwrap().1.send(result.clone()).unwrap();
        let refusal = upload.send(&vec![0; 900_000]).await.unwrap_err();
        assert_eq!(refusal.code(), result.as_ref().err().and_then(Error::code));
        assert_eq!(upload.finish().await.ok(), result.ok());
    }
    // The next call has the number of one whose sender lives on.
    let (mut old, replies) = client.duplex(ECHO).await.unwrap();
    drop(replies);
    client.call(COUNT, &()).await.unwrap();
    let mut new = client.upload(JOIN).await.unwrap();
    assert!(old.send(&vec![1]).await.is_err());
    drop(old);
    new.send(&vec![2]).await.unwrap();
    assert_eq!(new.finish().await.unwrap(), [2]);

    let single = client.call(Method::<(), ()>::new("join"), &()).await.unwrap_err();
    assert!(single.to_string().contains("it takes a stream of requests"), "{single}");
    let streamed =
        client.upload(Upload::<(), ()>::new("count")).await.unwrap().finish().await.unwrap_err();
    assert!(streamed.to_string().contains("it takes a single request"), "{streamed}");
}

async fn state_is_for_one_connection_and_goes_with_it(transport: Transport) {
    let (first, mut served) = serve(&on(transport)).await;
    let second = Client::lazy(&served.address, on(transport));
    for (client, count) in [(&first, 1), (&first, 2), (&second, 1)] {
        assert_eq!(client.call(COUNT, &()).await.unwrap(), count);
    }
    let (call, session) = served.counted.recv().await.unwrap();
    assert_eq!(
        (first.transport().await.unwrap(), call.connection().unwrap().transport()),
        (transport, transport)
    );
    assert_eq!(first.reason().await.unwrap().is_empty(), transport == Transport::Shm);
    drop(first);
    until(|| session.strong_count() == 0).await;
    assert_eq!(second.call(COUNT, &()).await.unwrap(), 2);
}

#[test]
fn wrong_key_or_setting_is_not_unavailable() {
    on_each_runtime(async || {
        let key = |secret: &[u8; 16]| Builder::new().key(Key::new(secret).unwrap());
        let (_, served) = serve(&key(&[1; 16]).transport(Transport::Tcp)).await;
        let nobody =
            std::net::TcpListener::bind(own_address()).unwrap().local_addr().unwrap().to_string();
        for (address, builder, kind, cause) in [
            (&served.address, key(&[2; 16]), ErrorKind::Misconfigured, "the keys differ"),
            (&served.address, Builder::new(), ErrorKind::Misconfigured, "has a key"),
            (&served.address, key(&[1; 16]).rails(0), ErrorKind::Misconfigured, "rails"),
            (
                &served.address,
                key(&[1; 16]).transport(Transport::Shm),
                ErrorKind::Misconfigured,
                "no usable transport",
            ),
            (&"no port".into(), Builder::new(), ErrorKind::Misconfigured, "no port"),
            (&nobody, Builder::new(), ErrorKind::Unavailable, "refused"),
        ] {
            let error = Client::lazy(address, builder).call(COUNT, &()).await.unwrap_err();
            assert!(
                error.kind() == kind && error.to_string().contains(cause) && !error.may_have_run(),
                "{error:?}"
            );
        }
    });
}
