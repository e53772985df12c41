"""Counts the visits to each path, in /data/visits.db."""

import asyncio
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tornado.web import Application, RequestHandler

DATABASE = Path("/data/visits.db")


class Visits:
    """A commit waits for the disk, so the database has a thread of its own."""

    def __init__(self) -> None:
        DATABASE.parent.mkdir(exist_ok=True)
        self.thread = ThreadPoolExecutor(1)
        self.database = sqlite3.connect(DATABASE, check_same_thread=False)
        self.database.execute("PRAGMA journal_mode = WAL")
        self.database.execute("CREATE TABLE IF NOT EXISTS visits (path TEXT PRIMARY KEY, count INTEGER)")

    def count(self, path: str) -> int:
        with self.database:
            query = "INSERT INTO visits VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
            [(count,)] = self.database.execute(query, [path])
        return int(count)


class Page(RequestHandler):
    def initialize(self, visits: Visits) -> None:
        self.visits = visits

    async def get(self, path: str) -> None:
        count = await asyncio.wrap_future(self.visits.thread.submit(self.visits.count, path))
        self.write({"path": path, "visits": count})


async def main() -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    Application([("(/.*)", Page, {"visits": Visits()})]).listen(8080)
    print("listening on port 8080")
    await stop.wait()


asyncio.run(main())
