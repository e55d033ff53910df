"""Uses grpcio and thinwire in turn, twice. The arguments give the order in which they load."""

import sys
from concurrent.futures import ThreadPoolExecutor


def use_grpcio():
    import grpc

    reverse = grpc.unary_unary_rpc_method_handler(lambda request, _: request[::-1])
    handler = grpc.method_handlers_generic_handler("test", {"Reverse": reverse})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        while True:
            assert channel.unary_unary("/test/Reverse")(b"abc", timeout=60) == b"cba"
            yield


def use_thinwire():
    import torch

    import thinwire

    model = torch.nn.Linear(1, 1)
    optimizer = thinwire.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model)
    while True:
        expected = model.bias.detach() - 1
        model.bias.grad = torch.ones(1)
        optimizer.step()
        assert torch.equal(model.bias, expected)
        yield


users = [{"grpcio": use_grpcio, "thinwire": use_thinwire}[name]() for name in sys.argv[1:]]
for user in users * 2:
    next(user)
print("both work")
