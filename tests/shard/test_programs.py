"""mlx-lm's own programs, unchanged, on a split model."""

import json
import subprocess
import sys
from pathlib import Path

import mlx_lm
import pytest
from jobs import ROOT, TIMEOUT_S, execute, run_command, started

GENERATE = Path(sys.executable).with_name("mlx_lm.generate")
PROMPT = "Tell me about cables."


@pytest.fixture
def model(checkpoint):
    return checkpoint("llama")


def arguments(model, *more):
    return ["--model", model, "--max-tokens", 12, "--verbose", "False", *more]


def alone(folder):
    model, tokenizer = mlx_lm.load(folder)
    messages = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    return mlx_lm.generate(model, tokenizer, prompt, max_tokens=12) + "\n"


def with_input(command, text):
    with started(command, stdin=subprocess.PIPE) as job:
        out, err = job.communicate(text, timeout=TIMEOUT_S)
    assert job.returncode == 0, err
    return out


def test_generate_answers_once_and_says_how_it_split_in_one_line(model):
    program = [sys.executable, "-m", "mlx_lm.generate", *arguments(model, "--prompt", PROMPT)]
    job = execute(run_command(3, program))
    assert (job.status, job.out) == (0, alone(model)), job.err
    assert job.err == (
        f"boltmesh: splitting {model} (11.8 MB) by tensor over 3 ranks; "
        "the ranks hold 4.3 MB, 4.3 MB and 4.3 MB; the fast fence is on for decode steps only\n"
    )


def test_generate_reads_its_prompt_and_drafts_through_a_pipeline(model, checkpoint):
    draft = checkpoint("llama", num_hidden_layers=4, seed=1)
    program = [sys.executable, "-m", "mlx_lm.generate"]
    program += arguments(model, "--prompt", "-", "--draft-model", draft, "--num-draft-tokens", 9)
    command = run_command(2, program, options=["--split", "pipeline"])
    assert with_input(command, PROMPT) == alone(model)


def test_generate_samples_the_same_tokens_on_every_rank_without_a_seed(model):
    # Ranks that sampled differently would stop at different tokens, and the job would fail.
    stops = ["--extra-eos-token", *"abcdefghijklmnopqrstuvwxyz"]
    program = [GENERATE, "--model", model, "--temp", 5, "--max-tokens", 1000, *stops]
    job = execute(run_command(3, program))
    assert job.status == 0, job.err
    # The first token may be one of the stops.
    assert job.out.count("Generation: ") + job.out.count("No text generated") == 1


@pytest.mark.parametrize(
    ("shell", "options", "reason"),
    [
        (["sh", "-c", 'exec "$@"', "sh"], [], "it is not the program that `boltmesh run` started"),
        ([], ["--split", "stock"], "--split stock asks for that"),
    ],
)
def test_generate_says_when_it_runs_copies(model, shell, options, reason):
    program = [
        *shell,
        sys.executable,
        "-m",
        "mlx_lm.generate",
        *arguments(model, "--prompt", PROMPT),
    ]
    job = execute(run_command(2, program, options=options))
    assert job.status == 0, job.err
    assert sorted(job.out) == sorted(alone(model) * 2)
    assert job.err.count(f"every rank runs its own copy of mlx_lm.generate, because {reason}") == 1


@pytest.mark.parametrize("program", ["generate", "server"])
def test_a_refusal_is_printed_once_with_a_split_that_works(checkpoint, program):
    words = [
        GENERATE.with_name(f"mlx_lm.{program}"),
        "--model",
        checkpoint("llama", num_hidden_layers=2),
    ]
    words += ["--port", 0] if program == "server" else []
    job = execute(run_command(3, words, options=["--split", "pipeline"]))
    assert job.status == 1 and "Traceback" not in job.err, job.err
    assert (
        job.err.count(
            "as a pipeline of 3 stages\n  it has only 2 layers\n  next: use --split tensor"
        )
        == 1
    )


def test_chat_keeps_its_cache_over_turns(model):
    chat = [GENERATE.with_name("mlx_lm.chat"), "--model", model, "--max-tokens", 12]
    out = with_input(run_command(2, [*chat, "--pipeline"]), f"{PROMPT}\nAnd more.\nq\n")
    assert out.count(alone(model)) == 1


def test_benchmark_times_a_batch(model):
    sizes = ["--prompt-tokens", 20, "--generation-tokens", 4, "--batch-size", 2, "--num-trials", 1]
    job = execute(
        run_command(3, [GENERATE.with_name("mlx_lm.benchmark"), "--model", model, *sizes])
    )
    assert job.status == 0, job.err
    assert job.out.count("Averages: ") == 1


def test_gradients_match_one_process_by_tensor_and_are_refused_by_a_pipeline(checkpoint):
    names = ("qwen3_moe", "olmo2", "deepseek_v3", "gpt_neox")
    folders = [checkpoint(name, num_hidden_layers=2) for name in names]
    folders.append(
        checkpoint("llama", num_hidden_layers=2, vocab_size=42_005, tie_word_embeddings=True)
    )
    program = [sys.executable, ROOT / "tests/shard/programs/gradients.py", *folders]
    job = execute(run_command(2, program))
    assert job.status == 0, job.err
    ranks = [json.loads(line) for line in job.out.splitlines()]
    assert len(ranks) == 2
    for rank in ranks:
        assert all(error < 1e-3 for _, error in rank["errors"]), rank
        assert "gradients do not pass between the stages of a pipeline" in rank["pipeline"]


@pytest.mark.parametrize("options", [[], ["--shares", "2,1"]])
def test_an_unknown_mlx_lm_uses_its_own_loader_unless_flags_need_ours(model, options):
    script = "import sys, mlx_lm; mlx_lm.__version__ = '9.0.0'; "
    script += (
        "print(type(mlx_lm.utils.sharded_load(sys.argv[1])[0].layers[0].mlp.up_proj).__name__)"
    )
    job = execute(run_command(2, [sys.executable, "-c", script, model], options=options))
    assert job.err.count("splits models with mlx-lm 0.32.x, and this is 9.0.0") == 1, job.err
    if options:
        assert (job.status, job.out) == (1, "")
    else:
        assert (job.status, job.out) == (0, "AllToShardedLinear\n" * 2)
        assert "using mlx-lm's own loader" in job.err
