"""Write the fixtures of test_released_formats.py with the code of a released commit.

    python tests/released/generate.py COMMIT

Run it from a clone, with a Python and torch that COMMIT supports (here 3.12 and 2.11). It replaces
tests/released/COMMIT/, which holds the inputs, the token stores, run directories stopped halfway,
and expected.json: the samples and losses of uninterrupted runs, and the logits of exports.
"""

import json
import os
import pkgutil
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent
STORED_ROOT = Path("/tmp/released")  # the prefix of every absolute path in the fixtures
STEP_COUNT = 6
STOP_STEP = 3
BATCH_SIZE = 4
PROMPT_IDS = [5, 9, 14, 7, 21]
WORDS = ["red", "green", "blue", "one", "two", "three", "cat", "dog", "runs", "sits", "and", "the"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<e>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def write_model(directory, model_type, **config):
    import torch
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    special_tokens = ["<eos>", "<s>", "<e>", "<unk>"]
    tokens = [*special_tokens, *"abcdefghijklmnopqrstuvwxyz \n"]
    backend = Tokenizer(
        models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(special_tokens)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(directory)
    config |= {"vocab_size": len(tokens), "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 128}
    config |= {"initializer_range": 0.3, "bos_token_id": None, "eos_token_id": 0}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config))
    model.save_pretrained(directory)


def write_data(directory):
    generator = random.Random(0)

    def make_text(max_words=2):
        return " ".join(generator.choices(WORDS, k=generator.randint(1, max_words)))

    def make_token_record():
        ids = generator.choices(range(4, 32), k=generator.randint(4, 24))
        return {"input_ids": ids, "labels": [-100, -100, *ids[2:]]}

    def make_conversation():
        roles = ["user", "assistant"] * generator.randint(1, 2)
        return {"messages": [{"role": role, "content": make_text()} for role in roles]}

    def make_instruction():  # 21a394d ignores `history`
        history = [[make_text(1), make_text(1)]]
        return {"instruction": make_text(), "output": make_text(), "history": history}

    factories = {
        "text": lambda: {"text": make_text(8)},
        "tokens": make_token_record,
        "chat": make_conversation,
        "history": make_instruction,
    }
    directory.mkdir()
    for name, make_record in factories.items():
        lines = (json.dumps(make_record()) + "\n" for _ in range(12))
        (directory / f"{name}.jsonl").write_text("".join(lines))
    (directory / "plain.txt").write_text("\n\n".join(make_text(8) for _ in range(10)))


def build_cases(root, commit):
    """Return the settings of each run, without `run.dir`."""
    common = {"train.steps": STEP_COUNT, "train.global_batch": BATCH_SIZE, "optim.lr": 0.02}
    common |= {"train.precision": "fp32", "train.device": "cpu", "parallel.ranks": 2}
    text = common | {
        "model.source": f"{root}/llama",
        "data.train": [f"{root}/data/text.jsonl"],
        "data.seq_len": 16,
        "data.cache": f"{root}/cache",
    }
    tokens = text | {"data.train": [f"{root}/data/tokens.jsonl"], "parallel.tp": 2}
    if commit == "6b3eadc":
        plain = {"data.train": [f"{root}/data/plain.txt"], "data.separator": "\n\n"}
        return {"text": text | plain, "tokens": tokens}
    data_parallel = text | {"parallel.tp": 1, "parallel.cp": 1, "parallel.pp": 1}
    chat = data_parallel | {"data.seq_len": 128, "optim.name": "sgd", "optim.lr": 0.1}
    mixture = {
        "data.train": [f"{root}/data/{name}" for name in ("text.jsonl", "tokens.jsonl")],
        "data.weights": [0.7, 0.3],
        "data.reweight": ["5:0.2,0.8"],
        "data.skip": ["2-2"],
        "data.valid_share": 0.2,
    }
    instructions = {
        "data.train": [f"{root}/data/history.jsonl"],
        "data.prompt_field": "instruction",
        "data.completion_field": "output",
    }
    return {
        "text": data_parallel | {"parallel.zero": 3},
        "lora": data_parallel | {"lora.rank": 2},
        "mixture": data_parallel | mixture,
        "gpt_neox": text | {"model.source": f"{root}/gpt_neox"},
        "chat": chat | {"data.train": [f"{root}/data/chat.jsonl"]},
        "history": chat | instructions,
        "fit": common,
    }


def format_samples(read_rows):
    """Return a string with the tokens and targets of each sample that a run trains on."""
    count = STEP_COUNT * BATCH_SIZE
    rows = read_rows(range(count), count)
    return [
        " ".join(map(str, [*tokens[:length], "->", *targets[:length]])).replace("-100", "_")
        for tokens, targets, length in zip(rows.tokens, rows.targets, rows.lengths, strict=True)
    ]


def compute_logits(model_directory):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    return model(torch.tensor([PROMPT_IDS])).logits[0, -1].tolist()


def read_losses(run_directory):
    lines = Path(run_directory, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def record_fit_run(stopped, uninterrupted):
    import fit_task
    import torch

    import shardwright

    dataset = fit_task.NoisyDataset()
    for settings in (stopped, uninterrupted):
        shardwright.fit(fit_task.build_model, dataset, fit_task.compute_loss, settings)
    model = shardwright.load(fit_task.build_model(), stopped["run.dir"]).eval()
    return {"outputs": model(torch.eye(4)).flatten().tolist()}


def open_released_samples(settings):
    """Return the released commit's function that reads training rows.

    The public API does not expose the sample order. These are the private names of commits 6b3eadc
    and 21a394d, and not those of the current source, so they must not follow its renames.
    """
    load = pkgutil.resolve_name("shardwright.settings.load:load")
    job = pkgutil.resolve_name("shardwright.training.job:prepare_training")(load(settings, {}))
    if hasattr(job, "samples"):
        return job.samples["train"].rows
    samples_class = pkgutil.resolve_name("shardwright.data.packing:Samples")
    return samples_class(job.stores["train"], job.settings.data.seq_len, job.settings.run.seed).rows


def record_language_model_run(stopped, uninterrupted):
    import shardwright

    for settings in (stopped, uninterrupted):
        shardwright.train(settings)
    samples = format_samples(open_released_samples(uninterrupted))
    export = shardwright.export(
        stopped["run.dir"], f"{uninterrupted['run.dir']}-export", None, "float32"
    )
    return {"samples": samples, "logits": compute_logits(export)}


def record_commit(commit):
    """Runs in a process that imports `shardwright` from the released commit."""
    import shardwright

    root = STORED_ROOT / commit
    expected = {}
    write_model(root / "llama", "llama")
    write_data(root / "data")
    if commit != "6b3eadc":
        write_model(root / "gpt_neox", "gpt_neox", rotary_pct=1.0)
        shardwright.probe(root / "cluster.json", parallel={"ranks": 2}, train={"device": "cpu"})
    for name, settings in build_cases(root, commit).items():
        stopped = settings | {"run.dir": f"{root}/run-{name}", "train.stop_after": STOP_STEP}
        uninterrupted = settings | {"run.dir": f"{STORED_ROOT}/uninterrupted-{name}"}
        record = record_fit_run if name == "fit" else record_language_model_run
        expected[name] = record(stopped, uninterrupted)
        expected[name]["losses"] = read_losses(uninterrupted["run.dir"])
    (root / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree(root / "cache/hashes")  # keyed by inode and time, so valid on this host only
    for path in root.glob("run-*/logs/*.jsonl"):
        path.write_text(path.read_text().replace(f'"{socket.gethostname()}"', '"host"'))


def main(commit):
    STORED_ROOT.mkdir()
    try:
        with tempfile.TemporaryDirectory() as source:
            archive = subprocess.check_output(["git", "archive", commit, "src"])
            subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
            subprocess.run(
                [sys.executable, "-c", f"import generate; generate.record_commit({commit!r})"],
                env=os.environ | {"PYTHONPATH": f"{source}/src{os.pathsep}{FIXTURES}"},
                cwd=STORED_ROOT,
                check=True,
            )
        shutil.rmtree(FIXTURES / commit, ignore_errors=True)
        shutil.copytree(STORED_ROOT / commit, FIXTURES / commit)
    finally:
        shutil.rmtree(STORED_ROOT)


if __name__ == "__main__":
    main(sys.argv[1])
