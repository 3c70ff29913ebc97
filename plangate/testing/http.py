"""A small HTTP/1.1 server on a thread of its own, whose responses may break off at any point."""

import asyncio
import socket
import struct
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import h11

from plangate.testing.request import Headers, Request

READ_BYTES = 1 << 20


class Connection:
    """One client. Output is gathered until `flush`, so a response that needs no pause takes one write."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._http = h11.Connection(h11.SERVER)
        self._output: list[bytes] = []

    async def serve(self, handle: "Handler") -> None:
        try:
            while isinstance(head := await self._event(), h11.Request):
                body = []
                while isinstance(part := await self._event(), h11.Data):
                    body.append(part.data)
                headers = Headers({name.decode(): value.decode("latin-1") for name, value in head.headers})
                await handle(head.target.decode().partition("?")[0], Request(b"".join(body), headers), self)
                await self.flush()
                self._http.start_next_cycle()  # raises after an unfinished response, which drops the connection
        except (ConnectionError, h11.ProtocolError):
            pass
        finally:
            self._writer.close()

    async def _event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._reader.read(READ_BYTES))
        return event

    def start(self, status: int, headers: dict[str, str]) -> None:
        self._output.append(self._http.send(h11.Response(status_code=status, headers=list(headers.items()))))

    def write(self, data: bytes) -> None:
        self._output.append(self._http.send(h11.Data(data)))

    def end(self) -> None:
        self._output.append(self._http.send(h11.EndOfMessage()))

    def respond(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.start(status, {"content-type": "application/json", "content-length": str(len(body)), **(headers or {})})
        self.write(body)
        self.end()

    async def flush(self) -> None:
        self._writer.write(b"".join(self._output))
        self._output.clear()
        await self._writer.drain()

    async def stall(self) -> None:
        await self.flush()
        await self._reader.read()

    def reset(self) -> None:
        # Closing with a linger time of zero sends RST.
        self._writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._writer.transport.abort()


Handler = Callable[[str, Request, Connection], Awaitable[None]]


@contextmanager
def listening(handle: Handler, port: int) -> Iterator[int]:
    """Serve on loopback for the length of the block, and give the port."""
    ready: Future[int] = Future()
    stop: Future[None] = Future()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.CancelledError):  # asyncio logs a cancelled client task as an error
            await Connection(reader, writer).serve(handle)

    async def serve() -> None:
        try:
            server = await asyncio.start_server(accept, "127.0.0.1", port, backlog=4096, limit=READ_BYTES)
        except Exception as error:
            ready.set_exception(error)
            return
        ready.set_result(server.sockets[0].getsockname()[1])
        await asyncio.wrap_future(stop)
        server.close()

    thread = threading.Thread(target=lambda: asyncio.run(serve()), name="scripted-server", daemon=True)
    thread.start()
    try:
        yield ready.result()
    finally:
        stop.set_result(None)
        thread.join()
