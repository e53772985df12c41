"""Serves its argument, and no database, so that what is measured is python and the network."""

import asyncio
import sys

from tornado.web import Application, RequestHandler


class Page(RequestHandler):
    def get(self) -> None:
        self.write(sys.argv[1])


async def main() -> None:
    Application([("/", Page)]).listen(8080)
    await asyncio.Event().wait()


asyncio.run(main())
