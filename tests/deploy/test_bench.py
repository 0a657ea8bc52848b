import json

from tests.support import succeed


def test_the_benchmark_runs_and_counts_what_is_on_the_wire(bundle, recording):
    options = ("--using", bundle, recording, "--rate", 20_000, "--seconds", 3, "--json")
    figures = json.loads(succeed("cirloc", "bench", *options))
    assert 14 < figures["wire_bytes_per_record"] < 17
    assert min(figures["edge_cirs_per_cpu_s"], figures["central_positions_per_cpu_s"]) > 1000
    assert figures["central_p99_ms"] > 0 < figures["site_p99_ms"]
