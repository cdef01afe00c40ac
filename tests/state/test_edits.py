"""Edits that must miss, and edits that must hit, each between two real runs.

In a case, `«a|b»` is `a` in the first run and `b` in the second. `# file: NAME` starts another file.
"""

import re
import textwrap

import pytest

from tests.launch import fork_python

# The project, and the parts that the log must blame: no more and no fewer.
MISSES = {
    "body": ("@on_rank0\ndef f(): return «1|2»", "code of f"),
    "helper found through sys.modules": (
        "def g(): return «1|2»\n@on_rank0\ndef f(): return getattr(sys.modules[__name__], 'g')()",
        "code of g",
    ),
    "metadata of a field": (
        """
        import dataclasses as d
        @d.dataclass
        class C: x: int = d.field(metadata={'unit': «1|2»})
        @on_rank0
        def f(): return d.fields(C)[0].metadata['unit']
        """,
        "metadata of C.x",
    ),
    "default that only the generated constructor holds": (
        """
        import dataclasses as d
        @d.dataclass(slots=True)
        class C: x: int = d.field(default=«1|2», init=False)
        @on_rank0
        def f(): return C().x
        """,
        "default of C.x",
    ),
    "default of a named tuple": (
        "import collections\nP = collections.namedtuple('P', 'x', defaults=[«1|2»])\n"
        "@on_rank0\ndef f(): return P().x",
        "default of P.x, attribute P._field_defaults",
    ),
    "option of a dataclass": (
        "import dataclasses as d\n@d.dataclass(eq=«True|False»)\nclass C: pass\n"
        "@on_rank0\ndef f(): return C() == C()",
        "class C",
    ),
    "wrapper around a generated constructor": (
        """
        import dataclasses as d
        @d.dataclass
        class C: x: int
        made = C.__init__
        C.__init__ = functools.wraps(made)(lambda self: made(self, «1|2»))
        @on_rank0
        def f(): return C().x
        """,
        "code of <lambda> around C.__init__",
    ),
    "type of a field": (
        """
        import dataclasses as d
        @d.dataclass
        class C: x: «int|float»
        @on_rank0
        def f(): return d.fields(C)[0].type(5.5)
        """,
        "class C",
    ),
    "an enum's fallback": (
        """
        import enum
        class E(enum.Enum):
            A, B = 1, 2
            @classmethod
            def _missing_(cls, value): return cls.«A|B»
        @on_rank0
        def f(): return E(0).value
        """,
        "code of E._missing_",
    ),
    "numba's signature": (
        """
        import numba
        TYPES = 'f8(f«4|8»)'
        @numba.njit(TYPES)
        def g(x): return x
        @on_rank0
        def f(): return g(0.1)
        """,
        "global g",
    ),
    "type of a constant": ("@on_rank0\ndef f(): return «1|1.0»", "code of f"),
    "inner function": ("@on_rank0\ndef f(): return (lambda: «1|2»)()", "code of f"),
    "helper of a helper": (
        "def inner(): return «1|2»\ndef outer(): return inner()\n@on_rank0\ndef f(): return outer()",
        "code of inner",
    ),
    "helper in a comprehension": (
        "def g(x): return «1|2»\n@on_rank0\ndef f(): return [g(x) for x in range(1)]",
        "code of g",
    ),
    "recursive helpers": (
        """
        def even(n): return «1|2» if n == 0 else odd(n - 1)
        def odd(n): return even(n - 1)
        @on_rank0
        def f(): return even(2)
        """,
        "code of even",
    ),
    "swapped helpers": (
        """
        def one(): return 1
        def two(): return 2
        a, b = «one, two|two, one»
        @on_rank0
        def f(): return a() - b()
        """,
        "code of f",
    ),
    "library function under an alias": (
        "from math import «sin|cos» as wave\n@on_rank0\ndef f(): return wave(0)",
        "global wave",
    ),
    "library module under an alias": (
        "import «math|cmath» as m\n@on_rank0\ndef f(): return m.sqrt(4)",
        "code of f",
    ),
    "global": ("K = {'a': [«1|2»]}\n@on_rank0\ndef f(): return K['a']", "global K.a"),
    "global array": (
        "import numpy as np\nA = np.zeros(10**5)\nA[54321] = «1|2»\n@on_rank0\ndef f(): return A.sum()",
        "global A",
    ),
    "attribute of a global": (
        """
        import argparse
        args = argparse.Namespace(cutoff=«1|2», lr=«1|2»)
        @on_rank0
        def f(): return args.cutoff
        """,
        "global args.cutoff",
    ),
    "global object": (
        """
        class Scaler:
            def __init__(self, k): self.k = k
            def apply(self): return self.k
        S = Scaler(«1|2»)
        @on_rank0
        def f(): return S.apply()
        """,
        "global S.k",
    ),
    "table of functions": (
        "def g(): return «1|2»\nTABLE = {'g': g}\n@on_rank0\ndef f(): return TABLE['g']()",
        "code of g",
    ),
    "globals()": ("def g(): return «1|2»\n@on_rank0\ndef f(): return globals()['g']()", "code of g"),
    "closure": (
        "def make(k):\n    @on_rank0\n    def f(): return k\n    return f\nf = make(«1|2»)",
        "closure variable k",
    ),
    "closures of one factory": (
        """
        def make(k): return lambda: k
        a, b = make(«1|2»), make(«2|1»)
        @on_rank0
        def f(): return a() - b()
        """,
        "closure variable k, closure variable k (2)",
    ),
    "default": ("@on_rank0\ndef f(k=«1|2»): return k", "argument k, code of f, default k of f"),
    "helper's default from a global": (
        "K = «1|2»\ndef g(*, k=K): return k\n@on_rank0\ndef f(): return g()",
        "default k of g",
    ),
    "attribute of a function": (
        "def g(): return g.k\ng.k = «1|2»\n@on_rank0\ndef f(): return g()",
        "attribute g.k",
    ),
    "lambdas on one line": ("a, b = lambda: 1, lambda: 2\nf = on_rank0(«a|b»)", "code of <lambda>"),
    "helper through a module": (
        """
        import lib.sub
        @on_rank0
        def f(): return lib.sub.g()
        # file: lib/sub.py
        K = «1|2»
        def g(): return K
        """,
        "global K",
    ),
    "module passed on": (
        """
        import lib
        @on_rank0
        def f(): return getattr(lib, 'g')()
        # file: lib.py
        def g(): return «1|2»
        """,
        "code of g",
    ),
    **{
        f"{statement} in the function": (
            f"""
            @on_rank0
            def f():
                {statement}
                return (lambda: {call})()
            # file: lib/__init__.py
            # file: lib/sub.py
            def g():
                from . import deep
                return deep.h()
            # file: lib/deep.py
            def h(): return «1|2»
            """,
            "code of h",
        )
        for statement, call in [
            ("from lib.sub import g as k", "k()"),
            ("from lib import sub", "sub.g()"),
            ("import lib.sub", "lib.sub.g()"),
            ("import lib.sub as s", "s.g()"),
        ]
    },
    "lazy import into a global": (
        """
        def load():
            global lib
            import lib
        @on_rank0
        def f(): return load() or lib.g()
        # file: lib.py
        def g(): return «1|2»
        """,
        "code of g",
    ),
    "file loaded under a library's name": (
        """
        import runpy
        g = runpy.run_path(os.path.abspath('lib.py'), run_name='statistics')['g']
        @on_rank0
        def f(): return g()
        # file: lib.py
        def g(): return «1|2»
        """,
        "code of g",
    ),
    "import_module in the function": (
        """
        import importlib
        @on_rank0
        def f(): return importlib.import_module('lib').g()
        # file: lib.py
        def g(): return «1|2»
        """,
        "code of g",
    ),
    "method of a base class": (
        """
        class Base:
            def k(self): return «1|2»
        class Data(Base):
            @on_rank0
            def stats(self): return self.k()
        f = Data().stats
        """,
        "code of Base.k",
    ),
    "state of self": (
        """
        class Data:
            __slots__ = ('k',)
            @on_rank0
            def stats(self): return self.k
        data = Data()
        data.k = «1|2»
        f = data.stats
        """,
        "argument self.k",
    ),
    **{
        member: (
            f"class C:\n @{member}\n def k({own}): return «1|2»\n@on_rank0\ndef f(): return C().k{call}",
            "code of C.k",
        )
        for member, own, call in [
            ("property", "self", ""),
            ("functools.cached_property", "self", ""),
            ("staticmethod", "", "()"),
            ("classmethod", "cls", "()"),
            ("functools.partialmethod", "self", "()"),
            ("functools.singledispatchmethod", "self, x", "(0)"),
        ]
    },
    "class attribute": ("class C: k = «1|2»\n@on_rank0\ndef f(): return C.k", "attribute C.k"),
    "enum value": (
        "import enum\nclass E(enum.Enum): A = «1|2»\n@on_rank0\ndef f(): return E.A.value",
        "attribute E.A",
    ),
    "default factory of a dataclass": (
        """
        import dataclasses
        def make(): return «1|2»
        @dataclasses.dataclass
        class C: k: int = dataclasses.field(default_factory=make)
        @on_rank0
        def f(): return C().k
        """,
        "code of make",
    ),
    "class made at run time": (
        """
        import dataclasses
        C = dataclasses.make_dataclass('C', [], namespace={'k': «1|2»})
        @on_rank0
        def f(): return C().k
        """,
        "attribute C.k",
    ),
    "lru_cache": ("@functools.lru_cache\ndef g(): return «1|2»\n@on_rank0\ndef f(): return g()", "code of g"),
    "partial": ("g = functools.partial(pow, «2|3»)\n@on_rank0\ndef f(): return g(2)", "global g"),
    "singledispatch": (
        """
        @functools.singledispatch
        def g(x): pass
        @g.register
        def _(x: int): return «1|2»
        @on_rank0
        def f(): return g(0)
        """,
        "code of _",
    ),
    "contextmanager": (
        """
        import contextlib
        @contextlib.contextmanager
        def g(): yield «1|2»
        @on_rank0
        def f():
            with g() as k: return k
        """,
        "code of g",
    ),
    "own decorator": (
        """
        def scaled(function):
            @functools.wraps(function)
            def wrapper(): return «1|2» * function()
            return wrapper
        @on_rank0
        @scaled
        def f(): return 1
        """,
        "code of wrapper around f",
    ),
    "own decorator class": (
        """
        class Scaled:
            def __init__(self, function): functools.update_wrapper(self, function)
            def __call__(self): return 2 * self.__wrapped__()
        @Scaled
        def g(): return «1|2»
        @on_rank0
        def f(): return g()
        """,
        "code of g",
    ),
    "numpy.vectorize": (
        "import numpy as np\n@np.vectorize\ndef g(x): return «1|2»\n@on_rank0\ndef f(): return g(0)",
        "code of g",
    ),
    "decorated helper": (
        "@on_rank0(cache=False)\ndef g(): return «1|2»\n@on_rank0\ndef f(): return g.local()",
        "code of g",
    ),
    "version": ("@on_rank0(version=«1|2»)\ndef f(): return «1|2»", "version"),
    "version of a helper": (
        """
        @on_rank0(version=«1|2», cache=False)
        def g(): return os.getpid()
        @on_rank0
        def f(): return g()
        """,
        "wrapper g",
    ),
    "closure under a version": (
        "def make(k):\n    @on_rank0(version=1)\n    def f(): return k\n    return f\nf = make(«1|2»)",
        "closure variable k",
    ),
    "function as an argument": (
        "def g(): return «1|2»\nh = on_rank0(lambda k: k())\ndef f(): return h(g)",
        "code of g",
    ),
    "no source": ("exec('def g(): return «1|2»')\nf = on_rank0(g)", "code of g"),
    "file in a global": (
        "DATA = Path('k.txt')\n@on_rank0\ndef f(): return DATA.read_text()\n# file: k.txt\n«1|2»",
        "file k.txt",
    ),
    **{
        f"file at {path}": (
            f"""
            ROOT, NAME = Path(__file__).parent, 'k'
            @on_rank0
            def f(): return Path({path}).read_text()
            # file: data/k.txt
            «1|2»
            """,
            "file data/k.txt",
        )
        for path in (
            "ROOT / 'data' / f'{NAME}.txt'",
            "str(ROOT / 'data/k') + '.txt'",
            "next(ROOT.glob('d*/*'))",
        )
    },
    "file in a default": (
        "@on_rank0\ndef f(data='k.txt'): return Path(data).read_text()\n# file: k.txt\n«1|2»",
        "files of argument data",
    ),
    "open file in a global": (
        "FILE = open('k.txt')\n@on_rank0\ndef f(): return FILE.read()\n# file: k.txt\n«1|2»",
        "files at k.txt",
    ),
}

