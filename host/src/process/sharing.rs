//! Tells a guest's processes from their further cores, which to the host are processes too, with the same memory.

use std::cmp::Ordering;

/// An order of address spaces. None unless we may look into both, as we may wherever a guest has several cores.
fn compare_memory(one: i32, other: i32) -> Option<Ordering> {
    const KCMP_VM: i32 = 1;
    // SAFETY: it touches no memory.
    match unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0_usize, 0_usize) } {
        0 => Some(Ordering::Equal),
        1 => Some(Ordering::Less),
        2 => Some(Ordering::Greater),
        _ => None,
    }
}

/// Leaves out each process that has the same memory as an earlier one.
pub fn keep_one_for_each_memory<T>(processes: &mut Vec<T>, pid_of: impl Fn(&T) -> i32) {
    let mut seen = Vec::new();
    processes.retain(|process| {
        let pid = pid_of(process);
        if compare_memory(pid, pid).is_none() {
            return true;
        }
        let place = seen.binary_search_by(|earlier| compare_memory(*earlier, pid).unwrap_or(Ordering::Less));
        place.map_err(|place| seen.insert(place, pid)).is_err()
    });
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_thread_is_left_out_and_another_process_is_not() {
        let mut child = Command::new("sleep").arg("100").spawn().unwrap();
        let (own, other) = (std::process::id().cast_signed(), child.id().cast_signed());
        let kept = std::thread::spawn(move || {
            let mut all = vec![own, other, rustix::thread::gettid().as_raw_pid(), i32::MAX];
            keep_one_for_each_memory(&mut all, |pid| *pid);
            all
        });
        let kept = kept.join().unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(kept, [own, other, i32::MAX]);
    }
}
