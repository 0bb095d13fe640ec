"""The command line as a user meets it: help, exit statuses, streams and files."""

import json
import os
import re
import resource
import shutil
import subprocess

import numpy as np
import numpy_models
import pytest
import tiny_models
from gguf_edit import rewrite

COMMANDS = ["complete", "bench", "logits", "perplexity", "info", "tokenize", "convert", "synth"]
COMMANDS += ["download", "list", "rm"]


@pytest.fixture(scope="module")
def model(hexpert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèle with spaces")
    numpy_models.build("llama-biases", folder)
    hexpert("convert", folder, folder / "tiny model.gguf", "--quant", "f32")
    return folder / "tiny model.gguf"


def prompt_length(result):
    return int(re.search(r"prefill: (\d+) tokens", result.stderr)[1])


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(hexpert, command):
    assert f"\n  {command} " in hexpert("--help").stdout
    assert f"Example:\n  hexpert {command} " in hexpert(command, "--help").stdout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "Usage"),
        ("fly", "no command `fly`"),
        ("sevre", "did you mean `serve`?"),
        ("-m model.gguf", "options follow the command"),
        ("run m --tmep 0", "no option `--tmep`; did you mean `--temp`?"),
        ("run m -temp 0", "did you mean `--temp`?"),
        ("run m --thread 1", "did you mean `--threads`?"),
        ("run m --ctxsize 1", "did you mean `--ctx-size`?"),
        ("run m --zebra", "no option `--zebra`\n"),
        ("run m a -p b", "`a` is one argument too many"),
        ("run m -c", "-c needs a value"),
        ("run m -c many", "-c takes an integer"),
        ("run m -ctk q5_1", "-ctk takes one of f16|q8_0|q4_0"),
        ("run m --jinja=1", "takes no value"),
        ("run m --lora a.gguf", "--lora is not supported: merge"),
        ("run m -no-cnv", "`hexpert complete`"),
        ("complete", "MODEL is missing"),
        ("complete m", "-p TEXT or -f FILE"),
        ("complete m -p a -f b", "-p TEXT or -f FILE"),
        ("complete m -p", "-p needs a value"),
        ("complete m -p a b", "`b` is one argument too many"),
        ("complete m -p a --colour", "no option `--colour`"),
        ("complete m -p a -n -3", "--tokens takes an integer"),
        ("complete m -p a -n 1,2", "--tokens takes an integer"),
        ("complete m -p a --seed 99999999999999999999", "--seed takes an integer"),
        ("complete m -p a --temp nan", "--temp takes a number"),
        ("complete m -p a --top-p=1.5", "--top-p takes a number"),
        ("complete m -p a --no-graphs=1", "takes no value"),
        ("info --kv q3", "f16|q8_0|q4_0"),
        ("info --gpu-memory 8", "such as 8G"),
        ("info --gpu-memory=-8G", "such as 8G"),
        ("info --gpu-memory nanG", "such as 8G"),
        ("info --gpu-memory 1e30T", "such as 8G"),
        ("info --experts ram", "auto|cpu|gpu"),
        ("info -t 0", "--threads"),
        ("logits m --ids 1,,2 -o x", "comma-separated"),
        ("logits m --ids 1, -o x", "comma-separated"),
        ("logits m --ids [1, 2] -o x", "quote a list that has spaces"),
        ("logits m --ids [] -o x", "comma-separated"),
        ("logits m --ids 1] -o x", "comma-separated"),
        ("logits m --ids 1", "--output is missing"),
        ("bench m -p 0 -n 0", "nothing to time"),
        ("bench m --parallel 8 --batch 4", "--batch"),
    ],
)
def test_bad_usage_exits_with_2(hexpert, line, words):
    result = hexpert(*line.split(), status=2)
    assert words in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("complete ./absent.gguf -p a", "absent.gguf"),
        ("complete MODEL -f absent.txt", "absent.txt"),
        ("complete MODEL -f .", "directory"),
        ("complete MODEL -p 0123456789 --ctx 5", "11 tokens don't fit the context of 5"),
        ("logits MODEL --ids 1,320 -o out.npy", "token id 320"),
        ("logits MODEL --ids 1,-1 -o out.npy", "token id -1"),
        ("logits MODEL --ids 1 -o absent/out.npy", "absent/out.npy"),
        ("logits MODEL --ids 1,2,3,4,5,6,7,8 -o /dev/full", "No space"),
        ("perplexity MODEL -f /dev/null", "at least 4 tokens"),
        ("bench MODEL -p 100 --ctx 50", "--ctx of 128"),
        ("info --cpu-tier z80", "z80"),
    ],
)
def test_bad_input_exits_with_1_and_leaves_no_file(hexpert, model, tmp_path, line, words):
    arguments = [model if word == "MODEL" else word for word in line.split()]
    result = hexpert(*arguments, status=1, cwd=tmp_path)
    assert words in result.stderr
    assert result.stdout == ""
    assert list(tmp_path.iterdir()) == []


