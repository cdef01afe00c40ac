from tests.call.chaos import Plan, run_rounds
from tests.launch import fork_ranks, values

SEEDS = range(8)


def play(rank):
    return run_rounds(SEEDS, at_once=len(SEEDS))


def test_a_random_signal_leaves_no_hang_wrong_value_or_leftover():
    assert len({Plan.of(seed).signal for seed in SEEDS}) == 4
    assert values(fork_ranks(play, [{}], deadline=200)) == [[]]
