from hypothesis import given
from hypothesis import strategies as st

from rank0util.ranks.topology import RankInfo, build_tree, disagreement


def card(node, **arguments):
    return RankInfo("f", arguments, None, f"machine {node}", f"node {node}", "", 0)


def depth(seats, rank):
    parent = seats[rank].parent
    return 0 if parent is None else 1 + depth(seats, parent)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=80))
def test_the_seats_form_one_tree_that_enters_each_node_once(nodes):
    seats = build_tree({rank: card(node) for rank, node in enumerate(nodes)})
    links = sorted((rank, child) for rank, seat in seats.items() for child in seat.children)
    assert links == sorted((seat.parent, rank) for rank, seat in seats.items() if rank)
    assert all(parent < child for parent, child in links)
    assert sum(nodes[parent] != nodes[child] for parent, child in links) == len(set(nodes)) - 1


def test_4096_ranks_need_few_links_each_and_few_hops():
    seats = build_tree({rank: card(rank // 8) for rank in range(4096)})
    assert max(len(seat.children) for seat in seats.values()) == 7 + 4
    assert max(depth(seats, rank) for rank in seats) == 6


def test_a_message_stays_short_when_thousands_disagree():
    cards = {rank: card(0, seed=str(rank)) for rank in range(4096)}
    message = disagreement("f", cards, per_node=False).message
    assert "and 4063 more" in message
    assert len(message) < 1000


def test_per_node_compares_arguments_within_each_node():
    cards = {rank: card(rank // 2, disk=str(rank // 2)) for rank in range(4)}
    assert disagreement("f", cards, per_node=True) is None
    cards[3] = card(1, disk="other")
    assert "'disk' on rank 3 differs from rank 2's" in disagreement("f", cards, per_node=True).message
