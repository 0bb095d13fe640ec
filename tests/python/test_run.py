"""`hexpert run`, through pipes and on a terminal."""

import contextlib
import fcntl
import os
import pty
import re
import select
import subprocess
import termios

from serving import write_scripted_model

SCRIPTS = {
    "think": [b"<think>", b"Hm", b"</think>\n\n", b"Hi \xc3", b"\xa9\x1b[2J"],
    "yes": [b"Heard it"],
    "no": [b"Not heard"],
}
# It thinks, unless the last message is `?`, which asks about the conversation, or `forever`.
TEMPLATE = """
{%- set said = messages | map(attribute='content') | join('|') -%}
{{ said }}
{%- if said.endswith('?') %}{{ '@yes@' if said == EXPECTED else '@no@' }}
{%- elif not said.endswith('forever') %}@think@{% endif %}"""


def model_that_expects(tmp_path, said):
    template = TEMPLATE.replace("EXPECTED", repr(said))
    return write_scripted_model(tmp_path / "model.gguf", SCRIPTS, template)


def test_one_answer_goes_to_stdout_and_its_reasoning_to_stderr(hexpert, tmp_path):
    result = hexpert("run", model_that_expects(tmp_path, ""), "-p", "Hello")
    assert result.stdout == "Hi é\x1b[2J\n"
    assert result.stderr.startswith("Hm\n") and "decode: 5 tokens" in result.stderr


def test_piped_input_is_taken_as_written(hexpert, tmp_path):
    model = model_that_expects(tmp_path, 'S|Sum up\n\n"a"\r\n\\\ufffd?')
    data = b'"a"\r\n\\\xff?'
    for options, piped in [([], b"Sum up\n\n" + data), (["-p", "Sum up", "-f", "-"], data)]:
        result = hexpert("run", model, "-s", "S", *options, input=piped, text=False)
        assert result.stdout == b"Heard it\n"
    assert "empty" in hexpert("run", model, input="", status=1).stderr


def test_another_template_and_the_end_of_the_context(hexpert, tmp_path):
    model, template = model_that_expects(tmp_path, ""), tmp_path / "other.jinja"
    template.write_bytes(b"\xef\xbb\xbf{% if true %}\r\n{{ messages }}@yes@{% endif %}\r\n")
    assert hexpert("run", model, "-p", "a", "--template", template).stdout == "Heard it\n"
    template.write_text("\n{% if %}")
    assert "line 2" in hexpert("run", model, "-p", "a", "--template", template, status=1).stderr
    full = hexpert("run", model, "-p", "forever", "--ctx", 10)
    assert full.stdout == "rrr\n" and "context is full" in full.stderr
    assert "--ctx" in hexpert("run", model, "-p", "forever", "--ctx", 7, status=1).stderr


class Terminal:
    def __init__(self, descriptor):
        self.descriptor = descriptor
        self.unread = b""

    def expect(self, text):
        """Gives all that was shown up to the text."""
        while text.encode() not in self.unread:
            assert select.select([self.descriptor], [], [], 60)[0], self.unread
            self.unread += os.read(self.descriptor, 4096)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def type(self, keys, prompt="> "):
        self.expect(prompt)
        os.write(self.descriptor, keys.encode())


@contextlib.contextmanager
def chatting(hexpert, model, *options):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [hexpert.path, "run", model, "-t", "1", *options],
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        env=hexpert.environment({"LC_ALL": "C", "TERM": "xterm"}),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as process:
        try:
            yield Terminal(ours)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_editing_history_and_ctrl_c(hexpert, tmp_path):
    reply = "Hi é\x1b[2J"
    model = model_that_expects(tmp_path, f"日本|{reply}|日本|{reply}|a\nb|{reply}|c\nd?")
    with chatting(hexpert, model, "--ctx", "1000000") as terminal:
        terminal.type("forever\r")
        terminal.expect("rrrr")
        terminal.type("\x03", "r")
        terminal.type("/clear\r")
        terminal.expect("\n")
        terminal.type("dropped")
        terminal.type("\x03", "dropped")
        terminal.type("本x\x7f\x01日\r")  # backspace, then to the start of the line
        assert "Hi é[2J" in terminal.expect("decode")
        terminal.type("\x1b[A\r")  # the line before
        terminal.expect("decode")
        terminal.type("a\\\r")
        terminal.type("b\r", ". ")
        terminal.expect("decode")
        terminal.type("c\rd?\r")  # as if pasted
        assert "Heard it" in terminal.expect("decode")
        terminal.type("\x04")


def test_a_long_chat_forgets_its_oldest_messages(hexpert, tmp_path):
    with chatting(hexpert, model_that_expects(tmp_path, "b" * 30 + "?"), "--ctx", "64") as terminal:
        terminal.type("a" * 30 + "\r")
        terminal.expect("decode")
        terminal.type("b" * 30 + "?\r")
        terminal.expect("oldest messages are left out")
        terminal.expect("Heard it")
        terminal.type("/exit\r")


def test_a_paste_that_is_too_long_is_refused_and_the_conversation_kept(hexpert, tmp_path):
    model = model_that_expects(tmp_path, "a|Hi é\x1b[2J|b?")
    with chatting(hexpert, model, "--ctx", "64") as terminal:
        terminal.type("a\r")
        terminal.expect("decode")
        terminal.type("a long line\r" * 20)
        assert "left out" not in terminal.expect("use a larger --ctx")
        terminal.type("b?\r")
        assert "Heard it" in terminal.expect("decode")
        terminal.type("/bye\r")


def test_the_chats_commands(hexpert, tmp_path):
    model = model_that_expects(tmp_path, "Be terse.|/no_think|Hi é\x1b[2J|/help me?")
    with chatting(hexpert, model, "-s", "Be wordy.", "--ctx", "200") as terminal:
        terminal.type("/help\r")
        assert {"/system", "/clear", "/bye"} < set(terminal.expect("goes on").split())
        terminal.type("/system\r")
        terminal.expect("Be wordy.")
        terminal.type("/claer\r")
        terminal.expect("did you mean `/clear`?")
        terminal.type("/no_think\r")
        terminal.expect("Hi é[2J\r\n")
        speeds = r"\x1b\[2mprefill [\d.]+ tokens/s, decode [\d.]+ tokens/s, context 26 of 200"
        assert re.fullmatch(speeds, terminal.expect("\x1b[0m\r\n"))
        terminal.type("/system  Be terse.\r")
        terminal.expect("is set")
        terminal.type("/help me?\r")
        assert "Heard it" in terminal.expect("decode")
        terminal.type("/bye \r")


def test_a_question_needs_no_option_and_takes_piped_input(hexpert, tmp_path):
    model = model_that_expects(tmp_path, "Why?\n\nOr not?")
    assert hexpert("run", model, "Why?", input="Or not?").stdout == "Heard it\n"
    assert hexpert("run", "Why?\n\nOr not?", "-m", model, input="").stdout == "Heard it\n"
    assert hexpert("run", model, "-p", "Why?", input="Or not?").stdout == "Not heard\n"


def test_a_real_model_answers(hexpert, smollm):
    question = "What is the capital of France?"
    assert "Paris" in hexpert("run", smollm, "--temp", 0, "-n", 20, input=question).stdout