HITS = {
    "a pydantic model": """
        import pydantic
        class Settings(pydantic.BaseModel): cutoff: float = 6
        «|Settings().cutoff = 1»
        @on_rank0
        def f(): return Settings().cutoff
        """,
    "comments, docstrings and layout": """
        «|'Scan things.'»
        class C:
            «pass|'A class.'»
        def g(x):
            «|'''Help.'''»
            return «x+1|( x + 1 )  # one more»
        «|# A comment.»
        @on_rank0
        def f():
            '«Old|New» words.'
            def inner():
                «|'Inner.'»
                return g(1), «'a'|"a"», C.__name__
            return inner()
        """,
    "docstring with no source": """exec('def g():\\n «|"Words."»\\n return 1')\nf = on_rank0(g)""",
    "code and globals that are not reached": """
        import lib
        LR = «1|2»
        def train(): return «1|2»
        @on_rank0
        def f():
            import lib as again
            return lib.g() + again.g()
        # file: lib.py
        def g(): return 1
        def other(): return «1|2»
        """,
    "the decorator's options": "@on_rank0«|(device='cpu', timeout=600, join_timeout=5)»\ndef f(): return 1",
    "the options under an alias": "once = on_rank0(timeout=«600|700»)\n@once\ndef f(): return 1",
    "devices": """
        DEVICE = '«cpu|cuda:1»'
        g = on_rank0(lambda device, config: bool(DEVICE))
        def f(): return g(DEVICE, {'device': DEVICE})
        """,
    "ignored argument": """
        WORKERS = «1|8»
        @on_rank0(key={'workers': None})
        def f(workers=WORKERS): return 1
        """,
    "batch size": """
        from rank0util.batching import BatchExecutor, adaptive_batch_size
        executor = BatchExecutor(«2|64»)
        @on_rank0
        @adaptive_batch_size(start=«2|64»)
        def f(batch_size): return sum(executor.map(sum, [1, 2, 3]))
        """,
    "body under a version": """
        class Data:
            @on_rank0(version=1)
            def stats(self): return «1|0 + 1»
        f = Data().stats
        """,
    "plumbing": """
        import logging, threading
        from os import environ
        from random import random
        from sys import stderr
        log, lock = logging.getLogger(__name__), threading.Lock()
        environ['SLURM_JOB_ID'] = '«1|2»'
        @on_rank0
        def f():
            with lock: log.debug('%s %s %s', environ.get('HOME'), callable(random), stderr)
        """,
    "a project's folder, of which little is read": """
        ROOT, LOG = Path(__file__).parent, 'calls.log'
        @on_rank0
        def f():
            with open(LOG, 'a') as log: log.write('called')
            (ROOT / f'report-{os.getpid()}').write_text('done')
            return (ROOT / 'data' / 'k.txt').read_text(), os.listdir(os.path.join(ROOT, 'data'))
        # file: data/k.txt
        1
        # file: checkpoints/last
        «1|2»
        """,
    "library objects that hold random or compiler state": """
        import numba
        from numpy.random import rand
        @numba.experimental.jitclass([('k', numba.int64)])
        class Counter:
            def __init__(self): self.k = 1
        @on_rank0
        def f(): return callable(rand), Counter.__name__
        """,
    "a helper's own memo": """
        MEMO = {}
        def g(): return MEMO.setdefault('k', 1)
        @on_rank0
        def f(): return g()
        """,
    "sets, enums and dataclasses": """
        import dataclasses, enum, typing
        class E(enum.Flag): A = 1; B = 2
        class P(typing.NamedTuple): x: int
        @dataclasses.dataclass(frozen=True)
        class C: k: object = 0
        NAMES = {C('a'), C('b'), C('c'), 'd', 'e', E.A | E.B, P(1)}
        @on_rank0
        def f(): return len(NAMES), 'x' in {'x', 'y', 'z'}, C(P(E.A))
        """,
}


