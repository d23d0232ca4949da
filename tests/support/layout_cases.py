"""A short notation for layout test cases, and a runner that groups them by rank count."""

import functools

from tests.support import harness, model_configs

COMPILED = {"train__compile": "on"}
BF16 = {"train__precision": "bf16"}
IDLE_EXPERTS = {"config": {"num_experts_per_tok": 1, "num_local_experts": 16}, "data__seq_len": 4}
# All experts are selected, so that rounding cannot change the routing.
ALL_EXPERTS = {"config": {"num_experts_per_tok": 4}}


def make_layout_case(architecture="llama", tied=False, config=None, **keys):
    """Return a case. `section__key` names any setting, and other keys are in `parallel`."""
    case = {"architecture": architecture, "tied": tied, "config": config or {}}
    for key, value in keys.items():
        case[key.replace("__", ".") if "__" in key else f"parallel.{key}"] = value
    return case


def create_case_runner(cases, inputs, directory, device="cpu", timeout_seconds=540):
    """Return a function from a case's name to its settings and its results by rank.

    `cases` maps names to `(rank_count, case)`. The first request for a rank count runs all of its
    cases. A case's key `run` replaces `harness.run_training`.
    """
    records = [{"input_ids": list(range(1, 17)), "labels": [-100] * 13 + [5, -100, -100]}]
    harness.write_jsonl(directory / "one-target.jsonl", records)
    common = {**inputs, **harness.PLAIN_SGD, "train.global_batch": 5, "train.micro_batch": 2}

    @functools.cache
    def make_model(architecture, tied, config_items):
        changes = {
            **model_configs.ARCHITECTURES[architecture],
            "tie_word_embeddings": tied,
            **dict(config_items),
        }
        model_directory = directory / f"model-{len(list(directory.iterdir()))}"
        return str(harness.make_model(model_directory, **changes))

    @functools.cache
    def run_cases(rank_count):
        settings_by_name = {}
        calls = {}
        for name, (case_rank_count, case) in cases.items():
            if case_rank_count != rank_count:
                continue
            settings = {**common, **case, "checkpoint.every": 0, "run.dir": str(directory / name)}
            # Only a pipeline needs four layers, and only a GPU is fast enough to always use them.
            layer_count = 4 if "parallel.pp" in settings or device == "cuda" else 2
            config = {"num_hidden_layers": layer_count} | settings.pop("config", {})
            settings["model.source"] = make_model(
                settings.pop("architecture"), settings.pop("tied"), tuple(config.items())
            )
            settings["data.train"] = str(directory / settings["data.train"])
            calls[name] = (settings.pop("run", harness.run_training), settings)
            settings_by_name[name] = settings
        return settings_by_name, harness.run_on_ranks(rank_count, calls, device, timeout_seconds)

    def get_case_result(name):
        settings_by_name, results = run_cases(cases[name][0])
        return settings_by_name[name], results[name]

    return get_case_result
