"""Which workspace a GPU call gets, with a stand-in for the binding so that no GPU is needed."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from rapt import _native
from rapt._frameworks import framework_of


def workspace_for(stream, capture=0, fault=None):
    used = []

    def operator(address):
        lane = _native.thread.lane
        if not lane.workspace or (lane.stream, lane.capture) != (stream, capture):
            lane.stream, lane.capture, lane.workspace, lane.workspace_bytes = stream, capture, None, 64
            return True
        used.append(next(w for w in _native.thread.workspaces.values() if w.address == lane.workspace))
        return fault

    like = torch.zeros(1)
    framework_of("q", like).call(operator, like, ())
    assert len(used) == 1
    return used[0]


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_one_for_each_stream_capture_and_thread():
    found = in_a_new_thread(lambda: [workspace_for(*key) for key in [(1,), (2,), (1,), (1, 7), (1, 7), (1, 8), (1,)]])
    found.append(in_a_new_thread(lambda: workspace_for(1)))
    addresses = [w.address for w in found]
    assert [addresses.index(address) for address in addresses] == [0, 1, 0, 3, 3, 5, 0, 7]


def test_a_fault_warns_once():
    with pytest.warns(RuntimeWarning, match="page id 9"):
        in_a_new_thread(lambda: workspace_for(1, fault="page id 9"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        in_a_new_thread(lambda: workspace_for(1, fault="page id 9"))
