//! The main loop. Each turn runs what all clients have sent, commits once, and only then replies.

use alloc::vec::Vec;
use core::convert::Infallible;

use solo5_tcp::{Connection, Server};

use crate::log::Disk;
use crate::session::Session;
use crate::store::Store;

struct Client {
    connection: Connection,
    session: Session,
}

/// Clients' buffers may take about `buffer_memory` bytes in all.
pub fn serve(mut network: Server, mut store: Store<impl Disk>, buffer_memory: usize) -> solo5::Result<Infallible> {
    let mut clients: Vec<Client> = Vec::new();
    loop {
        network.receive()?;
        while let Some(connection) = network.accept() {
            clients.push(Client { connection, session: Session::default() });
        }
        for Client { connection, session } in &mut clients {
            while network.read(connection, |bytes| session.feed(bytes)) > 0 {}
        }

        let served = run_sessions(&mut clients, &mut store, buffer_memory);
        if store.commit().is_err() {
            // The replies, even to reads, may rest on writes that are now undone.
            store.refusing_writes(|store| clients[..served].iter_mut().for_each(|client| client.session.run(store)));
        }
        for Client { connection, session } in &mut clients[..served] {
            session.settle(|bytes| network.write(connection, bytes));
        }
        // Those who were left out go first next time.
        clients.rotate_left(served);

        dismiss(&mut clients, &mut network, buffer_memory);
        network.transmit();
        // A session that stopped taking bytes may take more, now that it has run.
        let has_unread = |client: &Client| client.session.is_hungry() && network.has_unread(&client.connection);
        if !clients.iter().any(|client| client.session.has_work() || has_unread(client)) {
            solo5::time::wait(network.deadline());
        }
    }
}

/// Runs sessions until the batch or the buffers are full, and returns how many.
fn run_sessions(clients: &mut [Client], store: &mut Store<impl Disk>, buffer_memory: usize) -> usize {
    let mut used = memory(clients);
    for (index, Client { session, .. }) in clients.iter_mut().enumerate() {
        used -= session.memory();
        session.run(store);
        used += session.memory();
        if store.is_batch_full() || used > buffer_memory {
            return index + 1;
        }
    }
    clients.len()
}

/// Closes connections that are done, and resets the greediest while the buffers are over their limit.
fn dismiss(clients: &mut Vec<Client>, network: &mut Server, buffer_memory: usize) {
    let is_done = |Client { connection, session }: &mut Client| {
        !network.may_write(connection) || session.is_finished(network.may_read(connection))
    };
    for client in clients.extract_if(.., is_done).collect::<Vec<_>>() {
        network.close(client.connection);
    }
    while memory(clients) > buffer_memory
        && let Some(greediest) = (0..clients.len()).max_by_key(|&index| clients[index].session.memory())
    {
        network.abort(clients.remove(greediest).connection);
    }
}

fn memory(clients: &[Client]) -> usize {
    clients.iter().map(|client| client.session.memory()).sum()
}
