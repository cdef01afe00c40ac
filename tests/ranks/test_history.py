from rank0util.ranks.history import given_up
from rank0util.ranks.topology import MissedCall, RankInfo


def caller(call="f", number=3, **arguments):
    return RankInfo(call, arguments, None, "", "", "", 0, number=number)


def test_a_rank_is_late_only_for_the_same_call_that_it_has_not_passed():
    missed = MissedCall(3, "f", {"x": "1", "data": "None"}, "why")
    peer = caller(number=4)._replace(missed=[missed])
    for late in (caller(x="1"), caller(x="None", data="2"), caller(number=2)):
        assert given_up(peer, late) == missed
    for other in (caller("g"), caller(x="2"), caller(number=4, x="1")):
        assert given_up(peer, other) is None
