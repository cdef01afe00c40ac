"""The C library lives in somebody's training process: it must change nothing, and leave nothing."""

import ctypes
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from rank0util import on_rank0
from rank0util.observe import Journal, journal
from tests.observe.native import SOURCES, build, build_library
from tests.state.calls import follows_edits, stamped, warnings_in

HEADERS = "#define _GNU_SOURCE\n#include <dlfcn.h>\n#include <stdio.h>\n#include <stdlib.h>\n"
READER = (
    HEADERS + 'int load(void) { FILE *f = fopen("n.txt", "r"); int c = fgetc(f); fclose(f); return c - 48; }'
)


def write(number):
    Path("n.txt").write_text(str(number))


def test_a_plugin_is_found_by_its_loaders_run_path_and_observed():
    build_library(READER, "plugins/libplugin.so")
    source = 'int run(void) { return ((int (*)(void))dlsym(dlopen("libplugin.so", RTLD_NOW), "load"))(); }'
    build_library(HEADERS + source, "loader.so", "-Wl,-rpath,$ORIGIN/plugins")
    follows_edits(write, stamped(lambda: ctypes.CDLL("./loader.so").run()))


def test_a_preloaded_tool_still_gets_its_calls_and_finds_the_next_function():
    tool = """FILE *fopen(const char *path, const char *mode) {
        printf("tool ");
        return ((FILE *(*)(const char *, const char *))dlsym(RTLD_NEXT, "fopen"))(path, mode); }"""
    tool = str(build_library(HEADERS + tool, "tool.so"))
    build(READER + 'int main(void) { printf("%s %d", getenv("LD_PRELOAD"), load()); }', "program")

    def run():
        *words, number = subprocess.check_output("./program", env={"LD_PRELOAD": tool}, text=True).split()
        assert words == ["tool", tool]
        return int(number)

    follows_edits(write, stamped(run))


def test_a_program_without_pie_that_takes_the_address_of_a_hooked_function():
    main = "int main(void) { FILE *(*volatile f)(const char *, const char *) = fopen;"
    main += 'putchar(fgetc(f("n.txt", "r"))); }'
    build(HEADERS + main, "program", "-no-pie", "-fno-pic")
    follows_edits(write, stamped(lambda: int(subprocess.check_output("./program"))))


def test_programs_get_the_environment_and_the_errors_that_they_would():
    def run():
        with pytest.raises(FileNotFoundError):
            subprocess.run(["no-such-program"])
        shell = os.popen('echo "it\'s" $0; exit 3')
        return (
            subprocess.check_output(["/usr/bin/env"], env={"A": "1"}),
            shell.read(),
            shell.close(),
            os.system("exit 2"),
        )

    assert on_rank0(run)() == run()


def test_a_changed_library_or_script_and_a_variable_that_a_script_reads_count(monkeypatch, caplog):
    def script(number):
        (
            Path("run.sh").write_text(f"#!/bin/sh\necho $(({number} * ${{SCALE:-1}}))\n"),
            os.chmod("run.sh", 0o755),
        )

    call = stamped(lambda: int(subprocess.check_output("./run.sh")))
    follows_edits(script, call)
    monkeypatch.setenv("SCALE", "2")
    assert call()[0] == 6 and warnings_in(caplog) == []


def test_every_slot_and_its_protection_is_put_back():
    def slots():
        lines = [
            line.split()
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "libpython" in line or "reader.so" in line
        ]
        sealed = [[int(end, 16) for end in line[0].split("-")] for line in lines if line[1] == "r--p"]
        return [line[:2] for line in lines], [ctypes.string_at(start, end - start) for start, end in sealed]

    ctypes.CDLL(build_library(READER, "reader.so", "-Wl,-z,now,-z,relro"))
    before = slots()
    with Journal():
        during = slots()
    assert slots() == before and during[0] == before[0] and during[1] != before[1]


def test_a_child_that_outlives_the_call_goes_on_and_harms_no_file():
    @on_rank0(version=1)
    def start():
        return os.system("(while [ ! -e go ]; do sleep 0.02; done; cat n.txt > copy; mv copy done) &")

    write(1), start()
    with open("precious", "w+b") as file:  # It may well get the descriptor that the journal had.
        file.write(bytes(1 << 16)), file.flush(), Path("go").touch()
        deadline = time.monotonic() + 60
        while not os.path.exists("done") and time.monotonic() < deadline:
            time.sleep(0.02)
    assert (Path("done").read_text(), Path("precious").read_bytes()) == ("1", bytes(1 << 16))