def test_a_failed_write_keeps_the_old_logits(hexpert, model, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    output = tmp_path / "out.npy"
    output.write_text("old")
    hexpert("logits", model, "--ids", "1,2,3", "-o", output, status=1, preexec_fn=limit_files)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_logits_take_the_output_of_tokenize(hexpert, model, tmp_path):
    printed = hexpert("tokenize", model, "-p", "one two").stdout
    hexpert("logits", model, "--ids", printed, "-o", tmp_path / "a.npy")
    ids = ",".join(map(str, json.loads(printed)))
    (tmp_path / "b.npy").touch()
    (tmp_path / "link").symlink_to("b.npy")
    assert hexpert("logits", model, "--ids", ids, "-o", tmp_path / "link").stderr == ""
    assert len(np.load(tmp_path / "a.npy")) == len(json.loads(printed)) > 1
    assert (tmp_path / "a.npy").read_bytes() == (tmp_path / "b.npy").read_bytes()


def test_no_output_replaces_a_models_file(hexpert, model, tmp_path):
    folder = shutil.copytree(model.parent, tmp_path / "folder")
    own = folder / model.name
    (tmp_path / "link").symlink_to(own)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for arguments in [
        ["logits", own, "--ids", 1, "-o", own],
        ["logits", own, "--ids", 1, "-o", tmp_path / "link"],
        ["logits", folder, "--ids", 1, "-o", folder / "config.json"],
        ["logits", f"{folder}:f16", "--ids", 1, "-o", folder / "model.safetensors"],
        ["convert", folder, folder / "model.safetensors"],
    ]:
        assert "would be overwritten" in hexpert(*arguments, status=1).stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    hexpert("convert", folder, own, "--quant", "f16")
    assert own.stat().st_size < len(before[own])


def test_every_command_tells_of_nan_weights(hexpert, model, tmp_path):
    norm = np.full(256, np.nan, np.float32)
    path = rewrite(model, tmp_path / "nan.gguf", tensors={"output_norm.weight": norm})
    result = hexpert("logits", path, "--ids", "1,2,3", "-o", tmp_path / "out.npy")
    assert "warning: 3 of 3 rows hold NaN" in result.stderr
    assert np.isnan(np.load(tmp_path / "out.npy")).all()
    for line in ["complete -p a", "perplexity -f -"]:
        assert "damaged" in hexpert(*line.split(), path, input="one two", status=1).stderr


@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_a_closed_stream_sends_no_message_into_a_file(hexpert, model, tmp_path, closed):
    def run(*arguments, status=0):
        def close():
            for descriptor in closed:
                os.close(descriptor)

        env = {"HEXPERT_CACHE": str(tmp_path / "cache")}
        return hexpert(*arguments, status=status, env=env, preexec_fn=close)

    run("convert", model.parent, tmp_path / "out.gguf", "--quant", "f32")
    assert (tmp_path / "out.gguf").read_bytes() == model.read_bytes()
    run("logits", model, "--ids", 1, "--ctx", 1 << 16, "-o", tmp_path / "out.npy")  # it warns
    assert np.load(tmp_path / "out.npy").shape == (1, tiny_models.VOCABULARY)
    run("download", model.parent, status=int(1 in closed))
    cached = [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert any(data.startswith(b"GGUF") for data in cached)
    assert not any(b"100% of" in data for data in cached)


@pytest.mark.parametrize("key", ["general.architecture", "tokenizer.ggml.pre"])
def test_control_codes_in_metadata_do_not_reach_the_terminal(hexpert, model, tmp_path, key):
    path = rewrite(model, tmp_path / "m.gguf", keys={key: "a\x9b2J\x1b[2J\x85ě😛"})
    assert "a?2J?[2J?ě😛" in hexpert("complete", path, "-p", "a", status=1).stderr
    path.write_bytes(path.read_bytes().replace(b"a\xc2\x9b2J", b"ab\x9b2J"))
    assert b"\x9b2J" not in hexpert("complete", path, "-p", "a", status=1, text=False).stderr


@pytest.mark.slow  # sanitizers reserve terabytes of address space
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("complete MODEL -p a --ctx 1000000", "has room for 200 MiB"),
        ("info -t 1024", "can't start 1024 threads"),
        ("info large.gguf", "can't map its 1.0 GiB"),
    ],
)
def test_running_out_of_address_space_names_the_limit(hexpert, model, tmp_path, line, words):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (200 << 20, 200 << 20))

    os.truncate(shutil.copy(model, tmp_path / "large.gguf"), 1 << 30)
    command, *rest = [model if word == "MODEL" else word for word in line.split()]
    result = hexpert(
        command, "--device", "cpu", "-t", 1, *rest, status=1, preexec_fn=limit, cwd=tmp_path
    )
    assert words in result.stderr
    assert "`ulimit -v` limits this process to 200.0 MiB" in result.stderr