def run_twice(project, case):
    runs = []
    for side in (1, 2):
        text = re.sub("«(.*?)[|](.*?)»", rf"\{side}", textwrap.dedent(case), flags=re.DOTALL)
        script, *others = re.split(r"^# file: (.*)$", text, flags=re.MULTILINE)
        project.write("job.py", f"{script}\nprint(f())")
        for name, content in zip(others[::2], others[1::2], strict=True):
            project.write(name, content)
        runs.append(project.fork("job.py", hash_seed=side))
        assert "warning" not in runs[-1].log
    return runs


@pytest.mark.parametrize("name", MISSES)
def test_an_edit_misses_and_the_log_says_which(project, name):
    case, parts = MISSES[name]
    before, after = run_twice(project, case)
    assert after.out != before.out
    assert {part.replace(f"{project.folder}/", "") for part in after.changed} == set(parts.split(", "))


@pytest.mark.parametrize("name", HITS)
def test_an_edit_without_effect_hits(project, name):
    if "pydantic" in name:
        pytest.importorskip("pydantic")
    before, after = run_twice(project, HITS[name])
    assert (before.hit, after.hit) == (False, True), after.log
    assert after.out == before.out


RESULTS = """
    import dataclasses, logging
    log = logging.getLogger(__name__)
    @dataclasses.dataclass
    class Stats: mean: float
    class Model: pass
    @on_rank0({options})
    def f(pickled):
        log.debug(__name__)
        return Stats(Model() if pickled else 1.0)
    def main():
        result = f(sys.argv[-1] == 'pickled')
        print(type(result) is Stats and type(result.mean) in (float, Model))
    if __name__ == '__main__':
        main()
    """


