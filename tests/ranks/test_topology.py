from hypothesis import given
from hypothesis import strategies as st

from rank0util.ranks.topology import RankInfo, build_tree, disagreement


def info(node, **arguments):
    return RankInfo("f", arguments, None, f"machine {node}", f"node {node}", "", 0)


def depth(tree, rank):
    parent = tree[rank].parent
    return 0 if parent is None else 1 + depth(tree, parent)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=80))
def test_the_ranks_form_one_tree_that_enters_each_node_once(nodes):
    tree = build_tree({rank: info(node) for rank, node in enumerate(nodes)})
    links = sorted((rank, child) for rank, place in tree.items() for child in place.children)
    assert links == sorted((place.parent, rank) for rank, place in tree.items() if rank)
    assert all(parent < child for parent, child in links)
    assert sum(nodes[parent] != nodes[child] for parent, child in links) == len(set(nodes)) - 1


def test_4096_ranks_need_few_links_each_and_few_hops():
    tree = build_tree({rank: info(rank // 8) for rank in range(4096)})
    assert max(len(place.children) for place in tree.values()) == 7 + 4
    assert max(depth(tree, rank) for rank in tree) == 6


def test_a_message_stays_short_when_thousands_disagree():
    infos = {rank: info(0, seed=str(rank)) for rank in range(4096)}
    message = disagreement("f", infos, per_node=False).message
    assert "and 4063 more" in message
    assert len(message) < 1000


def test_per_node_compares_arguments_within_each_node():
    infos = {rank: info(rank // 2, disk=str(rank // 2)) for rank in range(4)}
    assert disagreement("f", infos, per_node=True) is None
    infos[3] = info(1, disk="other")
    assert "'disk' on rank 3 differs from rank 2's" in disagreement("f", infos, per_node=True).message
