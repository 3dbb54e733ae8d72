"""report(): one row for each call site."""

import base64
import gc
import json
import pickle
import random
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import leaf, rows
from torch import nn

from safecheckpoint import CheckpointWarning, Report, _report, apply, budget, checkpoint, report
from safecheckpoint._base.errors import Site


def test_the_table():
    norm = nn.Sequential(nn.BatchNorm1d(16), nn.Tanh())
    with report() as table, pytest.warns(CheckpointWarning):
        for _ in range(3):
            h = checkpoint(lambda t: (t * random.random()).sin().cos(), leaf(16, 16))
            h = checkpoint(norm, h)
            h = checkpoint(lambda t: t.mul_(2).exp(), h * 1)
            with budget("1MB"):
                h = checkpoint(torch.exp, h)
            h.sum().backward()
    drawn, normed, changed, fitted = rows(table)
    assert drawn["call site"].startswith("test_the_table.<locals>.<lambda> at test_report.py:")
    assert [row["calls"] for row in rows(table)] == ["3"] * 4
    assert [row["recomputed"] for row in rows(table)] == ["3", "3", "0", "0"]
    assert (drawn["released/call"], drawn["kept/call"], drawn["rewound"]) == (
        "2.0 KiB",
        "0 B",
        "random",
    )
    assert "BatchNorm1d.running_mean" in normed["rewound"]
    assert changed["kept/call"] == "1.0 KiB" and "input in place" in changed["kept because"]
    assert (fitted["kept/call"], fitted["kept because"]) == ("1.0 KiB", "within the budget")


def test_what_a_budget_releases_later_counts_as_released():
    with report() as table, budget(1024):
        h = leaf(16, 16)
        for _ in range(4):
            h = checkpoint(torch.tanh, h)
    assert (rows(table)[0]["released/call"], rows(table)[0]["kept/call"]) == ("768 B", "256 B")


def test_it_does_not_grow_with_the_steps():
    net = nn.BatchNorm1d(8)

    def size_after(steps):
        for _ in range(steps):
            checkpoint(net, leaf()).sum().backward()
        gc.collect()
        usage = [len(each) for each in vars(table._usage).values() if hasattr(each, "__len__")]
        return len(pickle.dumps(table._rows)) + sum(usage)

    with report() as table:
        assert abs(size_after(5) - size_after(200)) < 8


def test_reports_nest_and_end():
    with report() as outer:
        checkpoint(torch.exp, leaf())
        with report() as inner:
            checkpoint(torch.sin, leaf())
    checkpoint(torch.cos, leaf())
    assert (len(rows(outer)), len(rows(inner))) == (2, 1)


def test_names_stay_text():
    def block(t):
        return t.sin()

    block.__qualname__ = "{0}%s\x1b[2J\nnext"
    with report() as table:
        checkpoint(block, leaf())
    assert rows(table)[0]["call site"].startswith(r"{0}%s\x1b[2J\nnext at")


def test_the_rows_are_plain_data():
    with report() as seen:
        for _ in range(2):
            checkpoint(torch.exp, leaf(16, 16)).sum().backward()
    data = json.loads(json.dumps(seen.to_dict()))
    assert isinstance(seen, Report) and data == {
        "version": 1,
        "rows": seen.rows,
        "peak_bytes": None,
        "memory": seen.to_dict()["memory"],
    }
    (row,) = data["rows"]
    assert (row["file"], row["engine"], row["reason"]) == (__file__, "safecheckpoint", None)
    assert (row["calls"], row["recomputed"], row["released_bytes"]) == (2, 2, 2048)


def test_the_optional_columns_and_the_peak():
    with report() as seen:
        row = _report.row_for(Site("model.py", 1, "Block"))
        row.count_thinned(2048)
        row.count_selective(1024)
        assert (rows(seen)[0]["thinned/call"], rows(seen)[0]["selective/call"]) == (
            "2.0 KiB",
            "1.0 KiB",
        )
        row.count_thinned(-2048)
        assert "thinned/call" not in rows(seen)[0]
        _report.note_peak(4096)
        _report.note_peak(1024)
    assert str(seen).endswith("\npeak memory: 4.0 KiB") and seen.to_dict()["peak_bytes"] == 4096


def test_an_empty_report_gives_the_likely_reasons():
    with report() as seen, torch.no_grad():
        checkpoint(torch.exp, leaf())
    assert seen.rows == []
    assert all(why in str(seen) for why in ("is off", "eval mode", "checkpoint of its own"))