def test_an_interrupt_at_any_moment_leaves_later_calls_observed(project):
    project.write(
        "job.py",
        """
        import signal, time
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        read = on_rank0(lambda turn: (Path('n').read_text(), os.environ['N']))
        os.environ['N'] = ''
        Path('n').write_text(''), read(-1)
        start = time.monotonic()
        read(-2)
        length = time.monotonic() - start
        for turn in range(30):
            try:
                signal.setitimer(signal.ITIMER_REAL, length * (turn + 1) / 30)
                read(turn), time.sleep(length)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            os.environ['N'] = str(turn) if turn % 2 else Path('n').write_text(str(turn)) and os.environ['N']
            assert read(-1) == (Path('n').read_text(), os.environ['N'])
        """,
    )
    assert project.run("job.py").code == 0


STRESS = """
    import ctypes, glob, multiprocessing, shutil, socket, subprocess, threading, time
    from rank0util.observe import journal
    journal.LIBRARY = Path(sys.argv[1])
    def busy():
        while not done:
            os.path.exists('n.txt'), os.listdir('.'), ctypes.CDLL('./reader.so').load()
    @on_rank0(version=1)
    def work(turn):
        deep = os.path.join(*['d' * 250] * 15)
        os.makedirs(deep), os.rename(deep, deep + 'x'), os.symlink('t' * 4000, 'link'), os.readlink('link')
        [os.path.exists(f'absent/{index}' * 20) for index in range(8000 * (turn == 0))]
        os.path.exists('x' * 100_000), shutil.rmtree('d' * 250), os.remove('link')
        glob.glob('**', recursive=True)
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind('\\\\0' + str(os.getpid()).ljust(107, 's')), server.listen()
            client.connect(server.getsockname())
        os.system("echo \\\\"'\\\\" > /dev/null"), os.spawnlp(os.P_WAIT, 'true', 'true')
        return int(subprocess.check_output('cat n.txt', shell=True)), on_rank0(lambda: turn)()
    done = False
    threads = [threading.Thread(target=busy) for _ in range(2)]
    for turn in range(3):
        [thread.start() for thread in threads if turn == 1]
        print(work(turn))
    done = True
    """


def test_under_the_address_sanitizer(project):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("the compiler has no address sanitizer")
    flags = "-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -shared -fPIC -fvisibility=hidden"
    subprocess.run(["cc", *flags.split(), *SOURCES, "-o", "checked.so"], check=True, timeout=120)
    write(1), build_library(READER, "reader.so"), project.write("job.py", STRESS.replace("\\\\", "\\"))
    run = project.run(
        "job.py", os.path.abspath("checked.so"), env={"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert run.out.splitlines() == ["(1, 0)", "(1, 1)", "(1, 2)"] and "Sanitizer" not in run.log


def test_the_library_may_lie_in_a_folder_with_a_space(project):
    Path("my env").mkdir(), shutil.copy(journal.LIBRARY, "my env/lib.so")
    project.write(
        "job.py",
        """
        import subprocess
        from rank0util.observe import journal
        journal.LIBRARY = Path('my env/lib.so').absolute()
        print(on_rank0(lambda: (int(subprocess.check_output('cat n.txt', shell=True)), os.urandom(4)))())
        """,
    )
    follows_edits(write, lambda: eval(project.run("job.py").out))


def test_a_python_that_was_built_for_an_old_glibc_is_observed(project):
    """As conda's are."""
    project.write("job.py", "vars(os).pop('memfd_create', None)\nprint(on_rank0(lambda: 1)())")
    assert [project.run("job.py").hit for _ in range(2)] == [False, True]


@pytest.mark.parametrize(("name", "hits"), [("libomp.so", True), ("libmine.so", False)])
def test_shared_memory_is_no_input_of_openmps_runtime(name, hits):
    source = '#include <dirent.h>\nint probe(void) { return closedir(opendir("/dev/shm")); }'
    library = str(build_library(source, name))
    call = stamped(lambda: ctypes.CDLL(library).probe())
    first = call()
    with tempfile.NamedTemporaryFile(dir="/dev/shm"):
        assert (call() == first) == hits


def test_a_thread_that_an_interrupt_left_muted_is_observed():
    journal.hooks().r0_mute(1)
    try:
        follows_edits(write, stamped(lambda: int(Path("n.txt").read_text())))
    finally:
        journal.hooks().r0_mute(0)
