//! Whatever a file holds, the parser refuses it or keeps the promises that the loader relies on.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use solo5_image::{Device, DeviceKind, Elf, Layout, MAX_SEGMENTS, Notes, PAGE, is_device_name};

const BASE: u64 = 0x10_0000;
const ABI_NOTE: usize = 0x160;
const MANIFEST_NOTE: usize = 0x188;
/// The headers and the notes end here.
const PARSED: usize = MANIFEST_NOTE + 32 + 3 * 104;
const SIZE: usize = 0x2010;

/// An spt image with code, data and two devices. Its numbers are the formats' own, and none comes from the parser.
fn image() -> Vec<u8> {
    let mut file = vec![0; SIZE];
    let mut put = |at: usize, bytes: &[u8]| file[at..at + bytes.len()].copy_from_slice(bytes);
    put(0, b"\x7fELF\x02\x01\x01");
    put(16, &[2, 0, 62, 0, 1, 0, 0, 0]);
    put(24, &[BASE + PAGE, 64].map(u64::to_le_bytes).concat());
    put(52, &[64, 0, 56, 0, 5, 0]);
    // The type, the flags, the offset, and the sizes in the file and in memory.
    let headers = [
        (1, 4, 0, PAGE, PAGE),
        (1, 5, PAGE, 100, 100),
        (1, 6, 2 * PAGE, 16, 3 * PAGE),
        (4, 4, ABI_NOTE as u64, 36, 36),
        (4, 4, MANIFEST_NOTE as u64, 344, 344),
    ];
    for (at, (kind, flags, offset, in_file, in_memory)) in (64..).step_by(56).zip(headers) {
        put(at, &[kind | flags << 32, offset, BASE + offset, 0, in_file, in_memory].map(u64::to_le_bytes).concat());
    }
    put(ABI_NOTE, b"\x06\0\0\0\x10\0\0\0ABI1Solo5\0\0\0\x02\0\0\0\x02");
    put(MANIFEST_NOTE, b"\x06\0\0\0\x44\x01\0\0MFT1Solo5\0\0\0\0\0\0\0\x01\0\0\0\x03");
    for (at, (name, kind)) in (MANIFEST_NOTE + 32..).step_by(104).zip([("", 1u32 << 30), ("disk", 1), ("net0", 2)]) {
        put(at, name.as_bytes());
        put(at + 68, &kind.to_le_bytes());
    }
    file
}

fn read_layout(file: &Vec<u8>) -> Result<Layout, solo5_image::Error> {
    Layout::of(&Elf::read(file)?)
}

fn check_layout(layout: &Layout, file_size: u64) {
    assert!((1..=MAX_SEGMENTS).contains(&layout.segments.len()));
    assert!(layout.segments.is_sorted_by(|one, next| one.pages().end <= next.pages().start));
    assert!(layout.pages().end <= 1 << 40 && (layout.position_independent || layout.pages().start >= BASE));
    let mut code = layout.segments.iter().filter(|it| it.executable);
    assert!(code.clone().all(|it| !it.writable && it.file_size == it.memory_size));
    assert!(code.any(|it| it.address <= layout.entry && layout.entry - it.address < it.file_size));
    for segment in layout.segments.iter().filter(|it| it.file_size != 0) {
        assert!(segment.file_size <= segment.memory_size && segment.offset + segment.file_size <= file_size);
        assert_eq!(segment.offset % PAGE, segment.address % PAGE);
    }
}

fn check_notes(notes: &Notes) {
    assert!(notes.devices.len() <= 63);
    for Device { name, kind } in &notes.devices {
        assert!(if matches!(kind, DeviceKind::Reserved(_)) { name.is_empty() } else { is_device_name(name) });
    }
}

/// Where to write, and what: the low bytes of a number that is small, near a limit, or anything.
fn damage() -> impl Strategy<Value = (usize, Vec<u8>)> {
    let limits = vec![0, 64, PAGE, SIZE as u64, BASE, BASE + PAGE, 1 << 30, 1 << 32, 1 << 40, 1 << 63];
    let near_a_limit = (prop::sample::select(limits), -8..8i64).prop_map(|(it, by)| it.wrapping_add_signed(by));
    (0..PARSED, prop::sample::select(vec![1, 2, 4, 8]), prop_oneof![3 => near_a_limit, 1 => any::<u64>()])
        .prop_map(|(at, width, value)| (at / width * width, value.to_le_bytes()[..width].to_vec()))
}

#[test]
fn an_undamaged_image_is_read() {
    let (layout, notes) = (read_layout(&image()).unwrap(), Notes::read(&image()).unwrap());
    assert_eq!((layout.entry, layout.pages()), (BASE + PAGE, BASE..BASE + 5 * PAGE));
    assert_eq!((notes.target, notes.abi_version), (2, 2));
    let devices: Vec<_> = notes.devices.iter().map(|it| (it.name.as_str(), it.kind)).collect();
    assert_eq!(devices, [("disk", DeviceKind::Block), ("net0", DeviceKind::Net)]);
}

#[test]
fn an_image_cut_anywhere_is_refused() {
    for size in 0..SIZE {
        let file = image()[..size].to_vec();
        assert!(read_layout(&file).is_err(), "{size}");
        assert_eq!(Notes::read(&file).is_ok(), size >= PARSED, "{size}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_image_is_refused_or_sound(damages in prop::collection::vec(damage(), 1..6)) {
        let mut file = image();
        for (at, bytes) in damages {
            file[at..at + bytes.len()].copy_from_slice(&bytes);
        }
        let results = [read_layout(&file).map(|it| check_layout(&it, SIZE as u64)), Notes::read(&file).map(|it| check_notes(&it))];
        for error in results.into_iter().filter_map(Result::err) {
            // Nothing is asked of the file that it doesn't hold, and none of its bytes reaches the terminal.
            prop_assert!(!matches!(error, solo5_image::Error::Read(_)) && !error.to_string().contains(char::is_control));
        }
    }
}