def test_calls_on_worker_threads_count():
    """They used to be missed, so that the report said that nothing had happened."""
    with ThreadPoolExecutor(2) as pool, report() as seen:
        list(pool.map(lambda x: checkpoint(torch.exp, x).sum().backward(), [leaf(), leaf()]))
    assert [(row["calls"], row["recomputed"]) for row in seen.rows] == [(2, 2)]


def test_threads_with_reports_of_their_own_stay_apart():
    both_inside = threading.Barrier(2, timeout=60)

    def measure(calls):
        with report() as seen:
            both_inside.wait()
            for _ in range(calls):
                checkpoint(torch.exp, leaf())
            both_inside.wait()
        return seen.rows[0]["calls"]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(measure, [1, 2])) == [1, 2]


# One step of a checkpointed BatchNorm1d, in a report that release 0.1.0 pickled.
OLD_PICKLE = """
gASVOAEAAAAAAACMFnNhZmVjaGVja3BvaW50Ll9yZXBvcnSUjAZSZXBvcnSUk5QpgZR9lIwFX3Jvd3OUfZSMFnNhZmVjaGVj
a3BvaW50Ll9lcnJvcnOUjARTaXRllJOUjAg8c3RyaW5nPpRLBIwLQmF0Y2hOb3JtMWSUh5SBlGgAjAdfVG90YWxzlJOUKYGU
fZQojAVjYWxsc5RLAYwKcmVjb21wdXRlc5RLAYwIcmVsZWFzZWSUSxCMB3NlY29uZHOURz9gA3mYYAAAjARrZXB0lH2UjAdy
ZXdvdW5klH2UKIwYQmF0Y2hOb3JtMWQucnVubmluZ19tZWFulE6MF0JhdGNoTm9ybTFkLnJ1bm5pbmdfdmFylE6MH0JhdGNo
Tm9ybTFkLm51bV9iYXRjaGVzX3RyYWNrZWSUTnV1YnNzYi4=
"""


def test_a_report_pickled_by_the_first_release():
    seen = pickle.loads(base64.b64decode(OLD_PICKLE))
    (row,) = seen.to_dict()["rows"]
    assert (row["name"], row["calls"], row["recomputed"]) == ("BatchNorm1d", 1, 1)
    assert "BatchNorm1d.running_mean" in rows(seen)[0]["rewound"]
    with seen:
        checkpoint(torch.exp, leaf())
    assert len(rows(seen)) == 2


def language_model():
    blocks = [nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 32)) for _ in range(4)]
    return nn.Sequential(nn.Embedding(7000, 32), *blocks, nn.Linear(32, 7000))


def memory_parts(model, optimizer=None):
    gc.collect()  # The weights of earlier tests would count too.
    with report() as seen:
        for tokens in torch.randint(7000, (2, 640)):
            nn.functional.cross_entropy(model(tokens), tokens).backward()
            if optimizer:
                optimizer.step()
    return seen, seen.to_dict()["memory"]["parts"]


def test_what_the_peak_is_made_of():
    model, inputs, region = language_model(), 640 * 32 * 4, 640 * 512 * 4
    model[0].requires_grad_(False)
    handle = apply(model)
    _, before = memory_parts(model)
    seen, parts = memory_parts(model, torch.optim.SGD(model.parameters(), momentum=0.9))
    weights = sum(each.nbytes for each in model.parameters())
    trained = weights - model[0].weight.nbytes
    assert parts["optimizer_state"] - before["optimizer_state"] == trained
    assert parts["weights"] >= weights and parts["gradients"] >= trained
    assert (parts["region_inputs"], parts["largest_region"]) == (4 * inputs, region)
    assert (parts["kept_activations"], parts["logits"]) == (0, 640 * 7000 * 12)
    assert re.search(r"\n  the largest region +1\.2 MiB\n  the logits +51\.3 MiB\n", str(seen))
    assert pickle.loads(pickle.dumps(seen)).to_dict() == seen.to_dict()
    with budget("1GiB"):
        assert memory_parts(model)[1]["kept_activations"] == 3 * region
    handle.remove()
    apply(model, head=True)
    assert memory_parts(model)[1]["logits"] == 64 * 7000 * 12  # one tile


def test_counting_the_weights_keeps_nothing_alive(no_gc):
    """The list of all objects used to end up in a cycle."""
    with report() as seen:
        checkpoint(torch.exp, x := leaf()).sum().backward()
    assert seen.to_dict()["memory"]
    reference = weakref.ref(x)
    del x
    assert reference() is None
