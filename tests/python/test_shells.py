"""The man pages and shell completion, as they are installed."""

import os
import pty
import re
import shutil
import subprocess

import pytest
from conftest import ROOT, unavailable
from test_run import Terminal


@pytest.fixture(scope="module")
def share(hexpert, tmp_path_factory):
    root = tmp_path_factory.mktemp("a root")
    command = ["cmake", "--install", hexpert.path.parent, "--prefix", "/opt"]
    subprocess.run(command, env=os.environ | {"DESTDIR": str(root)}, check=True)
    return root / "opt/share"


def need(program):
    return shutil.which(program) or unavailable(f"{program} is not installed")


def test_each_command_has_a_man_page_with_all_its_help(hexpert, share):
    def rendered(name):
        command = [need("groff"), "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=400n"]
        result = subprocess.run(
            [*command, share / f"man/man1/{name}.1"], capture_output=True, text=True, check=True
        )
        assert result.stderr == ""
        return " ".join(result.stdout.split())

    commands = re.findall(r"^  (\w+) +(.*)", hexpert("--help").stdout, re.MULTILINE)
    assert len(commands) == len(list(share.glob("man/man1/hexpert-*.1"))) > 10
    overview = rendered("hexpert")
    for command, summary in commands:
        assert f"hexpert-{command}(1) {summary}" in overview
        page = rendered(f"hexpert-{command}")
        lines = re.findall(r"^  .*", hexpert("help", command).stdout, re.MULTILINE)
        assert lines and [line for line in lines if " ".join(line.split()) not in page] == []
    page = rendered("hexpert-run")
    assert "-c, --ctx-size VALUE the same as --ctx" in page and "--alias" not in page


SETUPS = {
    "bash": ("--norc", "source '{}/bash-completion/completions/hexpert'"),
    "zsh": ("-f", "fpath+=('{}/zsh/site-functions'); autoload compinit; compinit -uD"),
    "fish": ("--no-config", "source '{}/fish/vendor_completions.d/hexpert.fish'"),
}
COMPLETIONS = {
    "perp": "perplexity",
    "serve --max-q": "serve --max-queue",
    "run --kv q8": "run --kv q8_0",
    "run -ctk q4": "run -ctk q4_0",
    "run --device=cu": "run --device=cuda",
    "run owner/g": "run owner/gguf:Q8_0",
    "rm owner/gguf:Q": "rm owner/gguf:Q8_0",
    "run my": "run my model.gguf",
    "run -f my": "run -f my model.gguf",
    "run --file=my": "run --file=my model.gguf",
    "run --ctx my": "run --ctx my",
}


@pytest.mark.parametrize("shell", SETUPS)
def test_tab_completes_commands_options_values_models_and_files(hexpert, share, tmp_path, shell):
    """The program on the PATH echoes any command line that is entered."""
    (tmp_path / "my model.gguf").touch()
    (tmp_path / "hexpert").write_text(
        f'#!/bin/sh\n[ "$1" = --complete ] && exec "{hexpert.path}" "$@"\necho "GOT<$*>"\n'
    )
    (tmp_path / "hexpert").chmod(0o755)
    (tmp_path / ".cache/hexpert").mkdir(parents=True)
    cache = ROOT / "tests/released/cache.tar.gz"
    subprocess.run(["tar", "-xf", cache, "-C", tmp_path / ".cache/hexpert"], check=True)
    flag, setup = SETUPS[shell]
    ours, theirs = pty.openpty()
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "dumb"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(
        ["setsid", "--ctty", need(shell), flag], **streams, env=env, cwd=tmp_path
    ) as process:
        try:
            terminal = Terminal(ours)
            os.write(ours, f"{setup.format(share)}\n".encode())
            for typed, expected in COMPLETIONS.items():
                os.write(ours, f"hexpert {typed}\t\n".encode())
                terminal.expect("GOT<")
                assert terminal.expect(">") == expected
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
