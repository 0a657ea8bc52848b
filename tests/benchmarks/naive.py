"""What a user would write instead: one interpreter call and one gRPC message for each CIR.

It uses cirloc's encoder and head, and has no tracking, accounting or recovery.
"""

import queue
import socket
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from cirloc_central.locating.fusion import Fuser
from cirloc_edge.encoder import Encoder
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Bursts
from cirloc_shared.datagram import Codec

RECORD = struct.Struct("<HIq")  # receiver, the burst's number, t_CIR; then the latents


def edge(bundle, port, central):
    site = bundle.manifest.site
    encoder, codec = Encoder(bundle, site.names[0]), Codec(site.radio.taps)
    source = socket.socket(type=socket.SOCK_DGRAM)
    source.bind(("127.0.0.1", port))

    def records():
        print("ready", flush=True)
        while True:
            windows = codec.parse([source.recv(65536)]).windows
            for i in range(len(windows)):
                one, _ = encoder(windows[i : i + 1])
                yield RECORD.pack(0, one.tag[0], one.t_cir[0]) + one.latents.tobytes()

    grpc.insecure_channel(f"127.0.0.1:{central}").stream_unary("/naive/Send")(records())


def central(bundle, port):
    fuser, receivers = Fuser(bundle), len(bundle.manifest.site.names)
    pending, lock, positions = {}, threading.Lock(), queue.SimpleQueue()

    def send(records, _):
        for record in records:
            receiver, burst, t_cir = RECORD.unpack_from(record)
            with lock:
                parts = pending.setdefault(burst, {})
                parts[receiver] = t_cir, np.frombuffer(record[RECORD.size :], np.int8)
                if len(parts) == receivers:
                    times, latents = zip(
                        *map(pending.pop(burst).get, range(receivers)), strict=True
                    )
                    heard = np.ones((1, receivers), bool)
                    fixes = fuser(
                        Bursts.from_dense(
                            np.uint32([0]), np.array([times]), np.array([latents]), heard
                        )
                    )
                    positions.put(fixes.position.tobytes())
        return b""

    handlers = {
        "Send": grpc.stream_unary_rpc_method_handler(send),
        "Watch": grpc.unary_stream_rpc_method_handler(lambda *_: iter(positions.get, None)),
    }
    server = grpc.server(ThreadPoolExecutor(receivers + 2))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("naive", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    print("ready", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    {"edge": edge, "central": central}[sys.argv[1]](
        Bundle.read(sys.argv[2]), *map(int, sys.argv[3:])
    )
