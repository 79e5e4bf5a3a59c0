"""The notes that the ranks' threads leave in a store that outlives them."""

import time

import pytest
import torch.distributed as dist

from safe_modules._runtime.board import Board, open_board
from safe_modules.testing import run_ranks
from safe_modules.testing._ranks import _free_port


def test_no_note_of_an_earlier_attempt_is_believed():
    store = dist.HashStore()
    earlier = [Board(store, rank) for rank in range(2)]
    earlier[0].has_news()
    earlier[0].post("sample", 1)
    earlier[0].append("departures", "old")
    assert earlier[0].claim("said") and not earlier[1].claim("said") and earlier[1].read("sample") == 1

    later = [Board(store, rank) for rank in range(2)]
    assert later[0].read("sample") is None and later[0].read_all("departures") == {} and later[1].claim("said")
    assert not later[0].claim("said")


def test_a_rank_that_was_cut_off_does_not_speak_for_its_successor():
    store = dist.HashStore()
    cut_off, reader, successor = Board(store, 1), Board(store, 0), Board(store, 1)
    cut_off.has_news()
    successor.append("answers", "new")
    cut_off.append("answers", "old")
    assert reader.read_all("answers") == {1: "new"}


def _after_the_stores_end():
    server = dist.TCPStore("127.0.0.1", _free_port(), is_master=True, wait_for_workers=False)
    dist.init_process_group("gloo", store=server, rank=0, world_size=1)
    board = open_board(dist.group.WORLD, "test")
    assert board.claim("said")
    dist.destroy_process_group()
    del server
    time.sleep(0.5)
    with pytest.raises(RuntimeError, match="the store has gone"):
        board.has_news()


def test_a_board_keeps_no_server_alive_and_makes_no_call_once_it_has_gone(capfd):
    run_ranks(_after_the_stores_end, 1, backend=None)
    assert "failed" not in capfd.readouterr().err