def test_a_full_disk_is_named_with_the_files_size(hexpert, model, tmp_path):
    script = 'mount -t tmpfs -o size=64k none "$0" && exec "$@"'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if subprocess.run([*small_disk, "true"], check=False).returncode != 0:
        pytest.skip("this user may not mount a file system in a namespace")
    command = [hexpert.path, "convert", model.parent, tmp_path / "out.gguf", "--quant", "f32"]
    result = subprocess.run([*small_disk, *command], capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert f"no room for the {model.stat().st_size / 2**20:.1f} MiB of" in result.stderr


def test_a_closed_pipe_is_an_error_and_not_a_signal(hexpert, model):
    reader, writer = os.pipe()
    os.close(reader)
    command = [hexpert.path, "complete", model, "-p", "a"]
    result = subprocess.run(
        command, stdout=writer, stderr=subprocess.PIPE, env=hexpert.environment(), check=False
    )
    os.close(writer)
    assert result.returncode == 1
    assert b"could not write to stdout" in result.stderr


def test_a_prompt_file_is_taken_as_written_less_its_mark(hexpert, model, tmp_path):
    text = "one\r\ntwo é"
    path = tmp_path / "mon fichier é.txt"
    path.write_bytes(b"\xef\xbb\xbf" + text.encode())
    expected = hexpert("complete", model, "-p", text, "-n", 12)
    assert prompt_length(expected) == len(tiny_models.make_tokenizer().encode(text))
    for source, options in [(path, {}), ("-", {"input": text})]:
        result = hexpert("complete", model, "-f", source, "-n", 12, **options)
        assert (result.stdout, prompt_length(result)) == (expected.stdout, prompt_length(expected))


def test_control_tokens_in_a_prompt_stay_text_unless_asked(hexpert, model):
    arguments = ["complete", model, "-p", tiny_models.EOS, "-n", 0]
    assert prompt_length(hexpert(*arguments)) > 8
    assert prompt_length(hexpert(*arguments, "--special")) == 2
    assert prompt_length(hexpert("complete", model, "-p", "", "-n", 0)) == 1


def test_sampling_follows_the_seed_and_the_filters(hexpert, model):
    def text(*options):
        return hexpert("complete", model, "-p", "the", "-n", 16, *options).stdout

    greedy = text("--temp", 0)
    assert text("--seed", 1) == text("--seed", 1, "-t", 3)
    assert len({greedy, text("--seed", 1), text("--seed", 2)}) == 3
    assert text("--seed", -1, "--temp", 9) != text("--seed", -1, "--temp", 9)
    for option in [("--top-k", 1), ("--top-p", 0), ("--top-p", 1e-8), ("--min-p", 1)]:
        assert text("--seed", 1, *option) == greedy


def scripted_model(source, target, script):
    """A model that follows each token of `script` with the next, by passing layers by."""
    embedding, output = np.zeros((2, tiny_models.VOCABULARY, 256), np.float32)
    for index, (token, successor) in enumerate(zip(script, script[1:], strict=False)):
        embedding[token, index] = 1000
        output[successor, index] = 1
    tensors = {"token_embd.weight": embedding, "output.weight": output}
    return rewrite(source, target, tensors=tensors)


def test_generation_ends_at_an_end_token_a_count_or_the_context(hexpert, model, tmp_path):
    tokenizer = tiny_models.make_tokenizer()
    script = [*tokenizer.encode("Ax日😀"), tiny_models.EOS_ID, tokenizer.encode("Z")[-1]]
    path = scripted_model(model, tmp_path / "scripted.gguf", script)
    arguments = ["complete", path, "-p", "A", "--temp", 0]
    assert hexpert(*arguments, text=False).stdout.decode() == "x日😀\n"
    assert hexpert(*arguments, "-n", 6, text=False).stdout.decode() == "x日\ufffd\n"
    cut = hexpert(*arguments, "--ctx", 5)
    assert cut.stdout == "x日\n"
    assert "context is full" in cut.stderr
    assert "decode: 3 tokens" in cut.stderr


def test_broken_utf8_is_replaced_as_python_does_it(hexpert, model, tmp_path):
    """Overlong forms, a surrogate, too high a code point, and cut-off and whole characters."""
    data = bytes.fromhex("c080 e09f81 eda082 f08f8384 f4908586 f587 e28841 f1898ac3a9 ef8b8c f38d")
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in printable]
    spellings = [chr(byte if byte in printable else 256 + moved.index(byte)) for byte in data]
    script = tiny_models.make_tokenizer().convert_tokens_to_ids(["Z", *spellings, tiny_models.EOS])
    path = scripted_model(model, tmp_path / "scripted.gguf", script)
    result = hexpert("complete", path, "-p", "Z", "--temp", 0, text=False)
    assert result.stdout.decode() == data.decode(errors="replace") + "\n"