@pytest.mark.parametrize("options", ["", "version=1"])
@pytest.mark.parametrize("kind", ["data", "pickled"])
@pytest.mark.parametrize("script_first", [True, False])
def test_a_script_and_its_import_share_entries_and_get_their_own_classes(
    project, options, kind, script_first
):
    project.write("job.py", RESULTS.format(options=options))
    ways = [["job.py"], ["-m", "job"], ["-c", "import job; job.main()"]]
    runs = [project.run(*way, kind) for way in (ways if script_first else ways[::-1])]
    assert [(run.hit, run.out) for run in runs] == [(False, "True"), (True, "True"), (True, "True")]


def test_another_world_size_hits(project):
    job = project.write("job.py", "@on_rank0\ndef f(cutoff): return os.getpid()\nprint('got', f(6.0))")
    alone, ranks = project.run(job), fork_python([job], 2)
    assert [alone.out in rank.output for rank in ranks] == [True, True]


def test_two_modules_at_one_version_stay_apart(project):
    for name in ("one", "two"):
        project.write(f"{name}.py", f"@on_rank0(version=1)\ndef stats(): return {name!r}\nprint(stats())")
        assert project.run(f"{name}.py").out == name


def test_source_that_is_edited_after_its_import_is_not_taken_for_the_running_code(project):
    project.write("lib.py", "@on_rank0\ndef f(): return 1")
    edit = "import lib, pathlib; p = pathlib.Path('lib.py'); p.write_text(p.read_text().replace({})); "
    call = "import lib; print(lib.f())"
    assert project.run("-c", edit.format("'return 1', 'return 2'") + call).out == "1"
    assert project.run("-c", call).out == "2"
    shifted = project.run("-c", edit.format("'@on', '# A comment.\\n@on'") + call)
    assert (shifted.hit, shifted.out) == (True, "2")


