"""Generate settings.md, the settings reference, from the settings schema."""

import inspect
import typing
from pathlib import Path

from pydantic.fields import FieldInfo

from shardwright.settings.fields import get_unset_description
from shardwright.settings.schema import Settings

INTRODUCTION = """# Settings

Settings form one typed tree, and each has a key of the form `section.name`. `global_batch = 64`
under `[train]` in a TOML file is `--train.global-batch 64` on the command line, and
`train={"global_batch": 64}` in Python. Flags and keyword arguments override the file. Relative
paths start from the working directory.

An unknown key is an error that suggests the nearest key. If it is another trainer's name for a
setting, such as `learning_rate` or `gradient_checkpointing`, the error names the equivalent key.
A key that has no effect in combination with the others is reported at the start.

```toml
[model]
source = "HuggingFaceTB/SmolLM2-135M"

[data]
train = ["books/*.txt", "notes.jsonl"]
seq_len = 1024

[train]
steps = 500
```

`train` prints the effective settings and writes them to `settings.toml` in the run directory. That
file, which omits `train.stop_after`, resumes the same run.
[Checkpoints](checkpoints.md#resuming) lists the keys that may change on a resume. A default of
"planned" means that the planner chooses the value, as [Layouts](layouts.md#unset-layout-keys)
describes.
"""


def format_row(key: str, field: FieldInfo) -> str:
    description = field.description
    if typing.get_origin(field.annotation) is typing.Literal:
        choices = ", ".join(f"`{choice}`" for choice in typing.get_args(field.annotation))
        description = f"{description} One of {choices}."
    return f"| `{key}` | {get_unset_description(field) or field.default} | {description} |"


def format_section(section_name: str) -> str:
    summary = inspect.getdoc(Settings.model_fields[section_name].annotation)
    rows = [
        format_row(key, field)
        for key, field in Settings.keys_and_fields()
        if key.startswith(f"{section_name}.")
    ]
    header = [
        f"## {section_name}",
        "",
        summary,
        "",
        "| Key | Default | Description |",
        "|---|---|---|",
    ]
    return "\n".join([*header, *rows, ""])


def format_reference() -> str:
    return "\n".join([INTRODUCTION, *map(format_section, Settings.model_fields)])


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(format_reference())
