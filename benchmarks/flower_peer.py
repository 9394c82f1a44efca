"""One model's AUC and recalibration over Flower's deprecated start_server mode, for comparison.

It masks nothing and stores nothing. Run it with a Python that has flwr and numpy:

    python flower_peer.py SITE.npy...      # each holds the rows x (linear predictor) and y

It prints the seconds from all clients being connected to having the result, then the AUC and slope.
"""

import os
import socket
import subprocess
import sys
import time

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_LOG_LEVEL="ERROR")

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

EDGES = np.linspace(-10, 10, 401)
ROUNDS = 6  # Newton's method needs about five, and the first also brings the histogram


class Site(NumPyClient):
    def __init__(self, path):
        self.x, self.y = np.load(path)

    def fit(self, parameters, config):
        design = np.stack([np.ones_like(self.x), self.x])
        risk = 1 / (1 + np.exp(-parameters[0] @ design))
        sums = [design @ (self.y - risk), (design * risk * (1 - risk)) @ design.T]
        if config["first"]:
            sums += [np.histogram(self.x[self.y == y], EDGES)[0] for y in (0, 1)]
        return sums, len(self.x), {}


class Recalibration(FedAvg):
    def __init__(self, sites):
        self.sites, self.beta = sites, np.array([0.0, 1.0])
        super().__init__(
            min_fit_clients=sites,
            min_available_clients=sites,
            fraction_evaluate=0,
            on_fit_config_fn=lambda number: {"first": number == 1},
        )

    def initialize_parameters(self, client_manager):
        client_manager.wait_for(self.sites, timeout=120)
        self.start = time.perf_counter()
        return ndarrays_to_parameters([self.beta])

    def aggregate_fit(self, server_round, results, failures):
        answers = [parameters_to_ndarrays(result.parameters) for _, result in results]
        gradient, information, *table = (sum(each) for each in zip(*answers, strict=True))
        if table:
            others, events = table
            self.auc = events @ (np.cumsum(others) - others / 2) / (events.sum() * others.sum())
        self.beta = self.beta + np.linalg.solve(information, gradient)
        self.seconds = time.perf_counter() - self.start
        return ndarrays_to_parameters([self.beta]), {}


def serve(paths):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    clients = [subprocess.Popen([sys.executable, __file__, "--site", address, p]) for p in paths]
    strategy = Recalibration(len(paths))
    try:
        start_server(server_address=address, config=ServerConfig(ROUNDS), strategy=strategy)
    finally:
        for client in clients:
            client.kill()
            client.wait()
    print(strategy.seconds, strategy.auc, strategy.beta[1])


if __name__ == "__main__":
    if sys.argv[1] == "--site":
        start_client(
            server_address=sys.argv[2], client=Site(sys.argv[3]).to_client(), max_retries=8
        )
    else:
        serve(sys.argv[1:])
