//! Uses the Rust SDK. The argument picks one behaviour.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

use alloc::vec;
use alloc::vec::Vec;
use core::future::poll_fn;
use core::hint::black_box;
use core::task::Poll;
use core::time::Duration;

use solo5::task::{block_on, sleep, spawn};
use solo5::{Block, Error, Net, Result, Start, println, time};

const PAGE: usize = 4096;

solo5::entry!(main);

fn main(start: Start) -> Result<u8> {
    let (disk, net) = (Block::acquire("storage")?, Net::acquire("service")?);
    match start.command_line {
        "status" => return Ok(7),
        "no-device" => _ = Block::acquire("service")?,
        "panic" => panic!("on purpose"),
        "exhaust" => drop(black_box(vec![1_u8; start.heap_size + 1])),
        "reuse" => (0..20).for_each(|_| drop(black_box(Vec::<u8>::with_capacity(start.heap_size / 2)))),
        "timers" => block_on(timers()),
        "tasks" => block_on(tasks(disk)),
        "overflow" => block_on(overflow(disk)),
        "bad-requests" => block_on(bad_requests(disk)),
        "dropped" => block_on(dropped(disk)),
        "echo" => block_on(echo(net))?,
        text => println!("{text:>600}|{text}"),
    }
    Ok(0)
}

fn offset(page: u8) -> u64 {
    u64::from(page) * PAGE as u64
}

async fn timers() {
    let began = time::monotonic();
    let sleepers = [60, 20, 40].map(|milliseconds| {
        spawn(async move {
            sleep(Duration::from_millis(milliseconds)).await;
            assert!(time::monotonic() - began >= Duration::from_millis(milliseconds));
            milliseconds
        })
    });
    for sleeper in sleepers {
        println!("{}", sleeper.await);
    }
}

/// Each does one thing at a time.
async fn tasks(disk: Block) {
    let task = |page| async move {
        let (result, mut buffer) = disk.write(offset(page), vec![page + 1; PAGE]).await;
        result.and(disk.flush().await).unwrap();
        buffer.fill(0);
        let address = buffer.as_ptr();
        let (result, buffer) = disk.read(offset(page), buffer).await;
        assert!(result.is_ok() && buffer.as_ptr() == address && buffer == [page + 1; PAGE]);
    };
    for task in (0..100).map(|page| spawn(task(page))).collect::<Vec<_>>() {
        task.await;
    }
}

/// More requests than the queue holds, then more bytes.
async fn overflow(disk: Block) {
    for write in (0..=255).map(|page| disk.write(offset(page), vec![page; PAGE])).collect::<Vec<_>>() {
        write.await.0.unwrap();
    }
    for read in (0..8).map(|_| disk.read(0, vec![0; 1 << 20])).collect::<Vec<_>>() {
        let (result, bytes) = read.await;
        assert!(result.is_ok() && bytes.chunks(PAGE).zip(0..=255).all(|(bytes, page)| bytes == [page; PAGE]));
    }
}

async fn bad_requests(disk: Block) {
    let (before, bad, after) = (disk.discard(0, 4096), disk.read(1, vec![9; PAGE]), disk.read(0, vec![9; PAGE]));
    assert_eq!(bad.await, (Err(Error::Invalid), vec![9; PAGE]));
    assert_eq!((before.await, after.await), (Ok(()), (Ok(()), vec![0; PAGE])));
    assert_eq!(disk.write(0, Vec::new()).await.0, Err(Error::Invalid));
    assert_eq!(disk.discard(disk.capacity(), 4096).await, Err(Error::Invalid));
    assert_eq!(disk.read_blocking(0, &mut [0; 3]), Err(Error::Invalid));
}

/// The buffer of a dropped read is neither handed out again while the device may fill it, nor leaked.
async fn dropped(disk: Block) {
    for _ in 0..100 {
        drop(disk.read(0, vec![0; 1 << 20]));
        let neighbour = black_box(vec![1_u8; 1 << 20]);
        disk.read(0, vec![0; 1 << 20]).await.0.unwrap();
        assert!(!black_box(neighbour).contains(&0));
    }
}

/// Beside a task that never rests.
async fn echo(net: Net) -> Result<()> {
    spawn(poll_fn(|context| {
        context.waker().wake_by_ref();
        Poll::<()>::Pending
    }));
    spawn(async { println!("waiting") });
    let mut frame = vec![0; net.max_frame()];
    let length = net.receive(&mut frame).await?;
    net.send(&frame[..length])
}
