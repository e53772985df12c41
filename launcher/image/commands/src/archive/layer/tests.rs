use nabla_pack::Attributes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Each path, with the number of the member that wrote it if it is a file.
type Listing = BTreeMap<String, Option<u64>>;

fn add(root: &mut Root, path: &str, kind: Kind, number: u64) -> Result<(), BadMember> {
    root.add(
        Member { path: path.into(), kind, attributes: Attributes::default(), size: 0 },
        Extent { device: None, offset: number, size: 1 },
    )
}

fn list(tree: &Tree, folder: Id, prefix: &str, listing: &mut Listing) {
    for (name, id) in tree.entries(folder).into_iter().flatten() {
        let path = format!("{prefix}{}", String::from_utf8_lossy(name));
        list(tree, *id, &format!("{path}/"), listing);
        listing.insert(path, if let Content::File(extent) = tree[*id].content { Some(extent.offset) } else { None });
    }
}

fn listing(root: &Root) -> Listing {
    let mut listing = Listing::new();
    list(&root.tree, Tree::ROOT, "", &mut listing);
    listing
}

/// The image specification, on whole paths: a layer's whiteouts first, and then the rest in order.
fn model(listing: &mut Listing, layer: &[(String, bool, u64)]) {
    let remove_below = |listing: &mut Listing, prefix: &str| listing.retain(|path, _| !path.starts_with(prefix));
    let (whiteouts, others): (Vec<_>, Vec<_>) = layer.iter().partition(|(path, ..)| path.contains(".wh."));
    for (path, ..) in whiteouts {
        match path.strip_suffix(".wh..wh..opq") {
            Some(folder) => remove_below(listing, folder),
            None => {
                listing.remove(&path.replace(".wh.", ""));
                remove_below(listing, &format!("{}/", path.replace(".wh.", "")));
            }
        }
    }
    for (path, is_file, number) in others {
        listing.extend(path.match_indices('/').map(|(end, _)| (path[..end].into(), None)));
        if *is_file {
            remove_below(listing, &format!("{path}/"));
        }
        listing.insert(path.clone(), is_file.then_some(*number));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..ProptestConfig::default() })]
    #[test]
    fn layers_add_up_as_the_specification_says(
        layers in vec(vec((r"([ab]/){0,3}([ab]|[abc]|\.wh\.[ab]|\.wh\.\.wh\.\.opq)", any::<bool>(), any::<u64>()), 0..10), 1..5),
    ) {
        let (mut root, mut expected) = (Root::default(), Listing::new());
        for layer in &layers {
            root.start_layer();
            for (path, is_file, number) in layer {
                add(&mut root, path, if *is_file { Kind::File } else { Kind::Folder }, *number).unwrap();
            }
            model(&mut expected, layer);
            prop_assert_eq!(&listing(&root), &expected);
        }
    }

    #[test]
    fn any_links_leave_a_tree_with_sound_names(
        members in vec((r"(/|a/|b/|\./|\.\./|\.wh\.a){0,4}[ab]?", r"(/|a/|b/|\.\./){0,4}[ab]", 0..5), 0..30),
    ) {
        let mut root = Root::default();
        for (path, target, kind) in members {
            let kinds = [Kind::File, Kind::Folder, Kind::Link(target.clone().into()), Kind::HardLink(target.into())];
            match kinds.into_iter().nth(usize::try_from(kind).unwrap()) {
                Some(kind) => _ = add(&mut root, &path, kind, 0),
                None => root.start_layer(),
            }
        }
        for (folder, _) in root.tree.reachable() {
            for (name, id) in root.tree.entries(folder).into_iter().flatten() {
                prop_assert!(!matches!(&name[..], b"" | b"." | b"..") && !name.contains(&b'/'));
                prop_assert!(root.tree.entries(*id).is_none() || root.tree.reachable().contains(&(*id, folder)));
            }
        }
    }
}

#[test]
fn a_file_goes_through_a_link_and_a_whiteout_does_not() {
    let mut root = Root::default();
    add(&mut root, "usr/lib/kept", Kind::File, 1).unwrap();
    add(&mut root, "lib", Kind::Link("../../usr/lib".into()), 0).unwrap();
    root.start_layer();
    add(&mut root, "lib/new", Kind::File, 2).unwrap();
    add(&mut root, "lib/.wh.kept", Kind::File, 0).unwrap();
    let found = listing(&root);
    assert_eq!((found["usr/lib/kept"], found["usr/lib/new"]), (Some(1), Some(2)));
}

#[test]
fn a_hard_link_keeps_the_file_that_a_later_layer_replaces() {
    let mut root = Root::default();
    add(&mut root, "a", Kind::File, 1).unwrap();
    add(&mut root, "b", Kind::HardLink("./a".into()), 0).unwrap();
    root.start_layer();
    add(&mut root, "a", Kind::File, 2).unwrap();
    assert_eq!(listing(&root), [("a".into(), Some(2)), ("b".into(), Some(1))].into());
}
