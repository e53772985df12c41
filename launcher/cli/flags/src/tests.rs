use std::collections::BTreeSet;
use std::ffi::OsString;

use nabla_image::{Config, Name};
use nabla_spec::{BlockSource, Bytes, GuestSpec, Linux, MountFlags, MountSource, Program, Source};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn shell() -> Shell {
    let variable = |name: &_| (name == "SET").then(|| "there".into());
    Shell { folder: Some("/srv".into()), variable, storage_server: None }
}

fn options(line: &str) -> Result<Options, Error> {
    let words: Vec<OsString> = line.split(' ').map(Into::into).collect();
    match parse(&words, Dialect::Run, &shell())? {
        Request::Guest(options) => Ok(*options),
        Request::Help | Request::Version => Err(Error::NoGuest),
    }
}

/// `image` is an image, and any other word a file.
fn spec(line: &str) -> Result<GuestSpec, Error> {
    let config = Config { command: vec!["sh".into()], environment: vec!["OLD=1".into()], ..Config::default() };
    let (name, options) = (Name::parse("image".as_ref()).unwrap(), options(line)?);
    let image = (options.guest == "image").then_some((&name, &config));
    options.resolve(image, &shell())
}

fn linux(line: &str) -> Linux {
    spec(line).unwrap().linux().unwrap().clone()
}

