use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SMALL: Bounds = Bounds { size: MIN_SIZE, files: 8 };
const GAP: &[u8] = b"<gap>";
const LINES: [&[u8]; 5] = [b"one\n", b"the second line\n", b"3\n", b"four, 4\n", b"and the last\n"];

fn rest(reader: &mut Reader) -> Vec<Vec<u8>> {
    let shown = |entry| if let Entry::Text { bytes, .. } = entry { bytes } else { GAP.into() };
    std::iter::from_fn(|| reader.read().unwrap()).map(shown).collect()
}

fn whole(folder: &Path) -> Vec<Vec<u8>> {
    let mut reader = Reader::open(folder.into()).unwrap();
    reader.is_complete = true;
    rest(&mut reader)
}

fn writer(folder: &Path, bounds: Bounds) -> Writer<Folder> {
    let files = Folder::open(folder.into(), bounds).unwrap();
    Writer::new(files.current().unwrap(), files)
}

fn append(folder: &Path, bytes: &[u8]) {
    writer(folder, SMALL).append(Stream::Output, bytes).unwrap();
}

fn version_1(lines: &[&[u8]]) -> Vec<u8> {
    let time = 1_790_000_000_123_456_789_u64.to_le_bytes();
    lines.iter().flat_map(|line| [&[1], &time[..], &line.len().to_le_bytes()[..4], line].concat()).collect()
}

/// Each byte of a file of [`LINES`] is changed in several ways. `check` gets the line that it belongs to, and the log.
fn damage_each_byte(version: Version, sound: &[u8], check: impl Fn(usize, Vec<Vec<u8>>)) {
    let folder = tempfile::tempdir().unwrap();
    let owners = LINES.iter().enumerate().flat_map(|(index, line)| vec![index; version.header_size() + line.len()]);
    for (at, line) in owners.enumerate() {
        for change in [1, 4, 0x20, 0xff] {
            let mut bytes = sound.to_vec();
            bytes[at] ^= change;
            fs::write(FileName { number: 1, version }.within(folder.path()), bytes).unwrap();
            check(line, whole(folder.path()));
        }
    }
}

#[test]
fn a_damaged_byte_costs_one_line_and_leaves_a_gap() {
    let folder = tempfile::tempdir().unwrap();
    append(folder.path(), &LINES.concat());
    damage_each_byte(Version::Two, &fs::read(folder.path().join("log.1.v2")).unwrap(), |line, read| {
        assert_eq!(read, [&LINES[..line], &[GAP], &LINES[line + 1..]].concat());
    });
}

#[test]
fn a_damaged_byte_of_version_1_costs_no_other_entry() {
    damage_each_byte(Version::One, &version_1(&LINES), |line, read| {
        let others = LINES.iter().enumerate().filter(|(index, _)| *index != line);
        assert!(others.into_iter().all(|(_, other)| read.contains(&other.to_vec())), "{line}: {read:?}");
        assert!(read.iter().any(|it| it == GAP || it.len() == LINES[line].len()), "{line}: {read:?}");
    });
}

#[test]
fn an_entry_that_was_cut_short_hides_none_that_come_later() {
    for cut in 1..Version::Two.header_size() + 4 {
        let folder = tempfile::tempdir().unwrap();
        let (folder, path) = (folder.path(), folder.path().join("log.1.v2"));
        append(folder, b"whole\ntorn");
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..bytes.len() - cut]).unwrap();
        let mut follower = Reader::open(folder.into()).unwrap();
        assert_eq!(rest(&mut follower), [b"whole\n"]);
        assert_eq!(whole(folder), [b"whole\n", GAP]);
        append(folder, b"later");
        assert_eq!(rest(&mut follower), [GAP, b"later"]);
    }
}

#[test]
fn a_log_inside_a_damaged_entry_is_not_read_as_entries() {
    let (folder, mut inner) = (tempfile::tempdir().unwrap(), Vec::new());
    entry::encode(&mut inner, 0, Some(Stream::Output), Moment(1), b"inner");
    append(folder.path(), &inner);
    let path = folder.path().join("log.1.v2");
    fs::write(&path, [&[0], &fs::read(&path).unwrap()[1..]].concat()).unwrap();
    assert_eq!(whole(folder.path()), [GAP]);
}

#[test]
fn a_follower_that_lags_is_told_of_the_files_that_it_missed() {
    let folder = tempfile::tempdir().unwrap();
    append(folder.path(), b"first\n");
    let mut follower = Reader::open(folder.path().into()).unwrap();
    append(folder.path(), &b"line\n".repeat(1000));
    follower.catch_up().unwrap();
    assert_eq!(rest(&mut follower).iter().filter(|it| *it == GAP).count(), 1);
}

#[test]
fn a_file_of_version_1_is_kept_until_the_bounds_are_reached() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("log.3"), version_1(&[b"old\n"])).unwrap();
    let mut writer = writer(folder.path(), Bounds { size: MIN_SIZE, files: 1 });
    writer.append(Stream::Errors, b"new\n").unwrap();
    assert_eq!(whole(folder.path()), [b"old\n", b"new\n"]);
    writer.append(Stream::Errors, &[0; 1000]).unwrap();
    assert_eq!(FileName::all_in(folder.path()), [FileName { number: 4, version: Version::Two }]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..ProptestConfig::default() })]
    #[test]
    fn a_follower_sees_all_and_the_files_keep_the_end(
        writes in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..2000), 1..20),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = writer(folder.path(), SMALL);
        let mut follower = Reader::open(folder.path().into()).unwrap();
        for bytes in &writes {
            writer.append(Stream::Output, bytes).unwrap();
            follower.catch_up().unwrap();
            prop_assert_eq!(&rest(&mut follower).concat(), bytes);
        }
        let sizes = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len());
        prop_assert!(sizes.sum::<u64>() <= SMALL.size * SMALL.files);
        let (all, kept) = (writes.concat(), whole(folder.path()).concat());
        prop_assert!(all.ends_with(&kept) && kept.len() >= all.len().min(4000));
    }

    #[test]
    fn what_is_added_after_any_bytes_is_read(junk in prop::collection::vec(prop_oneof![0..3_u8, 0xf5..=0xf7_u8], 1..400)) {
        let folder = tempfile::tempdir().unwrap();
        ["log.1", "log.1.v2"].into_iter().for_each(|name| fs::write(folder.path().join(name), &junk).unwrap());
        append(folder.path(), b"later");
        prop_assert!(whole(folder.path()).ends_with(&[GAP.into(), b"later".into()]));
    }
}