def test_bench_can_skip_a_phase(hexpert, model):
    report = json.loads(hexpert("bench", model, "-p", 0, "-n", 2, "-r", 1, "--json").stdout)
    assert report["prefill_tok_s"] is None
    assert report["decode_tok_s"] > 0
    table = hexpert("bench", model, "-p", 5, "-n", 0, "-r", 1).stdout.splitlines()
    assert [line.split()[:2] for line in table] == [["phase", "tokens"], ["prefill", "5"]]


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss"])
def test_bench_returns_to_a_depth_past_a_state_or_window(hexpert, tmp_path, name):
    numpy_models.build_any(name, tmp_path)
    options = ["-p", 200, "-n", 2, "-d", "300,70", "--parallel", "1,2", "-r", 1, "--json"]
    cases = json.loads(hexpert("bench", tmp_path, *options).stdout)["cases"]
    assert [case["depth"] for case in cases if case["tok_s"] > 0] == [300] * 3 + [70] * 3


def test_bench_profile_accounts_for_every_layer_and_weight(hexpert, model):
    arguments = ["bench", model, "-p", 0, "-n", 3, "-r", 1, "--profile"]
    (case,) = json.loads(hexpert(*arguments, "--json").stdout)["cases"]
    stages = {stage["name"]: stage for stage in case["stages"]}
    layers = int(re.search(r"layers\s+(\d+)", hexpert("info", model).stdout)[1])
    per_layer = ["qkv", "rope", "attention", "output", "gate and up", "down"]
    assert {name: stage["calls"] for name, stage in stages.items()} == {
        **dict.fromkeys(["embedding", "logits", "sampling"], 3),
        **dict.fromkeys(per_layer, 3 * layers),
    }
    # Only norms and biases belong to no stage.
    read = sum(stage["bytes"] for stage in stages.values())
    assert 0.95 < read / (3 * case["bytes_per_token"]) <= 1
    assert "gate and up" in hexpert(*arguments).stdout


def test_info_gives_the_shape_and_the_memory(hexpert, model):
    assert "tier        reference" in hexpert("info", "--cpu-tier", "reference").stdout
    text = hexpert("info", model, "--ctx", 4096, "--kv", "q8_0").stdout
    assert "2 of width 256" in text
    assert "8 query and 2 key-value, of size 64" in text
    assert f"{4096 * 2 * 2 * 2 * 68 / 2**20:.1f} MiB for 4096 tokens in Q8_0" in text


def test_info_checks_every_operation_on_request(hexpert, model):
    lines = hexpert("info", "--check", "--device", "cpu", "-t", 2).stdout.splitlines()
    errors = {line[2:28].strip(): float(line[28:-2]) for line in lines if line.endswith(" ok")}
    assert errors["matmul of F32"] < 1e-5 < errors["matmul of IQ1_M"] < 0.02
    assert {"attention of Q4_0", "Gated DeltaNet", "top-p"} < errors.keys()
    assert lines[-1] == "Every operation agrees with the reference."
    assert "takes no model" in hexpert("info", model, "--check", status=2).stderr


def test_limits_on_a_gpu_leave_the_cpu_alone(hexpert, model):
    def plan(*options):
        return hexpert("info", model, "--device", "cpu", *options).stdout.partition("Memory")[2]

    assert "weights" in plan()
    assert plan("--gpu-memory", "1.5kib", "--experts", "cpu", "--stream-from", 9) == plan()