#[test]
fn each_flag_is_in_the_manuals_reference() {
    let reference = include_str!("../../../../docs/reference.md");
    let is_named = |flag: &Flag| {
        let mut after = reference.split(&format!("--{}", flag.long)).skip(1).map(String::from).collect::<Vec<_>>();
        after.retain(|rest| !rest.starts_with(|it: char| it.is_ascii_alphanumeric() || it == '-'));
        !after.is_empty()
    };
    let listed = FLAGS.iter().filter(|flag| !flag.help.is_empty());
    assert_eq!(listed.filter(|flag| !is_named(flag)).map(|flag| flag.long).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn no_two_flags_share_a_name() {
    let (mut longs, mut shorts) = (BTreeSet::new(), BTreeSet::new());
    assert!(FLAGS.iter().all(|flag| longs.insert(flag.long) && flag.short.is_none_or(|letter| shorts.insert(letter))));
}

#[test]
fn a_value_is_read_in_each_of_dockers_forms() {
    for flags in ["-e A:b=c", "-eA:b=c", "-e=A:b=c", "--env A:b=c", "--env=A:b=c", "-ie A:b=c", "-ieA:b=c"] {
        let options = options(&format!("{flags} image")).unwrap();
        assert_eq!((options.variables, options.guest), (vec![b"A:b=c".into()], "image".into()), "{flags}");
    }
}

#[test]
fn only_flags_are_unbundled() {
    let first = options("-dit image -it").unwrap();
    assert!(first.instance.detach && first.instance.interactive && first.instance.terminal);
    assert_eq!(first.arguments, ["-it"]);
    let second = options("-ie -it=1 -dl a=b -- -it").unwrap();
    assert_eq!(
        (second.variables, second.instance.terminal, second.guest),
        (vec![b"-it=1".into()], false, "-it".into())
    );
    let third = linux("-dw/it -t=false -ih name image");
    assert_eq!((third.process.working_folder, third.process.terminal), (Bytes::new("/it"), false));
    assert_eq!(third.host_name, "name");
}

#[test]
fn a_plain_run_is_no_instance() {
    for (line, is_instance) in [
        ("--rm -i image -d", false),
        ("-e -d -t=false image", false),
        ("-d image", true),
        ("--name n image", true),
        ("-p 80 image", true),
    ] {
        assert_eq!(options(line).unwrap().asks_for_instance(), is_instance, "{line}");
    }
}

#[test]
fn every_path_becomes_absolute() {
    let spec = spec("--block:a=disk --dumpcore=../cores --socket=./socket file").unwrap();
    let Program::Unikernel(unikernel) = &spec.program else { panic!() };
    let (Source::File(file), BlockSource::File(disk)) = (&unikernel.source, &unikernel.blocks[0].source) else {
        panic!()
    };
    let paths = [file, disk, spec.dump_folder.as_ref().unwrap(), spec.storage_server.as_ref().unwrap()];
    let wanted = ["/srv/file", "/srv/disk", "/srv/../cores", "/srv/socket"];
    assert_eq!(paths.map(|path| path.shortest().to_str().unwrap()), wanted);
}

#[test]
fn every_variable_gets_its_value() {
    let environment = linux("-e SET -e OLD -e A=b image").process.environment;
    assert_eq!(environment[1..], ["HOSTNAME=nabla", "SET=there", "A=b"].map(Bytes::new));
}

#[test]
fn a_spec_comes_back_from_json() {
    let flags = "-v ./a:/a:ro -v b:/b --tmpfs /c:size=1m --ulimit nofile=9 -p 7-9:80 --ip 10.1.0.2/24 --add-host a:::1";
    for line in [
        &format!("{flags} --cpus 1.5 --cpuset-cpus 0-3 image"),
        "--net:a=@3 --net-mac:a=2:0:0:0:0:1 --block:b=volume:v file a b",
    ] {
        let spec = spec(line).unwrap();
        assert_eq!(serde_json::from_str::<GuestSpec>(&serde_json::to_string(&spec).unwrap()).unwrap(), spec);
    }
}

#[test]
fn a_mount_has_a_volume_a_path_and_options() {
    let mount = linux("-v db.1://var/./lib/:ro,nodev,noexec,dev,size=2G image").mounts.remove(0);
    assert_eq!(mount.source, MountSource::Volume { name: "db.1".to_owned().try_into().unwrap(), size: Some(2 << 30) });
    let flags = MountFlags { noexec: true, ..MountFlags::default() };
    assert_eq!((mount.target, mount.read_only, mount.flags), (Bytes::new("/var/lib"), true, flags));
    for text in "db db: db:x db:/ db:/a/.. :/a x/y:/a /x:/a:size=1G /x:a a\tb:/a db:/a:z db:/a:size=1M".split(' ') {
        assert!(matches!(options(&format!("-v {text} image")), Err(Error::Flag { .. })), "{text}");
    }
}

#[test]
fn a_mount_in_full_is_the_short_one() {
    for (full, short) in [
        ("source=v,target=/a,ro,volume-nocopy,volume-opt=size=1G", "-v v:/a:ro,nocopy,size=1G"),
        ("type=volume,dst=/a,readonly=false", "-v /a"),
        ("TYPE=bind,src=b,destination=/a,bind-propagation=rprivate", "-v ./b:/a"),
        ("type=tmpfs,dst=/a,tmpfs-size=1m,tmpfs-mode=1770", "--tmpfs /a:size=1m,mode=1770"),
    ] {
        assert_eq!(linux(&format!("--mount {full} image")), linux(&format!("{short} image")));
    }
}

#[test]
fn what_a_guest_cant_honour_is_refused() {
    let mounts = "src=v type=bind,dst=/a type=npipe,dst=/a type=tmpfs,src=v,dst=/a dst=/a,tmpfs-size=1 dst=/a,ro=maybe \
                  dst=/a,volume-driver=nfs type=bind,src=/a,dst=/a,bind-propagation=shared";
    let others = ["--platform linux/arm64", "--platform windows/amd64", "--expose 1:2", "--net host", "--shm-size x"];
    for flag in mounts.split(' ').map(|it| format!("--mount {it}")).chain(others.map(String::from)) {
        assert!(matches!(options(&format!("{flag} image")), Err(Error::Flag { .. })), "{flag}");
    }
}

#[test]
fn exposed_ports_are_published_only_with_all() {
    let network = |flags| spec(&format!("{flags} image")).unwrap().network;
    assert_eq!(network("-P --expose 80 --expose 80-81 --expose 53/udp"), network("-p 80-81 -p 53/udp"));
    assert_eq!(network("--expose 80"), network("--rm"));
}

#[test]
fn an_address_has_six_hexadecimal_bytes() {
    assert_eq!(values::mac("02:aB:0:ff:10:01"), Some([2, 0xab, 0, 0xff, 0x10, 1]));
    for text in ["", "02:00:00:00:00", "02:00:00:00:00:00:00", "02:00:00:00:00:+1", "002:00:00:00:00:01"] {
        assert_eq!(values::mac(text), None, "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
    #[test]
    fn any_words_give_a_spec_or_one_plain_line(
        flags in prop::collection::vec((0..FLAGS.len(), "(:a)?(=[-a/:=@.0-9\n\u{1b}é]{0,6})?"), 0..4),
        guest in "image|file",
    ) {
        let flags: String = flags.iter().map(|(index, rest)| format!("--{}{rest} ", FLAGS[*index].long)).collect();
        if let Err(error) = spec(&(flags + &guest)) {
            prop_assert!(!error.to_string().contains(char::is_control));
        }
    }
}