def test_a_command_line_function_is_keyed_by_its_bytecode(project):
    code = "from rank0util import on_rank0\nK = {}\n@on_rank0\ndef f(): return K + {}\nprint(f())"
    runs = [project.run("-c", code.format(*pair)) for pair in [(1, 1), (1, 1), (1, 2), (2, 2)]]
    assert [(run.hit, run.out) for run in runs] == [(False, "2"), (True, "2"), (False, "3"), (False, "4")]


def test_an_installed_package_is_followed_only_from_its_own_functions(project):
    project.write("site-packages/pkg/__init__.py", "from pkg.a import g\n@on_rank0\ndef f(): return g()")
    project.write(
        "job.py",
        """
        sys.path.append(os.path.abspath('site-packages'))
        import pkg.a
        print(pkg.f(), on_rank0(lambda: pkg.a.g())())
        """,
    )
    outputs = []
    for number in (1, 2):
        project.write("site-packages/pkg/a.py", f"def g(): return {number}")
        outputs.append(project.run("job.py").out)
    assert outputs == ["1 1", "2 1"]


def test_a_callable_object_of_a_released_package_counts_by_its_state_and_its_classes(project):
    package = """
        SEEN = []
        class Base:
            factor = 1
            def __call__(self, x):
                SEEN.append(x)
                return x * self.factor * self.k + {}
        """
    project.write(
        "site-packages/pkg/__init__.py", "from .base import *\nclass Scale(Base): pass\nscale = Scale()"
    )
    project.write("site-packages/pkg-1.0.dist-info/RECORD", "")
    project.write(
        "job.py",
        """
        sys.path.append(os.path.abspath('site-packages'))
        import pkg
        pkg.scale.k, pkg.Base.factor = K, FACTOR
        print(on_rank0(pkg.scale)(10), pkg.SEEN)
        """,
    )
    runs = []
    for k, factor, added in [(2, 1, 0), (2, 1, 0), (3, 1, 0), (3, 2, 0), (3, 2, 1)]:
        project.write("site-packages/pkg/base.py", package.format(added))
        runs.append(project.run("-c", f"K, FACTOR = {k}, {factor}; exec(open('job.py').read())"))
    assert [run.out for run in runs] == [f"{value} [10]" for value in (20, 20, 30, 60, 61)]
    assert runs[1].hit


def test_a_builtin_that_was_imported_by_name_during_a_call_counts_as_itself(project):
    project.write("paths.py", "from os import getcwd\nWAYS = [getcwd]\ndef f(): return getcwd in WAYS")
    first = "on_rank0(version=1)(lambda: __import__('paths') and 1).refresh()\n"
    project.write("job.py", "exec(sys.argv[1])\nimport paths\nprint(on_rank0(paths.f)())")
    runs = [project.run("job.py", code) for code in (first, "")]
    assert ([run.out for run in runs], runs[1].hit) == (["True", "True"], True)


def test_a_result_made_from_a_global_that_cannot_be_hashed_is_not_stored(project, cache_dir):
    project.write("job.py", "ROWS = (x for x in 'ab')\n@on_rank0\ndef f(): return bool(ROWS)\nprint(f())")
    run = project.run("job.py")
    assert "cannot see into a builtins.generator in the global ROWS" in run.log
    assert (run.out, list(cache_dir.glob("*.r0"))) == ("True", [])
