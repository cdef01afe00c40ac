import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from rank0util.scan.output import as_yaml

FLOATS = st.floats(allow_nan=False, allow_infinity=False)
TRAPS = [
    "No",
    "Y",
    "N",
    "on",
    "1",
    "1e3",
    "null",
    "~",
    'a"b',
    "it's",
    "a: b",
    "#",
    "é",
    "😀",
    "\x85",
    "a\u2028 b",
]


@given(st.lists(st.text(max_size=20)))
@example(TRAPS)
def test_text_stays_text(names):
    assert yaml.safe_load(as_yaml({"names": names})) == {"names": names}
    assert yaml.safe_load(as_yaml(dict.fromkeys(names, 1.0), inline=True)) == dict.fromkeys(names, 1.0)


@given(FLOATS)
@example(1e-05)
@example(-1e16)
@example(5e-324)
@example(6.0)
def test_a_float_stays_the_same_float(number):
    loaded = yaml.safe_load(as_yaml({"model": {"shift": number}}))["model"]["shift"]
    assert type(loaded) is float and loaded == number
