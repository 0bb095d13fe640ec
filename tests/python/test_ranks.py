"""The program under mpirun, with ranks that talk over TCP on loopback."""

import concurrent.futures
import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import gguf
import pytest
from conftest import unavailable
from serving import TEXT, Server, serving

IDS = ",".join(map(str, range(1, 151)))
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "ASAN_OPTIONS": "exitcode=99:detect_leaks=0",  # Open MPI frees little, from unloaded modules
}


@pytest.fixture(scope="module")
def model(hexpert, tmp_path_factory):
    if not shutil.which("mpirun"):
        unavailable("no mpirun: install openmpi-bin and libopenmpi-dev")
    if b"libmpi.so" not in hexpert.path.read_bytes():
        unavailable("the program was built without libopenmpi-dev")
    path = tmp_path_factory.mktemp("ranks") / "model.gguf"
    hexpert("synth", "smollm2-135m", path, "--layers", 4, "--quant", "q4_0")
    return path


def mpirun(hexpert, *ranks, wrapper=()):
    """The command for a job, from each rank's arguments."""
    start = (":", "-n", 1, *wrapper, hexpert.path)
    words = [word for own in ranks for word in (*start, *own, "--device", "cpu")]
    return ["mpirun", *map(str, words[1:])]


def run_job(hexpert, *ranks):
    command = mpirun(hexpert, *ranks)
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        env=hexpert.environment(SETTINGS),
        timeout=300,
        stdin=subprocess.DEVNULL,
    )


@contextlib.contextmanager
def serving_job(hexpert, model, count, *options, wrapper=()):
    """Gives the server, and the ranks' process ids."""
    command = mpirun(hexpert, *[("serve", model, "--port", 0, *options)] * count, wrapper=wrapper)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=hexpert.environment(SETTINGS),
    ) as process:
        try:
            server = Server(process)
            ids = {}
            for listing in Path(f"/proc/{process.pid}/task").glob("*/children"):
                for child in listing.read_text().split():
                    environment = Path(f"/proc/{child}/environ").read_bytes()
                    ids[int(re.search(rb"OMPI_COMM_WORLD_RANK=(\d+)", environment)[1])] = int(child)
            yield server, ids
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_ranks_give_the_bits_of_one_process(hexpert, model, tmp_path, count):
    command = ("logits", model, "--ids", IDS, "--batch", 37, "-o")
    hexpert(*command, tmp_path / "one.npy", "--device", "cpu")
    job = run_job(hexpert, *[(*command, tmp_path / "many.npy")] * count)
    assert job.returncode == 0, job.stderr
    assert (tmp_path / "many.npy").read_bytes() == (tmp_path / "one.npy").read_bytes()
    plan = re.findall(r"^  rank (\d) +layers (\d) to (\d), ", job.stderr, re.MULTILINE)
    assert [int(rank) for rank, _, _ in plan] == [*range(1, count), 0]
    assert [n for _, a, b in plan for n in range(int(a), int(b) + 1)] == [0, 1, 2, 3]


def replies_of(server):
    def ask(index):
        prompt = [*range(1, 150), *[7, 8, 9] * (index + 2)]
        body = {"max_tokens": 12, "temperature": 0, "logprobs": 1, "logit_bias": {"7": 50, "8": 50}}
        reply = server.post(TEXT, prompt=prompt, **body)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    first = ask(0)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        others = list(pool.map(ask, range(1, 4)))
    assert all(cached >= 149 for _, cached in others)
    assert server.metric("accepted_tokens_total") > 0
    return [choices for choices, _ in [first, *others]]


@pytest.mark.slow
def test_a_server_over_ranks_replies_as_one_process_does(hexpert, model):
    options = ("--batch", 32, "--ctx", 512, "--draft", "lookup", "--draft-tokens", 3, "--quiet")
    with serving(hexpert, model, *options, "--device", "cpu") as server:
        expected = replies_of(server)
    with serving_job(hexpert, model, 3, *options) as (server, _):
        assert replies_of(server) == expected


@pytest.mark.parametrize(
    "sign",
    [
        ("OMPI_MCA_orte_bound_at_launch=1",),
        ("--unset=OMPI_MCA_orte_bound_at_launch", "PRTE_LAUNCHED=1"),
    ],
    ids=["as version 4 binds", "as version 5 binds"],
)
def test_ranks_are_not_kept_to_the_core_that_mpirun_gives_them(hexpert, model, sign):
    cpus = os.sched_getaffinity(0)
    wrapper = ("taskset", "--cpu-list", min(cpus), "env", *sign)
    with serving_job(hexpert, model, 2, "--ctx", 512, wrapper=wrapper) as (_, ids):
        assert [os.sched_getaffinity(rank) >= cpus for rank in ids.values()] == [True, True]


def test_only_rank_0_speaks(hexpert, model):
    for arguments in [("info",), ("info", model)]:
        job = run_job(hexpert, arguments, arguments)
        assert job.returncode == 0, job.stderr
        assert job.stdout.count("(in use)") == 1


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (signal.SIGKILL, r"process rank 1 with PID \d+ on node \S+ exited on signal 9"),
        (signal.SIGSTOP, r"hexpert: rank 1 has not answered rank 0 on \S+ for 4 s"),
    ],
)
def test_a_rank_that_dies_or_freezes_is_named(hexpert, model, number, message):
    options = ("--ctx", 512, "--rank-timeout", 4 if number == signal.SIGSTOP else 60)
    with serving_job(hexpert, model, 3, *options) as (server, ids):
        os.kill(ids[1], number)
        with contextlib.suppress(ConnectionError):
            assert server.ask(TEXT, {"prompt": [1], "max_tokens": 1}).status != 200
        assert re.search(message, server.process.communicate(timeout=120)[1])
        assert server.process.returncode != 0


def assert_refused(job, message):
    assert job.returncode == 1
    assert re.search(message, job.stderr), job.stderr


def test_a_rank_with_other_weights_is_named(hexpert, model, tmp_path):
    other = shutil.copy(model, tmp_path / "tuned.gguf")
    gguf.GGUFReader(other, "r+").tensors[-1].data.view("u1")[...] ^= 1
    job = run_job(hexpert, ("bench", model), ("bench", model), ("bench", other))
    assert_refused(job, r"hexpert: rank 2 on \S+ has another model file than rank 0")


def test_a_rank_without_the_file_is_named(hexpert, model, tmp_path):
    job = run_job(hexpert, ("bench", model), ("bench", tmp_path / "missing.gguf"))
    assert_refused(job, r"hexpert: rank 1 on \S+: .*missing.gguf")


def test_a_rank_without_the_memory_is_named(hexpert, model):
    job = run_job(hexpert, ("info", model), ("info", model, "--ram", "100M"))
    assert_refused(job, r"--ram allows 100 MiB, and the stage of rank 1 on \S+ needs \d+ MiB more")


def test_the_program_starts_without_mpi(hexpert):
    assert "libmpi" not in subprocess.check_output(["ldd", hexpert.path], text=True)
    loaded = hexpert("info", env={"LD_DEBUG": "files"}).stderr
    assert "libc.so" in loaded
    assert "libmpi" not in loaded


def test_gpus_must_be_usable(hexpert):
    assert "--device cpu" in hexpert("info", "--gpus", "0", "--device", "cpu", status=2).stderr
    assert "at most 16" in hexpert("info", "--gpus", ",".join("0" * 17), status=2).stderr
    assert re.search(
        "no CUDA|no usable|no GPU 999", hexpert("info", "--gpus", "999", status=1).stderr
    )
