//! Key files as people, editors and version 1 write them.

use std::time::Duration;

use slipring_link::{Key, Link, Listener, Options, Result, Transport};

const OLD: &str = "b2xkIHNlY3JldCBvZiBhIHRlc3Q=";
const NEW: &str = "//5uZXcgc2VjcmV0IG9mIGEgdGVzdA==";

fn read(contents: impl AsRef<[u8]>) -> Result<Options> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    Key::from_file(&file).map(|key| Options::default().key(key))
}

/// Whether a server with this key file admits a client that holds `secret`.
fn admits(contents: impl AsRef<[u8]>, secret: impl AsRef<[u8]>) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    let keyed = |key: Result<Key>| Options::default().transport(Transport::Tcp).key(key.unwrap());
    let mut listener = Listener::bind_with("127.0.0.1:0", &keyed(Key::from_file(&file))).unwrap();
    let (address, options) = (listener.local_addr(), keyed(Key::new(secret.as_ref())));
    let client = std::thread::spawn(move || Link::connect_with(address, &options));
    let mut accepted = Vec::new();
    while !client.is_finished() {
        accepted.push(listener.accept_timeout(Duration::from_millis(1)).unwrap());
    }
    match client.join().unwrap() {
        Ok(_) => true,
        Err(slipring_link::Error::NotAdmitted(_)) => false,
        Err(error) => panic!("{error}"),
    }
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

#[test]
fn files_of_version_1_open_whole() {
    let both = format!("{OLD}\r\n\r\n {NEW}\n");
    assert!(admits(&both, OLD) && admits(&both, NEW));
    for line in
        ["a phrase with spaces", "#Xk29f-generated-password", "sixteen-or-more-bytes # and more"]
    {
        assert!(admits(format!("{line}\n"), line), "{line}");
    }
    let short_utf16 = utf16("\u{feff}ten bytes!", u16::to_le_bytes);
    for bytes in [
        &b"\xff\xfe random bytes\n#with a line break!"[..],
        b"#\x80\n0123456789abcdef",
        &short_utf16,
    ] {
        assert!(admits(bytes, bytes), "{bytes:?}");
    }
}

#[test]
fn comment_is_never_a_secret() {
    let long_comments = [
        "# the shared key of the cluster",
        "#shared-key-of-the-cluster",
        "\u{a0}# the shared key of the cluster",
        "// the shared key of the cluster",
        "//the shared key of the cluster",
        "; the shared key of the cluster",
        "################################",
    ];
    for comment in long_comments {
        let contents = format!("#\n  {comment}\n{OLD}\n{comment}\n{NEW}\n# end");
        assert!(admits(&contents, OLD) && admits(&contents, NEW), "{comment}");
        assert!(!admits(format!("{comment}\n{OLD}"), comment), "{comment}");
    }
    let revoked = format!("#{OLD}\n{NEW}");
    assert!(!admits(&revoked, OLD) && !admits(&revoked, format!("#{OLD}")));
}

#[test]
fn utf16_from_windows_is_the_same_text() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        for mark in ["\u{feff}", ""] {
            let contents = utf16(&format!("{mark}# the shared key\r\n{OLD}\r\n{NEW}\r\n"), unit);
            assert!(admits(&contents, OLD) && admits(&contents, NEW));
            assert!(read(utf16(&format!("{mark}# the shared key\r\n"), unit)).is_err());
        }
    }
}

#[test]
fn unusable_file_is_refused_with_the_cause_and_no_secret() {
    for (contents, why) in [
        ("# the shared key of the cluster\n".into(), "it has comments, but no key"),
        ("################################".into(), "it has comments, but no key"),
        (format!("#{OLD}\n#{NEW}"), "it has comments, but no key"),
        (format!("#{}=", "A".repeat(43)), "it has comments, but no key"),
        (format!("key:\n{OLD}"), "on line 1, the key's length in bytes is 4"),
        (format!("{OLD}\n\n{NEW}\n{OLD}"), "line 4 is a third key"),
        (format!("{}{OLD}", "#\n".repeat(40_000)), "longer than 64 KiB"),
    ] {
        let error = read(contents).unwrap_err().to_string();
        assert!(error.contains(why) && !error.contains(OLD), "{error}");
    }
    let latin = read(b"# Schl\xfcssel hier einf\xfcgen\r\n").unwrap_err();
    assert!(latin.to_string().contains("it has comments, but no key"), "{latin}");
}

#[test]
fn line_that_could_be_meant_otherwise_is_named() {
    assert_eq!(read(format!("# the key\n{OLD}\n{NEW}")).unwrap().key_doubt(), None);
    for (contents, doubt) in [
        (format!("{OLD} # since March"), "the # on line 1 and what follows are part of the key"),
        (format!("The key of the cluster\n{OLD}"), "line 1 reads like a title, but is a key"),
        (format!("{NEW}\n#{OLD}"), "line 2 reads like a key, but is a comment"),
    ] {
        assert_eq!(read(contents).unwrap().key_doubt().unwrap(), doubt);
    }
}
