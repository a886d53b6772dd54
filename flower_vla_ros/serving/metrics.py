"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("flower_requests", "Number of requests, by HTTP status.", ["status"], registry=registry)
        self.connections = Gauge("flower_connections", "Open websockets and /act requests.", registry=registry)
        self.waiting = Gauge("flower_queue_length", "Requests that wait for a batch.", registry=registry)
        self.batch_size = Histogram(
            "flower_batch_size", "Requests in a batch.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        self.inference = Histogram(
            "flower_inference_seconds", "Inference time of one batch.", buckets=_SECONDS, registry=registry
        )
        self.latency = Histogram(
            "flower_request_seconds",
            "Time from a request's arrival to its answer.",
            buckets=_SECONDS,
            registry=registry,
        )
