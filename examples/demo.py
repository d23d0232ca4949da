"""Train a small model on two CPU ranks, on Python's own help text and library, and sample it."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

import shardwright

directory = Path("runs/demo")
if not (directory / "tokenizer").exists():
    directory.mkdir(parents=True, exist_ok=True)
    help_text = "".join(topics.values())
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    library = "".join(path.read_text("utf-8") for path in modules)[:400_000]
    (directory / "train.txt").write_text(help_text[20_000:] + library, "utf-8")
    (directory / "valid.txt").write_text(help_text[:20_000], "utf-8")

    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train([str(directory / "train.txt")], 2048, show_progress=False, special_tokens=["<end>"])
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.save_pretrained(directory / "tokenizer")

result = shardwright.train(
    run={"dir": directory / "run"},
    model={"source": "tiny"},
    data={
        "train": directory / "train.txt",
        "valid": directory / "valid.txt",
        "tokenizer": directory / "tokenizer",
        "seq_len": 128,
    },
    train={"steps": 600, "global_batch": 12, "device": "cpu"},
    optim={"lr": 3e-3, "schedule": "wsd"},
    parallel={"ranks": 2},
)
if not result.finished:
    raise SystemExit(75)
if not (directory / "model").exists():
    shardwright.export(result.run_dir, directory / "model", dtype="float32")

transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(directory / "model")
tokenizer = transformers.AutoTokenizer.from_pretrained(directory / "model")
prompt = tokenizer("The return value of", return_tensors="pt").input_ids
torch.manual_seed(0)
tokens = model.generate(prompt, max_new_tokens=100, do_sample=True, temperature=0.7, pad_token_id=0)
print(f"\nA sample, from {directory / 'model'} as transformers loads it:\n")
print(tokenizer.decode(tokens[0]))
