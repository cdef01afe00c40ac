import pytest

from tests.project import Project

JOB = """
    import dataclasses
    from helpers import scale

    @dataclasses.dataclass
    class Stats:
        total: float

    @on_rank0({options})
    def stats(data: Path, /, cutoff: 'float', types: tuple[str, ...] = (), **more: int):
        print('working')
        return Stats(scale(cutoff) * int(data.read_text()))

    def plain(): pass

    if __name__ == '__main__':
        print(stats(Path('input.txt').absolute(), 6.0, ('O', 'H'), seed=1) == Stats(36.0))
    """
VALUES = ["data=input.txt", "cutoff=6", "types=O,H", "seed=1"]


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("input.txt", "3")
    project.write("helpers.py", "def scale(x): return 2 * x")
    project.write("job.py", JOB.format(options=""))
    return project


def run(project, *words, **options):
    return project.run("-m", "rank0util", "run", *words, **options)


@pytest.mark.parametrize(
    ("script", "target", "options"),
    [
        ("job.py", "job:stats", ""),
        ("job.py", "job.py:stats", "version=1"),
        ("job.py", "./job.py:stats", "isolate=True"),
        ("my-job.v2.py", "my-job.v2.py:stats", "version=1, isolate=True"),
    ],
)
def test_the_job_hits_what_run_stored(project, script, target, options):
    project.write(script, JOB.format(options=options))
    warming, job = run(project, target, *VALUES), project.run(script)
    assert (warming.hit, warming.out.splitlines()[-1]) == (False, "Stats(total=36.0)")
    assert "cutoff=6.0, types=('O', 'H')" in warming.log
    assert (job.hit, job.out) == (True, "True")


def test_refresh_and_another_cache(project):
    flags = [[], [], ["--refresh"], ["--cache-dir", "other"]]
    runs = [run(project, "job:stats", *VALUES, *more) for more in flags]
    assert [each.hit for each in runs] == [False, True, False, False]
    assert {each.out for each in runs} == {"Stats(total=36.0)"}


def test_a_node_without_the_device_warms_the_entry_for_one_with_it(project):
    project.write("job.py", JOB.format(options="device='cuda:63'"))
    run(project, "job:stats", *VALUES, "--device", "cpu")
    project.write("job.py", JOB.format(options=""))
    assert project.run("job.py").hit


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["job"], "MODULE:FUNCTION"),
        (["absent.part:f"], "no module absent.part"),
        (["absent.py:f"], "no script absent.py"),
        (["job:stat"], "decorated functions are: stats"),
        (["job:plain"], "@on_rank0"),
        (["job:stats", "6"], "NAME=VALUE"),
        (["job:stats", "data=x"], "give a value for cutoff"),
        (["job:stats", "data=x", "cutoff=far"], "cannot use cutoff=far"),
        (["job:stats", "data=x", "data=y"], "given twice"),
        (["job:stats", *VALUES, "--device", "cuda"], "cuda:0"),
        (["exits.py:f"], "__main__"),
    ],
)
def test_a_mistake_gets_a_short_message(project, words, message):
    project.write("exits.py", "sys.exit(0)")
    failed = run(project, *words, check=False)
    assert (failed.code, failed.log.count("\n")) == (1, 1)
    assert message in failed.log


def test_the_functions_own_error_keeps_its_traceback(project, cache_dir):
    failed = run(project, "job:stats", "data=absent", "cutoff=1", check=False)
    assert failed.code == 1
    assert "data.read_text()" in failed.log
    assert not list(cache_dir.glob("*.r0"))


def test_methods_and_a_flag_before_the_values(project):
    project.write(
        "data.py",
        """
        class Data:
            @staticmethod
            @on_rank0
            def static(n: int): return n
            @classmethod
            @on_rank0
            def shared(cls, n: int): return 10**n
        if __name__ == '__main__':
            Data.static(1), Data.shared(5000)
        """,
    )
    assert run(project, "data:Data.static", "--refresh", "n=1").out == "1"
    assert run(project, "data:Data.shared", "n=5000").out.startswith("<int")
    assert project.run("data.py").log.count("cache hit") == 2
