//! Addresses, and lists of them, as people write them.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

const DEFAULT_PORT: u16 = 7471;
const MAX_HOSTS: usize = 256;
const MAX_FILE_BYTES: usize = 1 << 20;
/// How many bad lines are named, since the file may be no list at all.
const MAX_COMPLAINTS: usize = 10;

/// Reads `HOST` or `HOST:PORT`, and gives the second form.
pub(super) fn address(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    if let Ok(ip) = bare.parse::<IpAddr>() {
        return Ok(SocketAddr::new(ip, DEFAULT_PORT).to_string());
    }
    let (host, port) =
        text.rsplit_once(':').map_or((text, None), |(host, port)| (host, Some(port)));
    let is_name = (1..=253).contains(&host.len())
        && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    if !is_name && format!("{host}:1").parse::<SocketAddr>().is_err() {
        return Err("expected one HOST or HOST:PORT, such as node1:7471 or [fd00::1]:7471");
    }
    let port = port.map_or(Some(DEFAULT_PORT), |port| port.parse().ok().filter(|&port| port > 0));
    Ok(format!("{}:{}", host.to_ascii_lowercase(), port.ok_or("the port must be from 1 to 65535")?))
}

/// Two or more different addresses.
#[derive(Debug, Clone)]
pub(super) struct Hosts(pub(super) Vec<String>);

impl Hosts {
    pub(super) fn read(path: PathBuf) -> Result<Self, String> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| error.to_string())?;
        if bytes.len() > MAX_FILE_BYTES {
            return Err("it is longer than 1 MiB".into());
        }
        Self::parse(&bytes)
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        // This follows a byte-order mark, to UTF-16 too.
        let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n");
        let (mut hosts, mut complaints) = (Vec::<(String, usize)>::new(), Vec::new());
        for (line, number) in text.split(['\n', '\r']).zip(1..) {
            let entry = line.split('#').next().unwrap_or_default().trim();
            if entry.is_empty() {
                continue;
            }
            let host = address(entry).map_err(String::from).and_then(|host| {
                match hosts.iter().find(|known| known.0 == host) {
                    Some((_, first)) => Err(format!("it is on line {first} already")),
                    None => Ok(host),
                }
            });
            match host {
                Ok(_) if hosts.len() == MAX_HOSTS => {
                    return Err(format!("line {number}: a mesh has at most {MAX_HOSTS} hosts"));
                }
                Ok(host) => hosts.push((host, number)),
                Err(why) if complaints.len() < MAX_COMPLAINTS => {
                    let shown = String::from_iter(entry.chars().take(80));
                    complaints.push(format!("\n  line {number}, {shown:?}: {why}"));
                }
                Err(_) => break,
            }
        }
        match hosts.len() {
            _ if !complaints.is_empty() => Err(complaints.concat()),
            count @ ..2 => Err(format!("a mesh needs two hosts or more, and it lists {count}")),
            _ => Ok(Self(hosts.into_iter().map(|(host, _)| host).collect())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_reads_the_same_however_it_was_saved() {
        let text = "# rack 1\n\n Node-1 \n10.0.0.2:9\t# spare\nfd00::3\n[fd00::4]:9";
        let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let files: [Vec<u8>; 5] = [
            text.into(),
            text.replace('\n', "\r").into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            marked.into(),
        ];
        for file in files {
            let expected = ["node-1:7471", "10.0.0.2:9", "[fd00::3]:7471", "[fd00::4]:9"];
            assert_eq!(Hosts::parse(&file).unwrap().0, expected);
        }
    }

    #[test]
    fn each_bad_line_is_named() {
        let error = Hosts::parse(b"a\r\n\r\nb c\r\nd:0\r\nA:7471\r\n\x1b[2J\r\n").unwrap_err();
        for part in [
            "line 3, \"b c\": expected one HOST",
            "line 4, \"d:0\": the port",
            "line 5, \"A:7471\": it is on line 1 already",
            "line 6, \"\\u{1b}[2J\"",
        ] {
            assert!(error.contains(part), "{error}");
        }
    }

    #[test]
    fn list_must_be_neither_too_short_nor_too_long() {
        assert!(Hosts::parse(b"a # b").unwrap_err().contains("it lists 1"));
        let many = String::from_iter((0..300).map(|n| format!("host{n}\n")));
        assert!(Hosts::parse(many.as_bytes()).unwrap_err().starts_with("line 257"));
    }

    proptest::proptest! {
        #[test]
        fn fuzz_list_is_refused_in_plain_text_or_reads_back(
            text in r"(\u{feff}|\r|\n|#| |:|\[|\]|fd00::1|10\.0\.0\.[0-9]|[a-c]|[0-9]{1,5}|(?s:.)){0,16}",
        ) {
            match Hosts::parse(text.as_bytes()) {
                Ok(hosts) => assert_eq!(Hosts::parse(hosts.0.join("\n").as_bytes()).unwrap().0, hosts.0),
                Err(why) => assert!(!why.replace('\n', "").contains(char::is_control), "{why:?}"),
            }
        }
    }
}
