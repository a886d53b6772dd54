"""Runs two replicas and 16 clients, kills one replica, and prints what happened as JSON.

It must be the first process of new network and process namespaces.
"""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from support.serving import PATIENCE_S, TOKEN, act_body, client, fetch, frame, metric, server_process, wait_for

from flower_vla_ros import Observation
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.remote.protocol import TOKEN_VARIABLE

CLIENTS, DEADLINE_S = 16, 10
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}


def replicas():
    titles = {process: " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])}
    return [process for process, title in titles.items() if title.startswith("ray::ServeReplica")]


def predict(policy, index):
    observation = Observation({"primary": frame(index)}, f"task {index}")
    return policy.predict(observation, noise=np.full(policy.spec.noise_shape, index / CLIENTS)).actions


def keep_asking(url, index, log, done):
    with client(url, deadline_s=DEADLINE_S) as policy:
        while not done.wait(0.2):
            began = time.monotonic()
            try:
                outcome = {"actions": predict(policy, index).tolist()}
            except FlowerError as error:
                outcome = {"error": str(error)}
            log.append({"began": began, "seconds": time.monotonic() - began, **outcome})


def answered_since(logs, moment):
    return all(any(entry["began"] > moment and "actions" in entry for entry in log) for log in logs)


def run_clients(url):
    logs, done = [[] for _ in range(CLIENTS)], threading.Event()
    with ThreadPoolExecutor(CLIENTS) as pool:
        running = [pool.submit(keep_asking, url, index, log, done) for index, log in enumerate(logs)]
        try:
            wait_for(lambda: answered_since(logs, 0))
            # Each replica has metrics of its own, and Ray picks one.
            before, share = replicas(), metric(url, "flower_connections", AUTHORIZATION)
            before[0].kill()
            killed = time.monotonic()
            wait_for(lambda: answered_since(logs, killed))
        finally:
            done.set()
        for future in running:
            future.result()
    wait_for(lambda: set(replicas()) - set(before))
    return {"logs": logs, "replicas": len(before), "clients_of_one": share, "killed": killed}


def refusal(url):
    try:
        client(url)
    except FlowerError as error:
        return str(error)


def main(checkpoint):
    assert os.getpid() == 1
    assert not any(one.isup for one in psutil.net_if_stats().values())
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ[TOKEN_VARIABLE] = TOKEN
    with server_process(checkpoint, "--replicas", 2) as (server, url):
        facts = {"health": fetch(url, "/healthz"), "act": fetch(url, "/act", act_body(), **AUTHORIZATION)}
        facts["bound"] = sorted({one.laddr.ip for one in psutil.net_connections()})
        facts |= run_clients(url)
        del os.environ[TOKEN_VARIABLE]
        facts["without_token"] = refusal(url)
        server.terminate()
        facts["exit_status"] = server.wait(PATIENCE_S)
        wait_for(lambda: all(one.pid == 1 or one.info["status"] == "zombie" for one in psutil.process_iter(["status"])))
    # The kernel counts each attempt on another host, which finds no route here. A name lookup is a datagram.
    counters = ["IpOutNoRoutes", "Ip6OutNoRoutes", "UdpOutDatagrams", "Udp6OutDatagrams"]
    lines = subprocess.check_output(["nstat", "-asz", *counters], text=True).splitlines()[1:]
    print(json.dumps(facts | {"outward": {line.split()[0]: int(line.split()[1]) for line in lines}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
